"""A back end: a choice of the five language steps."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ..workdir.cached import CachedModels
from .protocols import Captioner, Describer, Filter, Judge, Narrator


class Knowledge(Protocol):
    """Whether the encoder knows the user's kind of photo."""

    key: str

    @property
    def doubt(self) -> str | None: ...

    @property
    def knows(self) -> bool: ...


class Context(NamedTuple):
    """What a back end may use of the work folder."""

    models: CachedModels
    reference: Sequence[str]  # a fixed sample of the probe images
    competence: Knowledge


class Steps(NamedTuple):
    describer: Describer
    captioner: Captioner
    filter: Filter
    narrator: Narrator
    judge: Judge
    wants_caption: bool = True  # false if no step would read one, and nobody has asked for one


class Backend(Protocol):
    """A back end's settings, before they meet a work folder."""

    def open(self, context: Context) -> Steps: ...
