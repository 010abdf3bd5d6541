"""Lists the methods that are compared. To add one, put a file here that calls `register`."""

import importlib
import math
import operator
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import coe_jax.rivals
from coe_jax.rivals.methods import Task, Trainer


class Rival(NamedTuple):
    """One row of the comparison.

    Attributes:
        name: As the tables show it.
        search: From a `Task` to a `Trainer`. With `builds_on`, it also gets that rival's trainer.
            It gives `None` for a task that the method cannot take.
        display_order: Lower comes first; ties go by name, and controls follow all others.
        builds_on: The name of the rival whose concepts this one takes over.
        is_control: Whether it is meant to fail, to show that the measures can tell.
        departure: A sentence on how it differs from the published method, if it does.
    """

    name: str
    search: Callable[..., Trainer | None]
    display_order: float = math.inf
    builds_on: str | None = None
    is_control: bool = False
    departure: str = ""


_RIVALS: dict[str, Rival] = {}


def register(rival: Rival) -> None:
    """Adds a rival to the comparison. Raises if its name is taken."""
    if rival.name in _RIVALS:
        raise ValueError(f"A rival named {rival.name!r} is already registered.")
    _RIVALS[rival.name] = rival


def _import_rivals() -> None:
    """Imports every module of this package, so that each registers its rivals."""
    for module in pkgutil.iter_modules(coe_jax.rivals.__path__, prefix="coe_jax.rivals."):
        importlib.import_module(module.name)


def registered() -> list[Rival]:
    """Returns every rival, in the order in which to show them."""
    _import_rivals()
    return sorted(_RIVALS.values(), key=operator.attrgetter("is_control", "display_order", "name"))


class Searches:
    """The rivals' trainers for one task. Each is searched once, however many build on it."""

    def __init__(self, task: Task):
        _import_rivals()
        self._task = task
        self._trainers: dict[str, Trainer | None] = {}

    def trainer(self, name: str) -> Trainer | None:
        """Returns the named rival's trainer, or `None` if it cannot take the task."""
        if name not in self._trainers:
            self._trainers[name] = self._search(_RIVALS[name])
        return self._trainers[name]

    def _search(self, rival: Rival) -> Trainer | None:
        """Runs a rival's search, passing it the trainer of any rival that it builds on."""
        if rival.builds_on is None:
            return rival.search(self._task)
        return rival.search(self._task, self.trainer(rival.builds_on))
