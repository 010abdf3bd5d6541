"""Holds Chain-of-Explanation's mathematics: channels' rankings, polysemanticity and circuits."""

from coe_jax.chain.atoms import SHOWN
from coe_jax.chain.circuit import leading_channels, unusual_channels
from coe_jax.chain.leads import Decision, decisive_fall, share_of
from coe_jax.chain.ranking import best_concepts
from coe_jax.chain.simulation import simulate

__all__ = [
    "SHOWN",
    "Decision",
    "best_concepts",
    "decisive_fall",
    "leading_channels",
    "share_of",
    "simulate",
    "unusual_channels",
]
