"""Concept targets from an image-text encoder (Eq. 2 and the text below it)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coe_jax.arrays import ArrayLike, as_float, check_shape, inverse_spread, matmul, unit_rows

# Beyond this, squared powers of cosines leave the range of float32.
MAX_POWER = 20


def cosine_similarity(
    image_embeddings: ArrayLike, text_embeddings: ArrayLike
) -> Float[Array, "*images concepts"]:
    """Eq. 2, for embeddings of any length.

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
    if not 0 < power <= MAX_POWER:
        raise ValueError(f"power must be above 0 and at most {MAX_POWER}, not {power}.")


def signed_power(values: Array, power: float | Array) -> Array:
    """sign(x)·|x|^power, so that an even or fractional power keeps negative cosines low."""
    if not isinstance(power, jax.core.Tracer):
        check_power(power)
        if power == int(power):
            return values * jnp.abs(values) ** (int(power) - 1)
    magnitude = jnp.where(values == 0, 1, jnp.abs(values))
    return jnp.sign(values) * magnitude**power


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
