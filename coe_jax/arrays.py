"""Holds the conventions that every kernel shares: dtype, precision and checks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding

__all__ = [
    "ArrayLike",
    "as_float",
    "average_pool",
    "check_finite",
    "check_shape",
    "inverse_spread",
    "unit_rows",
    "z_scores",
]

# NumPy or JAX arrays, torch tensors and nested lists.
ArrayLike = Any
_NOISE_LENGTH = 65_537


def matmul(left: Array, right: Array) -> Array:
    """Multiplies matrices in full float32; by default GPUs use TF32 and TPUs bfloat16."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


def inner(left: Array, right: Array) -> Array:
    """Returns `left.T @ right` in full float32, without forming the transpose."""
    return jax.lax.dot_general(
        left, right, (((0,), (0,)), ((), ())), precision=jax.lax.Precision.HIGHEST
    )


def _freely_sharded(array: Array) -> Array:
    """Moves an explicitly sharded array to a mesh on which XLA chooses the shardings.

    `jax.make_mesh` puts a sharding into an array's type, which each product must then spell out. An
    array that is traced, or used while a mesh is set, is returned as it is.
    """
    typed = jax.typeof(array).sharding
    if not any(typed.spec) or is_traced(array) or not jax.sharding.get_abstract_mesh().empty:
        return array
    mesh = array.sharding.mesh  # type: ignore[attr-defined]
    free = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * mesh.devices.ndim)
    return jax.device_put(array, NamedSharding(free, typed.spec))


def as_float(values: ArrayLike) -> Any:
    """Converts to float32, leaving host arrays on the host and device arrays where they are."""
    if isinstance(values, jax.Array):
        return _freely_sharded(values).astype(jnp.float32)
    if hasattr(values, "detach"):
        values = values.detach().float()
        if values.is_cuda and jax.default_backend() == "gpu":
            return jnp.from_dlpack(values.contiguous())
        values = values.cpu()
    return np.asarray(values, dtype=np.float32)


def _is_key(seed: Any) -> bool:
    """Returns whether `seed` is a `jax.random` key, typed or raw, and not a number."""
    is_typed = hasattr(seed, "dtype") and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    return is_typed or np.shape(seed) == (2,)


def as_key(seed: int | Array) -> Array:
    """Turns a number into a `jax.random` key. A key is returned as it is."""
    return seed if _is_key(seed) else jax.random.key(seed)  # type: ignore[return-value]


def as_seed(seed: int | Array) -> ArrayLike:
    """Turns a `jax.random` key into a number for `noise`. A number is returned as it is."""
    if _is_key(seed):
        return jax.random.randint(seed, (), 0, _NOISE_LENGTH, jnp.int32)  # type: ignore[arg-type]
    return seed


def is_traced(*trees: Any) -> bool:
    """Returns whether a JAX transformation hides any value, so that only shapes can be checked."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_tracing() -> bool:
    """Returns whether a `jit` is recording, in which case even work on constants is deferred."""
    return is_traced(jnp.negative(0))


def check_shape(name: str, array: ArrayLike, **axes: int | None) -> None:
    """Raises unless `array` has the named axes; `None` accepts any length."""
    wanted = tuple(axes.values())

    def matches(shape: tuple[int, ...]) -> bool:
        return len(shape) == len(wanted) and all(
            size is None or size == actual for size, actual in zip(wanted, shape, strict=True)
        )

    if not matches(array.shape):
        layout = ", ".join(axis if n is None else f"{n} {axis}" for axis, n in axes.items())
        hint = "; it looks transposed" if matches(array.shape[::-1]) else ""
        raise ValueError(f"{name} must have shape ({layout}), but has {array.shape}{hint}.")


def check_finite(name: str, array: ArrayLike) -> None:
    """Raises at the first NaN or infinity. Traced values pass."""
    if is_traced(array):
        return
    on_device = isinstance(array, jax.Array) and not is_tracing() and jax.default_backend() != "cpu"
    if on_device and jnp.isfinite(array).all():
        return
    finite = np.isfinite(array)
    if not finite.all():
        first = [int(i) for i in np.unravel_index(finite.argmin(), finite.shape)]
        raise ValueError(
            f"{name} holds {finite.size - finite.sum()} NaN or infinite values, "
            f"the first at index {first}."
        )


def top_k(values: Array, count: int) -> tuple[Array, Array]:
    """Returns the `count` largest values on the last axis, and their positions.

    On a mesh it sorts, since XLA would gather the rows for `jax.lax.top_k`.
    """
    if jax.typeof(values).sharding.mesh.size <= 1:
        return jax.lax.top_k(values, count)
    places = jnp.argsort(-values, axis=-1, stable=True)[..., :count].astype(jnp.int32)
    return jnp.take_along_axis(values, places, axis=-1), places


def unit_rows(vectors: Array) -> Array:
    """Scales the last axis to length 1; a zero vector stays zero, with a finite gradient."""
    square = jnp.sum(vectors**2, axis=-1, keepdims=True)
    return vectors * jax.lax.rsqrt(jnp.where(square > 0, square, 1))


def inverse_spread(mean: Array, variance: Array) -> Array:
    """Returns 1 / standard deviation, or 0 where the variance is only a constant's rounding."""
    varies = variance > (1e-6 * mean) ** 2
    return jnp.where(varies, jax.lax.rsqrt(jnp.where(varies, variance, 1)), 0)


def z_scores(columns: ArrayLike, reference: ArrayLike | None = None) -> Array:
    """Standardises each column by its mean and standard deviation in `reference`.

    The default reference is `columns` itself. A column that is constant there becomes 0.
    """
    reference = jnp.asarray(columns if reference is None else reference)
    mean = reference.mean(axis=0)
    return (jnp.asarray(columns) - mean) * inverse_spread(mean, reference.var(axis=0))


def noise(shape: tuple[int, ...], seed: int | Array) -> Array:
    """Returns repeatable noise of this shape, uniform in [−1, 1).

    It is one table of prime length, repeated, from a start that `seed` sets.
    """
    table = np.random.RandomState(0).uniform(-1, 1, _NOISE_LENGTH).astype(np.float32)
    return jnp.resize(jnp.roll(table, 257 * seed), shape)


def average_pool(maps: ArrayLike, shape: tuple[int, int]) -> np.ndarray:
    """Averages maps, (images, rows, columns, width), down to `shape`, on the host.

    Where the sizes do not divide, neighbouring windows overlap by one.
    """
    for axis, size in enumerate(shape, 1):
        if (length := maps.shape[axis]) != size:
            windows = (range(i * length // size, -(-(i + 1) * length // size)) for i in range(size))
            maps = np.stack([maps.take(window, axis).mean(axis) for window in windows], axis)
    return maps
