"""Defines the facts of one explanation, which are all that a narrative may say."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from .boxes import Box

MOST_WORDS = 90  # of an explanation's text


@dataclasses.dataclass(frozen=True)
class Node:
    """One channel of a circuit, and what it does in the explained photo."""

    layer: str
    channel: int
    weight: float  # its score as a share of its layer's best
    atom: str | None  # the filter's choice among its meanings; None if none fits this image
    unspecific: bool  # it is in the circuit of nearly every probe image
    share: float  # of its layer's positive score
    place: str | None  # where it acts, in words
    here: str | None  # a word for what it fires on in this photo
    elsewhere: list[str]  # the words of its name, which other photos gave it
    is_thing: bool  # whether `here` names a thing, and not a colour or a texture


class Ablation(NamedTuple):
    """The fall of the predicted logit when channels are ablated, that is, set to zero."""

    drop: float  # for the circuit
    random_drop: float  # the mean for as many other channels of the same layers
    largest_random_drop: float
    trials: int


class Strength(NamedTuple):
    """The effect on the prediction's lead of ablating the circuit's channels.

    The lead is over the label where the model is wrong, and otherwise over the mean class.
    """

    channels: int  # the nodes, and the further channels that the circuit was grown by
    share: float  # of the lead, that is lost
    random_share: float  # the mean for as many other channels of the same layers
    matters: bool


class Edge(NamedTuple):
    """A link between two nodes, which are given by their positions."""

    source: int
    target: int
    share: float  # of the target's relevance


class FocusPart(NamedTuple):
    """One thing within a focus."""

    name: str | None  # None if no word is sure
    where: str | None  # in words; None if it has no one place
    colour: str | None = None  # that most of it has, if it has no name


class Focus(NamedTuple):
    """What a prediction rests on: a few regions of the photo, or a cue that it has."""

    parts: Sequence[FocusPart]  # the weightiest first
    box: Box
    outline: str  # an SVG path in hundredths of the picture; empty for a cue without a place
    share: float  # of the lead, that is lost when it is occluded
    control_share: float  # the same for as much of the rest of the photo
    decisive: bool  # if not, it is only the region that speaks most for the prediction
    then: str  # the prediction with it occluded

    @property
    def names(self) -> list[str]:
        """The names of those of its parts that have one."""
        return [part.name for part in self.parts if part.name]

    @property
    def name(self) -> str | None:
        """The name of its weightiest part."""
        return self.parts[0].name

    @property
    def where(self) -> str | None:
        """The place of its weightiest part, in words."""
        return self.parts[0].where

    def to_json(self) -> dict[str, Any]:
        parts = [part._asdict() for part in self.parts]
        return {"name": self.name, "where": self.where, **self._asdict(), "parts": parts}


class Belief(NamedTuple):
    """A concept that the model finds in the photo, beside what the encoder finds at that place."""

    concept: str
    seen: bool | None  # whether it is there; None if that is unsure, or cannot be asked
    mistaken: str | None = None  # what is there instead, if it is not and that has a name
    on_focus: bool = False  # whether the place lies mostly in the focus


class Facts(NamedTuple):
    """Everything that was measured about one prediction, for a narrator to tell."""

    prediction: str
    label: str | None
    focus: Focus
    compared_with: str | None = None  # the photos whose look-alike regions are shown, if any
    # From a fit:
    beliefs: Sequence[Belief] = ()  # the weightiest first
    lacking: Sequence[str] = ()  # concepts of the rival class, which count by being absent
    # From a circuit:
    caption: str | None = None
    measure: str = "relevance"  # what chose the nodes: "relevance", "gradient" or "activation"
    nodes: Sequence[Node] = ()  # from shallow to deep, and by weight within a layer
    edges: Sequence[Edge] = ()
    strength: Strength = Strength(0, 0, 0, matters=False)
    preset: str = "default"  # with "paper", the narrative goes by channels and their relevance
    most_words: int = MOST_WORDS  # of the template's account

    @property
    def here(self) -> list[str | None]:
        """Returns for each node a word for what it fires on in this photo, or `None`."""
        return [node.here for node in self.nodes]

    @property
    def elsewhere(self) -> list[list[str]]:
        """Returns for each node the words of its name, which other photos gave it."""
        return [node.elsewhere for node in self.nodes]

    @property
    def places(self) -> list[str | None]:
        """Returns for each node where in the photo it acts, in words, or `None`."""
        return [node.place for node in self.nodes]

    @property
    def shares(self) -> list[float]:
        """Returns each node's share of its layer's positive score."""
        return [node.share for node in self.nodes]

    @property
    def correct(self) -> bool | None:
        """Says whether the prediction equals the label. Returns `None` if there is no label."""
        return None if self.label is None else self.label == self.prediction

    @property
    def chain_matters(self) -> bool:
        """Says whether the circuit may be called a cause of the prediction."""
        return self.strength.matters and self.measure != "activation"
