"""Trains by Adam on cross-entropy, and chooses the rate and the epoch on validation images."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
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
    """A learning rate, and the number of epochs to train at it."""

    rate: float
    epochs: int


class _State(NamedTuple):
    """The parameters and Adam's state between two steps."""

    parameters: Any
    optimizer_state: optax.OptState


def merit(logits: Array, labels: Array) -> Array:
    """Scores logits by their accuracy, with ties broken by cross-entropy. Higher is better."""
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return jnp.mean(logits.argmax(axis=1) == labels) + 0.5 / len(labels) / (1 + loss)


@functools.partial(jax.jit, static_argnames="model")
def _epoch(
    model: Model, state: _State, inputs: Any, labels: Array, rate: float, number: int
) -> _State:
    """Trains for one epoch, on batches that are shuffled by the epoch's `number`."""
    optimizer = optax.adam(rate)

    def loss(parameters: Any, rows: Array) -> Array:
        batch = jax.tree.map(lambda array: array[rows], inputs)
        logits, penalty = model(parameters, batch)
        errors = optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows])
        return errors.mean() + penalty

    def step(state: _State, rows: Array) -> tuple[_State, None]:
        slope = jax.grad(loss)(state.parameters, rows)
        updates, optimizer_state = optimizer.update(slope, state.optimizer_state)
        parameters = optax.apply_updates(state.parameters, updates)
        return _State(parameters, optimizer_state), None

    order = jax.random.permutation(jax.random.key(number), len(labels))
    batch_count = math.ceil(len(labels) / _BATCH)
    batch_size = math.ceil(len(labels) / batch_count)
    # A scan needs equal batches, so the last is filled up with images from the first.
    batches = jnp.resize(order, (batch_count, batch_size))
    state, _ = jax.lax.scan(step, state, batches)
    return state


def _checkpoints(
    model: Model, start: Any, inputs: Any, labels: Any, schedule: Schedule
) -> Iterator[Any]:
    """Yields the parameters at the start, and after each epoch."""
    state = _State(start, optax.adam(schedule.rate).init(start))
    inputs, labels = jax.device_put((inputs, labels))
    yield start
    for number in range(schedule.epochs):
        state = _epoch(model, state, inputs, labels, schedule.rate, number)
        yield state.parameters


def train(model: Model, start: Any, inputs: Any, labels: Any, schedule: Schedule) -> Any:
    """Trains from `start`, and returns the parameters after the schedule's last epoch."""
    for parameters in _checkpoints(model, start, inputs, labels, schedule):
        latest = parameters
    return latest


@functools.partial(jax.jit, static_argnames="model")
def _validate(model: Model, parameters: Any, inputs: Any, labels: Array) -> Array:
    """Returns the `merit` of these parameters on validation inputs."""
    logits, _ = model(parameters, inputs)
    return merit(logits, labels)


def search(
    model: Model, start: Any, training: tuple, validation: tuple, schedules: Sequence[Schedule]
) -> Schedule:
    """Tries each schedule, and returns the rate and epoch of the best checkpoint.

    `training` and `validation` are each a pair (inputs, labels).
    """
    inputs, labels = training
    validation = jax.device_put(validation)
    merits = {}
    for schedule in schedules:
        for epoch, parameters in enumerate(_checkpoints(model, start, inputs, labels, schedule)):
            value = float(_validate(model, parameters, *validation))
            merits[Schedule(schedule.rate, epoch)] = np.nan_to_num(value)  # NaN if it diverged
    return max(merits, key=merits.__getitem__)


def mlp_start(width: int, hidden: int, classes: int) -> dict[str, ArrayLike]:
    """Returns starting parameters for `mlp`, the paper's black box on a frozen encoder.

    Without hidden units it is linear.
    """
    random = np.random.default_rng(0)
    shapes = {"head": (classes, hidden or width)}
    if hidden:
        shapes["hidden"] = (hidden, width)
    parameters: dict[str, ArrayLike] = {}
    for layer, (outputs, inputs) in shapes.items():
        weight = random.uniform(-1, 1, (outputs, inputs)) / inputs**0.5
        parameters[layer] = weight.astype(np.float32)
        parameters[f"{layer}_bias"] = np.zeros(outputs, np.float32)
    return parameters


def mlp_features(parameters: dict[str, Array], embeddings: ArrayLike) -> Array:
    """Returns what the MLP's last layer reads: its hidden units, or else the embeddings."""
    if "hidden" not in parameters:
        return embeddings
    return jax.nn.relu(matmul(embeddings, parameters["hidden"].T) + parameters["hidden_bias"])


def mlp(parameters: dict[str, Array], embeddings: Array) -> tuple[Array, float]:
    """Returns the MLP's logits and a penalty of zero, as a `Model` does."""
    features = mlp_features(parameters, embeddings)
    return matmul(features, parameters["head"].T) + parameters["head_bias"], 0.0
