"""Layers and their channels. Importing this needs no torch."""

from typing import NamedTuple

# Gradient × activation needs no rules, and still depends on the class.
MEASURES = ("relevance", "gradient", "activation")
TOKENS_FIRST = -1  # as a layer's axis: its output is (tokens, images, channels)
MAP_SIZE = 28


class Layer(NamedTuple):
    name: str
    channels: int
    axis: int  # of the channels in the layer's output
    depth: float  # the share of the model's weighted layers that have run by its end
