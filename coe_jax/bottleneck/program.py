"""Runs a whole fit as one JAX program, from moments that have been checked."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from coe_jax.arrays import inner, matmul
from coe_jax.bottleneck import adam
from coe_jax.bottleneck.decoupling import decouple
from coe_jax.bottleneck.method import Method
from coe_jax.bottleneck.model import ConceptBottleneck, Diagnostics, rewrite_head
from coe_jax.bottleneck.moments import Moments
from coe_jax.bottleneck.problem import feature_units, whiten
from coe_jax.bottleneck.selection import choose_penalty, choose_shrinkage
from coe_jax.bottleneck.solver import elastic_net, minimize
from coe_jax.bottleneck.sparsity import Sparse, sparse_bottleneck, sparsify


class SolverSettings(NamedTuple):
    """The values that may vary without recompiling. `None` asks for the default rule."""

    penalty: Array | None
    l1_ratio: Array
    shrinkage: Array | None
    steps: Array
    seed: Array


class SolverInputs(NamedTuple):
    """The data of one fit: the training and held-out moments, and the head."""

    train: Moments
    held_out: Moments
    head_weight: Array
    head_bias: Array


class _Job(NamedTuple):
    """One run of the solver."""

    fitted_on: Moments
    scored_on: Moments
    steps: Array


class _JobResult(NamedTuple):
    """The result of one job: its projection, and how well that scores."""

    weight: Array  # W
    bias: Array  # h
    r2: Array
    objective: Array
    repairs: Array
    losses: Array | None
    class_weight: Array | None = None  # Ã, where it is chosen and does not follow from W
    dense_r2: Array | None = None


class Solution(NamedTuple):
    """A fitted bottleneck, and the W and h of the fit that scored it on held-out images."""

    model: ConceptBottleneck
    trial_weight: Array  # the W of the fit that has not seen the held-out images
    trial_bias: Array
    losses: Array | None = None  # of the adam solver, as `adam.Trained` has them


def _run_both(
    project: Callable[[_Job], _JobResult], first: _Job, second: _Job
) -> tuple[_JobResult, _JobResult]:
    """Runs two jobs in one loop, so that the solver is compiled once for both."""
    jobs = jax.tree.map(lambda *pair: jnp.stack(pair), first, second)
    results = jax.lax.map(project, jobs)
    of_first = jax.tree.map(operator.itemgetter(0), results)
    of_second = jax.tree.map(operator.itemgetter(1), results)
    return of_first, of_second


class _Dense(NamedTuple):
    """A fit in which every class may use every concept."""

    weight: Array  # W
    class_weight: Array  # Ã, but for rounding
    inverse: Array  # (W⁺)ᵀ, as the penalty sees it
    repairs: Array
    losses: Array | None = None


def _dense(
    moments: Moments, head_weight: Array, units: Array, settings: SolverSettings, method: Method
) -> _Dense:
    """Runs the method's solver, with settings that are all given and no limit per class."""
    penalty, l1_ratio, shrinkage, steps, seed = settings
    assert penalty is not None and shrinkage is not None
    if method.solver == "adam":
        weight, inverse, repairs, losses = adam.train(moments, penalty, l1_ratio, steps, seed)
        return _Dense(weight, matmul(head_weight, inverse), inverse.T, repairs, losses)
    problem = whiten(moments, head_weight, units, shrinkage, method.scale_free)
    reduced, inverse_gram, repairs = minimize(problem, penalty, l1_ratio, steps, seed)
    # With as many classes as directions, the head ignores none.
    if method.scale_free and not method.coupled and len(problem.head) < len(problem.basis):
        reduced = decouple(reduced, problem.head)
        inverse_gram = jnp.linalg.inv(inner(reduced, reduced))
    class_weight = matmul(matmul(problem.head, inverse_gram), reduced.T)
    inverse = matmul(reduced, matmul(problem.inverse_basis, inverse_gram).T)
    return _Dense(matmul(reduced, problem.basis), class_weight, inverse, repairs)


def _sparse(dense_fit: _Dense, head_weight: Array, moments: Moments, method: Method) -> Sparse:
    """Limits a dense fit to `concepts_per_class`, if that binds, and returns its W and Ã."""
    dense = Sparse(dense_fit.weight, dense_fit.class_weight)
    if not method.binds(moments):
        return dense
    return sparsify(
        dense, head_weight, moments, int(method.concepts_per_class or 0), method.outputs
    )


def _sequential_on_cpu(fit: Callable) -> Callable:
    """Wraps `fit` so that, under `vmap` on a CPU, the fits run one after another.

    One fit fills a CPU, and batched factorisations that run at the same time can wait for ever for
    each other's threads.
    """
    return jax.custom_batching.sequential_vmap(fit) if jax.default_backend() == "cpu" else fit


def _without_gradient(fit: Callable) -> Callable:
    """Wraps `fit` so that a gradient through it raises an error that says what to do."""

    def refuse(*_: object) -> NoReturn:
        raise ValueError(
            "A fit cannot be differentiated. Give it jax.lax.stop_gradient of the features, "
            "targets and head. Its result's methods are differentiable, and so is from_projection."
        )

    guarded = jax.custom_vjp(fit)
    guarded.defvjp(lambda *arguments: (fit(*arguments), None), refuse)
    return guarded


def project_once(
    moments: Moments, head_weight: Array, settings: SolverSettings, method: Method
) -> Array:
    """Fits once, with settings that are all given, and returns only Ã."""

    def project(moments: Moments, head_weight: Array, settings: SolverSettings) -> Array:
        dense_fit = _dense(
            moments, head_weight, feature_units(moments, head_weight), settings, method
        )
        return _sparse(dense_fit, head_weight, moments, method).class_weight

    return _without_gradient(_sequential_on_cpu(project))(moments, head_weight, settings)


def solve(inputs: SolverInputs, settings: SolverSettings, method: Method) -> Solution:
    """Runs a whole fit, without checking it. Under `vmap` on a CPU, the fits take turns."""
    program = _sequential_on_cpu(functools.partial(_solve, method=method))
    return _without_gradient(program)(inputs, settings)


def _solve(inputs: SolverInputs, settings: SolverSettings, method: Method) -> Solution:
    """Chooses any open settings, scores a fit on the held-out images, and then fits on all."""
    train, held_out, head_weight, head_bias = inputs
    penalty, l1_ratio, shrinkage, steps, seed = settings
    whole = train.merge(held_out)
    units = feature_units(whole, head_weight)
    if shrinkage is None:
        shrinkage = choose_shrinkage(train, held_out, units)
    if penalty is None:
        trial = whiten(train, head_weight, units, shrinkage, method.scale_free)
        penalty = choose_penalty(trial, held_out, l1_ratio)

    def centred(weight: Array, job: _Job) -> tuple[Array, Array]:
        """Returns the h that goes with this W, and each concept's squared error."""
        bias = job.fitted_on.target_mean - matmul(weight, job.fitted_on.feature_mean)
        return bias, job.scored_on.squared_error(weight, bias)

    def project(job: _Job) -> _JobResult:
        """Fits on one of the job's sets of moments, and scores the fit on the other."""
        chosen = SolverSettings(penalty, l1_ratio, shrinkage, job.steps, seed)
        dense_fit = _dense(job.fitted_on, head_weight, units, chosen, method)
        bias, errors = centred(dense_fit.weight, job)
        objective = errors.sum() + penalty * elastic_net(dense_fit.inverse, l1_ratio)
        r2 = job.scored_on.r2(errors)
        dense = _JobResult(
            dense_fit.weight, bias, r2, objective, dense_fit.repairs, dense_fit.losses
        )
        if not method.binds(whole):
            return dense._replace(dense_r2=dense.r2 if method.concepts_per_class else None)
        weight, class_weight = _sparse(dense_fit, head_weight, job.fitted_on, method)
        bias, errors = centred(weight, job)
        return dense._replace(
            weight=weight,
            bias=bias,
            r2=job.scored_on.r2(errors),
            class_weight=class_weight,
            dense_r2=r2,
        )

    # One fit scores the concepts on images that it has not seen; the one returned sees all. The
    # first can be short, unless it starts at random.
    scoring_steps = steps if method.solver == "adam" else (steps + 2) // 3
    scoring_job = _Job(fitted_on=train, scored_on=held_out, steps=scoring_steps)
    final_job = _Job(fitted_on=whole, scored_on=whole, steps=steps)
    scoring, final = _run_both(project, scoring_job, final_job)
    if final.class_weight is None:
        is_tall = len(final.weight) >= len(units)  # and then both solvers keep its rank full
        model = rewrite_head(final.weight, final.bias, head_weight, head_bias, units, is_tall)
    else:
        sparse = Sparse(final.weight, final.class_weight)
        model = sparse_bottleneck(sparse, final.bias, head_weight, head_bias)
    diagnostics = Diagnostics(
        r2=scoring.r2,
        objective=final.objective,
        penalty=penalty,
        l1_ratio=l1_ratio,
        shrinkage=shrinkage,
        repairs=final.repairs,
    )
    model = dataclasses.replace(
        model,
        diagnostics=diagnostics,
        dense_r2=scoring.dense_r2,
        outputs=method.outputs,
        method=method,
    )
    return Solution(model, scoring.weight, scoring.bias, final.losses)
