"""Adam on cross-entropy, with the learning rate and the epoch chosen on validation images."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from coe_jax.arrays import ArrayLike, matmul

_BATCH = 256

# From parameters and a batch of inputs to logits and a penalty.
Model = Callable[[Any, Any], tuple[Array, Array | float]]


class Schedule(NamedTuple):
    rate: float
    epochs: int


def merit(logits: Array, labels: Array) -> Array:
    """Accuracy, with ties broken by cross-entropy."""
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return jnp.mean(logits.argmax(axis=1) == labels) + 0.5 / len(labels) / (1 + loss)


@functools.partial(jax.jit, static_argnames="model")
def _epoch(
    model: Model, state: tuple[Any, Any], inputs: Any, labels: Array, rate: float, number: int
) -> tuple[Any, Any]:
    def loss(parameters: Any, rows: Array) -> Array:
        logits, penalty = model(parameters, jax.tree.map(lambda array: array[rows], inputs))
        return (
            optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows]).mean() + penalty
        )

    def step(state: tuple[Any, Any], rows: Array) -> tuple[tuple[Any, Any], None]:
        updates, moments = optax.adam(rate).update(jax.grad(loss)(state[0], rows), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    order = jax.random.permutation(jax.random.key(number), len(labels))
    batches = -(-len(labels) // _BATCH)
    return jax.lax.scan(step, state, jnp.resize(order, (batches, -(-len(labels) // batches))))[0]


def _checkpoints(model: Model, start: Any, inputs: Any, labels: Any, schedule: Schedule) -> Any:
    state, (inputs, labels) = (start, optax.adam(0).init(start)), jax.device_put((inputs, labels))
    yield start
    for number in range(schedule.epochs):
        state = _epoch(model, state, inputs, labels, schedule.rate, number)
        yield state[0]


def train(model: Model, start: Any, inputs: Any, labels: Any, schedule: Schedule) -> Any:
    return collections.deque(_checkpoints(model, start, inputs, labels, schedule), maxlen=1)[0]


@functools.partial(jax.jit, static_argnames="model")
def _validate(model: Model, parameters: Any, inputs: Any, labels: Array) -> Array:
    return merit(model(parameters, inputs)[0], labels)


def search(
    model: Model, start: Any, training: tuple, validation: tuple, schedules: Sequence[Schedule]
) -> Schedule:
    """The rate and epoch of the best checkpoint. Each set is (inputs, labels)."""
    validation = jax.device_put(validation)
    merits = {
        Schedule(schedule.rate, epoch): float(_validate(model, parameters, *validation))
        for schedule in schedules
        for epoch, parameters in enumerate(
            _checkpoints(model, start, training[0], training[1], schedule)
        )
    }
    return max(merits, key=lambda schedule: np.nan_to_num(merits[schedule]))


def mlp_start(width: int, hidden: int, classes: int) -> dict[str, ArrayLike]:
    """The paper's black box on a frozen encoder; without hidden units it is linear."""
    random = np.random.default_rng(0)
    shapes = {"head": (classes, hidden or width)} | ({"hidden": (hidden, width)} if hidden else {})
    weights = {k: np.float32(random.uniform(-1, 1, s) / s[1] ** 0.5) for k, s in shapes.items()}
    return weights | {f"{k}_bias": np.zeros(s[0], np.float32) for k, s in shapes.items()}


def mlp_features(parameters: dict[str, Array], embeddings: ArrayLike) -> Array:
    if "hidden" not in parameters:
        return embeddings
    return jax.nn.relu(matmul(embeddings, parameters["hidden"].T) + parameters["hidden_bias"])


def mlp(parameters: dict[str, Array], embeddings: Array) -> tuple[Array, float]:
    features = mlp_features(parameters, embeddings)
    return matmul(features, parameters["head"].T) + parameters["head_bias"], 0.0
