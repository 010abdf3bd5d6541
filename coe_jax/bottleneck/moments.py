"""Means and covariances: all that Eq. 3 needs to know about the data."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from coe_jax.arrays import ArrayLike, as_float, check_shape, inner, inverse_spread, matmul


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Moments:
    """Centred population moments of features and concept targets. A pytree.

    Centred moments stay accurate in float32 when means are large beside spreads, where raw
    sums of squares cancel.
    """

    count: Int[Array, ""]
    feature_mean: Float[Array, " features"]
    target_mean: Float[Array, " concepts"]
    feature_covariance: Float[Array, "features features"]
    cross_covariance: Float[Array, "concepts features"]
    target_variance: Float[Array, " concepts"]

    @classmethod
    def of(cls, features: ArrayLike, targets: ArrayLike) -> "Moments":
        """The moments of one batch: (images, features) and (images, concepts)."""
        features, targets = as_float(features), as_float(targets)
        check_shape("features", features, images=None, features=None)
        check_shape("targets", targets, images=len(features), concepts=None)
        return batch_moments(features, targets, len(features))

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of images together (Chan's update)."""
        count = self.count + other.count
        theirs = other.count / jnp.maximum(count, 1)
        between = theirs * (self.count / jnp.maximum(count, 1))
        feature_gap = other.feature_mean - self.feature_mean
        target_gap = other.target_mean - self.target_mean

        def blend(ours: Array, others: Array, gap: Array) -> Array:
            return ours + (theirs * (others - ours) + between * gap)

        return Moments(
            count,
            self.feature_mean + theirs * feature_gap,
            self.target_mean + theirs * target_gap,
            blend(
                self.feature_covariance,
                other.feature_covariance,
                feature_gap[:, None] * feature_gap,
            ),
            blend(self.cross_covariance, other.cross_covariance, target_gap[:, None] * feature_gap),
            blend(self.target_variance, other.target_variance, target_gap**2),
        )

    def z_scored(self, reference: "Moments") -> "Moments":
        """These moments, had the targets been z-scored with the statistics of `reference`."""
        scale = inverse_spread(reference.target_mean, reference.target_variance)
        return dataclasses.replace(
            self,
            target_mean=(self.target_mean - reference.target_mean) * scale,
            cross_covariance=self.cross_covariance * scale[:, None],
            target_variance=self.target_variance * scale * scale,
        )

    def squared_error(self, weight: Array, bias: Array) -> Float[Array, " concepts"]:
        """The mean of (Wf + h − c)² over these images."""
        offset = matmul(weight, self.feature_mean) + bias - self.target_mean
        spread = weight * (matmul(weight, self.feature_covariance) - 2 * self.cross_covariance)
        return spread.sum(axis=1) + self.target_variance + offset**2

    def r2(self, squared_error: Array) -> Float[Array, " concepts"]:
        """R² from the mean squared error on these images; NaN for a concept that is constant."""
        scale = inverse_spread(self.target_mean, self.target_variance)
        return jnp.where(scale > 0, 1 - squared_error * scale**2, jnp.nan)


def _centre(rows: Array, present: Array, count: Array) -> tuple[Array, Array]:
    # Measuring from the first row makes a constant column exactly zero.
    shifted = jnp.where(present, rows - rows[0], 0)
    mean = shifted.sum(axis=0) / count
    return rows[0] + mean, jnp.where(present, shifted - mean, 0)


@jax.jit
def batch_moments(features: Array, targets: Array, count: int | Array) -> Moments:
    """The moments of the first `count` rows; the others are padding."""
    present = (jnp.arange(len(features)) < count)[:, None]
    divisor = jnp.maximum(count, 1).astype(jnp.float32)
    feature_mean, features = _centre(features, present, divisor)
    target_mean, targets = _centre(targets, present, divisor)
    return Moments(
        jnp.asarray(count, jnp.int32),
        feature_mean,
        target_mean,
        inner(features, features) / divisor,
        inner(targets, features) / divisor,
        jnp.sum(targets**2, axis=0) / divisor,
    )
