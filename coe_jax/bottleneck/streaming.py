"""Moments of any number of images, over any number of devices and hosts.

Each device keeps its own running moments, and they meet once, at the end. Hosts therefore
need not have equally many batches, and nothing is communicated per batch.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from coe_jax.arrays import ArrayLike, as_float, check_shape, is_tracing
from coe_jax.bottleneck.moments import Moments, batch_moments
from coe_jax.bottleneck.targets import PowerRule, TargetRule

Batches = Iterable[tuple[ArrayLike, ArrayLike]]

_ALIGNMENT = 64
_MAX_BATCH_ROWS = 4096


def row_batches(parts: Sequence[np.ndarray], most: int = _MAX_BATCH_ROWS) -> list[list[np.ndarray]]:
    """Cuts each part's row numbers into chunks, of one size so that the pass compiles once.

    That size is the shortest part's length, up to `most`. A part's last chunk may be shorter,
    and an empty part gives one empty chunk.
    """
    lengths = [len(rows) for rows in parts if len(rows) > 0]
    size = min([most, *lengths])
    return [np.split(rows, range(size, len(rows), size)) for rows in parts]


@functools.partial(jax.jit, donate_argnums=0)
def _absorb(
    total: Moments, features: Array, paired: Array, count: Array, rule: TargetRule | None
) -> Moments:
    if rule is not None:
        paired = rule(paired)
    return total.merge(batch_moments(features, paired, count))


def _empty(features: int, concepts: int) -> Moments:
    def zeros(*shape: int) -> ArrayLike:
        return np.zeros(shape, np.float32)

    return Moments(
        count=np.int32(0),  # type: ignore[arg-type]
        feature_mean=zeros(features),
        target_mean=zeros(concepts),
        feature_covariance=zeros(features, features),
        cross_covariance=zeros(concepts, features),
        target_variance=zeros(concepts),
    )


def _aligned_zeros(length: int, width: int) -> np.ndarray:
    size = length * width
    raw = np.zeros(size + _ALIGNMENT, np.float32)
    bytes_to_boundary = -raw.ctypes.data % _ALIGNMENT
    start = bytes_to_boundary // raw.itemsize
    return raw[start : start + size].reshape(length, -1)


class _Stage:
    """Pads one device's batches in two host buffers that take turns.

    JAX reads an aligned buffer in place on a CPU, and otherwise copies it to fresh pages, which
    takes a quarter as long as the products do.
    """

    def __init__(self, tracing: bool):
        # A `jit` that is recording reads its constants later, when a buffer holds another batch.
        self._tracing = tracing
        self._current = self._previous = np.empty((0, 0), np.float32)

    def padded(self, rows: Any, length: int) -> Any:
        if isinstance(rows, jax.Array) or self._tracing:
            missing = length - len(rows)
            return jnp.pad(rows, ((0, missing), (0, 0))) if missing else rows
        self._current, self._previous = self._previous, self._current
        if len(self._current) != length:
            self._current = _aligned_zeros(length, rows.shape[1])
        self._current[: len(rows)] = rows
        return self._current


class _DeviceTotal:
    """One device's running moments."""

    def __init__(self, device: Any, start: Moments, rule: TargetRule | None, tracing: bool):
        self.moments = jax.device_put(start, device)
        self._device = device
        self._rule = jax.device_put(rule, device)
        self._feature_stage = _Stage(tracing)
        self._paired_stage = _Stage(tracing)

    def add(self, features: Any, paired: Any, length: int) -> None:
        """Takes in some rows, padded to `length`."""
        count = len(features)
        if count == 0:
            return
        features = self._feature_stage.padded(features, length)
        paired = self._paired_stage.padded(paired, length)
        features, paired = jax.device_put((features, paired), self._device)
        # This wait frees the other buffer, and keeps batches from piling up in a queue.
        so_far = jax.block_until_ready(self.moments)
        self.moments = _absorb(so_far, features, paired, count, self._rule)


def _merge_across(totals: list[Moments], mesh: Mesh) -> Moments:
    """Merges one set of moments per local device with those of every other host."""
    flat = Mesh(mesh.devices.ravel(), "devices")

    def stack(*shards: Array) -> Array:
        return jax.make_array_from_single_device_arrays(
            (flat.size, *shards[0].shape),
            NamedSharding(flat, PartitionSpec("devices")),
            [shard[None] for shard in shards],
        )

    def local_copy(replicated: Array) -> Array:
        return jnp.asarray(np.asarray(replicated.addressable_data(0)))

    merge = jax.jit(_merge_stacked, out_shardings=NamedSharding(flat, PartitionSpec()))
    merged = merge(jax.tree.map(stack, *totals))
    # Every host gets an ordinary local copy, which it can fit or save without the others.
    return jax.tree.map(local_copy, merged)


def _merge_stacked(parts: Moments) -> Moments:
    """`Moments.merge` over a leading axis, as sums that compile to all-reduces."""
    shares = (parts.count / jnp.maximum(parts.count.sum(), 1)).astype(jnp.float32)

    def average(values: Array) -> Array:
        other_axes = tuple(range(1, values.ndim))
        return jnp.sum(values * jnp.expand_dims(shares, other_axes), axis=0)

    def centre(means: Array) -> tuple[Array, Array]:
        # Measuring from one device's mean keeps a constant column exactly constant.
        origin = means[jnp.argmax(parts.count)]
        mean = origin + average(means - origin)
        return mean, means - mean

    feature_mean, feature_gap = centre(parts.feature_mean)
    target_mean, target_gap = centre(parts.target_mean)
    return Moments(
        parts.count.sum(),
        feature_mean,
        target_mean,
        average(parts.feature_covariance + feature_gap[:, :, None] * feature_gap[:, None]),
        average(parts.cross_covariance + target_gap[:, :, None] * feature_gap[:, None]),
        average(parts.target_variance + target_gap**2),
    )


def accumulate(batches: Batches, mesh: Mesh | None, rule: TargetRule | None) -> Moments:
    """With a `rule`, the batches hold embeddings, and each device forms its own targets."""
    arrays = ((as_float(features), as_float(paired)) for features, paired in batches)
    first = next(arrays, None)
    if first is None:
        raise ValueError("There are no batches. A host without images passes one with no rows.")
    first_features, first_paired = first
    feature_width = first_features.shape[-1]
    if rule is None:
        paired_name, paired_width = "targets", first_paired.shape[-1]
        concepts = paired_width
    else:
        paired_name, paired_width = "image_embeddings", rule.texts.shape[1]
        concepts = len(rule)

    tracing = is_tracing()
    devices = [None] if mesh is None else mesh.local_devices
    totals = []
    for device in devices:
        start = _empty(feature_width, concepts)
        totals.append(_DeviceTotal(device, start, rule, tracing))

    length = 0
    for features, paired in itertools.chain([first], arrays):
        check_shape("features", features, images=None, features=feature_width)
        check_shape(paired_name, paired, images=len(features), columns=paired_width)
        share = math.ceil(len(features) / len(devices))
        # Shorter batches are padded, so only one that is longer than all before it recompiles.
        length = max(length, share)
        for index, total in enumerate(totals):
            rows = slice(index * share, (index + 1) * share)
            total.add(features[rows], paired[rows], length)

    by_device = [total.moments for total in totals]
    merged = by_device[0] if mesh is None else _merge_across(by_device, mesh)
    return jax.block_until_ready(merged)


def stream_moments(batches: Batches, *, mesh: Mesh | None = None) -> Moments:
    """The moments of any number of batches, in memory that does not grow with them.

    Args:
        batches: Pairs of features (images, features) and targets (images, concepts). Batches may
            differ in length. Under `jax.distributed`, every host passes its own.
        mesh: If given, each batch is split over this host's devices in it.

    Returns:
        The moments of all images; with a `mesh`, of those of every host in it.

    >>> batches = [([[1], [2]], [[0], [0]]), ([[6]], [[3]])]
    >>> stream_moments(batches).feature_mean.round().tolist()
    [3.0]
    """
    return accumulate(batches, mesh, None)


def stream_embedding_moments(
    batches: Batches,
    text_embeddings: ArrayLike,
    *,
    powers: Sequence[float] = (5,),
    mesh: Mesh | None = None,
) -> list[Moments]:
    """As `stream_moments`, with the targets formed from embeddings, batch by batch.

    Args:
        batches: Pairs of features (images, features) and image embeddings (images, width).
        text_embeddings: (concepts, width).
        powers: The values of the paper's t to raise the cosines to. All share one pass.
        mesh: If given, each batch is split over this host's devices in it.

    Returns:
        The moments for each power. The targets are not yet z-scored, so that results still merge:
        finish with `Moments.z_scored`.
    """
    texts = as_float(text_embeddings)
    check_shape("text_embeddings", texts, concepts=None, width=None)
    if len(powers) == 0:
        raise ValueError("powers is empty.")
    joined = accumulate(batches, mesh, PowerRule(texts, tuple(map(float, powers))))
    by_power = []
    for index in range(len(powers)):
        block = slice(index * len(texts), (index + 1) * len(texts))
        moments = dataclasses.replace(
            joined,
            target_mean=joined.target_mean[block],
            cross_covariance=joined.cross_covariance[block],
            target_variance=joined.target_variance[block],
        )
        by_power.append(moments)
    return by_power
