"""Puts error bars on concepts' importance, by repeating the fit on resampled images."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from coe_jax.arrays import ArrayLike, as_float, as_key, check_shape
from coe_jax.bottleneck.fitting import resolve_settings
from coe_jax.bottleneck.method import Method
from coe_jax.bottleneck.model import ConceptBottleneck
from coe_jax.bottleneck.moments import Moments, weighted_moments
from coe_jax.bottleneck.outputs import deviation
from coe_jax.bottleneck.program import SolverSettings, project_once
from coe_jax.bottleneck.splits import first_identical
from coe_jax.composing import kernel

_QUANTILES = 0.05, 0.95
_DEVIATIONS = 1.645  # of a normal distribution, at those quantiles
_LEAST_KEPT = 0.1  # keeps the intervals finite where resamples have nothing of the fit


class Bootstrap(NamedTuple):
    """The result of `bootstrap`: each resample's Γ, and 90% intervals of its values and ranks."""

    importance: Float[Array, "resamples classes concepts"]  # Γ of each resample
    low: Float[Array, "classes concepts"]
    high: Float[Array, "classes concepts"]
    best_rank: Int[Array, "classes concepts"]  # from 1, for the class's largest
    worst_rank: Int[Array, "classes concepts"]


@jax.jit
def intervals(
    estimate: Float[Array, "classes concepts"],
    importance: Float[Array, "resamples classes concepts"],
) -> Bootstrap:
    """Returns 90% intervals of each concept's importance and of its rank, from resamples' Γ.

    Noise in W shrinks W⁺, so a fit's weights lie nearer to zero than the population's, and a
    resample's nearer still. Percentiles of the resamples would miss the largest weights. Instead,
    each class's resamples say what share of its weights they keep. They keep some of the fit's own
    noise too, so the fit has lost more: an interval reaches from the estimate to the estimate
    divided twice by that share. Beyond both ends comes the error that chance makes, which is a
    weight's own variance plus its class's mean squared bias.
    """
    mean = importance.mean(axis=0)
    squares = jnp.sum(estimate**2, axis=1, keepdims=True)
    overlap = jnp.sum(mean * estimate, axis=1, keepdims=True)
    kept = jnp.clip(overlap / jnp.where(squares > 0, squares, 1), _LEAST_KEPT, 1)
    squared_bias = jnp.mean((mean - estimate) ** 2, axis=1, keepdims=True)
    margin = _DEVIATIONS * jnp.sqrt(importance.var(axis=0, ddof=1) + squared_bias) / kept
    unshrunk = estimate / kept**2
    low, high = jnp.minimum(estimate, unshrunk) - margin, jnp.maximum(estimate, unshrunk) + margin

    ranks = 1 + jnp.argsort(jnp.argsort(-importance, axis=-1), axis=-1)
    shares = jnp.array(_QUANTILES, jnp.float32)
    best, worst = jnp.quantile(ranks, shares, axis=0, method="nearest").astype(jnp.int32)
    return Bootstrap(importance, low, high, best, worst)


def chosen_settings(cbm: ConceptBottleneck, seed: int = 0) -> tuple[SolverSettings, Method]:
    """Returns the method that `cbm` was fitted by, with its regularisation fixed as it chose."""
    chosen, method = cbm.diagnostics, cbm.method
    if chosen is None or cbm.weight.ndim != 2:
        raise ValueError("Resampling needs one result of fit, for the settings that it chose.")
    if method is None or cbm.steps is None:
        raise ValueError(
            "This fit does not record its method: an earlier release saved it, or its steps were "
            "traced. Fit again, with steps as a plain number."
        )
    values = chosen.penalty, chosen.l1_ratio, chosen.shrinkage
    return resolve_settings(method, cbm.weight.shape[1], *values, cbm.steps, seed), method


@functools.partial(jax.jit, static_argnames="method")
def refitted_importance(
    moments: Moments, head_weight: Array, settings: SolverSettings, method: Method
) -> Float[Array, "classes concepts"]:
    """Fits once on these moments, with settings that are all given, and returns Γ."""
    return deviation(project_once(moments, head_weight, settings, method), method.outputs)


@functools.partial(jax.jit, static_argnames="method")
def _resampled(
    features: Array,
    targets: Array,
    keys: Array,
    head_weight: Array,
    settings: SolverSettings,
    method: Method,
) -> Array:
    """Returns Γ of one fit for each key, with the images weighted by Poisson draws."""
    originals = first_identical(features)

    def refit(key: Array) -> Array:
        weights = jax.random.poisson(key, 1.0, (len(features),))[originals]
        moments = weighted_moments(features, targets, weights.astype(jnp.float32))
        return refitted_importance(moments, head_weight, settings, method)

    return jax.lax.map(refit, keys)


@kernel
def bootstrap(
    cbm: ConceptBottleneck,
    features: ArrayLike,
    targets: ArrayLike,
    *,
    resamples: int = 64,
    seed: int | Array = 0,
) -> Bootstrap:
    """Estimates how far `global_importance` would move with other images of the same kind.

    Each resample counts every image a Poisson number of times, and identical rows alike. All
    are fitted as `cbm` was, with the regularisation that it chose.

    Args:
        cbm: The result of `fit` on these features and targets.
        features: (images, features).
        targets: (images, concepts).
        resamples: How many fits to make. Static under `jit`.
        seed: A number or a `jax.random` key.

    Returns:
        Each resample's `importance`, and for each class and concept the `low` and `high` ends of
        a 90% interval, and its `best_rank` and `worst_rank` within the class.
    """
    settings, method = chosen_settings(cbm)
    if resamples < 2:
        raise ValueError(f"resamples must be at least 2, not {resamples}.")
    features, targets = as_float(features), as_float(targets)
    check_shape("features", features, images=None, features=cbm.weight.shape[1])
    check_shape("targets", targets, images=len(features), concepts=len(cbm.weight))
    keys = jax.random.split(as_key(seed), resamples)
    importance = _resampled(features, targets, keys, cbm.head_weight, settings, method)
    return intervals(cbm.global_importance(), importance)
