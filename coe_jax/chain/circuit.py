"""Selects the few channels of a layer that carry one prediction."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from coe_jax.arrays import top_k
from coe_jax.composing import row_kernel

_LARGEST_SHARE = 0.25  # of a layer's channels, the most that may be marked as leading
_UNUSUAL = 1.5  # relevance is unusual from this many times the channel's mean
_NODES = 3  # the most in one layer
_LEAST_WEIGHT, _LEAST_EXCESS = 0.3, 0.4  # of a node, as shares of its layer's largest


class LeadingChannels(NamedTuple):
    """A layer's leading channels, best first. Only those that are `kept` are nodes."""

    channels: Int[Array, "*images top"]
    weights: Float[Array, "*images top"]  # relevance as a share of the leader's
    kept: Bool[Array, "*images top"]


@row_kernel
@functools.partial(jax.jit, static_argnames="top")
def select_circuit(
    relevance: Float[Array, "*images channels"], top: int = 10, threshold: float = 0.7
) -> LeadingChannels:
    """Keeps those of a layer's most relevant channels that come close to the leader.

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
    values, channels = top_k(relevance, min(top, relevance.shape[-1]))
    leader = values[..., :1]
    weights = jnp.where(leader > 0, values / jnp.where(leader > 0, leader, 1), 0)
    kept = (values > 0) & (weights >= threshold)
    return LeadingChannels(channels, weights, kept)


def leading_channels(relevance: np.ndarray, count: int) -> np.ndarray:
    """Marks a layer's `count` most relevant channels, on the host.

    It marks at most a quarter of the layer, and only channels whose relevance is positive.
    """
    marked = np.zeros(len(relevance), bool)
    most = min(count, int(_LARGEST_SHARE * len(relevance)))
    marked[np.argsort(-relevance, kind="stable")[:most]] = True
    return marked & (relevance > 0)


def unusual_channels(relevance: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Marks the few relevant channels that exceed their `usual` relevance most, on the host.

    An early layer's leaders are much the same for every photo, and say little about this one.
    """
    relevant = (relevance > 0) & (relevance >= _LEAST_WEIGHT * relevance.max())
    excess = np.where(relevant & (relevance >= _UNUSUAL * usual), relevance - usual, 0)
    best = np.argsort(-excess, kind="stable")[:_NODES]
    return np.isin(np.arange(len(excess)), best) & (excess > _LEAST_EXCESS * excess.max())
