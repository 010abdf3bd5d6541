"""Implements PCBM-h: a frozen PCBM, plus a linear residual on the embedding."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from coe_jax.arrays import matmul
from coe_jax.rivals import training
from coe_jax.rivals.methods import Explainer, Images, Task, Trainer
from coe_jax.rivals.registry import Rival, register
from coe_jax.rivals.sparse import SparseHead

_SCHEDULES = [training.Schedule(rate, epochs=20) for rate in (1e-3, 1e-2)]


class _HybridInputs(NamedTuple):
    """What the residual is trained on: the embeddings, and the frozen PCBM's logits."""

    embeddings: np.ndarray
    frozen_logits: Array | int


def _model(residual: SparseHead, inputs: _HybridInputs) -> tuple[Array, Array]:
    """Returns the frozen logits plus the residual's, and the residual's ℓ2 penalty."""
    embeddings = jnp.asarray(inputs.embeddings)
    logits = inputs.frozen_logits + matmul(embeddings, residual.weight.T) + residual.bias
    penalty = 1e-3 * jnp.mean(residual.weight**2)
    return logits, penalty


def _inputs(frozen: Explainer, images: Images) -> _HybridInputs:
    """Pairs the images' embeddings with the frozen PCBM's logits for them."""
    return _HybridInputs(images.embeddings, frozen.logits(images))


def search(task: Task, pcbm: Trainer) -> Trainer:
    """Chooses the residual's learning rate and epochs, and returns PCBM-h's trainer."""
    width = task.texts.shape[1]
    start = SparseHead(jnp.zeros((task.classes, width)), jnp.zeros(task.classes))
    train, validation = task.split()
    trial = pcbm.train(train)
    training_set = _inputs(trial, train), train.labels
    validation_set = _inputs(trial, validation), validation.labels
    schedule = training.search(_model, start, training_set, validation_set, _SCHEDULES)

    def fit_on(images: Images) -> Explainer:
        frozen = pcbm.train(images)
        learnt = training.train(_model, start, _inputs(frozen, images), images.labels, schedule)

        def residual(other: Images) -> Array:
            logits, _ = _model(learnt, _HybridInputs(other.embeddings, frozen_logits=0))
            return logits

        return frozen._replace(residual=residual)

    return Trainer(fit_on, {**pcbm.settings, **schedule._asdict()})


register(Rival("PCBM-h", search, display_order=20, builds_on="PCBM"))
