"""Holds images out in such a way that a photo and its copies stay on one side.

A held-out photo whose copy was fitted is predicted from memory, which makes any concept look
learnable. The copy does that through its features, so that is where copies are looked for.
Near-copies are found on the host; within a JAX program, only identical rows are.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from coe_jax.arrays import ArrayLike
from coe_jax.chunks import map_rows

# A near-copy is this close to its original, as a share of the distance between unrelated images
_OF_UNRELATED = 0.4
# and of the distance to its tenth neighbour. Recompressed, resized, trimmed and mirrored photos
# mostly are; different photos of one class are not.
_OF_NEIGHBOUR, _NEIGHBOUR = 0.45, 10
# This close, it is a copy however many others there are.
_SAME = 0.02
_SKETCH_WIDTH = 128
_BLOCK_ROWS = 256


def copies_matter(images: int, features: int) -> bool:
    """Returns whether there are few enough images for a search for copies to be worth its cost.

    A linear fit can memorise a share of features / images, and the search takes images².
    """
    return images <= np.clip(20 * features, 4096, 20_000)


def _sketch(features: np.ndarray) -> np.ndarray:
    """Projects standardised features onto few columns that keep about the same distances.

    They are scaled so that unrelated images lie about 1 apart.
    """
    spread = features.std(axis=0)  # so that the features' units do not decide the split
    centred = (features - features.mean(axis=0)) / np.where(spread > 0, spread, 1)
    if centred.shape[1] > _SKETCH_WIDTH:
        shape = centred.shape[1], _SKETCH_WIDTH
        centred = centred @ np.random.RandomState(0).normal(size=shape).astype(np.float32)
    return centred / (np.sqrt(2 * centred.var(axis=0).sum()) or 1)


def find_originals(features: Float[np.ndarray, "images features"]) -> Int[np.ndarray, " images"]:
    """Finds, for each row, the first row that it is a copy or near-copy of; usually itself."""
    originals = np.arange(len(features))
    if len(features) < 2 or not copies_matter(*features.shape):
        return originals
    rows = _sketch(np.asarray(features, np.float32))
    lengths = np.sum(rows**2, axis=1)
    # Where features vary in few directions, unrelated images come close by chance.
    directions = lengths.sum() ** 2 / (np.sum((rows.T @ rows) ** 2) or 1)
    of_neighbour = min(_OF_NEIGHBOUR, 1e-5 ** (1 / max(directions, 1)))
    neighbour = min(_NEIGHBOUR, len(rows) - 1)
    # |a|² + |b|² − 2a·b as one product.
    ones = np.ones_like(lengths)
    left, right = np.column_stack([lengths, ones, -2 * rows]), np.vstack([ones, lengths, rows.T])
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        squares = left[block] @ right
        # Every row is close to itself, so only one with a second close row can be a copy.
        suspects = np.flatnonzero(np.count_nonzero(squares < _OF_UNRELATED**2, axis=1) > 1)
        tenth = np.partition(squares[suspects], neighbour, axis=1)[:, neighbour]
        limits = np.clip(of_neighbour**2 * tenth, _SAME**2, _OF_UNRELATED**2)
        firsts = np.argmax(squares[suspects] < limits[:, None], axis=1)
        for row, first in zip(start + suspects, firsts, strict=True):
            originals[row] = originals[first]
    return originals


def _dealt(rows: Any, seed: Any) -> Any:
    """Deals each five row numbers from a start that the seed picks. Both arguments are uint32."""
    mixed = rows // 5 + seed.reshape(1) * np.uint32(0x9E3779B1)
    for factor in np.array([0x85EBCA6B, 0xC2B2AE35], np.uint32):
        mixed = (mixed ^ (mixed >> 15)) * factor
    return (rows + (mixed >> 16)) % 5


def fifths(count: int, seed: int = 0) -> Int[np.ndarray, " images"]:
    """Deals rows into five parts, evenly whether classes come sorted or take turns.

    Seed 0 deals by the golden ratio.
    """
    rows, golden_ratio = np.arange(count, dtype=np.uint32), (1 + 5**0.5) / 2
    parts = _dealt(rows, np.array(seed).astype(np.uint32)) if seed else rows * golden_ratio % 1 * 5
    return parts.astype(np.int32)


def held_out_rows(count: int, seed: int = 0) -> Bool[np.ndarray, " images"]:
    """Marks the rows in the first of the `fifths`, without regard to copies."""
    return fifths(count, seed) == 0


def fifths_with_copies(
    originals: Int[np.ndarray, " images"], seed: int = 0
) -> Int[np.ndarray, " images"]:
    """Deals rows into five parts, with each copy in its original's part.

    It returns the plain `fifths` unless that leaves two rows in the first part and two outside.
    """
    plain = fifths(len(originals), seed)
    parts = plain[originals]
    return parts if 2 <= np.sum(parts == 0) <= len(parts) - 2 else plain


def held_out_images(features: ArrayLike, seed: int = 0) -> Bool[np.ndarray, " images"]:
    """Marks about a fifth of the images, each together with its copies."""
    if not copies_matter(*np.shape(features)):  # then they can stay on their device
        return held_out_rows(len(features), seed)
    return fifths_with_copies(find_originals(np.asarray(features)), seed) == 0


def _hashes(features: Array) -> Array:
    """Returns three hashes of each row, which are equal for equal rows."""
    bits = jax.lax.bitcast_convert_type(jnp.where(features == 0, 0, features), jnp.uint32)
    factors = np.random.RandomState(0).randint(0, 2**32, (3, bits.shape[1]), np.uint32) | 1
    mixed = ((bits ^ (bits >> 16)) * factor for factor in factors)
    hashes = [jnp.sum(product ^ (product >> 15), axis=1, dtype=jnp.uint32) for product in mixed]
    return jnp.stack(hashes, axis=1)


def first_identical(features: Float[Array, "images features"]) -> Int[Array, " images"]:
    """Finds, for each row, the first that equals it. Devices share a hash table, and no rows."""
    count = len(features)
    rows, size = jnp.arange(count, dtype=jnp.int32), 16 * count + 1
    *hashes, check = map_rows(_hashes, jax.lax.stop_gradient(features)).T
    firsts, is_open = rows, jnp.ones(count, bool)
    for row_hashes in hashes:  # rows that found their slot taken by another try again
        slots = (row_hashes % size).astype(jnp.int32)
        first = (
            jnp.full(size, count, jnp.int32).at[slots].min(jnp.where(is_open, rows, count))[slots]
        )
        checks = jnp.zeros(size, jnp.uint32).at[slots].max(jnp.where(first == rows, check, 0))
        is_found = is_open & (checks[slots] == check)
        firsts, is_open = jnp.where(is_found, first, firsts), is_open & ~is_found
    return firsts


def held_out_while_tracing(
    features: Float[Array, "images features"], seed: ArrayLike = 0
) -> Bool[Array, " images"]:
    """Marks about a fifth of the images inside a JAX program, keeping identical rows together."""
    of_seed_zero, seed = jnp.asarray(held_out_rows(len(features))), jnp.asarray(seed)

    def is_held_out(rows: Array) -> Array:
        dealt = _dealt(rows.astype(jnp.uint32), seed.astype(jnp.uint32))
        return jnp.where(seed == 0, of_seed_zero[rows], dealt == 0)

    plain = is_held_out(jnp.arange(len(features), dtype=jnp.int32))
    together = is_held_out(first_identical(features))
    return jnp.where((together.sum() >= 2) & ((~together).sum() >= 2), together, plain)
