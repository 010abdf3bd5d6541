"""A multinomial logistic head with an elastic-net penalty."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coe_jax.arrays import inner, matmul

Head = tuple[Float[Array, "classes concepts"], Float[Array, " classes"]]


def zeroing_strength(scores: Array, onehot: Array) -> Array:
    """The ℓ1 strength at which every weight is zero."""
    return jnp.abs(inner(onehot, scores - scores.mean(axis=0))).max() / len(scores)


@jax.jit
def sparse_head(
    scores: Array,
    onehot: Array,
    strength: Array,
    start: Array,
    l1_ratio: float = 0.99,
    steps: int = 150,
) -> Head:
    """Minimises mean cross-entropy + strength·(α‖W‖₁ + (1−α)/2·‖W‖²) by FISTA, from W = `start`.

    The step size backtracks: once classes separate, the loss is far flatter than its bound.
    """
    mean = scores.mean(axis=0)
    # One scale for all concepts leaves the problem the same, and suits the bias's step too.
    scale = jnp.sqrt(jnp.mean((scores - mean) ** 2)) + 1e-30
    design = jnp.concatenate([(scores - mean) / scale, jnp.ones((len(scores), 1))], axis=1)
    penalised = jnp.arange(design.shape[1]) < scores.shape[1]
    l1, l2 = (
        penalised * strength * l1_ratio / scale,
        penalised * strength * (1 - l1_ratio) / scale**2,
    )

    def loss(logits: Array) -> Array:
        return -jnp.sum(onehot * jax.nn.log_softmax(logits)) / len(logits)

    def step(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        current, previous, logits, previous_logits, age, rate = state
        momentum = age / (age + 3)
        ahead = current + momentum * (current - previous)
        ahead_logits = logits + momentum * (logits - previous_logits)
        value, pull = jax.value_and_grad(loss)(ahead_logits)
        slope = inner(pull, design)
        moved = ahead - rate * slope
        new = jnp.sign(moved) * jnp.maximum(jnp.abs(moved) - rate * l1, 0) / (1 + rate * l2)
        new_logits, change = matmul(design, new.T), new - ahead
        bound = value + jnp.sum(slope * change) + jnp.sum(change**2) / (2 * rate)
        uphill = jnp.sum(change * (new - current)) < 0
        accepted = new, current, new_logits, logits, jnp.where(uphill, 0, age + 1), rate * 1.1
        rejected = *state[:5], rate / 2
        fits = loss(new_logits) <= bound + 1e-6 * value
        return jax.tree.map(lambda a, b: jnp.where(fits, a, b), accepted, rejected)

    initial = jnp.concatenate([start * scale, jnp.zeros((len(start), 1))], axis=1)
    logits = matmul(design, initial.T)
    state = initial, initial, logits, logits, jnp.float32(0), jnp.float32(1)
    solution = jax.lax.fori_loop(0, steps, step, state)[0]
    weight = solution[:, :-1] / scale
    return weight, solution[:, -1] - matmul(weight, mean)


def effective_concepts(weight: Array) -> Array:
    """NEC: the mean number of weights above 1e-5 per class."""
    return jnp.sum(jnp.abs(weight) > 1e-5) / len(weight)


def prune(weight: Array, per_class: int) -> Array:
    """Keeps the largest weights, so that NEC is at most `per_class`."""
    sizes = jnp.sort(jnp.abs(weight).ravel(), descending=True)
    return jnp.where(
        jnp.abs(weight) >= sizes[min(per_class * len(weight), weight.size) - 1], weight, 0
    )
