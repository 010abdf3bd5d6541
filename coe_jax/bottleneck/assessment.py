"""Checks a fitted bottleneck against data."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from coe_jax.arrays import ArrayLike
from coe_jax.bottleneck.metrics import x_factuality
from coe_jax.bottleneck.model import ConceptBottleneck
from coe_jax.bottleneck.moments import Moments
from coe_jax.bottleneck.outputs import VALUES, decide, is_changed


class Decisions(NamedTuple):
    """Each image's decision through concepts, beside the head's own."""

    own: Array  # as `predict` gives them
    through_concepts: Array
    changed: Bool[Array, " images"]
    difference: Float[Array, " images"]  # the largest between the two sets of logits
    largest: Float[Array, " images"]  # of the head's logits, in size
    poor_share: Float[Array, " images"]  # of the contributions' sizes, that of poor concepts


@jax.jit
def compare_decisions(
    cbm: ConceptBottleneck, features: Array, poor: Bool[Array, " concepts"]
) -> Decisions:
    """Compares each image's logits and decision through concepts with the head's own.

    It also measures how much of the explanation rests on the concepts that are marked `poor`.
    """
    original, rewritten = cbm.head_logits(features), cbm.logits(features)
    sizes = jnp.abs(cbm.local_contributions(features, 0 if cbm.outputs == VALUES else None))
    return Decisions(
        own=decide(original, cbm.outputs),
        through_concepts=decide(rewritten, cbm.outputs),
        changed=is_changed(original, rewritten, cbm.outputs),
        difference=jnp.abs(original - rewritten).max(axis=1),
        largest=jnp.abs(original).max(axis=1),
        poor_share=(sizes * poor).sum(axis=1) / sizes.sum(axis=1).clip(min=1e-30),
    )


@jax.jit
def concept_r2(weight: Array, bias: Array, moments: Moments) -> Float[Array, " concepts"]:
    """Returns each concept's R² under W and h, on the images that `moments` were taken from."""
    return moments.r2(moments.squared_error(weight, bias))


class Factuality(NamedTuple):
    """X-Factuality@k over the scored classes, and what a random ranking would get."""

    k: int
    mean: float
    std: float
    chance: float
    classes_scored: int


def factuality(
    importance: ArrayLike, valid: np.ndarray, scored: np.ndarray, k: int = 10
) -> Factuality | None:
    """Summarises X-Factuality@k over the classes marked `scored`; `None` if there are none."""
    if not scored.any():
        return None
    k = min(k, valid.shape[1])
    scores = np.asarray(x_factuality(importance, valid, k))[scored]
    chance = float(valid[scored].mean())
    return Factuality(k, float(scores.mean()), float(scores.std()), chance, int(scored.sum()))
