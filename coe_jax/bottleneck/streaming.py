"""Accumulates the moments of any number of images, over any number of devices and hosts.

Each device keeps its own running moments, and they meet once, at the end. Hosts therefore
need not have equally many batches, and nothing is communicated per batch.
"""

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

from coe_jax.arrays import ArrayLike, as_float, check_shape
from coe_jax.bottleneck.moments import Moments, batch_moments, no_moments, of_concepts
from coe_jax.bottleneck.targets import PowerRule, TargetRule
from coe_jax.composing import host_function

Batches = Iterable[tuple[ArrayLike, ArrayLike]]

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
    """Merges the first `count` rows of a batch into `total`, whose buffers it reuses.

    `paired` holds the targets, or the embeddings from which a `rule` makes them.
    """
    if rule is not None:
        paired = rule(paired)
    return total.merge(batch_moments(features, paired, count))


def _padded(rows: Any, length: int) -> Any:
    """Pads rows with zeros up to `length`.

    Host rows are always copied, since a caller may fill the same buffer with its next batch.
    """
    return (jnp if isinstance(rows, jax.Array) else np).pad(rows, ((0, length - len(rows)), (0, 0)))


class _DeviceTotal:
    """One device's running moments."""

    def __init__(self, device: Any, start: Moments, rule: TargetRule | None):
        self.moments = jax.device_put(start, device)
        self._device = device
        self._rule = jax.device_put(rule, device)

    def add(self, features: Any, paired: Any, length: int) -> None:
        """Adds some rows to the moments, padding them to `length`."""
        count = len(features)
        if count == 0:
            return
        rows = _padded(features, length), _padded(paired, length)
        features, paired = jax.device_put(rows, self._device)
        # This wait keeps batches from piling up in a queue.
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
    """Merges moments that are stacked on a leading axis, by sums that compile to all-reduces."""
    shares = (parts.count / jnp.maximum(parts.count.sum(), 1)).astype(jnp.float32)

    def average(values: Array) -> Array:
        other_axes = tuple(range(1, values.ndim))
        return jnp.sum(values * jnp.expand_dims(shares, other_axes), axis=0)

    def centre(means: Array) -> tuple[Array, Array]:
        """Returns the overall mean, and how far each device's mean lies from it."""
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


@host_function
def accumulate(batches: Batches, mesh: Mesh | None, rule: TargetRule | None) -> Moments:
    """Returns the moments of all batches, each divided among this host's devices in any `mesh`.

    With a `rule`, the batches hold embeddings, and each device forms its own targets.
    """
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
        paired_name, paired_width = "image_embeddings", rule.width
        concepts = len(rule)

    devices = [None] if mesh is None else mesh.local_devices
    totals = []
    for device in devices:
        start = no_moments(feature_width, concepts)
        totals.append(_DeviceTotal(device, start, rule))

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
    """Computes the moments of any number of batches, in memory that does not grow with them.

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
    """Computes moments as `stream_moments` does, forming each batch's targets from embeddings.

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
    starts = range(0, len(powers) * len(texts), len(texts))
    return [of_concepts(joined, slice(start, start + len(texts))) for start in starts]
