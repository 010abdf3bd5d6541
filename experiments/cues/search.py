"""Holds what a check may look at while it searches one class's photos."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from bridge.protocols import Head

from ..language.local.namer import RegionNamer
from ..language.vocabulary.words import is_place_or_material
from .cue import Candidate
from .photos import Photos
from .regions import ClassRegions

FEWEST_PHOTOS = 4  # in which a cue must recur
Shared = TypeVar("Shared")


@dataclasses.dataclass(frozen=True)
class SearchContext:
    """The inputs that the searches of all classes share. A class is given by its index."""

    photos: Photos
    head: Head
    samples: list[list[str]]  # by class, the photos in which its cues are looked for
    class_of: Mapping[str, int]
    # Given a view of the photos, such as their palette, and a class: a sentence of evidence, if
    # that view goes with the class's metadata.
    metadata_evidence: Callable[[str, int], str | None]
    namer: RegionNamer | None  # None where the encoder does not know the photos
    class_names: Sequence[str] = ()
    has_phrases: bool = False  # the encoder knows the photos, and can locate words in them
    _shared: dict[Callable, Any] = dataclasses.field(default_factory=dict)

    def shared(self, build: Callable[["SearchContext"], Shared]) -> Shared:
        """Builds something once, for a check that needs it in every class."""
        if build not in self._shared:
            self._shared[build] = build(self)
        return self._shared[build]


@dataclasses.dataclass
class ClassSearch:
    """The search for one class's cues: its photos, its controls, and the candidates so far."""

    survey: SearchContext
    of_class: int
    controls: list[str]  # photos of other classes
    found: list[Candidate] = dataclasses.field(default_factory=list)  # by earlier checks

    @property
    def photos(self) -> Photos:
        return self.survey.photos

    @property
    def members(self) -> list[str]:
        """Lists the class's photos to look in."""
        return self.survey.samples[self.of_class]

    @property
    def is_a_place(self) -> bool:
        """Says whether the class is itself scenery, as a forest or gravel is."""
        return is_place_or_material(self.survey.class_names[self.of_class])

    @functools.cached_property
    def regions(self) -> ClassRegions:
        """Gives the class's peculiar region and evidence, which all checks share."""
        return ClassRegions(self.photos, self.survey.samples, self.of_class)

    def metadata_evidence(self, view: str) -> str | None:
        """Returns a sentence if a view, such as the palette, goes with the class's metadata."""
        return self.survey.metadata_evidence(view, self.of_class)
