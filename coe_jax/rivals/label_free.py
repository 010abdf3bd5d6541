"""Implements Label-free CBM: a sparse head on a learnt projection of the black box's features."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from coe_jax.arrays import ArrayLike, inverse_spread, matmul
from coe_jax.rivals.methods import Images, Task, Trainer
from coe_jax.rivals.registry import Rival, register
from coe_jax.rivals.scores import Projection, label_free_projection
from coe_jax.rivals.sparse_search import Candidate, Scorer, search_sparse_head

_CUTOFFS = 0.45, 0.45 / 2
_MIN_CONCEPTS = 10  # the cut-off is lowered until this many are left


def _scorer(projection: Projection, images: Images, cutoff: float) -> Scorer:
    """Z-scores the concepts over `images`, and drops those whose quality is below `cutoff`."""

    def project(other: Images) -> Array:
        return matmul(jnp.asarray(other.features), projection.weight.T)

    ascending = jnp.sort(projection.quality)
    worst_needed = ascending[-min(_MIN_CONCEPTS, len(ascending))]
    used = projection.quality >= jnp.minimum(cutoff, worst_needed)
    raw = project(images)
    mean = raw.mean(axis=0)
    scale = inverse_spread(mean, raw.var(axis=0)) * used

    def scores(other: Images) -> Array:
        return (project(other) - mean) * scale

    return Scorer(scores, used)


def search(task: Task) -> Trainer:
    """Chooses Label-free CBM's quality cut-off and sparsity, and returns its trainer."""

    def targets(images: Images) -> ArrayLike:
        return task.cosines(images) if images.annotations is None else images.annotations

    def learn(images: Images, candidates: Sequence[Candidate]) -> list[Scorer]:
        """Learns one projection, and returns a scorer on it for each cut-off."""
        train, held = task._replace(train=images).split()
        projection = label_free_projection(
            train.features, targets(train), held.features, targets(held)
        )
        return [_scorer(projection, images, each["cutoff"]) for each in candidates]

    return search_sparse_head(task, learn, [{"cutoff": cutoff} for cutoff in _CUTOFFS])


register(Rival("Label-free CBM", search, display_order=40))
