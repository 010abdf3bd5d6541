"""Sums each class up by a few concepts for and against it, and states the rest as a remainder.

Choosing concepts by how much of the logit they explain gives nonsense after the second, because
any score that cancels the first ones' errors will do. So the caller says which concepts belong
to a class, and the logit only decides how much each of them counts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coe_jax.arrays import ArrayLike, inner, matmul

MOST_FOR, MOST_AGAINST = 7, 3
_OWN_SHARE = 0.3  # of a class's error, the part that is measured on its own images
_RIDGE = 0.6  # pulls the weights towards the affinities, as a share of each score's variance
_SWEEPS = 40
_SLIGHT = 0.1  # a concept that adds less than this share of what the leading one adds is dropped
# A rival's concept speaks against a class only if it belongs this many times more to the rival.
_FOREIGN = 4


class Summary(NamedTuple):
    """A few concepts' weights for each class.

    logit − mean logit = scores @ weight.T + offset + remainder.
    """

    weight: ArrayLike  # (classes, concepts), with at most ten entries in a row
    offset: ArrayLike  # (classes,)


def _regress(scores: Array, deviation: Array, rows: Array, prior: Array, used: Array) -> Array:
    """Regresses `deviation` on the `used` columns of `scores`, with weights from zero up.

    `rows` weighs the images. A ridge pulls the weights towards a multiple of `prior`, and those
    that add little are dropped.
    """
    centred = (scores - matmul(rows, scores)) * used
    gram = inner(centred * rows[:, None], centred)
    pull = matmul(deviation * rows, centred)
    ridge = _RIDGE * jnp.diag(gram)

    def best_multiple(weight: Array) -> Array:
        """Scales the weights by the factor, from zero up, that fits `deviation` best."""
        variance = jnp.maximum(matmul(weight, matmul(gram, weight)), 1e-30)
        return weight * jnp.maximum(matmul(pull, weight), 0) / variance

    start = best_multiple(prior * used)

    def update(step: Array, weight: Array) -> Array:
        """Takes one step of coordinate descent, on one weight."""
        m = step % len(weight)
        slope = pull[m] - matmul(gram[m], weight) + ridge[m] * (start[m] - weight[m])
        curvature = jnp.maximum(gram[m, m] + ridge[m], 1e-30)
        return weight.at[m].set(jnp.maximum(weight[m] + slope / curvature, 0))

    weight = jax.lax.fori_loop(0, _SWEEPS * len(start), update, start)
    sizes = weight * jnp.sqrt(jnp.diag(gram))
    return best_multiple(jnp.where(sizes >= _SLIGHT * sizes.max(), weight, 0))


def _opposing_concepts(offered: Array, affinity: Array, closeness: Array) -> tuple[Array, Array]:
    """Picks concepts against a class: its closest rivals' leading ones that it lacks itself.

    Returns `MOST_AGAINST` concepts, and for each whether the rival really had such a one.
    """
    _, rivals = jax.lax.top_k(closeness, min(MOST_AGAINST, len(closeness) - 1))
    margins = offered[rivals] - _FOREIGN * affinity
    chosen, is_valid = [], []
    for turn in range(MOST_AGAINST):
        margin = margins[turn % len(rivals)]
        best = jnp.argmax(margin)
        chosen.append(best)
        is_valid.append(margin[best] > 0)
        margins = margins.at[:, best].set(0)
    return jnp.stack(chosen), jnp.stack(is_valid)


@jax.jit
def summarize(
    scores: Float[Array, "images concepts"],
    deviations: Float[Array, "images classes"],
    affinity: Float[Array, "classes concepts"],
    eligible: Array,
) -> Summary:
    """Fits the summary to `deviations`, each logit minus the image's mean logit.

    `affinity`, from zero up, is how much each concept belongs to each class. Only the pairs
    that are marked `eligible` may speak for a class.
    """
    classes, concepts = affinity.shape
    predicted = deviations.argmax(axis=1)
    strengths, leading = jax.lax.top_k(affinity * eligible, min(MOST_FOR, concepts))
    offered = jnp.zeros_like(affinity).at[jnp.arange(classes)[:, None], leading].set(strengths)

    def of_class(index: Array) -> Summary:
        """Fits one class's row of the summary."""
        is_member = predicted == index
        rows = _OWN_SHARE * is_member / jnp.maximum(is_member.sum(), 1) + (1 - _OWN_SHARE) / len(
            is_member
        )
        rows /= rows.sum()
        closeness = matmul(is_member.astype(jnp.float32), deviations).at[index].set(-jnp.inf)
        opposed, is_opposed = _opposing_concepts(offered, affinity[index], closeness)
        columns = jnp.concatenate([leading[index], opposed])
        signs = jnp.concatenate([jnp.ones(len(leading[index])), -jnp.ones(MOST_AGAINST)])
        prior = jnp.concatenate([strengths[index], jnp.zeros(MOST_AGAINST)])
        used = jnp.concatenate([strengths[index] > 0, is_opposed]) & is_member.any()
        deviation = deviations[:, index]
        weight = signs * _regress(scores[:, columns] * signs, deviation, rows, prior, used)
        offset = matmul(rows, deviation - matmul(scores[:, columns], weight))
        # Without a concept, a constant fitted to the class's own images would hide the remainder.
        offset = jnp.where(weight.any(), offset, deviation.mean())
        return Summary(jnp.zeros(concepts).at[columns].add(weight), offset)

    return jax.lax.map(of_class, jnp.arange(classes))


def remainder_shares(summary: Summary, scores: ArrayLike, deviations: ArrayLike) -> Array:
    """Returns, for each image, the remainder's share of its predicted class's deviation."""
    predicted, largest = deviations.argmax(axis=1), deviations.max(axis=1)
    told = jnp.sum(summary.weight[predicted] * scores, axis=1) + summary.offset[predicted]
    return jnp.abs(largest - told) / jnp.maximum(largest, 1e-30)


@jax.jit
def class_affinity(
    targets: Float[Array, "images places concepts"],
    evidence: Float[Array, "images places"],
    members: Float[Array, "images classes"],
) -> Float[Array, "classes concepts"]:
    """Sums each class's images' targets, each averaged over its places by their `evidence`.

    The evidence says how much of the class's logit a place carries.
    """
    shares = evidence / jnp.maximum(evidence.sum(axis=1, keepdims=True), 1e-30)
    return inner(members, jnp.sum(shares[..., None] * targets, axis=1))


def model_affinity(standing_out: ArrayLike, importance: ArrayLike) -> Array:
    """Returns concepts' affinities to classes, for a fit that has no places.

    A concept must stand out in a class's photos and also count in Γ, so this is the geometric mean
    of the two, and zero if either is negative.
    """
    return jnp.sqrt(jnp.maximum(standing_out, 0) * jnp.maximum(importance, 0))
