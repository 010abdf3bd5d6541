"""Defines the protocols through which the pipelines use a classifier.

Arrays are NumPy's, and nothing here needs torch. A batch is a stack of what the classifier's
`preprocessing` gives. Maps are upright, as its views are.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from bridge.photos.preprocessing import Preprocessing

# Gradient × activation needs no rules, and still depends on the class.
MEASURES = ("relevance", "gradient", "activation")

Head = tuple[np.ndarray, np.ndarray]  # A (classes, features) and b, of the logits A·f + b


class Layer(NamedTuple):
    """An inner layer of a classifier, whose channels can be scored or ablated."""

    name: str
    channels: int
    axis: int  # of the channels in the layer's output
    depth: float  # the share of the model's weighted layers that have run by its end


class Identity(NamedTuple):
    """The weights and settings that tell one model from another, for its fingerprint."""

    weights: Iterable[tuple[str, np.ndarray]]  # as bytes, by name
    head_prefix: str  # of the last layer's names
    idle: Collection[str] = ()  # names among the weights that have no effect on the output
    settings: Sequence[Any] = ()  # what else it computes with, as arrays or JSON values
    rounding: float = 1e-3  # by what share its features may differ on another processor
    relevance_version: int = 1  # rises when the same photo would get other relevance


@dataclasses.dataclass
class Account:
    """A record of how a model was read, and of other ways to read it. It is all plain JSON."""

    weights: str = "the model's own"
    left_out: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # tensors, by reason
    is_nested: bool = False  # its file holds its state dict among other things
    preprocessing: str = "the model's own"
    is_users_function: bool = True
    is_blind_guess: bool = False  # its preprocessing is unknown, so a usual one is used
    may_be_renamed: bool = False  # it may have been fine-tuned to classes other than its own
    link: str = "none"  # the softmax or sigmoid that it applies to A·f + b
    label_row: int | None = None  # of the one label that was chosen among several
    # Other ways to read it: changes to its `ModelChoice`, and texts for `preprocessing_with`.
    variants: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    recipes: list[str] = dataclasses.field(default_factory=list)


class Trace(Protocol):
    """The activations and relevance from one batch's pass through the model.

    A `layer` argument is a position in the tracer's list of layers.
    """

    def scores(self) -> np.ndarray:
        """Returns each channel's score on each image, as (images, all channels).

        Relevance is given as a share of its layer's ℓ1 norm on that image.
        """

    def activations(self) -> np.ndarray:
        """Returns each channel's activation summed over space, as (images, all channels)."""

    def maps(self, layer: int, images: Sequence[int], channels: Sequence[int]) -> np.ndarray:
        """Returns, for pairs of an image and a channel, where in its map the channel's score lies.

        The shape is (pairs, rows, columns).
        """

    def heatmaps(self, layer: int, channels: Sequence[int]) -> np.ndarray:
        """Returns the pixels' relevance through one channel per image: (images, height, width)."""

    def inflows(self, layer: int, channels: Sequence[int]) -> np.ndarray:
        """Returns the share of one channel's relevance that each previous channel supplies.

        `channels` has one channel per image. The shape is (images, the previous layer's channels).
        """

    def projected_maps(self, layer: int, direction: np.ndarray) -> np.ndarray:
        """Returns each cell's relevance for `direction`·features, as (images, rows, columns)."""

    def projected_totals(self, layer: int, direction: np.ndarray) -> np.ndarray:
        """Returns each channel's relevance for `direction`·features, as (images, channels)."""


class Tracer(Protocol):
    """Computes relevance and ablates channels, in some chosen layers of a classifier."""

    def trace(
        self, batch: np.ndarray, classes: Sequence[int], against: int | None = None
    ) -> AbstractContextManager[Trace]:
        """Runs a batch through the model, and gives its `Trace` while the context lasts.

        Relevance is conditioned on one class per image; −1 stands for the predicted one. With
        `against`, it is the relevance for the class's lead over this other class.
        """

    def features_without(self, batch: np.ndarray, removed: np.ndarray) -> np.ndarray:
        """Returns the features with some channels ablated (set to zero).

        `removed`, (images, all channels), marks those channels.
        """


class Classifier(Protocol):
    """A model whose logits are affine in its features."""

    preprocessing: Preprocessing
    head: Head
    has_bias: bool  # whether the head has a bias that a checkpoint can store
    aliases: list[list[str]]  # each class's names, if it has any
    multi_label: bool  # whether its outputs are independent labels, of which none is chosen
    batch_size: int  # that suits its device
    account: Account

    def identity(self) -> Identity:
        """Returns the weights and settings from which the model is fingerprinted."""

    def preprocessing_with(self, recipe: str) -> Preprocessing:
        """Returns the preprocessing as changed by one of the account's `recipes`."""

    def features(self, batch: np.ndarray) -> np.ndarray:
        """Returns the inputs of the last layer, as (images, features)."""

    @property
    def averages_cells(self) -> bool:
        """Says whether the features are the mean of the `cells`.

        If they are not, the cells come from an inner layer.
        """

    def cells(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the features, and a vector for each cell as (images, rows, columns, width).

        The cells are `None` if the model has no spatial layer.
        """

    def layers(self, names: Sequence[str] | None) -> list[Layer]:
        """Returns the named layers, or the default ones, from shallow to deep."""

    def deciding_layer(self) -> Layer:
        """Returns the spatial layer whose relevance best shows where a decision comes from."""

    def tracer(self, layers: Sequence[Layer], measure: str) -> Tracer:
        """Returns a tracer that scores these layers' channels by one of `MEASURES`."""

    def checkpoint(self, head: Head, suffix: str) -> bytes:
        """Returns the model's own file with another head, in the format of this suffix."""
