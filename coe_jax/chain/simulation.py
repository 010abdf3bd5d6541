"""Scores descriptions without a judge, by how well they predict activations on new images."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coe_jax.arrays import inner, matmul, z_scores


class Simulation(NamedTuple):
    """The mean correlations between predicted and true activation."""

    correlation: Float[Array, ""]
    control: Float[Array, ""]  # with the other channels' descriptions in place of its own


@jax.jit
def simulate(
    descriptions: Float[Array, "channels words"],
    word_scores: Float[Array, "images words"],
    activations: Float[Array, "images channels"],
) -> Simulation:
    """Correlates each channel's activations with those that its description predicts.

    A description weighs words, and predicts the weighted sum of their z-scores.
    """
    predicted = matmul(z_scores(word_scores), descriptions.T)
    pairs = inner(z_scores(predicted), z_scores(activations)) / len(activations)
    matched = jnp.diag(pairs)
    return Simulation(
        matched.mean(), (pairs.sum() - matched.sum()) / max(pairs.size - len(matched), 1)
    )
