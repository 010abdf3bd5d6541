"""The audit's checks, with one kind of cue in each file. Each is a subclass of `Cue`."""

import functools
import importlib
import pkgutil
from typing import Any

from ..cue import REGISTERED, Cue


@functools.cache
def _import_checks() -> None:
    """Imports every module of this folder, which registers its checks."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")


def all_checks() -> list[type[Cue]]:
    """Lists the kinds of cue in the order in which they are looked for and tried."""
    _import_checks()
    return sorted(REGISTERED.values(), key=lambda check: check.order)


def read_cue(stored: dict[str, Any]) -> Cue:
    """Rebuilds a cue from a finding's `edit`."""
    _import_checks()
    return REGISTERED[stored["aspect"]].from_json(stored)
