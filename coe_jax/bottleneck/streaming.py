"""Moments of any number of images, over any number of devices and hosts.

Each device keeps its own running moments, and they meet once, at the end. Hosts therefore
need not have equally many batches, and nothing is communicated per batch.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from coe_jax.arrays import ArrayLike, as_float, check_shape, is_tracing
from coe_jax.bottleneck.moments import Moments, batch_moments
from coe_jax.bottleneck.targets import cosine_similarity, signed_power

Batches = Iterable[tuple[ArrayLike, ArrayLike]]

# Brings the cosines of image-text encoders near 1, so that squared powers do not underflow. It
# is a constant, not a statistic, so that moments from separate passes merge.
_COSINE_SCALE = 4.0
_ALIGNMENT = 64


@functools.partial(jax.jit, static_argnames="powers", donate_argnums=0)
def _absorb(
    total: Moments,
    features: Array,
    paired: Array,
    count: Array,
    texts: Array | None,
    powers: tuple[float, ...],
) -> Moments:
    if texts is not None:
        cosines = _COSINE_SCALE * cosine_similarity(paired, texts)
        paired = jnp.concatenate([signed_power(cosines, power) for power in powers], axis=1)
    return total.merge(batch_moments(features, paired, count))


def _empty(features: int, concepts: int) -> Moments:
    shapes = (features,), (concepts,), (features, features), (concepts, features), (concepts,)
    return Moments(np.int32(0), *(np.zeros(shape, np.float32) for shape in shapes))  # type: ignore[arg-type]


class _Stage:
    """Pads one device's batches in two host buffers that take turns.

    JAX reads an aligned buffer in place on a CPU, and otherwise copies it to fresh pages, which
    takes a quarter as long as the products do.
    """

    def __init__(self) -> None:
        self._buffers = [np.empty((0, 0), np.float32)] * 2

    def padded(self, rows: Any, length: int) -> Any:
        if isinstance(rows, jax.Array) or is_tracing():
            return rows if len(rows) == length else jnp.pad(rows, ((0, length - len(rows)), (0, 0)))
        self._buffers.reverse()
        if len(self._buffers[0]) != length:
            size = length * rows.shape[1]
            raw = np.zeros(size + _ALIGNMENT, np.float32)
            start = -raw.ctypes.data % _ALIGNMENT // raw.itemsize
            self._buffers[0] = raw[start : start + size].reshape(length, -1)
        self._buffers[0][: len(rows)] = rows
        return self._buffers[0]


def _merge_across(totals: list[Moments], mesh: Mesh) -> Moments:
    """Merges one set of moments per local device with those of every other host."""
    flat = Mesh(mesh.devices.ravel(), "devices")

    def stack(*shards: Array) -> Array:
        return jax.make_array_from_single_device_arrays(
            (flat.size, *shards[0].shape),
            NamedSharding(flat, PartitionSpec("devices")),
            [shard[None] for shard in shards],
        )

    merge = jax.jit(_merge_stacked, out_shardings=NamedSharding(flat, PartitionSpec()))
    merged = merge(jax.tree.map(stack, *totals))
    # Every host gets an ordinary local copy, which it can fit or save without the others.
    return jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf.addressable_data(0))), merged)


def _merge_stacked(parts: Moments) -> Moments:
    """`Moments.merge` over a leading axis, as sums that compile to all-reduces."""
    shares = (parts.count / jnp.maximum(parts.count.sum(), 1)).astype(jnp.float32)

    def average(values: Array) -> Array:
        return jnp.sum(values * shares.reshape(-1, *[1] * (values.ndim - 1)), axis=0)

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


def _accumulate(
    batches: Batches, mesh: Mesh | None, texts: Array | None, powers: tuple[float, ...]
) -> Moments:
    arrays = ((as_float(features), as_float(paired)) for features, paired in batches)
    first = next(arrays, None)
    if first is None:
        raise ValueError("There are no batches. A host without images passes one with no rows.")
    name = "targets" if texts is None else "image_embeddings"
    widths = first[0].shape[-1], first[1].shape[-1] if texts is None else texts.shape[1]
    concepts = widths[1] if texts is None else len(texts) * len(powers)
    devices = [None] if mesh is None else mesh.local_devices
    totals = [jax.device_put(_empty(widths[0], concepts), device) for device in devices]
    local_texts = [jax.device_put(texts, device) for device in devices]
    stages, length = [(_Stage(), _Stage()) for _ in devices], 0
    for features, paired in itertools.chain([first], arrays):
        check_shape("features", features, images=None, features=widths[0])
        check_shape(name, paired, images=len(features), columns=widths[1])
        share = -(-len(features) // len(devices))
        # Shorter batches are padded, so only one that is longer than all before it recompiles.
        length = max(length, share)
        for index, device in enumerate(devices):
            rows = slice(index * share, (index + 1) * share)
            if count := len(features[rows]):
                shard = [
                    stage.padded(array[rows], length)
                    for stage, array in zip(stages[index], (features, paired), strict=True)
                ]
                shard = jax.device_put(shard, device)
                # This wait frees the other buffer, and keeps batches from piling up in a queue.
                total = jax.block_until_ready(totals[index])
                totals[index] = _absorb(total, *shard, count, local_texts[index], powers)
    return jax.block_until_ready(totals[0] if mesh is None else _merge_across(totals, mesh))


def stream_moments(batches: Batches, *, mesh: Mesh | None = None) -> Moments:
    """The moments of `(features, targets)` batches, in memory that does not grow with them.

    With a `mesh`, each batch is split over this host's devices in it. Under `jax.distributed`,
    every host passes its own batches and receives the moments of all. Batches may differ in
    length.
    """
    return _accumulate(batches, mesh, None, ())


def stream_embedding_moments(
    batches: Batches,
    text_embeddings: ArrayLike,
    *,
    powers: Sequence[float] = (5,),
    mesh: Mesh | None = None,
) -> list[Moments]:
    """As `stream_moments`, from `(features, image_embeddings)` batches; one result per power.

    Cosines are formed batch by batch, and all powers share the pass. The targets are not yet
    z-scored, so that results still merge: finish with `Moments.z_scored`.
    """
    texts = as_float(text_embeddings)
    check_shape("text_embeddings", texts, concepts=None, width=None)
    if len(powers) == 0:
        raise ValueError("powers is empty.")
    joined = _accumulate(batches, mesh, texts, tuple(float(power) for power in powers))
    blocks = [slice(i * len(texts), (i + 1) * len(texts)) for i in range(len(powers))]
    return [
        dataclasses.replace(
            joined,
            target_mean=joined.target_mean[block],
            cross_covariance=joined.cross_covariance[block],
            target_variance=joined.target_variance[block],
        )
        for block in blocks
    ]
