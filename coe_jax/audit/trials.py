"""Measures what a trial of edited photos shows, and how far a view of the photos leaks a class."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coe_jax.arrays import ArrayLike, as_float, check_shape, matmul
from coe_jax.composing import kernel

_Z = 1.96  # intervals hold 95%
# Where an edit and its control disagree, the edit is taken to be the one that flips the photo this
# often, if the model relies on the cue.
_WINS = 0.95


class TrialOutcome(NamedTuple):
    """The result of one trial: how many photos an edit and its control flip, and the effect."""

    photos: Array
    flipped: Array  # photos whose answer the edit changed
    control_flipped: Array
    flips_interval: Array  # (2,): of the share of photos that the edit flips
    effect: Array  # the share of the way to the goal that the edit goes, beyond the control
    effect_interval: Array  # (2,)
    log_evidence: Array  # that the edit flips more than its control; see `trial_outcome`


def _wilson(count: Array, total: Array) -> Array:
    """Returns Wilson's 95% interval for the share `count` / `total`."""
    centre = (count + _Z**2 / 2) / (total + _Z**2)
    half = _Z * jnp.sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    return jnp.stack([centre - half, centre + half]).clip(0, 1)


def _first_of_each_source(marked: Array, sources: Array) -> Array:
    """Keeps, of the marked photos that share a source, only the first."""
    order = jnp.lexsort((~marked, sources))
    opens_a_source = jnp.ones_like(marked).at[1:].set(jnp.diff(sources[order]) != 0)
    return marked & jnp.zeros_like(marked).at[order].set(opens_a_source)


@jax.jit
def _outcome(
    before: Array, edited: Array, control: Array, goal: Array, sources: Array | None
) -> TrialOutcome:
    """Computes `trial_outcome` from arrays that have been checked."""
    tried = ~jnp.isnan(before)
    photos = tried.sum()
    total = jnp.maximum(photos, 1).astype(before.dtype)
    flips, control_flips = tried & (edited > 0), tried & (control > 0)
    votes = flips != control_flips
    if sources is not None:
        votes = _first_of_each_source(votes, sources)
    wins = jnp.sum(votes & flips, dtype=before.dtype)
    losses = jnp.sum(votes & control_flips, dtype=before.dtype)

    way = jnp.maximum(jnp.where(tried, goal - before, 0).sum() / total, 1e-9)
    gains = jnp.where(tried, edited - control, 0) / way
    effect = gains.sum() / total
    variance = jnp.where(tried, (gains - effect) ** 2, 0).sum() / jnp.maximum(total - 1, 1)
    half = _Z * jnp.sqrt(variance / total)
    return TrialOutcome(
        photos=photos,
        flipped=flips.sum(),
        control_flipped=control_flips.sum(),
        flips_interval=_wilson(flips.sum(dtype=before.dtype), total),
        effect=effect,
        effect_interval=jnp.stack([effect - half, effect + half]),
        log_evidence=wins * jnp.log(2 * _WINS) + losses * jnp.log(2 * (1 - _WINS)),
    )


@kernel
def trial_outcome(
    before: ArrayLike,
    edited: ArrayLike,
    control: ArrayLike,
    goal: ArrayLike,
    sources: ArrayLike | None = None,
) -> TrialOutcome:
    """Compares an edit of some photos with a control edit of the same photos.

    The evidence is Wald's sequential test on the photos that only one of the two edits flips. If
    neither flips more than the other, the chance that it ever reaches 1/α is at most α, however
    often one looks and goes on. The logarithms from separate photos add up.

    Args:
        before: (photos,): margins, which pass zero where the answer changes. NaN pads.
        edited: The margins after the edit.
        control: The margins after the control edit.
        goal: The margin that counts as all of the way.
        sources: (photos,): whole numbers, equal for edits that were made from the same donor and
            control. Those are not independent, so only the first on which the two edits disagree
            is evidence. By default each photo has a source of its own.

    >>> outcome = trial_outcome([-2, -2, -2], [1, 2, -1], [-2, -1, -1], goal=2)
    >>> int(outcome.flipped), float(outcome.effect)
    (2, 0.5)
    """
    margins = [as_float(part) for part in (before, edited, control)]
    check_shape("before", margins[0], photos=None)
    check_shape("edited", margins[1], photos=len(margins[0]))
    check_shape("control", margins[2], photos=len(margins[0]))
    numbers = None if sources is None else jnp.asarray(sources)
    if numbers is not None:
        check_shape("sources", numbers, photos=len(margins[0]))
    return _outcome(margins[0], margins[1], margins[2], as_float(goal), numbers)


@kernel
@functools.partial(jax.jit, static_argnames=("classes", "neighbours"))
def leak_auc(
    values: Float[Array, "photos width"], labels: Array, classes: int, neighbours: int = 9
) -> Float[Array, " classes"]:
    """Measures how well the labels of a photo's nearest neighbours tell each class from the rest.

    Args:
        values: A view of the photos that should not reveal their class. Distance is Euclidean.
        labels: (photos,), from 0.
        classes: How many there are. One without photos gets NaN.
        neighbours: How many other photos vote. It must be less than their number.

    Returns:
        The area under the ROC curve: 0.5 is chance, and 1 gives the class away.

    >>> values = jnp.array([[0.0], [1], [8], [9]])
    >>> leak_auc(values, jnp.array([0, 0, 1, 1]), 2, neighbours=1).tolist()
    [1.0, 1.0]
    """
    values = values.astype(jnp.float32)
    values -= values.mean(axis=0)
    nearness = 2 * matmul(values, values.T) - jnp.sum(values**2, axis=1)[None]
    nearness = jnp.where(jnp.eye(len(values), dtype=bool), -jnp.inf, nearness)
    members = jax.nn.one_hot(labels, classes, dtype=jnp.float32)
    votes = members[jax.lax.top_k(nearness, neighbours)[1]].sum(axis=1)
    # (votes, classes): how many of the class's photos, and of the others, got that many.
    has_votes = jax.nn.one_hot(votes.astype(int), neighbours + 1, dtype=jnp.float32, axis=0)
    inside = (has_votes * members[None]).sum(axis=1)
    outside = (has_votes * (1 - members[None])).sum(axis=1)
    beaten = jnp.cumsum(outside, axis=0) - outside / 2
    return (inside * beaten).sum(axis=0) / (inside.sum(axis=0) * outside.sum(axis=0))
