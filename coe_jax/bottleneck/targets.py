"""Makes concept targets from an image-text encoder's embeddings (Eq. 2 and the text below it)."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coe_jax.arrays import (
    ArrayLike,
    as_float,
    check_shape,
    inverse_spread,
    matmul,
    unit_rows,
    z_scores,
)
from coe_jax.composing import row_kernel

# Beyond this, squared powers of cosines leave the range of float32.
MAX_POWER = 20
PAPER_POWER = 5.0
_STRESS = 0.75
_MAX_Z = 4  # so that one image cannot hold most of a concept's variance
_FEW_NEGATIVE = 0.01
# Brings the cosines of image-text encoders near 1, so that squared powers do not underflow. It
# is a constant, not a statistic, so that moments from separate passes merge.
_COSINE_SCALE = 4.0
SHARPNESS = 100  # about the scale on which CLIP and SigLIP compare cosines


@row_kernel
def cosine_similarity(
    image_embeddings: ArrayLike, text_embeddings: ArrayLike
) -> Float[Array, "*images concepts"]:
    """Returns the cosine of each image with each text (Eq. 2), for embeddings of any length.

    Args:
        image_embeddings: (..., width).
        text_embeddings: (concepts, width).

    Returns:
        (..., concepts), from −1 to 1; 0 for an embedding that is all zeros.

    >>> cosine_similarity([2, 0], [[5, 0], [0, 1]]).round().tolist()
    [1.0, 0.0]
    """
    images, texts = as_float(image_embeddings), as_float(text_embeddings)
    check_shape("text_embeddings", texts, concepts=None, width=images.shape[-1])
    return matmul(unit_rows(images), unit_rows(texts).T)


def check_power(power: float | Array) -> None:
    """Raises unless the power is above 0 and at most `MAX_POWER`."""
    if not 0 < power <= MAX_POWER:
        raise ValueError(f"power must be above 0 and at most {MAX_POWER}, not {power}.")


def signed_power(values: Array, power: float | Array) -> Array:
    """Returns sign(x)·|x|^power, so that an even or fractional power keeps negative cosines low."""
    if not isinstance(power, jax.core.Tracer):
        check_power(power)
        if power == int(power):
            return values * jnp.abs(values) ** (int(power) - 1)
    magnitude = jnp.where(values == 0, 1, jnp.abs(values))
    return jnp.sign(values) * magnitude**power


@row_kernel
def concept_targets(
    cosines: ArrayLike, power: float | Array = 5, *, reference: ArrayLike | None = None
) -> Float[Array, "images concepts"]:
    """Raises cosines to `power`, keeping their signs, and z-scores each concept.

    Args:
        cosines: (images, concepts).
        power: The paper's t. Larger values stress the images that match best.
        reference: Cosines whose mean and spread to use, such as the training set's when
            `cosines` are a test set's. A concept that is constant there gets 0.

    Returns:
        (images, concepts), the `targets` of `fit`.

    >>> concept_targets([[0.1], [0.3]]).round(3).tolist()
    [[-1.0], [1.0]]
    """
    cosines = as_float(cosines)
    check_shape("cosines", cosines, images=None, concepts=None)
    reference = cosines if reference is None else as_float(reference)
    check_shape("reference", reference, images=None, concepts=cosines.shape[1])
    # The z-score ignores scale, and small cosines would underflow once raised and squared.
    largest = jax.lax.stop_gradient(jnp.abs(reference).max(axis=0))
    largest = jnp.where(largest > 0, largest, 1)
    raised = signed_power(reference / largest, power)
    mean = raised.mean(axis=0)
    centred = signed_power(cosines / largest, power) - mean
    return centred * inverse_spread(mean, raised.var(axis=0))


def stressed(z: Array) -> Array:
    """Returns exp(0.75·z), with z capped at 4, which stresses the best matches.

    That is what a fifth power does to cosines of 0.2 ± 0.03, but it works wherever they lie.
    """
    return jnp.exp(_STRESS * jnp.minimum(z, _MAX_Z))


def suits_a_power(cosines: ArrayLike) -> bool:
    """Returns whether nearly all cosines are positive, like CLIP's, so that a power suits them.

    A power of SigLIP's cosines stresses the worst matches.
    """
    return bool(jnp.mean(cosines < 0) <= _FEW_NEGATIVE)


@row_kernel
def exponential_targets(
    cosines: ArrayLike, *, reference: ArrayLike | None = None
) -> Float[Array, "images concepts"]:
    """Makes concept targets for an encoder such as SigLIP, whose cosines are often negative.

    Each concept's cosines are z-scored, capped at 4, put through exp(0.75·z), and z-scored again.
    This takes the place of `concept_targets`.

    Args:
        cosines: (images, concepts).
        reference: Cosines whose mean and spread to use, such as the training set's when
            `cosines` are a test set's. A concept that is constant there gets 0.

    Returns:
        (images, concepts), the `targets` of `fit`.

    >>> exponential_targets([[-0.1], [0.0], [0.1]])[:, 0].round(1)
    Array([-1. , -0.3,  1.4], dtype=float32)
    """
    cosines = as_float(cosines)
    check_shape("cosines", cosines, images=None, concepts=None)
    reference = cosines if reference is None else as_float(reference)
    check_shape("reference", reference, images=None, concepts=cosines.shape[1])
    raised = stressed(z_scores(reference))
    return z_scores(stressed(z_scores(cosines, reference)), raised)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PowerRule:
    """A rule that turns embeddings into the paper's targets, before they are z-scored.

    The targets of its powers stand side by side.
    """

    texts: Float[Array, "concepts width"]
    powers: tuple[float, ...] = dataclasses.field(metadata={"static": True})

    @property
    def width(self) -> int:
        return self.texts.shape[1]

    def __len__(self) -> int:
        return len(self.texts) * len(self.powers)

    def __call__(self, embeddings: Array) -> Array:
        cosines = _COSINE_SCALE * cosine_similarity(embeddings, self.texts)
        return jnp.concatenate([signed_power(cosines, power) for power in self.powers], axis=-1)


def _matches(embeddings: ArrayLike, texts: ArrayLike, general_words: ArrayLike | None) -> Array:
    """Returns cosines with the texts, less each region's soft maximum over any `general_words`.

    Plain regions match every word better than busy ones do, so that without the subtraction every
    word peaks on the background. With it, a region that is clearly "beak" is also no longer a
    little "water".
    """
    cosines = cosine_similarity(embeddings, texts)
    if general_words is None:
        return cosines
    others = SHARPNESS * cosine_similarity(embeddings, general_words)
    return cosines - jax.nn.logsumexp(others, axis=-1, keepdims=True) / SHARPNESS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExponentialRule:
    """A rule that turns embeddings into `exponential_targets`, before their last z-scoring."""

    texts: Float[Array, "concepts width"]
    mean: Float[Array, " concepts"]  # of the matches
    scale: Float[Array, " concepts"]  # 1 / their standard deviation
    general_words: Float[Array, "words width"] | None  # for regions: the same words for every bank

    @classmethod
    def fitted(
        cls, sample: ArrayLike, texts: ArrayLike, general_words: ArrayLike | None
    ) -> "ExponentialRule":
        """Makes the rule from a `sample` of embeddings, (rows, width), typical of those to come."""
        matches = _matches(sample, texts, general_words)
        mean = matches.mean(axis=0)
        return cls(as_float(texts), mean, inverse_spread(mean, matches.var(axis=0)), general_words)

    @property
    def width(self) -> int:
        return self.texts.shape[1]

    def __len__(self) -> int:
        return len(self.texts)

    def __call__(self, embeddings: Array) -> Array:
        return stressed(
            (_matches(embeddings, self.texts, self.general_words) - self.mean) * self.scale
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class JoinedRule:
    """A rule that puts several rules' targets side by side, so that one pass serves them all."""

    rules: "tuple[TargetRule, ...]"

    @property
    def width(self) -> int:
        return self.rules[0].width

    def __len__(self) -> int:
        return sum(map(len, self.rules))

    def __call__(self, embeddings: Array) -> Array:
        return jnp.concatenate([rule(embeddings) for rule in self.rules], axis=-1)


TargetRule = PowerRule | ExponentialRule | JoinedRule
