"""Gets what a fit needs of a tall matrix's singular values without an SVD.

An accelerator is slow at an SVD, and quick at products and at the eigenvectors of a Gram matrix.
That matrix hides singular values below 3e-4 of the largest, so the large ones are divided out
first, and the rest are found from a second.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coe_jax.arrays import inner, matmul

_GRAM_ROUNDING = 1e-6  # of its largest eigenvalue
_POLAR_ROUNDS = 2
# In `row_space`, singular values are divided out down to this share of the largest. A direction
# counts if its squared length is then above `_LEAST_SQUARE`, so from 3e-6 of the largest.
_DIVIDED_OUT, _LEAST_SQUARE = 1e-3, 1e-5
_MOST_SQUARINGS = 6


class SingularFactors(NamedTuple):
    """A tall matrix as `left · diag(values) · right`, with values in ascending order."""

    left: Float[Array, "rows columns"]
    values: Float[Array, " columns"]
    right: Float[Array, "columns columns"]


def _gram_factors(matrix: Array) -> tuple[Array, Array]:
    """Returns a matrix's squared singular values, ascending, and its right vectors as columns."""
    squares, vectors = jnp.linalg.eigh(inner(matrix, matrix), symmetrize_input=False)
    return jnp.maximum(squares, 0), vectors


def singular_factors(matrix: Array, floor: Array) -> SingularFactors:
    """Factors a tall matrix as an SVD does, for a caller that treats values below `floor` alike.

    Their vectors are right as a group, but not one by one.
    """
    squares, vectors = _gram_factors(matrix)
    balanced = matmul(matrix, vectors) * jax.lax.rsqrt(jnp.maximum(squares, floor**2))

    def orthonormalised(_: Array, columns: Array) -> Array:
        """Moves columns of at most unit length to the nearest orthonormal ones."""
        its_squares, its_vectors = _gram_factors(columns)
        scales = jax.lax.rsqrt(jnp.maximum(its_squares, _GRAM_ROUNDING))
        return matmul(columns, matmul(its_vectors * scales, its_vectors.T))

    left = jax.lax.fori_loop(0, _POLAR_ROUNDS, orthonormalised, balanced)
    return SingularFactors(left, jnp.sqrt(squares), vectors.T)


def row_space(matrix: Array) -> Array:
    """Returns orthonormal rows that span the matrix's, then zero rows beyond its rank."""
    squares, vectors = _gram_factors(matrix.T)
    least = jnp.maximum(_DIVIDED_OUT**2 * squares[-1], jnp.finfo(squares.dtype).tiny)
    balanced = inner(matrix, vectors) * jax.lax.rsqrt(jnp.maximum(squares, least))
    squares, vectors = _gram_factors(balanced)
    scales = jnp.where(squares > _LEAST_SQUARE, jax.lax.rsqrt(squares + 1e-30), 0)
    return matmul(balanced, vectors * scales).T[::-1][: min(matrix.shape)]


def is_conditioned_within(matrix: Array, inverse: Array, limit: float) -> Array:
    """Says whether a tall matrix's condition number is certainly below `limit`.

    The Frobenius norm bounds the largest singular value. That of a Gram matrix's square, or of its
    square again, bounds it ever more tightly, so they are squared until the bound settles it.
    """

    def in_doubt(state: tuple[Array, Array, Array]) -> Array:
        _, log_bound, squarings = state
        return (log_bound >= jnp.log(limit)) & (squarings <= _MOST_SQUARINGS)

    def tighten(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        grams, log_bound, squarings = state
        norms = jnp.linalg.norm(grams, axis=(1, 2), keepdims=True)
        scaled = grams / norms
        log_bound += jnp.log(norms).sum() / 2.0 ** (squarings + 1)
        return matmul(scaled, scaled), log_bound, squarings + 1

    norms = jnp.linalg.norm(matrix), jnp.linalg.norm(inverse)
    scaled, scaled_inverse = matrix / norms[0], inverse / norms[1]
    grams = jnp.stack([inner(scaled, scaled), matmul(scaled_inverse, scaled_inverse.T)])
    start = grams, jnp.log(norms[0] * norms[1]), jnp.float32(0)
    return jax.lax.while_loop(in_doubt, tighten, start)[1] < jnp.log(limit)
