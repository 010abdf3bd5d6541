"""Takes rows in chunks inside a JAX program, so that its temporaries do not grow with them."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

Result = TypeVar("Result")

CHUNK_ROWS = 16_384  # on each device


def _by_device(arrays: tuple[Array, ...]) -> list[Array]:
    """Reshapes rows to (devices, rows on each, ...), so that chunks leave rows on their device."""
    devices = max(jax.typeof(array).sharding.mesh.size for array in arrays)
    shares = devices if devices and len(arrays[0]) % devices == 0 else 1
    return [jnp.reshape(array, (shares, -1, *array.shape[1:])) for array in arrays]


def _chunk(shares: list[Array], index: Array | int) -> tuple[Array, list[Array]]:
    """Returns where a chunk starts on each device, and its rows. The last may overlap another."""
    start = jnp.minimum(index * CHUNK_ROWS, shares[0].shape[1] - CHUNK_ROWS)
    parts = (jax.lax.dynamic_slice_in_dim(share, start, CHUNK_ROWS, axis=1) for share in shares)
    return start, [part.reshape(-1, *part.shape[2:]) for part in parts]


def weighted_sum(term: Callable[..., Result], weights: Array, *arrays: Array) -> Result:
    """Adds up `term(weights, *arrays)` over chunks of the rows.

    `term` returns a pytree of sums over its rows, to which a row of weight zero adds nothing.
    """
    shares = _by_device((weights, *arrays))
    devices, length = shares[0].shape
    if length <= CHUNK_ROWS:
        return term(weights, *arrays)

    def of_chunk(index: Array | int) -> Result:
        start, (its_weights, *rows) = _chunk(shares, index)
        is_new = jnp.tile(start + jnp.arange(CHUNK_ROWS) >= index * CHUNK_ROWS, devices)
        return term(jnp.where(is_new, its_weights, 0), *rows)

    def add(index: Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, of_chunk(index))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_chunk, 0))
    return jax.lax.fori_loop(0, math.ceil(length / CHUNK_ROWS), add, zeros)


def map_rows(function: Callable[[Array], Array], rows: Array) -> Array:
    """Applies a function that gives a short row for each row, chunk by chunk."""
    shares = _by_device((rows,))
    devices, length = shares[0].shape[:2]
    if length <= CHUNK_ROWS:
        return function(rows)

    def fill(index: Array, results: Array) -> Array:
        start, (chunk,) = _chunk(shares, index)
        part = function(chunk).reshape(devices, CHUNK_ROWS, -1)
        return jax.lax.dynamic_update_slice_in_dim(results, part, start, axis=1)

    like = jax.eval_shape(function, rows)
    empty = jnp.zeros((devices, length, like.shape[1]), like.dtype)
    return jax.lax.fori_loop(0, math.ceil(length / CHUNK_ROWS), fill, empty).reshape(like.shape)
