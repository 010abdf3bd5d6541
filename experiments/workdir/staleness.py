"""Tells whether a stored result is out of date.

A result records, under `digests`, a digest of each input that it came from. The work folder
remembers each input's digest as a command last saw it. The result is out of date where they differ.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .hashing import digest
from .paths import from_workdir
from .settings import ModelSettings, Remembered

Digests = dict[str, str]

# A work folder has one of each of these at a time.
MODEL, CLASS_NAMES, LEVELS, BANK = "model", "class names", "levels", "concept bank"
OUTPUTS = "kind of outputs"
FIT, ATLAS, AUDIT = "fit", "atlas", "audit"
# And any number of these, which `file_input` tells apart by their paths.
PHOTOS, TEST_PHOTOS, EXAMPLES = "photos", "test photos", "examples"

UNKNOWN = ""  # the digest of a fit, an atlas or an audit that an earlier release stored
REPLACED = "replaced"  # the digest of an input that is known to have changed

# What each kind of result depends on, where it is too old to say.
_OF_THE_MODEL = MODEL, CLASS_NAMES, LEVELS
_EARLIER_INPUTS = {
    "explanation": (*_OF_THE_MODEL, FIT, ATLAS, AUDIT),
    "experiment": (*_OF_THE_MODEL, BANK),
    "sweep": (),
}


def file_input(role: str, path: str, workdir: Path) -> str:
    """Names an input that is a file or a folder, in a way that survives copying the project."""
    return f"{role}: {from_workdir(path, workdir)}"


def model_digests(model: ModelSettings) -> Digests:
    """Gives the digests of a model, its class names, and its photos' levels if those matter."""
    digests = {
        MODEL: model.fingerprint,
        CLASS_NAMES: digest(model.class_names or model.folder_names),
        OUTPUTS: model.outputs,
        LEVELS: model.levels or model.settled.levels,
    }
    return {name: value for name, value in digests.items() if value}


def settings_digests(settings: Remembered) -> Digests:
    """Gives the digests of all inputs that a work folder's settings hold themselves."""
    return model_digests(settings) | {BANK: digest(settings.concepts)}


def _recorded(made_from: Mapping[str, Any], remembered: Remembered, kind: str) -> Digests:
    """Returns the digests of a result's inputs, inferring them if it is too old to record any."""
    if "digests" in made_from:
        return made_from["digests"]
    inputs = _EARLIER_INPUTS.get(kind, _OF_THE_MODEL)
    recorded = {name: UNKNOWN for name in inputs if name in (FIT, ATLAS, AUDIT)}
    earlier = remembered.earlier_digests
    recorded |= {name: earlier[name] for name in earlier if name in inputs}
    if MODEL in inputs and made_from.get("fingerprint"):
        recorded[MODEL] = made_from["fingerprint"]
    return recorded


def changed_inputs(
    made_from: Mapping[str, Any], remembered: Remembered, kind: str = "result"
) -> list[str]:
    """Lists the inputs that have changed since a result was made, such as "model" or "photos".

    Args:
        made_from: What the result records of its origin.
        kind: "explanation", "experiment" or "sweep", for a result of one of those kinds.
    """
    changed = [
        name.partition(":")[0]
        for name, then in _recorded(made_from, remembered, kind).items()
        if then == REPLACED or then != remembered.digests.get(name, then)
    ]
    return list(dict.fromkeys(changed))


def notice(changed: Iterable[str]) -> str | None:
    """Returns the warning that a result is out of date, or `None` if no input has changed."""
    if not (inputs := " and ".join(changed)):
        return None
    return (
        f"Out of date: the work folder's {inputs} changed after this was written. "
        "Run the command that wrote it again."
    )
