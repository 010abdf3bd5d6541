"""Retrains a last layer so that it ignores a cue, and otherwise stays close to the old one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from coe_jax.arrays import ArrayLike, matmul

_STEPS = 150
_ANCHOR = 0.002
_INVARIANCE = 1.5


class EditedFeatures(NamedTuple):
    """The features of photos: unedited, with the cue inserted, and with its place occluded."""

    plain: ArrayLike  # (images, features)
    cued: ArrayLike
    covered: ArrayLike
    labels: ArrayLike  # (images,)
    had_cue: ArrayLike  # marks the photos that show the cue as they are


def two_or_more(logits: Array) -> Array:
    """Turns a single logit z into the pair (0, z), and leaves several logits as they are."""
    return jnp.concatenate([0 * logits, logits], axis=-1) if logits.shape[-1] == 1 else logits


@jax.jit
def unlearn(
    weight: Float[Array, "classes features"],
    bias: Float[Array, " classes"],
    training: EditedFeatures,
    cued_class: int,
    has_bias: bool = True,
    anchor: float = _ANCHOR,
    invariance: float = _INVARIANCE,
) -> tuple[Array, Array]:
    """Retrains the head so that it no longer relies on a cue, and returns its weight and bias.

    Every version of a photo must get its label, and the cue must not lift its class over that
    label. `invariance` weighs the second demand, and `anchor` the distance from the old weight.

    The labels alone are not enough: a head is sure of its training photos, so a cue can lift its
    class a long way there before it costs anything.
    """
    centre = training.plain.mean(axis=0)
    spread = jnp.sqrt(training.plain.var(axis=0).mean()) + 1e-12
    without = jnp.where(training.had_cue[:, None], training.covered, training.plain)
    shares = 1 / jnp.sum(training.labels[:, None] == jnp.arange(max(len(bias), 2)), axis=0).clip(1)
    shares = shares[training.labels] / shares[training.labels].sum()  # classes count equally

    def head(change: tuple[Array, Array]) -> tuple[Array, Array]:
        """Returns the weight and bias after a change that is stated on centred, scaled features."""
        moved = change[0] / spread
        return weight + moved, bias + has_bias * (change[1] - matmul(moved, centre))

    def loss(change: tuple[Array, Array]) -> Array:
        new_weight, new_bias = head(change)

        def logits(features: Array) -> Array:
            return two_or_more(matmul(features, new_weight.T) + new_bias)

        versions = jnp.stack([logits(rows) for rows in training[:3]])
        labels = jnp.broadcast_to(training.labels, versions.shape[:2])
        errors = optax.softmax_cross_entropy_with_integer_labels(versions, labels).mean(axis=0)
        moves = versions[1] - logits(without)
        lift = moves[:, cued_class] - moves[jnp.arange(len(moves)), training.labels]
        others = shares * (training.labels != cued_class)
        return (
            matmul(shares, errors)
            + invariance * matmul(others, jnp.maximum(lift, 0) ** 2) / others.sum().clip(1e-9)
            + anchor * jnp.sum(change[0] ** 2)
        )

    optimizer, value_and_slope = optax.lbfgs(), optax.value_and_grad_from_state(loss)

    def step(_: Array, state: tuple) -> tuple:
        change, memory = state
        value, slope = value_and_slope(change, state=memory)
        update, memory = optimizer.update(
            slope, memory, change, value=value, grad=slope, value_fn=loss
        )
        return optax.apply_updates(change, update), memory

    start = jnp.zeros_like(weight), jnp.zeros_like(bias)
    change, _ = jax.lax.fori_loop(0, _STEPS, step, (start, optimizer.init(start)))
    return head(change)
