"""Computes means and covariances, which are all that Eq. 3 needs to know about the data."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from coe_jax.arrays import (
    ArrayLike,
    as_float,
    check_shape,
    inner,
    inverse_spread,
    is_traced,
    matmul,
)
from coe_jax.chunks import weighted_sum
from coe_jax.composing import host_function, kernel, pytree

_LARGE = 4_000_000
_BLOCK_ROWS = 128
_PHOTO_WEIGHT = 3  # of a whole photo, beside all its places together
_CONTRAST = 2  # multiplies the distance of a place's target from its photo's mean


def _share(part: ArrayLike, whole: ArrayLike) -> Array:
    """Returns part / whole in float32, dividing by 1 where the whole is 0."""
    return jnp.asarray(part, jnp.float32) / jnp.where(whole > 0, whole, 1).astype(jnp.float32)


def _outer(left: Array, right: Array) -> Array:
    """Returns the outer product over the last axes."""
    return left[..., :, None] * right[..., None, :]


@pytree
@dataclasses.dataclass(frozen=True)
class Moments:
    """Centred population moments of features and concept targets. A pytree.

    Centred moments stay accurate in float32 when means are large beside spreads, where raw
    sums of squares cancel.
    """

    count: Real[Array, ""]  # of images, or the sum of their weights
    feature_mean: Float[Array, " features"]
    target_mean: Float[Array, " concepts"]
    feature_covariance: Float[Array, "features features"]
    cross_covariance: Float[Array, "concepts features"]
    target_variance: Float[Array, " concepts"]

    @classmethod
    @host_function
    @kernel
    def of(cls, features: ArrayLike, targets: ArrayLike) -> "Moments":
        """Computes the moments of one batch.

        Args:
            features: (images, features).
            targets: (images, concepts).

        Returns:
            Their means and covariances, divided by the number of images.

        >>> moments = Moments.of([[1], [3]], [[0], [4]])
        >>> moments.feature_mean.tolist(), moments.cross_covariance.tolist()
        ([2.0], [[2.0]])
        """
        features, targets = as_float(features), as_float(targets)
        check_shape("features", features, images=None, features=None)
        check_shape("targets", targets, images=len(features), concepts=None)
        if is_traced(features, targets):  # they may be divided among devices
            moments = weighted_moments(features, targets, jnp.ones(len(features), jnp.float32))
            return dataclasses.replace(moments, count=jnp.int32(len(features)))
        return batch_moments(features, targets, len(features))

    @kernel
    def merge(self, other: "Moments") -> "Moments":
        """Returns the moments of both sets of images together (Chan's update).

        Args:
            other: The moments of other images, with the same features and concepts.

        Returns:
            What one pass over both sets would give.

        >>> both = Moments.of([[1]], [[0]]).merge(Moments.of([[3]], [[4]]))
        >>> int(both.count), both.target_variance.tolist()
        (2, [4.0])
        """
        count = self.count + other.count
        shares = [_share(part.count, count)[..., None] for part in (other, self)]
        feature_gap = other.feature_mean - self.feature_mean
        target_gap = other.target_mean - self.target_mean

        def blend(first: Array, second: Array, gap: Array) -> Array:
            """Merges two covariances, given the product of the gaps between their means."""
            new, old = (share[..., None] if gap.ndim > share.ndim else share for share in shares)
            return first + (new * (second - first) + new * old * gap)

        return Moments(
            count,
            self.feature_mean + shares[0] * feature_gap,
            self.target_mean + shares[0] * target_gap,
            blend(
                self.feature_covariance,
                other.feature_covariance,
                _outer(feature_gap, feature_gap),
            ),
            blend(self.cross_covariance, other.cross_covariance, _outer(target_gap, feature_gap)),
            blend(self.target_variance, other.target_variance, target_gap**2),
        )

    @kernel
    def z_scored(self, reference: "Moments") -> "Moments":
        """Returns these moments as if the targets had been z-scored as on `reference`.

        Args:
            reference: Moments with the same concepts, usually the training set's.

        Returns:
            New moments. A concept that is constant in `reference` becomes 0.

        >>> moments = Moments.of([[1], [3]], [[0], [4]])
        >>> moments.z_scored(moments).target_variance.round().tolist()
        [1.0]
        """
        scale = inverse_spread(reference.target_mean, reference.target_variance)
        return dataclasses.replace(
            self,
            target_mean=(self.target_mean - reference.target_mean) * scale,
            cross_covariance=self.cross_covariance * scale[..., None],
            target_variance=self.target_variance * scale * scale,
        )

    @kernel
    def squared_error(self, weight: Array, bias: Array) -> Float[Array, " concepts"]:
        """Returns the mean of (Wf + h − c)² over these images.

        Args:
            weight: (concepts, features), W.
            bias: (concepts,), h.

        Returns:
            (concepts,).

        >>> moments = Moments.of([[1], [3]], [[0], [4]])
        >>> moments.squared_error(jnp.ones((1, 1)), jnp.zeros(1)).tolist()
        [1.0]
        """
        offset = matmul(weight, self.feature_mean[..., None])[..., 0] + bias - self.target_mean
        spread = weight * (matmul(weight, self.feature_covariance) - 2 * self.cross_covariance)
        return spread.sum(axis=-1) + self.target_variance + offset**2

    @kernel
    def r2(self, squared_error: Array) -> Float[Array, " concepts"]:
        """Returns the share of each concept's variance on these images that a fit explains.

        Args:
            squared_error: (concepts,), from the method of that name.

        Returns:
            (concepts,), R²; NaN for a concept that is constant.

        >>> round(Moments.of([[1], [3]], [[0], [4]]).r2(jnp.ones(1)).item(), 3)
        0.75
        """
        scale = inverse_spread(self.target_mean, self.target_variance)
        return jnp.where(scale > 0, 1 - squared_error * scale**2, jnp.nan)


def _column_mean(term: Callable[[Array], Array], rows: Array, count: int | Array) -> Array:
    """Returns the mean of `term` over the first `count` rows."""
    # XLA's CPU back end would give a large term fresh pages on every call, which is slow.
    size = min(len(rows), _BLOCK_ROWS)
    if rows.size < _LARGE or jax.default_backend() != "cpu":
        size = len(rows)

    def block(index: int | Array) -> Array:
        """Sums `term` over one block of rows, without padding and rows already counted."""
        start = jnp.minimum(index * size, len(rows) - size)  # the last block may overlap
        positions = (start + jnp.arange(size))[:, None]
        values = term(jax.lax.dynamic_slice_in_dim(rows, start, size))
        counted = (positions >= index * size) & (positions < count)
        return jnp.where(counted, values, 0).sum(axis=0)

    def add_block(index: Array, total: Array) -> Array:
        return total + block(index)

    total = block(0)
    if size < len(rows):
        total = jax.lax.fori_loop(1, math.ceil(len(rows) / size), add_block, total)
    return total / jnp.maximum(count, 1).astype(jnp.float32)


@jax.jit
def batch_moments(features: Array, targets: Array, count: int | Array) -> Moments:
    """Computes the moments of the first `count` rows; the others are finite padding."""
    divisor = jnp.maximum(count, 1).astype(jnp.float32)
    # Measuring from the first row makes a constant column exactly zero.
    feature_shift = _column_mean(lambda rows: rows - features[0], features, count)
    target_mean = targets[0] + _column_mean(lambda rows: rows - targets[0], targets, count)
    present = (jnp.arange(len(features)) < count)[:, None]
    centred = jnp.where(present, features - features[0] - feature_shift, 0)
    # Centring one side of a product is enough, but for the rounding left in that side's mean.
    cross = inner(targets, centred) - target_mean[:, None] * centred.sum(axis=0)
    return Moments(
        count=jnp.asarray(count, jnp.int32),
        feature_mean=features[0] + feature_shift,
        target_mean=target_mean,
        feature_covariance=inner(centred, centred) / divisor,
        cross_covariance=cross / divisor,
        target_variance=_column_mean(lambda rows: (rows - target_mean) ** 2, targets, count),
    )


@jax.jit
def weighted_moments(features: Array, targets: Array, weights: Array) -> Moments:
    """Computes the moments of weighted rows.

    It uses only sums over chunks of the rows, so that rows on several devices stay where they are.
    """
    count = weights.sum()
    shares = _share(weights, count)
    positions = jnp.arange(len(weights))
    is_first = positions == jnp.where(weights > 0, positions, len(weights)).min()

    def mean(shares: Array, rows: Array, origin: Array | float) -> Array:
        """Returns the rows' weighted mean, measured from `origin`."""
        return weighted_sum(lambda s, r: jnp.sum(s[:, None] * (r - origin), axis=0), shares, rows)

    # Measuring from one row makes a constant column exactly zero.
    origins = [mean(is_first.astype(jnp.float32), rows, 0) for rows in (features, targets)]
    shifts = [mean(shares, *pair) for pair in zip((features, targets), origins, strict=True)]

    def products(shares: Array, features: Array, targets: Array) -> tuple[Array, Array, Array]:
        """Returns some rows' parts of the two covariances and of the targets' variance."""
        features, targets = features - origins[0] - shifts[0], targets - origins[1] - shifts[1]
        weighted = shares[:, None] * features
        variance = jnp.sum(shares[:, None] * targets**2, axis=0)
        return inner(features, weighted), inner(targets, weighted), variance

    covariances = weighted_sum(products, shares, features, targets)
    return Moments(count, origins[0] + shifts[0], origins[1] + shifts[1], *covariances)


@jax.jit
def blend_places(places: Moments, photos: Moments) -> Moments:
    """Blends the moments of photos' places with those of the photos' means, for a fit to use.

    An encoder's regions all carry much of the whole photo, so each place's target is moved
    further from its photo's mean. And a place's noise averages out in a photo, so the photos
    count too: places alone would shrink their scores.
    """
    cross_within = places.cross_covariance - photos.cross_covariance
    variance_within = places.target_variance - photos.target_variance
    sharpened = dataclasses.replace(
        places,
        count=photos.count,
        cross_covariance=photos.cross_covariance + _CONTRAST * cross_within,
        target_variance=photos.target_variance + _CONTRAST**2 * variance_within,
    )
    return sharpened.merge(dataclasses.replace(photos, count=_PHOTO_WEIGHT * photos.count))


def no_moments(features: int, concepts: int) -> Moments:
    """Returns the moments of no images, from which a running total starts."""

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


def of_concepts(moments: Moments, block: slice) -> Moments:
    """Returns the moments with only the concepts in `block`."""
    return dataclasses.replace(
        moments,
        target_mean=moments.target_mean[block],
        cross_covariance=moments.cross_covariance[block],
        target_variance=moments.target_variance[block],
    )
