"""Runs many fits from one compilation."""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from coe_jax.arrays import ArrayLike
from coe_jax.bottleneck.fitting import check_exact, checked_inputs, resolve_settings, with_steps
from coe_jax.bottleneck.method import Method
from coe_jax.bottleneck.model import ConceptBottleneck
from coe_jax.bottleneck.moments import Moments
from coe_jax.bottleneck.outputs import EXCLUSIVE
from coe_jax.bottleneck.program import Solution, SolverInputs, SolverSettings, solve
from coe_jax.composing import host_function


def _side_by_side() -> int | None:
    """Returns how many fits to run at once on a device, or `None` for one at a time.

    One fit fills a CPU, and leaves most of an accelerator idle.
    """
    return None if jax.default_backend() == "cpu" else 16


@functools.partial(jax.jit, static_argnames=("method", "mesh"))
def _solve_all(
    fits: tuple[Array, SolverSettings], stacked: SolverInputs, method: Method, mesh: Mesh | None
) -> Solution:
    """Solves all fits in one program, divided among the devices of any `mesh`.

    Each fit is the position of its inputs among those `stacked`, and its settings.
    """

    def solve_each(fits: tuple[Array, SolverSettings], stacked: SolverInputs) -> Solution:
        def solve_one(fit: tuple[Array, SolverSettings]) -> Solution:
            # Fits side by side then share one copy, if there is only one.
            position = fit[0] if len(stacked.head_weight) > 1 else 0
            return solve(jax.tree.map(operator.itemgetter(position), stacked), fit[1], method)

        return jax.lax.map(solve_one, fits, batch_size=_side_by_side())

    if mesh is None:
        return solve_each(fits, stacked)
    split, replicated = PartitionSpec("devices"), PartitionSpec()
    solve_sharded = jax.shard_map(
        solve_each, mesh=mesh, in_specs=(split, replicated), out_specs=split, check_vma=False
    )
    return solve_sharded(fits, stacked)


def _stacked(trees: Sequence) -> object:
    """Stacks pytrees of one structure on a new leading axis, on the host."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@host_function
def solve_many(
    fits: Sequence[tuple[SolverInputs, SolverSettings]], method: Method, mesh: Mesh | None = None
) -> list[Solution]:
    """Solves fits of one shape as one program. The results are on the host, and may be inexact."""
    local_mesh = None if mesh is None else Mesh(np.array(mesh.local_devices), "devices")
    devices = 1 if local_mesh is None else local_mesh.size
    distinct = {id(inputs): inputs for inputs, _ in fits}
    placed = [(np.int32([*distinct].index(id(inputs))), settings) for inputs, settings in fits]
    # Devices need equally many fits, so the first is repeated to fill up.
    placed += placed[:1] * (-len(fits) % devices)
    arguments = _stacked(placed), _stacked([*distinct.values()])
    solved = jax.device_get(_solve_all(*arguments, method, local_mesh))
    return [
        with_steps(jax.tree.map(operator.itemgetter(index), solved), settings.steps)
        for index, (_, settings) in enumerate(fits)
    ]


@host_function
def sweep(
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
    mesh: Mesh | None = None,
) -> list[ConceptBottleneck]:
    """Runs `fit_moments` for each setting that `penalty`, `l1_ratio` and `shrinkage` broadcast to.

    Args:
        train: The moments of most of the images.
        held_out: Those of the others, such as a fifth.
        head_weight: (classes, features), the last layer's A.
        head_bias: (classes,), its b, or `None`.
        preset: "default" or "paper"; see `fit`.
        penalty: Values of λ, of any shape, in place of the preset's.
        l1_ratio: Values of α, of any shape.
        shrinkage: Values of the ridge, of any shape, in place of the preset's.
        steps: Optimiser steps: by default 12, or at most 1,000 for "adam".
        seed: A number or a `jax.random` key; see `fit`.
        concepts_per_class: The most entries in a row of `class_weight`; see `fit`.
        solver: "whitened" or "adam"; see `fit`.
        outputs: "exclusive", "independent" or "values"; see `fit`.
        mesh: If given, the fits are divided among this host's devices in it.

    Returns:
        The fits in row-major order, each with its settings in `diagnostics`.
    """
    method, features = Method(preset, solver, concepts_per_class, outputs), len(train.feature_mean)
    settings = resolve_settings(method, features, penalty, l1_ratio, shrinkage, steps, seed)
    inputs = checked_inputs(train, held_out, head_weight, head_bias, method)
    grid = np.broadcast_shapes(*map(np.shape, jax.tree.leaves(settings)))
    if math.prod(grid) == 0:
        raise ValueError("The sweep has no settings to try.")
    spread = jax.tree.map(lambda values: np.broadcast_to(values, grid), settings)
    fits = [(inputs, jax.tree.map(operator.itemgetter(at), spread)) for at in np.ndindex(grid)]
    models = [solution.model for solution in solve_many(fits, method, mesh)]
    for model in models:
        check_exact(model)
    return jax.device_put(models)
