"""All that a narrative may say."""

from typing import NamedTuple


class Node(NamedTuple):
    """One channel of a circuit."""

    layer: str
    channel: int
    weight: float  # its score as a share of its layer's best
    atom: str | None  # None if the channel has no atom that fits this image
    unspecific: bool  # it is in the circuit of nearly every probe image


class Ablation(NamedTuple):
    """How far the predicted logit falls when channels are set to zero."""

    drop: float  # for the circuit
    random_drop: float  # the mean for as many other channels of the same layers
    largest_random_drop: float
    trials: int


class Facts(NamedTuple):
    prediction: str
    label: str | None
    caption: str | None
    nodes: list[Node]  # from shallow to deep, and by weight within a layer
    ablation: Ablation

    @property
    def correct(self) -> bool | None:
        return None if self.label is None else self.label == self.prediction
