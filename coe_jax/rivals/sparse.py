"""Fits a multinomial logistic head with an elastic-net penalty."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coe_jax.arrays import inner, matmul


class SparseHead(NamedTuple):
    """The weight and bias of a linear layer that gives logits."""

    weight: Float[Array, "classes concepts"]
    bias: Float[Array, " classes"]


class _Fista(NamedTuple):
    """The last two iterates, with the bias as their last column, and their logits."""

    current: Array
    previous: Array
    logits: Array
    previous_logits: Array
    age: Array  # steps since the momentum was last reset
    rate: Array


def zeroing_strength(scores: Array, onehot: Array) -> Array:
    """Returns the smallest ℓ1 strength at which every weight is zero."""
    return jnp.abs(inner(onehot, scores - scores.mean(axis=0))).max() / len(scores)


@jax.jit
def sparse_head(
    scores: Array,
    onehot: Array,
    strength: Array,
    start: Array,
    l1_ratio: float = 0.99,
    steps: int = 150,
) -> SparseHead:
    """Minimises mean cross-entropy + strength·(α‖W‖₁ + (1−α)/2·‖W‖²) by FISTA, from W = `start`.

    The step size backtracks: once classes separate, the loss is far flatter than its bound.
    """
    mean = scores.mean(axis=0)
    # One scale for all concepts leaves the problem the same, and suits the bias's step too.
    scale = jnp.sqrt(jnp.mean((scores - mean) ** 2)) + 1e-30
    design = jnp.concatenate([(scores - mean) / scale, jnp.ones((len(scores), 1))], axis=1)
    penalised = jnp.arange(design.shape[1]) < scores.shape[1]
    l1 = penalised * strength * l1_ratio / scale
    l2 = penalised * strength * (1 - l1_ratio) / scale**2

    def loss(logits: Array) -> Array:
        return -jnp.sum(onehot * jax.nn.log_softmax(logits)) / len(logits)

    def step(_: Array, state: _Fista) -> _Fista:
        rate = state.rate
        momentum = state.age / (state.age + 3)
        ahead = state.current + momentum * (state.current - state.previous)
        ahead_logits = state.logits + momentum * (state.logits - state.previous_logits)
        value, pull = jax.value_and_grad(loss)(ahead_logits)
        slope = inner(pull, design)
        moved = ahead - rate * slope
        new = jnp.sign(moved) * jnp.maximum(jnp.abs(moved) - rate * l1, 0) / (1 + rate * l2)
        new_logits = matmul(design, new.T)
        change = new - ahead
        bound = value + jnp.sum(slope * change) + jnp.sum(change**2) / (2 * rate)
        uphill = jnp.sum(change * (new - state.current)) < 0
        accepted = _Fista(
            current=new,
            previous=state.current,
            logits=new_logits,
            previous_logits=state.logits,
            age=jnp.where(uphill, 0, state.age + 1),
            rate=rate * 1.1,
        )
        rejected = state._replace(rate=rate / 2)
        within_bound = loss(new_logits) <= bound + 1e-6 * value
        return jax.tree.map(functools.partial(jnp.where, within_bound), accepted, rejected)

    initial = jnp.concatenate([start * scale, jnp.zeros((len(start), 1))], axis=1)
    logits = matmul(design, initial.T)
    state = _Fista(initial, initial, logits, logits, age=jnp.float32(0), rate=jnp.float32(1))
    solution = jax.lax.fori_loop(0, steps, step, state).current
    weight = solution[:, :-1] / scale
    return SparseHead(weight, solution[:, -1] - matmul(weight, mean))


def effective_concepts(weight: Array) -> Array:
    """Returns the number of effective concepts (NEC): weights above 1e-5, per class."""
    return jnp.sum(jnp.abs(weight) > 1e-5) / len(weight)


def prune(weight: Array, per_class: int) -> Array:
    """Keeps the largest weights, so that NEC is at most `per_class`."""
    sizes = jnp.sort(jnp.abs(weight).ravel(), descending=True)
    count = min(per_class * len(weight), weight.size)
    smallest_kept = sizes[count - 1]
    return jnp.where(jnp.abs(weight) >= smallest_kept, weight, 0)
