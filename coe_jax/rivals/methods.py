"""Defines what every method of explaining by concepts takes and returns.

Each method has a file of its own, whose `search` chooses its settings on a validation fifth of
the training images. That returns a trainer, which fits any set of images with those settings.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coe_jax.arrays import matmul
from coe_jax.bottleneck.model import ConceptBottleneck
from coe_jax.bottleneck.splits import held_out_images
from coe_jax.bottleneck.targets import cosine_similarity


class Images(NamedTuple):
    """A set of labelled images, as arrays with one row for each."""

    features: np.ndarray  # the black box's
    embeddings: np.ndarray  # the image-text encoder's
    labels: np.ndarray
    annotations: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Images":
        """Returns the images at these rows."""
        return jax.tree.map(lambda array: array[rows], self)


class Task(NamedTuple):
    """What a method learns from: training images, the concepts' embeddings, and the head."""

    train: Images
    texts: np.ndarray
    head: tuple[np.ndarray, np.ndarray]

    @property
    def classes(self) -> int:
        weight, _ = self.head
        return max(len(weight), 2)  # a single logit separates two classes

    def split(self) -> tuple[Images, Images]:
        """Splits the training images into those to fit on, and about a fifth to validate on."""
        held = held_out_images(self.train.features)
        return self.train.take(~held), self.train.take(held)

    def cosines(self, images: Images) -> Array:
        """Returns the cosine of each image's embedding with each concept's text."""
        return cosine_similarity(images.embeddings, self.texts)


class Explainer(NamedTuple):
    """A fitted classifier that works through concepts.

    Its logits are `scores`·`weight`ᵀ + `bias`, plus whatever `residual` adds without concepts.
    """

    scores: Callable[[Images], Array]
    weight: Array
    bias: Array
    residual: Callable[[Images], Array] | None = None
    used: Array | None = None  # marks the concepts that were not dropped
    ranking: Array | None = None  # what orders each class's concepts, if its centred weights do not
    bottleneck: ConceptBottleneck | None = None  # if it is one

    def logits(self, images: Images) -> Array:
        logits = matmul(self.scores(images), self.weight.T) + self.bias
        return logits if self.residual is None else logits + self.residual(images)

    def importance(self) -> Array:
        """Returns the values, (classes, concepts), by which each class's concepts are ranked."""
        if self.ranking is not None:
            return self.ranking
        centred = self.weight - self.weight.mean(axis=0)
        return centred if self.used is None else jnp.where(self.used, centred, -jnp.inf)


class Trainer(NamedTuple):
    """A method with its chosen settings, ready to fit an `Explainer` to any images."""

    train: Callable[[Images], Explainer]
    settings: dict[str, float]
    targets: Callable[[Images], Array] | None = None  # what the scores predict, if anything
