"""Finds a channel's atoms: the words that its patches have in common (CoE, S2.1).

A group of patches is described by the few words that score highest over all of it, and its fit is
the sum of those scores. Groups merge while one set of words serves both nearly as well as two. So
patches of one kind end with the same atoms, and each further kind brings its own.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from coe_jax.arrays import ArrayLike, as_float, check_finite, top_k
from coe_jax.composing import row_kernel

SHOWN = 2.0  # the score from which a patch shows a word
_MERGE_COST = 0.6  # the most fit that a merge may lose, in patches of the vaguer group
_OWN_WORDS, _SHARED_WORDS = 8, 16  # only each patch's best words and the channel's are tried


class Atoms(NamedTuple):
    """The result of `common_atoms`: each patch's words and group, and each word's count.

    A patch that is not present has −1 in `words` and `groups`.
    """

    words: Int[Array, "*channels patches atoms"]
    counts: Float[Array, "*channels words"]
    groups: Int[Array, "*channels patches"]


def _largest(values: Array, count: int) -> Array:
    """Returns the positions of the `count` largest values on the last axis, largest first.

    For so few, this is far quicker on a CPU than `top_k`.
    """
    picked = []
    for _ in range(count):
        picked.append(values.argmax(axis=-1, keepdims=True))
        positions = jax.lax.broadcasted_iota(picked[-1].dtype, values.shape, values.ndim - 1)
        values = jnp.where(positions == picked[-1], -jnp.inf, values)
    return jnp.concatenate(picked, axis=-1)


def _fit(totals: Array, atoms: int) -> Array:
    """Returns each group's fit: the sum of its `atoms` highest word totals."""
    return jnp.take_along_axis(totals, _largest(totals, atoms), axis=-1).sum(axis=-1)


def _shortlist(scores: Array, atoms: int) -> Array:
    """Returns the words worth trying: each patch's best, then the best over the whole channel."""
    patches, words = scores.shape
    best_of_patch = _largest(scores, min(max(_OWN_WORDS, atoms), words))
    mean = scores.mean(axis=0)
    priority = mean.at[best_of_patch].set(mean[best_of_patch] + jnp.ptp(mean) + 1)
    return top_k(priority, min(best_of_patch.shape[1] * patches + _SHARED_WORDS, words))[1]


class _Groups(NamedTuple):
    """The groups of a channel's patches. Each is kept at the position of one of its patches."""

    of_patch: Int[Array, " patches"]
    sizes: Float[Array, " patches"]  # 0 where there is no group
    totals: Float[Array, "patches words"]
    joint_fits: Float[Array, "patches patches"]  # of each pair, were it merged


def _merge_cheapest(groups: _Groups, atoms: int) -> _Groups:
    """Merges the two groups that lose the least fit by it, unless that costs too much."""
    of_patch, sizes, totals, joint_fits = groups
    fits = _fit(totals, atoms)
    per_patch = jnp.maximum(fits / jnp.maximum(sizes, 1), 1e-6)
    losses = fits[:, None] + fits[None] - joint_fits
    pairs = jnp.triu((sizes > 0)[:, None] & (sizes > 0)[None], k=1)
    costs = jnp.where(pairs, losses / jnp.minimum(per_patch[:, None], per_patch[None]), jnp.inf)
    kept, gone = jnp.divmod(costs.argmin(), len(sizes))

    totals = totals.at[kept].add(totals[gone])
    with_others = _fit(totals + totals[kept][None], atoms)
    merged = _Groups(
        jnp.where(of_patch == gone, kept.astype(of_patch.dtype), of_patch),
        sizes.at[kept].add(sizes[gone]).at[gone].set(0),
        totals,
        joint_fits.at[kept].set(with_others).at[:, kept].set(with_others),
    )
    return jax.tree.map(functools.partial(jnp.where, costs.min() <= _MERGE_COST), merged, groups)


def _of_channel(scores: Array, present: Array, shown: Array, atoms: int) -> tuple[Array, ...]:
    """Groups one channel's patches, and returns the fields of its `Atoms`."""
    patches, words = scores.shape
    scores = jnp.where(present[:, None], scores, 0)
    tried = _shortlist(scores, atoms)
    scores = scores[:, tried]
    alone = _Groups(
        jnp.arange(patches, dtype=jnp.int32),
        present.astype(scores.dtype),
        scores,
        _fit(scores[:, None] + scores[None], atoms),
    )
    groups = jax.lax.fori_loop(1, patches, lambda _, now: _merge_cheapest(now, atoms), alone)

    # A patch takes its group's best words among those that it shows, and then its own best.
    means = (groups.totals / jnp.maximum(groups.sizes, 1)[:, None])[groups.of_patch]
    preference = jnp.where(scores >= shown, means + jnp.ptp(scores) + 1, scores)
    chosen = tried[_largest(preference, atoms)]
    counts = jnp.zeros(words, scores.dtype).at[chosen].add(alone.sizes[:, None])
    return jnp.where(present[:, None], chosen, -1), counts, jnp.where(present, groups.of_patch, -1)


@functools.partial(jax.jit, static_argnames="atoms")
def _of_channels(scores: Array, present: Array, shown: Array, atoms: int) -> Atoms:
    """Maps `_of_channel` over any leading axes."""
    each = functools.partial(_of_channel, shown=shown, atoms=atoms)
    return Atoms(*jnp.vectorize(each, signature="(p,w),(p)->(p,a),(w),(p)")(scores, present))


@row_kernel
def common_atoms(
    scores: ArrayLike,
    present: Bool[Array, "*channels patches"] | None = None,
    *,
    atoms: int = 3,
    shown: float = SHOWN,
) -> Atoms:
    """Gives each patch of each channel a few words, the same ones to patches that are alike.

    Args:
        scores: (..., patches, words): how far each word stands out in each patch, such as its
            cosine in standard deviations among all words. They must be finite.
        present: (..., patches), false for the padding of a channel that has fewer patches.
        atoms: How many words a patch gets. Static under `jit`.
        shown: A patch takes a word of its group's only if its own score for it is this high.

    Returns:
        Each patch's `words`, (..., patches, atoms), best first. Every word's `counts`,
        (..., words), which `cpe` takes. And `groups`, (..., patches), equal for patches of a kind.

    >>> dog, wheel = [5, 4, 0, 0], [0, 0, 4, 5]
    >>> found = common_atoms([dog, wheel, dog], atoms=2)
    >>> found.words.tolist(), found.counts.tolist()
    ([[0, 1], [3, 2], [0, 1]], [2.0, 2.0, 1.0, 1.0])
    """
    scores = as_float(scores)
    if scores.ndim < 2 or not 1 <= atoms <= scores.shape[-1] or scores.shape[-2] == 0:
        raise ValueError(
            f"scores must have shape (..., patches, words), with a patch and at least {atoms} "
            f"words, and atoms must be at least 1; but their shape is {scores.shape}."
        )
    mask = jnp.ones(scores.shape[:-1], bool) if present is None else jnp.asarray(present, bool)
    if mask.shape != scores.shape[:-1]:
        raise ValueError(f"present {mask.shape} must mark the patches of scores {scores.shape}.")
    check_finite("scores", scores)
    return _of_channels(scores, mask, jnp.float32(shown), atoms)
