"""Defines the five language steps. Any may raise `ItemError`, which costs only that one item."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from PIL import Image

from .atoms import Atoms, ChannelDescription
from .errors import ItemError
from .facts import Facts
from .patches import ChannelPatches, PhotoPatch

# What the scores mean, for language models and for people.
RUBRIC = {
    "accuracy": "2 if nearly all that it cites bears on this photo and decision; 1 if a little is "
    "beside the point; 0 if much is.",
    "completeness": "2 if it covers every main step, feature and piece of context; 1 if it has "
    "the main steps but skips lesser ones; 0 if essential steps are missing.",
    "interpretability": "2 if a lay reader follows it at once; 1 if it takes technical background "
    "or rereading; 0 if it is muddled.",
}
CRITERIA = tuple(RUBRIC)

Answer = Atoms | ChannelDescription | ItemError


class Candidates(NamedTuple):
    """A node's meanings to choose from, commonest first, and where in the photo it acts."""

    atoms: list[str]
    probabilities: list[float]
    region: PhotoPatch
    examples: list[PhotoPatch]  # the channel's patches in other photos


@dataclasses.dataclass(frozen=True)
class Verdict:
    """A judge's three scores, each from 0 to 2, and its reasons.

    Args:
        accuracy: Whether what the narrative cites bears on this photo and decision.
        completeness: Whether it covers the main steps.
        interpretability: Whether a lay reader follows it.
        evidence: For each of those three names, why it got its score.
    """

    accuracy: int
    completeness: int
    interpretability: int
    evidence: dict[str, str]

    @property
    def total(self) -> int:
        """Returns the sum of the three scores, from 0 to 6."""
        return self.accuracy + self.completeness + self.interpretability


class Describer(Protocol):
    """Names what a channel's patches show.

    Attributes:
        name: Shown on pages.
        key: Answers are cached under it, so change it whenever they could change.
    """

    name: str

    @property
    def key(self) -> str: ...

    def describe(self, channels: Sequence[ChannelPatches]) -> Iterable[Answer]:
        """Gives each channel three short texts for each of its patches, or an `ItemError`.

        Args:
            channels: Each has its `layer`, and `patches` with `picture()` and `masked()`.
        """


class Captioner(Protocol):
    """Says what a photo shows."""

    def caption(self, picture: Image.Image) -> str:
        """Returns a caption of at most 40 words.

        Args:
            picture: The photo as the model saw it.
        """


class Filter(Protocol):
    """Picks the meaning that a channel has in one photo (the paper's CPDF)."""

    def choose(self, caption: str, nodes: Sequence[Candidates]) -> Sequence[str | None]:
        """Returns for each node exactly one of its atoms, or `None` if none fits.

        Args:
            caption: The photo's caption.
            nodes: Each has its `atoms`, their `probabilities`, and the `region` where it acts.
        """


class Narrator(Protocol):
    """Tells how the circuit leads to the prediction.

    Attributes:
        name: Shown on pages.
    """

    name: str

    def narrate(self, facts: Facts, objections: Sequence[str]) -> str:
        """Writes one paragraph, which is then checked against the facts.

        Args:
            facts: The `prediction`, `label`, `caption`, `focus`, `nodes`, `edges` and `strength`;
                per node `here`, `elsewhere`, `places` and `shares`; and from a fit, the `beliefs`
                and what is `lacking`.
            objections: What was wrong with the last attempt, if there was one.
        """


class Judge(Protocol):
    """Scores a narrative."""

    def judge(self, photo: PhotoPatch, label: str | None, prediction: str, text: str) -> Verdict:
        """Scores a narrative for accuracy, completeness and interpretability.

        Args:
            photo: The explained photo; see its `picture()`.
            label: Its true class, if that is known.
            prediction: The model's answer.
            text: The narrative.
        """


@runtime_checkable
class Preparer(Protocol):
    """A describer with per-photo work that shards can do ahead of time."""

    def prepare(self, images: Sequence[str]) -> None:
        """Does and caches the work for the photos with these keys."""


@runtime_checkable
class Budgeted(Protocol):
    """A step that costs money."""

    def check_budget(self, channels: Sequence[ChannelPatches], images: int) -> None:
        """Raises if describing the channels and explaining that many images would cost too much."""
