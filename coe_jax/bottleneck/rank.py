"""Keeps the projection invertible (Algorithm 1)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from coe_jax.arrays import ArrayLike, as_float, as_key, check_shape, inner, matmul, noise
from coe_jax.composing import kernel

# Cholesky in float32 is unreliable once the Gram matrix's condition number nears 1/eps.
_MAX_GRAM_CONDITION = 4e6
# Singular values repaired inside the loop land this far below the largest, clear of that limit.
_LOOP_EPSILON = 1e-2


class GuardedWeight(NamedTuple):
    """A matrix V that has passed the rank check, or been repaired."""

    weight: Float[Array, "concepts rank"]  # V
    inverse_gram: Float[Array, "rank rank"]  # (VᵀV)⁻¹
    repairs: Int[Array, ""]  # how often Algorithm 1 ran


class _RankCheck(NamedTuple):
    """A matrix V, its (VᵀV)⁻¹, and whether that inverse can be trusted."""

    weight: Float[Array, "concepts rank"]
    inverse_gram: Float[Array, "rank rank"]
    healthy: Bool[Array, ""]
    repairs: Int[Array, ""]


def rank_tolerance(weight: Array) -> float:
    """Returns the share of the largest singular value up to which one counts as zero in float32."""
    return max(weight.shape) * float(jnp.finfo(jnp.float32).eps)


@kernel
def make_full_rank(
    weight: ArrayLike, key: int | Array, *, epsilon: float = 1e-3, tolerance: float | None = None
) -> Float[Array, "concepts features"]:
    """Replaces vanishing singular values by small random ones (Algorithm 1).

    Args:
        weight: (concepts, features). A full-rank matrix comes back unchanged.
        key: A `jax.random` key, or a number.
        epsilon: New singular values lie between epsilon/2 and epsilon times the largest, and
            at least at twice the tolerance. The paper's draw from zero can leave them vanishing.
        tolerance: Share of the largest singular value up to which one counts as zero. The
            default is that of `numpy.linalg.matrix_rank`.

    Returns:
        (concepts, features), of full rank. The repair is a constant to `jax.grad`: gradients of
        an SVD are NaN at repeated values.

    >>> repaired = make_full_rank([[1, 1], [1, 1]], jax.random.key(0))
    >>> int(jnp.linalg.matrix_rank(repaired))
    2
    """
    weight = as_float(weight)
    check_shape("weight", weight, concepts=None, features=None)
    if tolerance is None:
        tolerance = rank_tolerance(weight)
    draw = jax.random.uniform(as_key(key), (min(weight.shape),), jnp.float32, 0.5, 1)
    return _lift(weight, draw, epsilon, tolerance)


def _lift(weight: Array, draw: Array, epsilon: float, tolerance: float) -> Array:
    """Raises each singular value that is at most `tolerance` times the largest.

    Its new value is its `draw`, times the largest, times max(`epsilon`, 4·`tolerance`).
    """
    left, values, right = jnp.linalg.svd(jax.lax.stop_gradient(weight), full_matrices=False)
    largest = jnp.where(values[0] > 0, values[0], 1)
    lifted = draw * largest * jnp.maximum(epsilon, 4 * tolerance)
    change = jnp.where(values <= tolerance * largest, lifted - values, 0)
    return weight + matmul(left * change, right)


def _check_rank(weight: Array, repairs: int) -> _RankCheck:
    """Inverts VᵀV by Cholesky, and calls V healthy if the condition number is small enough."""
    gram = inner(weight, weight)
    factor = jax.lax.linalg.cholesky(gram, symmetrize_input=False)
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    inverse_gram = jax.scipy.linalg.cho_solve((factor, True), identity)
    condition = jnp.linalg.norm(gram) * jnp.linalg.norm(inverse_gram)
    # A failed factorisation gives NaN, which compares as unhealthy.
    healthy = condition < _MAX_GRAM_CONDITION
    return _RankCheck(weight, inverse_gram, healthy, jnp.int32(repairs))


def guarded_inverse_gram(weight: Array, seed: Array) -> GuardedWeight:
    """Inverts VᵀV, after repairing V, at most once, if it has lost rank.

    The check reuses the Cholesky inverse that the step needs anyway. The repair sits in a
    `while_loop` because `vmap` would turn a `cond` into an SVD at every step.
    """

    def needs_repair(check: _RankCheck) -> Array:
        return ~check.healthy & (check.repairs == 0)

    def repair(check: _RankCheck) -> _RankCheck:
        draw = 0.75 + 0.25 * noise(weight.shape[1:], seed)
        lifted = _lift(check.weight, draw, _LOOP_EPSILON, _LOOP_EPSILON / 4)
        return _check_rank(lifted, repairs=1)

    check = jax.lax.while_loop(needs_repair, repair, _check_rank(weight, repairs=0))
    return GuardedWeight(check.weight, check.inverse_gram, check.repairs)
