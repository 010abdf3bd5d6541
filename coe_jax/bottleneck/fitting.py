"""Fits a bottleneck, from arrays or from moments."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coe_jax.arrays import (
    ArrayLike,
    as_float,
    as_seed,
    check_finite,
    check_shape,
    is_traced,
    is_tracing,
)
from coe_jax.bottleneck import adam
from coe_jax.bottleneck.method import Method
from coe_jax.bottleneck.model import EXACT, ConceptBottleneck, checked_head
from coe_jax.bottleneck.moments import Moments, weighted_moments
from coe_jax.bottleneck.outputs import EXCLUSIVE, check_outputs
from coe_jax.bottleneck.problem import concepts_needed
from coe_jax.bottleneck.program import Solution, SolverInputs, SolverSettings, solve
from coe_jax.bottleneck.sparsity import check_sparse
from coe_jax.bottleneck.splits import held_out_images, held_out_while_tracing
from coe_jax.bottleneck.streaming import row_batches, stream_moments
from coe_jax.composing import host_function, kernel

PRESETS = ("default", "paper")
STEPS = {"whitened": 12, "adam": adam.STEPS}  # by solver
MIN_IMAGES = 10
_SMALL = 250_000  # entries of W


def check_enough_concepts(concepts: int, head_weight: ArrayLike) -> None:
    """Raises if no W with this many rows can keep the logits."""
    if concepts < min(head_weight.shape) and not is_traced(head_weight):
        needed = concepts_needed(head_weight)
        if concepts < needed:
            raise ValueError(
                f"Exact logits need at least {needed} concepts, the rank of the head, but there "
                f"are {concepts}. Add {needed - concepts} more, or explain fewer classes."
            )


def _checked_setting(name: str, value: ArrayLike | None, upper: float) -> ArrayLike:
    """Returns a setting as float32, or `None`. Raises unless it is finite and in [0, `upper`]."""
    if value is None:
        return None
    value = as_float(value)
    if not is_traced(value):
        values = np.asarray(value)
        if not np.all(np.isfinite(values) & (values >= 0) & (values <= upper)):
            raise ValueError(f"{name} must lie in [0, {upper}], not {value}.")
    return value


def resolve_settings(
    method: Method,
    features: int,
    penalty: ArrayLike | None = None,
    l1_ratio: ArrayLike = 0.99,
    shrinkage: ArrayLike | None = None,
    steps: int | None = None,
    seed: int | Array = 0,
) -> SolverSettings:
    """Fills in the settings that the preset and the solver imply, and checks their ranges."""
    check_outputs(method.outputs)
    if method.preset not in PRESETS:
        raise ValueError(f"preset must be one of {PRESETS}, not {method.preset!r}.")
    if method.solver not in STEPS:
        raise ValueError(f"solver must be one of {tuple(STEPS)}, not {method.solver!r}.")
    if method.preset == "paper":
        penalty = 2 / features if penalty is None else penalty
        shrinkage = 0 if shrinkage is None else shrinkage
    has_ridge = shrinkage is None or (not is_traced(shrinkage) and np.any(shrinkage))
    if method.solver == "adam" and (method.scale_free or has_ridge):
        raise ValueError("The adam solver is the paper's: give the paper preset, and no shrinkage.")
    steps = STEPS[method.solver] if steps is None else steps
    if not is_traced(steps) and steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}.")
    return SolverSettings(
        penalty=_checked_setting("penalty", penalty, upper=np.inf),
        l1_ratio=_checked_setting("l1_ratio", l1_ratio, upper=1),
        shrinkage=_checked_setting("shrinkage", shrinkage, upper=np.inf),
        steps=steps,  # type: ignore[arg-type]
        seed=as_seed(seed),
    )


def checked_inputs(
    train: Moments,
    held_out: Moments,
    head_weight: ArrayLike,
    head_bias: ArrayLike | None,
    method: Method,
) -> SolverInputs:
    """Bundles the moments and the head for the solver. Raises unless they can be fitted."""
    concepts, features = train.cross_covariance.shape
    check_shape("held_out", held_out.cross_covariance, concepts=concepts, features=features)
    weight, bias = checked_head(head_weight, head_bias, features)
    check_enough_concepts(concepts, weight)
    if method.solver == "adam" and concepts < features:
        raise ValueError(
            f"The adam solver needs as many concepts as features, {features}, but there are "
            f"{concepts}. The whitened solver does not."
        )
    if method.concepts_per_class is not None:
        check_sparse(method.concepts_per_class, len(weight), concepts)
    if not is_traced(train, held_out):
        for name, moments in (("train", train), ("held_out", held_out)):
            if moments.count < 2:
                raise ValueError(f"{name} needs at least 2 images, but has {moments.count}.")
            check_finite(f"The feature covariance of {name}", moments.feature_covariance)
            check_finite(f"The target variance of {name}", moments.target_variance)
        if not np.asarray(train.target_variance).any():
            raise ValueError("Every concept has the same target on all images: nothing to fit.")
    return SolverInputs(train, held_out, weight, bias)


_solve = jax.jit(solve, static_argnames="method")


@functools.cache
def _small_solver() -> Any:
    """Returns `solve` under a `jit` that optimises little, and so compiles quickly.

    A small fit on a CPU is mostly compilation, and its running time goes to BLAS and LAPACK, not to
    the loops that XLA would optimise. Only an outermost `jit` may have options.
    """
    options = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: None, compiler_options=options)()
    except jax.errors.JaxRuntimeError:  # XLA's options come and go
        return _solve
    return jax.jit(solve, static_argnames="method", compiler_options=options)


def check_exact(model: ConceptBottleneck) -> None:
    """Raises unless every fit reproduces its head. Traced fits pass, and carry their `exact`."""
    if not is_traced(model.residual) and not np.all(np.asarray(model.residual) <= EXACT):
        raise ValueError(
            f"The fit reproduces the head only to {np.max(np.asarray(model.residual)):.1e}, so "
            "logits would change. Raise the penalty, or use the default preset if the features "
            "are badly scaled."
        )


def with_steps(solution: Solution, steps: ArrayLike) -> Solution:
    """Records in a solution's model how many steps it was given, unless those are traced."""
    known = None if is_traced(steps) else int(steps)
    return solution._replace(model=dataclasses.replace(solution.model, steps=known))


@host_function
def solve_checked(inputs: SolverInputs, settings: SolverSettings, method: Method) -> Solution:
    """Runs the compiled solver, and raises unless the fit reproduces the head."""
    small = inputs.train.cross_covariance.size <= _SMALL and jax.default_backend() == "cpu"
    is_brief = small and method.solver == "whitened"
    outermost = not (is_traced(inputs, settings) or is_tracing())
    solution = (_small_solver() if is_brief and outermost else _solve)(inputs, settings, method)
    check_exact(solution.model)
    return with_steps(solution, settings.steps)


@host_function
@kernel
def fit_moments(
    train: Moments,
    held_out: Moments,
    head_weight: ArrayLike,
    head_bias: ArrayLike | None,
    *,
    preset: str = "default",
    penalty: ArrayLike | None = None,
    l1_ratio: ArrayLike = 0.99,
    shrinkage: ArrayLike | None = None,
    steps: int | None = None,
    seed: int | Array = 0,
    concepts_per_class: int | None = None,
    solver: str = "whitened",
    outputs: str = EXCLUSIVE,
) -> ConceptBottleneck:
    """Fits a bottleneck as `fit` does, from the moments of two disjoint image sets of any size.

    `held_out` chooses the regularisation and gives R². The result is fitted on both sets.

    Args:
        train: The moments of most of the images.
        held_out: Those of the others, such as a fifth.
        head_weight: (classes, features), the last layer's A.
        head_bias: (classes,), its b, or `None`.
        preset: "default" or "paper"; see `fit`.
        penalty: λ, in place of the preset's.
        l1_ratio: α of Eq. 4.
        shrinkage: Ridge added to each standardised feature's variance, in place of the preset's.
        steps: Optimiser steps: by default 12, or at most 1,000 for "adam".
        seed: A number or a `jax.random` key, for the solver's start and Algorithm 1.
        concepts_per_class: The most entries in a row of `class_weight`; see `fit`.
        solver: "whitened" or "adam"; see `fit`.
        outputs: "exclusive", "independent" or "values"; see `fit`.

    Returns:
        The bottleneck, with its `diagnostics`.
    """
    method, features = Method(preset, solver, concepts_per_class, outputs), len(train.feature_mean)
    settings = resolve_settings(method, features, penalty, l1_ratio, shrinkage, steps, seed)
    inputs = checked_inputs(train, held_out, head_weight, head_bias, method)
    return solve_checked(inputs, settings, method).model


def _checked_rows(name: str, values: ArrayLike, images: int) -> Any:
    """Returns one value per image as float32. Raises if any is negative or not finite."""
    values = as_float(values)
    check_shape(name, values, images=images)
    check_finite(name, values)
    if not is_traced(values) and np.min(np.asarray(values)) < 0:
        raise ValueError(f"{name} must not be negative.")
    return values


def _split_moments(
    features: Array,
    targets: Array,
    weights: ArrayLike | None,
    held: ArrayLike | None,
    seed: ArrayLike,
) -> tuple[Moments, Moments]:
    """Returns the moments of the training rows and of the `held` rows, by default a fifth."""
    if held is not None:
        held = _checked_rows("held_out", held, len(features)) > 0
    elif is_traced(features, seed):
        held = held_out_while_tracing(features, seed)
    else:
        held = held_out_images(features, int(seed))
    if weights is None and not (is_traced(features, targets, held) or is_tracing()):
        parts = row_batches([np.flatnonzero(~held), np.flatnonzero(held)])
        train, test = (stream_moments((features[r], targets[r]) for r in part) for part in parts)
        return train, test
    ones = np.ones(len(features), np.float32)
    weights = ones if weights is None else _checked_rows("weights", weights, len(features))
    weights = weights * jnp.sum(weights > 0, dtype=jnp.float32) / jnp.sum(weights)
    train, test = (weighted_moments(features, targets, weights * side) for side in (~held, held))
    return train, test


@host_function
@kernel
def fit(
    features: ArrayLike,
    targets: ArrayLike,
    head_weight: ArrayLike,
    head_bias: ArrayLike | None,
    *,
    preset: str = "default",
    penalty: ArrayLike | None = None,
    l1_ratio: ArrayLike = 0.99,
    shrinkage: ArrayLike | None = None,
    steps: int | None = None,
    seed: int | Array = 0,
    concepts_per_class: int | None = None,
    solver: str = "whitened",
    outputs: str = EXCLUSIVE,
    weights: ArrayLike | None = None,
    held_out: ArrayLike | None = None,
) -> ConceptBottleneck:
    """Fits W and h by Eq. 3 and 4, and rewrites the head over the concepts.

    Raises if the result would not reproduce the head. Works under `jit` and `vmap`, where only
    shapes are checked, the result's `exact` says whether it does, and the held-out split keeps
    identical rows together, but not near-copies. The result's methods are differentiable; the fit
    is not.

    Args:
        features: (images, features), the inputs of the classifier's last layer.
        targets: (images, concepts), from `concept_targets`, or annotations such as 0 and 1.
            There must be at least rank(head_weight) concepts.
        head_weight: (classes, features), the last layer's A.
        head_bias: (classes,), its b, or `None`.
        preset: "default" standardises the features, chooses `penalty` and `shrinkage` on a
            held-out fifth of the images, and keeps features that the head ignores out of the
            explanation. "paper" is Eq. 3 as printed, with λ = 2/features.
        penalty: λ, in place of the preset's.
        l1_ratio: α of Eq. 4.
        shrinkage: Ridge added to each standardised feature's variance, in place of the preset's.
        steps: Optimiser steps: by default 12, or at most 1,000 for "adam".
        seed: A number or a `jax.random` key, for the held-out fifth, the solver's start and
            Algorithm 1.
        concepts_per_class: If given, each row of `class_weight` has at most this many entries,
            and the logits are still exact. The concepts pay for it: compare `diagnostics.r2`
            with `dense_r2`. Needs as many concepts as classes. Static under `jit`.
        solver: "whitened" starts from the ridge solution, and needs few steps. "adam" is the
            paper's loop from a random start. It needs the paper preset, and as many concepts as
            features.
        outputs: What the head's rows are. "exclusive" classes are rivals, and each is explained
            beside their mean. "independent" labels, and the "values" of a regression, are each
            explained by themselves.
        weights: (images,), how much each row counts, such as how often a resample draws it.
        held_out: (images,), true for the rows to hold out, in place of a fifth.

    Returns:
        The bottleneck, with the head's logits. Its `diagnostics` hold each concept's held-out R²
        and the settings that were used.
    """
    features, targets = as_float(features), as_float(targets)
    check_shape("features", features, images=None, features=None)
    check_shape("targets", targets, images=len(features), concepts=None)
    if len(features) < MIN_IMAGES:
        raise ValueError(f"A fit needs at least {MIN_IMAGES} images, but got {len(features)}.")
    check_finite("features", features)
    check_finite("targets", targets)
    train, held = _split_moments(features, targets, weights, held_out, as_seed(seed))
    return fit_moments(
        train,
        held,
        head_weight,
        head_bias,
        preset=preset,
        penalty=penalty,
        l1_ratio=l1_ratio,
        shrinkage=shrinkage,
        steps=steps,
        seed=seed,
        concepts_per_class=concepts_per_class,
        solver=solver,
        outputs=outputs,
    )
