"""Retrains a last layer against a cue or on new photos, and keeps it close to the old one."""

from collections.abc import Callable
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


def _retrained(
    weight: Array,
    bias: Array,
    features: ArrayLike,
    loss_of: Callable[[Callable[[ArrayLike], Array]], Array],
    has_bias: bool,
    anchor: float,
) -> tuple[Array, Array]:
    """Minimises a loss of the head's logits by L-BFGS, with a penalty on the weight's change.

    The change is stated on `features` that are centred and scaled, so `anchor` has no unit.
    """
    centre = features.mean(axis=0)
    spread = jnp.sqrt(features.var(axis=0).mean()) + 1e-12

    def head(change: tuple[Array, Array]) -> tuple[Array, Array]:
        moved = change[0] / spread
        return weight + moved, bias + has_bias * (change[1] - matmul(moved, centre))

    def loss(change: tuple[Array, Array]) -> Array:
        new_weight, new_bias = head(change)
        error = loss_of(lambda rows: two_or_more(matmul(rows, new_weight.T) + new_bias))
        return error + anchor * jnp.sum(change[0] ** 2)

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


@jax.jit
def refit(
    weight: Float[Array, "classes features"],
    bias: Float[Array, " classes"],
    features: Float[Array, "images features"],
    labels: Array,
    shares: Float[Array, " images"],
    has_bias: bool = True,
    anchor: float = _ANCHOR,
) -> tuple[Array, Array]:
    """Retrains the head by weighted logistic regression, and returns its weight and bias.

    `shares` says how much each photo counts, and sums to 1.
    """

    def loss(logits: Callable[[ArrayLike], Array]) -> Array:
        errors = optax.softmax_cross_entropy_with_integer_labels(logits(features), labels)
        return matmul(shares, errors)

    return _retrained(weight, bias, features, loss, has_bias, anchor)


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
    without = jnp.where(training.had_cue[:, None], training.covered, training.plain)
    shares = 1 / jnp.sum(training.labels[:, None] == jnp.arange(max(len(bias), 2)), axis=0).clip(1)
    shares = shares[training.labels] / shares[training.labels].sum()  # classes count equally

    def loss(logits: Callable[[ArrayLike], Array]) -> Array:
        versions = jnp.stack([logits(rows) for rows in training[:3]])
        labels = jnp.broadcast_to(training.labels, versions.shape[:2])
        errors = optax.softmax_cross_entropy_with_integer_labels(versions, labels).mean(axis=0)
        moves = versions[1] - logits(without)
        lift = moves[:, cued_class] - moves[jnp.arange(len(moves)), training.labels]
        others = shares * (training.labels != cued_class)
        lifting = matmul(others, jnp.maximum(lift, 0) ** 2) / others.sum().clip(1e-9)
        return matmul(shares, errors) + invariance * lifting

    return _retrained(weight, bias, training.plain, loss, has_bias, anchor)
