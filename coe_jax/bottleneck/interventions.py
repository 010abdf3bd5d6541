"""Removes concepts from a model, and finds the fewest concepts that decide a prediction."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from coe_jax.arrays import ArrayLike, as_float, check_shape, matmul
from coe_jax.bottleneck.model import ConceptBottleneck, of_each_fit
from coe_jax.bottleneck.outputs import EXCLUSIVE, VALUES, per_class
from coe_jax.composing import kernel


@kernel
@of_each_fit
def remove_concepts(cbm: ConceptBottleneck, removed: ArrayLike) -> ConceptBottleneck:
    """Returns the model in which the marked concepts always score zero.

    Args:
        cbm: The bottleneck, which stays as it is.
        removed: (concepts,), true for those to remove.

    Returns:
        A bottleneck whose `head_weight` and `head_bias` are a new last layer that behaves that way.

    >>> from coe_jax import from_projection
    >>> cbm = from_projection(jnp.eye(2), [0, 0], [[3, 1]], None)
    >>> remove_concepts(cbm, [True, False]).head_weight.round().astype(int).tolist()
    [[0, 1]]
    """
    removed = as_float(removed)
    check_shape("removed", removed, concepts=len(cbm.weight))
    taken = jnp.where(removed > 0, cbm.class_weight, 0)
    return dataclasses.replace(
        cbm,
        class_weight=cbm.class_weight - taken,
        head_weight=cbm.head_weight - matmul(taken, cbm.weight),
        head_bias=cbm.head_bias - matmul(taken, cbm.bias),
    )


class Flip(NamedTuple):
    """A smallest set of concept edits after which `rival` overtakes the predicted class."""

    possible: Bool[Array, ""]
    rival: Int[Array, ""]
    changed: Bool[Array, " concepts"]
    scores: Float[Array, " concepts"]  # after the edits
    gains: Float[Array, " concepts"]  # how much of the lead each edit takes away


def _ways_to_change(cbm: ConceptBottleneck, logits: Array) -> tuple[Array, Array]:
    """Returns, for each class or label, how concepts close its gap to a change, and that gap."""
    if cbm.outputs == VALUES:
        raise ValueError("Values decide nothing that could change. Use local_contributions.")
    if cbm.outputs != EXCLUSIVE:
        return jnp.where(logits[:, None] > 0, -cbm.class_weight, cbm.class_weight), jnp.abs(logits)
    weight, logits = per_class(cbm.class_weight), per_class(logits)
    return weight - weight[logits.argmax()], logits.max() - logits


@kernel
@jax.jit
@of_each_fit
def fewest_changes(
    cbm: ConceptBottleneck, features: Array, low: Array | float = -2, high: Array | float = 2
) -> Flip:
    """Finds the fewest concepts that, moved to `low` or `high`, change one image's prediction.

    Edits add up, so taking the largest first is optimal. `vmap` it over images. For
    independent labels, the `rival` is the label that is turned on or off. Values are refused.

    Args:
        cbm: The bottleneck.
        features: (features,), of one image.
        low: The score to which a concept may be lowered; one for all, or (concepts,).
        high: The score to which it may be raised, likewise.

    Returns:
        Whether a change is `possible`, the `rival` class that overtakes, and three (concepts,)
        arrays: which are `changed`, the `scores` afterwards, and each edit's `gains` on the lead.

    >>> from coe_jax import from_projection
    >>> cbm = from_projection(jnp.eye(2), [0, 0], [[3, 0], [0, 1]], None)
    >>> flip = fewest_changes(cbm, jnp.array([1.0, 0.0]))
    >>> int(flip.rival), flip.changed.tolist()
    (1, [True, False])
    """
    check_shape("features", features, features=cbm.weight.shape[1])
    scores = cbm.concepts(features)
    # From here on, each row is about one way for the prediction to change.
    slopes, leads = _ways_to_change(cbm, cbm.classify(scores))
    edited = jnp.where(slopes > 0, high, low)
    gains = jnp.maximum(slopes * (edited - scores), 0)
    largest_first = jnp.argsort(-gains, axis=1)
    closed = jnp.cumsum(jnp.take_along_axis(gains, largest_first, axis=1), axis=1)
    needed = jnp.sum(closed <= leads[:, None], axis=1) + 1
    # Among equally cheap rivals, the one that is nearer.
    rival = jnp.argmin(jnp.where(needed == needed.min(), leads, jnp.inf))
    possible = needed[rival] <= len(scores)
    places = jnp.argsort(largest_first[rival])  # each concept's place in the order of edits
    changed = possible & (places < needed[rival])
    return Flip(
        possible=possible,
        rival=rival,
        changed=changed,
        scores=jnp.where(changed, edited[rival], scores),
        gains=gains[rival] * changed,
    )
