"""The work folder."""

from absl import flags

from . import hardware

flags.adopt_module_key_flags(hardware)

WORKDIR = flags.DEFINE_string("workdir", None, "Folder for the results and the cache.")


def workdir() -> str:
    if not WORKDIR.value:
        raise ValueError("Give a folder for the results: --workdir=run/")
    return WORKDIR.value
