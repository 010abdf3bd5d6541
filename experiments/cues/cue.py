"""Defines what every kind of cue can do: be found, inserted, removed and located."""

import abc
import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from PIL import Image

from .photos import Photos

if TYPE_CHECKING:
    from .search import ClassSearch

# The kinds of finding.
MARK, WHOLE_PHOTO, PATTERN = "mark", "whole photo", "pattern"
SURROUNDINGS, SUBJECT = "surroundings", "subject"

REGISTERED: dict[str, type["Cue"]] = {}  # by aspect


class Edited(NamedTuple):
    """A photo after an edit, and after a like edit that leaves the cue as it was."""

    picture: Image.Image
    control: Image.Image | None  # None stands for the photo as it is


class Candidate(NamedTuple):
    """A cue that was found in a class's photos, before its trial."""

    cue: "Cue"
    kind: str
    name: str
    title: str  # says only what was measured
    prevalence: float = 1  # the share of the class's photos that have it
    evidence: str | None = None  # a measurement which says that it is spurious
    may_be_natural: bool = False  # a subject could bring that about, so a witness must agree
    peculiarity: float = 0  # to its class; this ranks what nobody has judged
    share: float | None = None  # of the class's score, where places have an exact one
    stands_out: bool = False  # as an artificial cue does; like evidence, that earns a longer trial
    parts: tuple["Candidate", ...] = ()  # to try apart, if the whole may hide one of them
    found_on: Collection[str] = ()  # photos of other classes that helped to choose it
    question: str | None = None  # the title of the user's question that it answers


@dataclasses.dataclass(frozen=True)
class Cue(abc.ABC):
    """One aspect of some photos. A subclass that sets `aspect` is registered as a check.

    Edits are numbered by a `turn`, so that each takes the next donor and its control.
    """

    aspect: ClassVar[str]  # its name in stored findings
    order: ClassVar[int]  # a check sees what those with lower numbers have found
    thresholds: ClassVar[Any] = None  # a frozen dataclass of the values at which it decides
    inserts_into_crops: ClassVar[bool] = False  # see `Photos.cropping`
    is_imitation: ClassVar[bool] = False  # its insertion only resembles whatever made the cue

    donors: list[str]  # photos that have it; the clearest first, where that is known
    controls: list[str]  # photos of other classes

    def __init_subclass__(cls) -> None:
        if "aspect" in vars(cls):
            REGISTERED[cls.aspect] = cls

    @classmethod
    def find(cls, search: "ClassSearch") -> Iterable[Candidate]:
        """Looks for cues of this kind in one class's photos."""
        return ()

    @abc.abstractmethod
    def insert(self, photos: Photos, key: str, turn: int) -> Edited | None:
        """Puts a donor's cue into a photo. Returns `None` if that cannot be done."""

    @abc.abstractmethod
    def remove(self, photos: Photos, key: str, turn: int) -> Edited | None:
        """Takes the cue out of a photo. Returns `None` if that cannot be done."""

    @abc.abstractmethod
    def is_in(self, photos: Photos, key: str) -> bool:
        """Says whether a photo has the cue."""

    def mask_in(self, photos: Photos, key: str) -> np.ndarray | None:
        """Finds where the cue lies in a photo, if it is there and has a place."""
        return None

    def beyond(self, followed: Sequence[Candidate]) -> Self | None:
        """Returns the cue as it should be tried, given the cues that the model relies on.

        `followed` holds those that were already proved in this class, whose effect is to be left
        out. Returns `None` if the cue is only another view of one of them.
        """
        return self

    def includes(self, other: "Cue") -> bool:
        """Says whether another cue is only a piece of this one."""
        return False

    def _pair(self, turn: int) -> int:
        """Gives the index of the donor and the control that a turn uses."""
        return turn % min(len(self.donors), len(self.controls))

    def donor(self, turn: int) -> str:
        """Gives the photo that the cue is taken from in this turn."""
        return self.donors[self._pair(turn)]

    def control(self, turn: int) -> str:
        """Gives the control photo of this turn's donor.

        Each donor keeps its own control, so that each such pair is independent of the others.
        """
        return self.controls[self._pair(turn)]

    def source(self, turn: int) -> str | None:
        """Names the photo that this insertion shares with others, if any.

        Insertions with the same source are not independent, so a trial gives them one vote.
        """
        return self.donor(turn)

    def among(self, keys: Collection[str]) -> Self:
        """Keeps only these photos as donors and, if any are left, as controls."""
        donors = [key for key in self.donors if key in keys]
        controls = [key for key in self.controls if key in keys]
        return dataclasses.replace(self, donors=donors, controls=controls or self.controls)

    def to_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {"aspect": self.aspect, **fields}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: stored[name] for name in names if name in stored})
