"""States Eq. 3 in whitened coordinates, and in a subspace if concepts are fewer than features."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from coe_jax.arrays import ArrayLike, inner, matmul, noise
from coe_jax.bottleneck.moments import Moments
from coe_jax.bottleneck.spectra import row_space

# Singular values below this share of the largest are float32 rounding.
RANK_TOLERANCE = 1e-6
# Whitening needs some ridge even where the objective has none.
_MIN_WHITENING_RIDGE = 3e-3


class Problem(NamedTuple):
    """Eq. 3 in the solver's coordinates.

    The task is to minimise tr(V·H·Vᵀ) − 2·tr(V·Tᵀ) + λ·R(P·V⁺) over V; then W = V·B and W⁺ = P·V⁺.
    """

    target: Float[Array, "concepts rank"]  # T
    curvature: Float[Array, "rank rank"]  # H, close to the identity
    basis: Float[Array, "rank features"]  # B
    inverse_basis: Float[Array, "features rank"]  # P
    head: Float[Array, "classes rank"]  # times B, this is A


def concepts_needed(head_weight: ArrayLike) -> int:
    """Returns rank(A), the fewest concepts that can carry the logits. It runs on the host."""
    head = np.asarray(head_weight, dtype=np.float64)
    lengths = np.linalg.norm(head, axis=0)
    values = np.linalg.svd(head / np.where(lengths > 0, lengths, 1), compute_uv=False)
    return int(np.sum(values > RANK_TOLERANCE * values[0]))


def feature_units(moments: Moments, head_weight: Array) -> Float[Array, " features"]:
    """Returns each feature's standard deviation, with a floor for dead and nearly dead ones.

    A feature is floored only if it is small beside the others and also barely moves the
    logits. One that is merely stored in a small unit has large head weights, and keeps its own.
    """
    spread = jnp.sqrt(jnp.maximum(jnp.diag(moments.feature_covariance), 0))
    leverage = jnp.linalg.norm(head_weight, axis=0)
    by_effect = jnp.mean(spread * leverage) / jnp.where(leverage > 0, leverage, 1)
    floor = 0.1 * jnp.where(leverage > 0, jnp.minimum(by_effect, spread.mean()), spread.mean())
    units = jnp.maximum(spread, floor)
    return jnp.where(units > 0, units, 1)


def covariances_in_units(moments: Moments, units: Array) -> tuple[Array, Array]:
    """Returns the feature and cross covariances, with features measured in `units`."""
    return moments.feature_covariance / units / units[:, None], moments.cross_covariance / units


def _subspace(target: Array, head: Array, rank: int) -> Float[Array, "rank features"]:
    """Returns `rank` orthonormal rows that span the head's, and what best predicts the concepts."""
    rows = row_space(head)[:rank]
    outside = target - matmul(matmul(target, rows.T), rows)
    gram = inner(outside, outside)
    gram /= jnp.linalg.norm(gram) + 1e-6 * jnp.sum(target**2) + 1e-30
    # That Gram matrix has eigenvalues up to 1, so the head's rows, at 2, always come first.
    _, ascending = jnp.linalg.eigh(gram + 2 * inner(rows, rows))
    vectors = ascending[:, -rank:]
    # Rounding decides eigh's basis within the subspace, and Adam depends on the basis: fix one.
    anchor = noise(vectors.shape, 0)
    rotation, triangle = jnp.linalg.qr(inner(vectors, anchor))
    return matmul(vectors, rotation * jnp.sign(jnp.diag(triangle))).T


def _spanning(basis: Array, head: Array) -> Array:
    """Nudges `basis` until its rows span the head's; whitening amplified the rounding there."""
    mixture = matmul(head, jnp.linalg.pinv(basis, rtol=RANK_TOLERANCE))
    residual = head - matmul(mixture, basis)
    return basis + matmul(jnp.linalg.pinv(mixture, rtol=100 * RANK_TOLERANCE), residual)


def whiten(
    moments: Moments, head_weight: Array, units: Array, shrinkage: Array, scale_free: bool
) -> Problem:
    """States Eq. 3, with `shrinkage` added to the standardised features' variances.

    With `scale_free`, the penalty sees W⁺ in standardised units rather than the features' own.
    """
    covariance, cross = covariances_in_units(moments, units)
    concepts, features = cross.shape
    identity = jnp.eye(features, dtype=cross.dtype)
    ridge = jnp.maximum(shrinkage, _MIN_WHITENING_RIDGE)
    factor = jax.lax.linalg.cholesky(covariance + ridge * identity, symmetrize_input=False)
    basis = jax.scipy.linalg.solve_triangular(factor, identity, lower=True)
    penalty_units = jnp.ones_like(units) if scale_free else units
    if concepts < features:
        whitened_target = matmul(cross, basis.T)
        whitened_head = matmul(head_weight * units, factor)
        rows = _subspace(whitened_target, whitened_head, concepts)
        basis = _spanning(matmul(rows, basis), head_weight * units)
        inverse_basis = jnp.linalg.pinv(basis / penalty_units, rtol=RANK_TOLERANCE)
    else:
        inverse_basis = penalty_units[:, None] * factor
    # The objective has only `shrinkage`, so the rest of the whitening's ridge comes back out.
    curvature = jnp.eye(len(basis), dtype=basis.dtype)
    curvature -= (ridge - shrinkage) * matmul(basis, basis.T)
    head = matmul(head_weight * (units / penalty_units), inverse_basis)
    return Problem(matmul(cross, basis.T), curvature, basis / units, inverse_basis, head)
