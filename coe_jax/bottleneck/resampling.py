"""Puts error bars on concepts' importance, by repeating the fit on resampled images."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from coe_jax.arrays import ArrayLike, as_float, as_key, check_shape
from coe_jax.bottleneck.fitting import resolve_settings
from coe_jax.bottleneck.model import ConceptBottleneck, deviation
from coe_jax.bottleneck.moments import Moments, weighted_moments
from coe_jax.bottleneck.program import Method, SolverSettings, project_once
from coe_jax.bottleneck.splits import first_identical
from coe_jax.composing import kernel

_QUANTILES = 0.05, 0.95


class Bootstrap(NamedTuple):
    """The result of `bootstrap`: each resample's Γ, and 90% intervals of its values and ranks."""

    importance: Float[Array, "resamples classes concepts"]  # Γ of each resample
    low: Float[Array, "classes concepts"]
    high: Float[Array, "classes concepts"]
    best_rank: Int[Array, "classes concepts"]  # from 1, for the class's largest
    worst_rank: Int[Array, "classes concepts"]


@jax.jit
def intervals(importance: Float[Array, "resamples classes concepts"]) -> Bootstrap:
    """Returns the 90% intervals, over resamples, of each concept's importance and of its rank."""
    ranks = 1 + jnp.argsort(jnp.argsort(-importance, axis=-1), axis=-1)
    shares = jnp.array(_QUANTILES, jnp.float32)
    low, high = jnp.quantile(importance, shares, axis=0)
    best, worst = jnp.quantile(ranks, shares, axis=0, method="nearest").astype(jnp.int32)
    return Bootstrap(importance, low, high, best, worst)


def chosen_settings(
    cbm: ConceptBottleneck, method: Method, steps: int | None, seed: int = 0
) -> SolverSettings:
    """Returns solver settings that fix the regularisation at what `cbm` chose."""
    chosen = cbm.diagnostics
    if chosen is None or cbm.weight.ndim != 2:
        raise ValueError("Resampling needs one result of fit, for the settings that it chose.")
    values = chosen.penalty, chosen.l1_ratio, chosen.shrinkage
    return resolve_settings(method, cbm.weight.shape[1], *values, steps, seed)


@functools.partial(jax.jit, static_argnames="method")
def refitted_importance(
    moments: Moments, head_weight: Array, settings: SolverSettings, method: Method
) -> Float[Array, "classes concepts"]:
    """Fits once on these moments, with settings that are all given, and returns Γ."""
    return deviation(project_once(moments, head_weight, settings, method))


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
    preset: str = "default",
    steps: int | None = None,
    concepts_per_class: int | None = None,
    solver: str = "whitened",
) -> Bootstrap:
    """Estimates how far `global_importance` would move with other images of the same kind.

    Each resample counts every image a Poisson number of times, and identical rows alike. All
    keep the regularisation that `cbm` chose.

    Args:
        cbm: The result of `fit` on these features and targets.
        features: (images, features).
        targets: (images, concepts).
        resamples: How many fits to make. Static under `jit`.
        seed: A number or a `jax.random` key.
        preset: As it was given to `fit`, and so are `steps`, `concepts_per_class` and `solver`.

    Returns:
        Each resample's `importance`, and for each class and concept the `low` and `high` ends of
        a 90% interval, and its `best_rank` and `worst_rank` within the class.
    """
    method = Method(preset, solver, concepts_per_class)
    settings = chosen_settings(cbm, method, steps)
    if resamples < 2:
        raise ValueError(f"resamples must be at least 2, not {resamples}.")
    features, targets = as_float(features), as_float(targets)
    check_shape("features", features, images=None, features=cbm.weight.shape[1])
    check_shape("targets", targets, images=len(features), concepts=len(cbm.weight))
    keys = jax.random.split(as_key(seed), resamples)
    return intervals(_resampled(features, targets, keys, cbm.head_weight, settings, method))
