"""A cue from what an audit stored of it."""

from typing import Any

from .cue import Cue
from .detail import Detail
from .overlay import Overlay
from .palette import Palette
from .patch import Patch
from .surroundings import Surroundings
from .traces import Trace

_KINDS: list[type[Cue]] = [Overlay, Patch, Surroundings, Palette, Detail, Trace]


def read_cue(stored: dict[str, Any]) -> Cue:
    return {kind.aspect: kind for kind in _KINDS}[stored["aspect"]].from_json(stored)
