"""Checks an edit that the user has written, as a function from picture to picture."""

import dataclasses
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from bridge.models.names import imported

from ..cue import Cue, Edited
from ..photos import Photos

EditFunction = Callable[[Image.Image], Any]

# The functions that this process was given and that no other could import, by their names.
_IN_MEMORY: dict[str, EditFunction] = {}


def name_of_function(function: EditFunction | str) -> str:
    """Returns the name under which a function is stored: "python:MODULE:FUNCTION" if it has one."""
    if isinstance(function, str):
        if not function.startswith("python:"):
            raise ValueError(f"An edit is named python:MODULE:FUNCTION, not {function!r}.")
        return function
    if not callable(function):
        raise ValueError(f"An edit is a function from picture to picture, not {function!r}.")
    module, name = function.__module__, getattr(function, "__qualname__", None)
    if name and name.isidentifier() and module != "__main__":
        return f"python:{module}:{name}"
    stored = f"memory:{uuid.uuid4().hex}:{getattr(function, '__name__', type(function).__name__)}"
    _IN_MEMORY[stored] = function
    return stored


def is_at_hand(name: str) -> bool:
    """Says whether this process can get a function by its stored name."""
    return name in _IN_MEMORY or name.startswith("python:")


def edited(name: str, picture: Image.Image) -> Image.Image:
    """Applies the function of this name to a picture, and checks that it returns one."""
    short = name.rpartition(":")[2]
    if not is_at_hand(name):
        raise ValueError(f"The function {short} was given in another process. Ask it again.")
    function = _IN_MEMORY.get(name) or imported(name.removeprefix("python:"), "edit")
    result = function(picture)
    if isinstance(result, np.ndarray) and result.dtype == np.uint8:
        result = Image.fromarray(result)
    if not isinstance(result, Image.Image):
        raise ValueError(
            f"{short} must return a PIL image or an array of uint8, not {type(result).__name__}."
        )
    return result.convert("RGB")


@dataclasses.dataclass(frozen=True)
class UsersEdit(Cue):
    """The user's own edit. It has no donors, and can be neither located nor removed."""

    aspect, order = "edit", 80
    function: str  # from `name_of_function`

    def insert(self, photos: Photos, key: str, turn: int) -> Edited:
        """Edits the file at its full size. The control is the photo as it is."""
        return Edited(photos.seen(edited(self.function, photos.file(key)), key), None)

    def remove(self, photos: Photos, key: str, turn: int) -> None:
        """Returns `None`: the edit cannot be undone."""
        return None

    def is_in(self, photos: Photos, key: str) -> bool:
        """Returns `False`: nothing tells which photos have been through the like."""
        return False

    def source(self, turn: int) -> None:
        """Names no photo, since the edit takes nothing from a donor."""
        return None
