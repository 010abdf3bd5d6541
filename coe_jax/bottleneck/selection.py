"""Chooses the default fit's regularisation, from held-out concept error alone.

The fit that predicts concepts best has an ill-conditioned W, and A·W⁺ then weighs concepts
by how they cancel each other's noise rather than by what they mean. So the rule is: regularise
as hard as possible while concepts are still predicted nearly as well. The shrinkage gives up
1% of the best held-out R², and the penalty about 4% of what is left. docs/results.md says how
those two shares were chosen.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coe_jax.arrays import inner, matmul
from coe_jax.bottleneck.moments import Moments
from coe_jax.bottleneck.problem import Problem, covariances_in_units
from coe_jax.bottleneck.solver import penalty_for_floor
from coe_jax.bottleneck.spectra import singular_factors

_SHRINKAGE_BUDGET = 0.01
_PENALTY_BUDGET = 0.03  # at the warm start
_SHRINKAGES = np.logspace(-3, 2, 31, dtype=np.float32)
# Penalties are tried by the variance that their floor on V would inject, as a share of the
# targets' variance. That scale means the same for every number of concepts and features.
_INJECTED_SHARES = np.array([0.02, 0.06, 0.15, 0.35, 0.8], dtype=np.float32)


def strongest_within_budget(strengths: Array, scores: Array, budget: float) -> Array:
    """Finds the largest strength whose score is within the share `budget` of the best score.

    The strengths ascend, and the result is interpolated between them in log strength.
    """
    threshold = scores.max() - budget * jnp.abs(scores.max())
    last = jnp.max(jnp.where(scores >= threshold, jnp.arange(len(scores)), 0))
    following = jnp.minimum(last + 1, len(scores) - 1)
    drop = scores[last] - scores[following]
    share = (scores[last] - threshold) / jnp.where(drop > 0, drop, jnp.inf)
    return strengths[last] * (strengths[following] / strengths[last]) ** share


def choose_shrinkage(train: Moments, held_out: Moments, units: Array) -> Array:
    """Chooses the strongest shrinkage that keeps the held-out R² within its budget.

    It scores plain ridge regression at every shrinkage from one eigendecomposition.
    """
    covariance, cross = covariances_in_units(train, units)
    values, vectors = jnp.linalg.eigh(covariance)
    held_covariance, held_cross = covariances_in_units(held_out, units)
    cross, held_cross = matmul(cross, vectors), matmul(held_cross, vectors)
    coupling = inner(cross, cross) * inner(vectors, matmul(held_covariance, vectors))
    gains = 1 / (jnp.maximum(values, 0) + _SHRINKAGES[:, None])
    explained = gains * (2 * jnp.sum(cross * held_cross, axis=0) - matmul(gains, coupling))
    return strongest_within_budget(
        jnp.asarray(_SHRINKAGES), explained.sum(axis=1), _SHRINKAGE_BUDGET
    )


def choose_penalty(problem: Problem, held_out: Moments, l1_ratio: Array) -> Array:
    """Chooses the strongest penalty that keeps the held-out R² within its budget.

    It scores the solver's warm start at every penalty from one factorisation.

    A penalty lifts V's small singular values to a floor. The steps that follow cost about a third
    as much R² again, whatever the problem, so they need not be taken to compare penalties.
    """
    variance = held_out.target_variance.sum()
    floors = jnp.sqrt(_INJECTED_SHARES * jnp.maximum(variance, 1e-12) / len(problem.basis))
    left, values, right = singular_factors(problem.target, floors[0])
    directions = matmul(right, problem.basis)
    agreement = jnp.sum(inner(left, held_out.cross_covariance) * directions, axis=1)
    spread = jnp.sum(matmul(directions, held_out.feature_covariance) * directions, axis=1)
    lifted = jnp.maximum(values, floors[:, None])
    explained = jnp.sum(lifted * (2 * agreement - lifted * spread), axis=1)
    penalties = penalty_for_floor(problem, floors, l1_ratio)
    return strongest_within_budget(penalties, explained, _PENALTY_BUDGET)


@jax.jit
def ridge_r2(train: Moments, held_out: Moments) -> Array:
    """Returns each concept's held-out R² under plain ridge regression.

    That shows whether the concept can be read from the features at all.
    """
    spread = jnp.sqrt(jnp.maximum(jnp.diag(train.feature_covariance), 0))
    units = jnp.maximum(spread, 0.1 * spread.mean() + 1e-30)
    covariance, cross = covariances_in_units(train, units)
    covariance += choose_shrinkage(train, held_out, units) * jnp.eye(len(units))
    weight = jax.scipy.linalg.solve(covariance, cross.T, assume_a="pos").T / units
    bias = train.target_mean - matmul(weight, train.feature_mean)
    return held_out.r2(held_out.squared_error(weight, bias))
