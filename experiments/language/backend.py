"""Defines a back end, which is a choice of the five language steps."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ..workdir.cached import CachedModels
from .protocols import Captioner, Describer, Filter, Judge, Narrator


class Knowledge(Protocol):
    """A test of whether the encoder knows the user's kind of photo."""

    key: str

    @property
    def reason(self) -> str | None:
        """Returns why the encoder seems not to know the photos, or `None` if it does know them."""

    @property
    def doubt(self) -> str | None:
        """Returns why the encoder's built-in words are not used, or `None` if they are."""

    @property
    def knows(self) -> bool:
        """Says whether the built-in words may be used on these photos."""


class Context(NamedTuple):
    """The parts of the work folder that a back end may use."""

    models: CachedModels
    reference: Sequence[str]  # a fixed sample of the probe images
    competence: Knowledge
    preset: str = "default"


class Steps(NamedTuple):
    """The five language steps of an opened back end."""

    describer: Describer
    captioner: Captioner
    filter: Filter
    narrator: Narrator
    judge: Judge
    wants_caption: bool = True  # false if no step would read one, and nobody has asked for one


class Backend(Protocol):
    """A back end's settings, which do not yet depend on a work folder."""

    def open(self, context: Context) -> Steps:
        """Builds the five steps for one work folder."""
