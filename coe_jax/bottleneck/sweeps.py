"""Many fits from one set of moments and one compilation."""

import functools
import operator

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from coe_jax.arrays import ArrayLike
from coe_jax.bottleneck import fitting
from coe_jax.bottleneck.model import ConceptBottleneck
from coe_jax.bottleneck.moments import Moments


@functools.partial(jax.jit, static_argnames=("scale_free", "mesh"))
def _solve_all(
    settings: fitting.Settings, shared: tuple, scale_free: bool, mesh: Mesh | None
) -> tuple[ConceptBottleneck, Array]:
    def solve_each(settings: fitting.Settings, shared: tuple) -> tuple[ConceptBottleneck, Array]:
        train, held_out, head, steps, seed = shared
        return jax.lax.map(
            lambda one: fitting.solve(train, held_out, head, one, steps, seed, scale_free), settings
        )

    if mesh is None:
        return solve_each(settings, shared)
    split = PartitionSpec("devices")
    return jax.shard_map(
        solve_each, mesh=mesh, in_specs=(split, PartitionSpec()), out_specs=split, check_vma=False
    )(settings, shared)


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
    steps: int = fitting.STEPS,
    seed: int = 0,
    mesh: Mesh | None = None,
) -> list[ConceptBottleneck]:
    """`fit_moments` for every combination that `penalty`, `l1_ratio` and `shrinkage` broadcast to.

    The fits come back in row-major order, each with its settings in `diagnostics`. With a
    `mesh` they are divided among this host's devices in it.
    """
    settings = fitting.resolve_settings(
        preset, len(train.feature_mean), penalty, l1_ratio, shrinkage
    )
    head = fitting.checked_inputs(train, held_out, head_weight, head_bias, steps)
    shape = np.broadcast_shapes(*(np.shape(value) for value in jax.tree.leaves(settings)))
    count = int(np.prod(shape))
    if count == 0:
        raise ValueError("The sweep has no settings to try.")
    local = None if mesh is None else Mesh(np.array(mesh.local_devices), "devices")
    padded = count if local is None else -(-count // local.size) * local.size
    settings = jax.tree.map(
        lambda value: np.resize(np.broadcast_to(value, shape), padded), settings
    )
    shared = train, held_out, head, steps, seed
    models, residuals = jax.device_get(_solve_all(settings, shared, preset == "default", local))
    fitting.warn_if_inexact(residuals)
    return [jax.device_put(jax.tree.map(operator.itemgetter(i), models)) for i in range(count)]
