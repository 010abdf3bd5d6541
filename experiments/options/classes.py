"""Which of the model's classes to look at."""

from pathlib import Path
from typing import Any

from absl import flags

from ..inputs.lists import read_classes

_CLASSES = flags.DEFINE_list(
    "classes", None, "Names, WordNet ids or outputs; a file of them; or all. Default: the folders'."
)


def chosen() -> Any:
    given = _CLASSES.value
    if given is None or len(given) != 1:
        return given
    return read_classes(given[0]) if Path(given[0]).suffix or "/" in given[0] else given[0]
