"""The few channels of a layer that carry one prediction."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class LeadingChannels(NamedTuple):
    """A layer's leading channels, best first. Only those that are `kept` are nodes."""

    channels: Int[Array, "*images top"]
    weights: Float[Array, "*images top"]  # relevance as a share of the leader's
    kept: Bool[Array, "*images top"]


@functools.partial(jax.jit, static_argnames="top")
def select_circuit(
    relevance: Float[Array, "*images channels"], top: int = 10, threshold: float = 0.7
) -> LeadingChannels:
    """Of a layer's most relevant channels, keeps those that come close to the leader.

    Args:
        relevance: (..., channels), of one layer.
        top: How many channels to consider, at most.
        threshold: The share of the leader's relevance that a channel needs.

    Returns:
        Three (..., top) arrays, best first: the `channels`, their `weights` as a share of the
        leader's relevance, and which are `kept`. A layer without positive relevance keeps nothing.

    >>> leading = select_circuit(jnp.array([1.0, 8.0, 10.0]))
    >>> leading.channels[leading.kept].tolist()
    [2, 1]
    """
    relevance = jnp.asarray(relevance, jnp.float32)
    values, channels = jax.lax.top_k(relevance, min(top, relevance.shape[-1]))
    leader = values[..., :1]
    weights = jnp.where(leader > 0, values / jnp.where(leader > 0, leader, 1), 0)
    kept = (values > 0) & (weights >= threshold)
    return LeadingChannels(channels, weights, kept)
