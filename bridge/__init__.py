"""Turns torch models and photos into arrays. Importing this does not import torch."""

from bridge.errors import UnsupportedArchitectureError
from bridge.extraction import channel_relevance, extract_features
from bridge.relevance.custom import register_rule

__all__ = ["UnsupportedArchitectureError", "channel_relevance", "extract_features", "register_rule"]
