"""The compiled loop that minimises Eq. 3 with the penalty of Eq. 4."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from coe_jax.arrays import inner, matmul, noise
from coe_jax.bottleneck.problem import Problem
from coe_jax.bottleneck.rank import guarded_inverse_gram


def elastic_net(inverse: Array, l1_ratio: Array) -> Float[Array, ""]:
    """Eq. 4."""
    return jnp.sum(l1_ratio * jnp.abs(inverse) + (1 - l1_ratio) * inverse**2)


def gradient(
    problem: Problem,
    weight: Array,
    inverse_gram: Array,
    penalty: Array,
    l1_ratio: Array,
    smoothing: float = 0.1,
) -> Float[Array, "concepts rank"]:
    """The objective's gradient, written out so that it reuses the rank check's (VᵀV)⁻¹.

    The kink of |x| is rounded over `smoothing` times a typical entry. Left sharp, it turns
    rounding in the inputs into changes of several percent in the explanation.
    """
    unmix = matmul(problem.inverse_basis, inverse_gram)
    inverse = matmul(weight, unmix.T)  # (W⁺)ᵀ
    sign = inverse * jax.lax.rsqrt(inverse**2 + smoothing**2 * jnp.mean(inverse**2, axis=0))
    pull = penalty * (l1_ratio * sign + 2 * (1 - l1_ratio) * inverse)
    direct = matmul(pull, unmix)
    through_gram = matmul(inverse_gram, inner(weight, direct))
    quadratic = 2 * problem.curvature - through_gram - through_gram.T
    return matmul(weight, quadratic) + direct - 2 * problem.target


def _unit_penalties(problem: Problem) -> tuple[Array, Array]:
    """The expected ‖W⁺‖₁ and ‖W⁺‖², per direction, of a V with random orthonormal columns."""
    concepts, rank = problem.target.shape
    lengths = jnp.linalg.norm(problem.inverse_basis, axis=1)
    return lengths.sum() * (2 * concepts / jnp.pi) ** 0.5 / rank, jnp.sum(lengths**2) / rank


def singular_floor(problem: Problem, penalty: Array, l1_ratio: Array) -> Float[Array, ""]:
    """About where a direction that predicts nothing settles.

    At singular value s it adds s² to the error, and l1/s or l2/s² to the penalty.
    """
    l1, l2 = _unit_penalties(problem)
    return jnp.maximum(
        jnp.cbrt(penalty * l1_ratio * l1 / 2), (penalty * (1 - l1_ratio) * l2) ** 0.25
    )


def penalty_for_floor(problem: Problem, floor: Array, l1_ratio: Array) -> Array:
    """The inverse of `singular_floor`."""
    l1, l2 = _unit_penalties(problem)
    return 1 / jnp.maximum(l1_ratio * l1 / (2 * floor**3), (1 - l1_ratio) * l2 / floor**4)


def descend(
    problem: Problem,
    start: Array,
    optimizer: optax.GradientTransformation,
    penalty: Array,
    l1_ratio: Array,
    steps: Array,
    seed: Array,
) -> tuple[Array, Array, Array]:
    """Takes `steps` steps, checking the rank after each. Returns V, (VᵀV)⁻¹ and the repairs."""

    def step(index: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        weight, _, repairs, optimizer_state = state
        weight, inverse_gram, repaired = guarded_inverse_gram(weight, seed + index)
        slope = gradient(problem, weight, inverse_gram, penalty, l1_ratio)
        update, optimizer_state = optimizer.update(slope, optimizer_state, weight)
        # One more round than `steps`, without a move, checks the last step's result.
        weight = jnp.where(index < steps, weight + update, weight)
        return weight, inverse_gram, repairs + repaired, optimizer_state

    initial = start, jnp.zeros_like(problem.curvature), jnp.int32(0), optimizer.init(start)
    return jax.lax.fori_loop(0, steps + 1, step, initial)[:3]


def minimize(
    problem: Problem, penalty: Array, l1_ratio: Array, steps: Array, seed: Array
) -> tuple[Array, Array, Array]:
    """Starts from the ridge solution with its small singular values lifted, and descends."""
    concepts, rank = problem.target.shape
    floor = jnp.maximum(
        singular_floor(problem, penalty, l1_ratio), 5e-3 * jnp.linalg.norm(problem.target)
    )
    entry = floor / concepts**0.5
    # The jitter, not rounding, decides where directions that predict nothing point.
    jitter = noise(problem.target.shape, seed)
    left, values, right = jnp.linalg.svd(problem.target + 0.03 * entry * jitter, False)
    start = matmul(left * jnp.maximum(values, floor), right)
    optimizer = optax.chain(
        # The slope just after a repair is huge, and would freeze Adam's step sizes.
        optax.clip_by_global_norm(2 * floor * rank**0.5),
        optax.adam(
            lambda count: 0.3 * entry * (1 + jnp.cos(jnp.pi * count / steps)),
            b1=0.7,
            b2=0.9,
            eps=entry,  # so that steps shrink with the slope near the optimum
        ),
    )
    return descend(problem, start, optimizer, penalty, l1_ratio, steps, seed)
