"""Runs the search that PCBM and Label-free CBM share: concept scores, then a sparse head."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coe_jax.rivals import training
from coe_jax.rivals.methods import Explainer, Images, Task, Trainer
from coe_jax.rivals.sparse import SparseHead, sparse_head, zeroing_strength

_STRENGTHS = np.geomspace(0.06, 2e-5, 8)  # as shares of the strength that zeroes every weight


class Scorer(NamedTuple):
    """A method's concept layer."""

    scores: Callable[[Images], Array]
    used: Array | None = None  # marks the concepts that were not dropped


# One choice of a concept layer's settings, by name.
Candidate = dict[str, float]
# Learns a scorer for each candidate. It gets them all at once, so that they can share work.
Learner = Callable[[Images, Sequence[Candidate]], list[Scorer]]


def _path(scores: Array, labels: np.ndarray, classes: int, shares: np.ndarray) -> list[SparseHead]:
    """Fits a sparse head at each share of `zeroing_strength`, each starting from the one before."""
    onehot = jax.nn.one_hot(labels, classes)
    largest = zeroing_strength(scores, onehot)
    weight = jnp.zeros((classes, scores.shape[1]))
    heads = []
    for share in shares:
        head = sparse_head(scores, onehot, jnp.float32(share) * largest, weight)
        heads.append(head)
        weight = head.weight
    return heads


def search_sparse_head(task: Task, learn: Learner, candidates: Sequence[Candidate]) -> Trainer:
    """Chooses a candidate and the head's strength together."""
    train, validation = task.split()
    validation_labels = jnp.asarray(validation.labels)
    merits = {}
    for number, scorer in enumerate(learn(train, candidates)):
        heads = _path(scorer.scores(train), train.labels, task.classes, _STRENGTHS)
        for step, head in enumerate(heads):
            logits = Explainer(scorer.scores, head.weight, head.bias).logits(validation)
            merits[number, step] = float(training.merit(logits, validation_labels))
    best_number, best_step = max(merits, key=merits.__getitem__)
    chosen = candidates[best_number]
    shares = _STRENGTHS[: best_step + 1]

    def fit_on(images: Images) -> Explainer:
        (scorer,) = learn(images, [chosen])
        head = _path(scorer.scores(images), images.labels, task.classes, shares)[-1]
        return Explainer(scorer.scores, head.weight, head.bias, used=scorer.used)

    return Trainer(fit_on, {**chosen, "strength_share": float(_STRENGTHS[best_step])})
