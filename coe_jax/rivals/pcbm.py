"""Implements Post-hoc CBM: a sparse head on the embedding's projections onto concept vectors."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from coe_jax.arrays import matmul
from coe_jax.rivals.methods import Images, Task, Trainer
from coe_jax.rivals.registry import Rival, register
from coe_jax.rivals.scores import activation_vectors
from coe_jax.rivals.sparse_search import Candidate, Scorer, search_sparse_head

_SVM_COSTS = 0.01, 0.1


def _along_activation_vectors(images: Images, svm_cost: float) -> Scorer:
    """Learns concept activation vectors from annotations, and returns a scorer along them."""
    present = np.asarray(images.annotations) > 0
    vectors = activation_vectors(images.embeddings, present, svm_cost)

    def scores(other: Images) -> Array:
        return matmul(jnp.asarray(other.embeddings), vectors.T)

    return Scorer(scores, used=vectors.any(axis=1))


def search(task: Task) -> Trainer:
    """Chooses PCBM's settings, and returns its trainer.

    The concept vectors are the texts' embeddings, or activation vectors if there are annotations.
    """

    def from_texts(_: Images, __: Sequence[Candidate]) -> list[Scorer]:
        return [Scorer(task.cosines)]

    def from_annotations(images: Images, candidates: Sequence[Candidate]) -> list[Scorer]:
        return [_along_activation_vectors(images, each["svm_cost"]) for each in candidates]

    if task.train.annotations is None:
        return search_sparse_head(task, from_texts, [{}])  # text vectors have no settings
    return search_sparse_head(task, from_annotations, [{"svm_cost": cost} for cost in _SVM_COSTS])


_DEPARTURE = "PCBM takes cosines with the texts, where its authors project unnormalised embeddings."
register(Rival("PCBM", search, display_order=10, departure=_DEPARTURE))
