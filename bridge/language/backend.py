"""What the chain asks of a language back end."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from PIL import Image

from bridge.chain.channels import ChannelPatches, Patch
from bridge.chain.facts import Facts
from bridge.chain.views import Views
from bridge.errors import ItemError
from bridge.models.lazy import LazyEncoder

ATOMS_PER_PATCH = 3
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

Atoms = list[list[str]]  # three per patch


class Context(NamedTuple):
    """What a back end may use of the work folder."""

    views: Views
    encoder: LazyEncoder
    reference: Sequence[str]  # a fixed sample of the probe images


class Candidates(NamedTuple):
    """A node's atoms, commonest first, and where in the explained image the node acts."""

    atoms: list[str]
    probabilities: list[float]
    region: Patch


@dataclasses.dataclass(frozen=True)
class Verdict:
    """A judge's three scores, each from 0 to 2, and its reasons."""

    accuracy: int
    completeness: int
    interpretability: int
    evidence: dict[str, str]

    @property
    def total(self) -> int:
        return self.accuracy + self.completeness + self.interpretability


class Language(Protocol):
    """The five language steps. Any may raise `ItemError`, which costs that one item."""

    name: str
    key: str  # changes whenever `describe` could answer differently
    writes_narratives: bool

    def prepare(self, images: Sequence[str]) -> None:
        """Does the per-image part of describing ahead of time, if there is one."""

    def check_budget(self, channels: Sequence[ChannelPatches], images: int) -> None:
        """Raises if describing the channels and explaining that many images would cost too much."""

    def describe(self, channels: Sequence[ChannelPatches]) -> Iterator[Atoms | ItemError]:
        """Each channel's atoms, in order."""

    def caption(self, picture: Image.Image) -> str:
        """At most 40 words."""

    def choose(self, caption: str, nodes: Sequence[Candidates]) -> Sequence[str | None]:
        """For each node, the atom that best fits the image (CPDF), or `None` if none does."""

    def narrate(self, facts: Facts, objections: Sequence[str]) -> str:
        """A paragraph. `objections` are what was wrong with the last attempt."""

    def judge(self, image: str, label: str | None, prediction: str, text: str) -> Verdict:
        """Scores an explanation."""


class Backend(Protocol):
    """A back end's settings, before they meet a work folder."""

    def open(self, context: Context) -> Language: ...
