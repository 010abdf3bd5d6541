"""Conventions that every kernel shares: dtype, precision and checks."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# NumPy or JAX arrays, torch tensors and nested lists.
ArrayLike = Any


def matmul(left: Array, right: Array) -> Array:
    """A product in full float32; by default GPUs use TF32 and TPUs bfloat16."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


def inner(left: Array, right: Array) -> Array:
    """`left.T @ right` in full float32, without forming the transpose."""
    return jax.lax.dot_general(
        left, right, (((0,), (0,)), ((), ())), precision=jax.lax.Precision.HIGHEST
    )


def as_float(values: ArrayLike) -> Any:
    """Converts to float32, leaving host arrays on the host and JAX arrays where they are."""
    if isinstance(values, jax.Array):
        return values.astype(jnp.float32)
    if hasattr(values, "detach"):
        values = values.detach().float().cpu()
    return np.asarray(values, dtype=np.float32)


def is_traced(*trees: Any) -> bool:
    """Whether values are hidden by a JAX transformation, so that only shapes can be checked."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_tracing() -> bool:
    """Whether a `jit` is recording, in which case even constants are used only later."""
    return is_traced(jnp.negative(0))


def check_shape(name: str, array: ArrayLike, **axes: int | None) -> None:
    """Raises unless `array` has the named axes; `None` accepts any length."""
    wanted = tuple(axes.values())

    def matches(shape: tuple[int, ...]) -> bool:
        return len(shape) == len(wanted) and all(
            size is None or size == found for size, found in zip(wanted, shape, strict=True)
        )

    if not matches(array.shape):
        layout = ", ".join(axis if n is None else f"{n} {axis}" for axis, n in axes.items())
        hint = "; it looks transposed" if matches(array.shape[::-1]) else ""
        raise ValueError(f"{name} must have shape ({layout}), but has {array.shape}{hint}.")


def check_finite(name: str, array: ArrayLike) -> None:
    """Raises at the first NaN or infinity. Traced values pass."""
    if is_traced(array):
        return
    finite = np.isfinite(array)
    if not finite.all():
        first = [int(i) for i in np.unravel_index(finite.argmin(), finite.shape)]
        raise ValueError(
            f"{name} holds {finite.size - finite.sum()} NaN or infinite values, "
            f"the first at index {first}."
        )


def unit_rows(vectors: Array) -> Array:
    """Scales the last axis to length 1; a zero vector stays zero, with a finite gradient."""
    square = jnp.sum(vectors**2, axis=-1, keepdims=True)
    return vectors * jax.lax.rsqrt(jnp.where(square > 0, square, 1))


def inverse_spread(mean: Array, variance: Array) -> Array:
    """1 / standard deviation, and 0 where the variance is only the rounding of a constant."""
    varies = variance > (1e-6 * mean) ** 2
    return jnp.where(varies, jax.lax.rsqrt(jnp.where(varies, variance, 1)), 0)


def z_scores(columns: ArrayLike, reference: ArrayLike | None = None) -> Array:
    """In each column's standard deviations from its mean, in `reference`; 0 if it is constant."""
    reference = jnp.asarray(columns if reference is None else reference)
    mean = reference.mean(axis=0)
    return (jnp.asarray(columns) - mean) * inverse_spread(mean, reference.var(axis=0))


def noise(shape: tuple[int, ...], seed: int | Array) -> Array:
    """Uniform in [−1, 1), by hashing each position. `jax.random` takes far longer to compile."""
    positions = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    bits = positions + jnp.uint32(seed + 1) * np.uint32(0x9E3779B9)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):  # MurmurHash3's mixer
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    top_bits = (bits >> 8).astype(jnp.float32)  # the 24 that float32 holds exactly
    return top_bits.reshape(shape) / 2**23 - 1
