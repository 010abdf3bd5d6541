"""Keeping the projection invertible (Algorithm 1)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coe_jax.arrays import ArrayLike, as_float, check_shape, inner, matmul, noise

# Cholesky in float32 is unreliable once the Gram matrix's condition number nears 1/eps.
_MAX_GRAM_CONDITION = 4e6
# Singular values repaired inside the loop land this far below the largest, clear of that limit.
_LOOP_EPSILON = 1e-2


def make_full_rank(
    weight: ArrayLike, key: Array, *, epsilon: float = 1e-3, tolerance: float | None = None
) -> Float[Array, "concepts features"]:
    """Algorithm 1: replaces vanishing singular values by small random ones.

    Args:
        weight: (concepts, features). A full-rank matrix comes back unchanged.
        key: A `jax.random` key.
        epsilon: New singular values lie between epsilon/2 and epsilon times the largest, and
            at least at twice the tolerance. The paper's draw from zero can leave them vanishing.
        tolerance: Share of the largest singular value up to which one counts as zero. The
            default is that of `numpy.linalg.matrix_rank`.

    The repair is a constant to `jax.grad`: gradients of an SVD are NaN at repeated values.
    """
    weight = as_float(weight)
    check_shape("weight", weight, concepts=None, features=None)
    if tolerance is None:
        tolerance = max(weight.shape) * float(jnp.finfo(jnp.float32).eps)
    draw = jax.random.uniform(key, (min(weight.shape),), jnp.float32, 0.5, 1)
    return _lift(weight, draw, epsilon, tolerance)


def _lift(weight: Array, draw: Array, epsilon: float, tolerance: float) -> Array:
    left, values, right = jnp.linalg.svd(jax.lax.stop_gradient(weight), full_matrices=False)
    largest = jnp.where(values[0] > 0, values[0], 1)
    lifted = draw * largest * jnp.maximum(epsilon, 4 * tolerance)
    change = jnp.where(values <= tolerance * largest, lifted - values, 0)
    return weight + matmul(left * change, right)


def guarded_inverse_gram(weight: Array, seed: Array) -> tuple[Array, Array, Array]:
    """Returns W, repaired if it had lost rank, (WᵀW)⁻¹, and the number of repairs (0 or 1).

    The check reuses the Cholesky inverse that the step needs anyway. The repair sits in a
    `while_loop` because `vmap` would turn a `cond` into an SVD at every step.
    """

    def invert(matrix: Array) -> tuple[Array, Array]:
        gram = inner(matrix, matrix)
        factor = jax.lax.linalg.cholesky(gram, symmetrize_input=False)
        inverse = jax.scipy.linalg.cho_solve((factor, True), jnp.eye(len(gram), dtype=gram.dtype))
        # A failed factorisation gives NaN, which compares as unhealthy.
        return inverse, jnp.linalg.norm(gram) * jnp.linalg.norm(inverse) < _MAX_GRAM_CONDITION

    def repair(state: tuple) -> tuple:
        draw = 0.75 + 0.25 * noise(weight.shape[1:], seed)
        matrix = _lift(state[0], draw, _LOOP_EPSILON, _LOOP_EPSILON / 4)
        return matrix, *invert(matrix), jnp.int32(1)

    weight, inverse, _, repairs = jax.lax.while_loop(
        lambda state: ~state[2] & (state[3] == 0), repair, (weight, *invert(weight), jnp.int32(0))
    )
    return weight, inverse, repairs
