"""Defines the facts of one explanation, which are all that a narrative may say."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from .boxes import Box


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


class Focus(NamedTuple):
    """The part of the photo whose occlusion lowers the prediction's lead most."""

    name: str | None
    where: str | None  # in words; None for a cue without a place, such as a colour cast
    box: Box
    share: float  # of the lead, that is lost when it is occluded
    control_share: float  # how far occluding a typical part moves the lead
    decisive: bool
    then: str  # the prediction with it occluded


class Facts(NamedTuple):
    """Everything that was measured about one prediction, for a narrator to tell."""

    prediction: str
    label: str | None
    caption: str | None
    measure: str  # what the nodes were chosen by: "relevance", "gradient" or "activation"
    nodes: Sequence[Node]  # from shallow to deep, and by weight within a layer
    edges: list[Edge]
    strength: Strength
    focus: Focus
    preset: str = "default"  # with "paper", the narrative goes by channels and their relevance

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
