"""Chooses the images, and the annotated concept, that stand for each channel."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from coe_jax.arrays import inner
from coe_jax.composing import kernel


class TopImages(NamedTuple):
    """Each channel's best images so far, best first. Unfilled places have image −1."""

    scores: Float[Array, "channels top"]
    images: Int[Array, "channels top"]

    @classmethod
    def empty(cls, channels: int, top: int = 15) -> "TopImages":
        """Returns the state before any image has been seen.

        Args:
            channels: How many channels to track.
            top: How many images to keep for each.

        Returns:
            (channels, top) scores of 0 and images of −1.
        """
        scores = jnp.zeros((channels, top), jnp.float32)
        images = jnp.full((channels, top), -1, jnp.int32)
        return cls(scores, images)

    @kernel
    @jax.jit
    def update(
        self, scores: Float[Array, "batch channels"], images: Int[Array, " batch"]
    ) -> "TopImages":
        """Adds a batch to the ranking. Only positive scores count; the earlier image wins a tie.

        Args:
            scores: (batch, channels), such as each channel's relevance on each image.
            images: (batch,), the images' numbers.

        Returns:
            The best of the earlier images and these.

        >>> best = TopImages.empty(channels=1, top=3)
        >>> best.update(jnp.array([[0.2], [-1.0], [0.9]]), jnp.arange(3)).images.tolist()
        [[2, 0, -1]]
        """
        top = self.scores.shape[-1]
        shape = *self.scores.shape[:-1], len(images)
        new_scores = jnp.broadcast_to(jnp.where(scores > 0, scores, 0).astype(jnp.float32).T, shape)
        new_images = jnp.broadcast_to(images.astype(jnp.int32), shape)
        all_scores = jnp.concatenate([self.scores, new_scores], axis=-1)
        all_images = jnp.concatenate([self.images, new_images], axis=-1)
        best, places = jax.lax.top_k(all_scores, top)
        return TopImages(best, jnp.take_along_axis(all_images, places, axis=-1))


@kernel
@jax.jit
def mutual_information(
    active: Bool[Array, "images channels"], present: Bool[Array, "images concepts"]
) -> Float[Array, "channels concepts"]:
    """Measures the mutual information between a channel's firing and a concept's presence (S4.2).

    Args:
        active: (images, channels), true where the channel fires.
        present: (images, concepts), true where the concept is annotated.

    Returns:
        (channels, concepts), in nats, from 0 to ln 2.

    >>> fires = jnp.array([[True], [False]])
    >>> round(mutual_information(fires, fires).item(), 3)
    0.693
    """
    active, present = active.astype(jnp.float32), present.astype(jnp.float32)
    count = len(active)
    both = inner(active, present)
    fires = active.sum(axis=0)[:, None]
    holds = present.sum(axis=0)

    def term(joint: Array, first: Array, second: Array) -> Array:
        """Returns one cell's term of the 2 × 2 table, from its joint and marginal counts."""
        ratio = jnp.where(joint > 0, joint * count / jnp.maximum(first * second, 1), 1)
        return joint / count * jnp.log(ratio)

    return (
        term(both, fires, holds)
        + term(fires - both, fires, count - holds)
        + term(holds - both, count - fires, holds)
        + term(count - fires - holds + both, count - fires, count - holds)
    )


@jax.jit
def best_concepts(
    activations: Float[Array, "images channels"], present: Bool[Array, "images concepts"]
) -> Int[Array, " channels"]:
    """Finds the annotated concept that shares most information with each channel's firing.

    A channel fires on its top tenth of the images.

    Only concepts that go with firing count, not those that go with silence; −1 if none does.
    """
    active = activations > jnp.quantile(activations, 0.9, axis=0)
    together = inner(active.astype(jnp.float32), present.astype(jnp.float32))
    positive = together > active.mean(axis=0)[:, None] * present.sum(axis=0)
    information = jnp.where(positive, mutual_information(active, present), -1)
    return jnp.where(positive.any(axis=1), information.argmax(axis=1), -1)
