"""Finds recurring patterns among places by weighted spherical k-means, in constant memory."""

import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from coe_jax.arrays import ArrayLike, as_float, check_shape, inner, matmul, unit_rows
from coe_jax.composing import host_function

Batches = Iterable[tuple[ArrayLike, ArrayLike]]

_STARTS = 6
_ROUNDS, _STREAMED_ROUNDS = 10, 3


@jax.jit
def _sums(centres: Array, vectors: Array, weights: Array) -> Float[Array, "patterns width"]:
    """Returns, for each centre, the weighted sum of the unit vectors that are nearest to it."""
    vectors = unit_rows(vectors)
    nearest = jax.nn.one_hot(matmul(vectors, centres.T).argmax(axis=1), len(centres))
    return inner(nearest * weights[:, None], vectors)


def _moved(centres: Array, sums: Array) -> Array:
    """Moves each centre to the direction of its sum. One that nothing is nearest to stays put."""
    return jnp.where(jnp.any(sums != 0, axis=1, keepdims=True), unit_rows(sums), centres)


@functools.partial(jax.jit, static_argnames="count")
def _best_start(vectors: Array, weights: Array, count: int) -> Float[Array, "patterns width"]:
    """Runs k-means++ several times on one batch, and returns the centres that fit it best."""
    vectors = unit_rows(vectors)

    def seed_next(distances: Array, key: Array) -> tuple[Array, Array]:
        """Draws the next starting centre, favouring vectors that are far from those so far."""
        centre = vectors[jax.random.categorical(key, jnp.log(weights * distances**2 + 1e-30))]
        return jnp.minimum(distances, 1 - matmul(vectors, centre)), centre

    def run(key: Array) -> tuple[Array, Array]:
        """Runs k-means once. Returns its centres, and the weighted sum of the best cosines."""
        _, centres = jax.lax.scan(seed_next, jnp.ones(len(vectors)), jax.random.split(key, count))

        def improve(_: Array, centres: Array) -> Array:
            return _moved(centres, _sums(centres, vectors, weights))

        centres = jax.lax.fori_loop(0, _ROUNDS, improve, centres)
        return centres, matmul(weights, matmul(vectors, centres.T).max(axis=1))

    centres, fits = jax.lax.map(run, jax.random.split(jax.random.key(0), _STARTS))
    return centres[fits.argmax()]


@host_function
def cluster_places(batches: Callable[[], Batches], count: int) -> Float[Array, "patterns width"]:
    """Finds the directions around which weighted vectors gather.

    Args:
        batches: Gives pairs of vectors (rows, width) and weights (rows,), afresh on each call.
            The first batch seeds the search, so it should be typical. A weight of zero leaves a
            row out, which also pads batches to one length.
        count: How many directions to find.

    Returns:
        (count, width), each of length 1.

    >>> batch = [[2, 0.1], [3, -0.1], [0, 5]], [1, 1, 1]
    >>> sorted(abs(cluster_places(lambda: [batch], 2)).round().tolist())
    [[0.0, 1.0], [1.0, 0.0]]
    """
    first = next(iter(batches()), None)
    if first is None or count < 1:
        raise ValueError("cluster_places needs at least one batch, and a count from 1.")
    vectors, weights = map(as_float, first)
    check_shape("vectors", vectors, rows=None, width=None)
    check_shape("weights", weights, rows=len(vectors))
    centres = _best_start(vectors, weights, count)
    for _ in range(_STREAMED_ROUNDS):
        sums = np.zeros(centres.shape, np.float32)
        for vectors, weights in batches():
            sums += _sums(centres, as_float(vectors), as_float(weights))
        centres = _moved(centres, jnp.asarray(sums))
    return centres
