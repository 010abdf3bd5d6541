"""Registers relevance rules for users' own layers. Importing this needs no torch."""

from collections.abc import Callable
from typing import Any

LayerRule = Callable[[Any, Any, Any, Any], Any]
LAYER_RULES: dict[type, LayerRule | None] = {}


def register_rule(layer: type, rule: LayerRule | None = None) -> None:
    """Sets how relevance passes through every module of a class, in place of the built-in rules.

    Args:
        layer: An `nn.Module` class whose forward pass takes one tensor and returns one.
        rule: `rule(module, inputs, outputs, relevance)` turns the outputs' relevance into the
            inputs'. By default it passes unchanged, which suits an elementwise function.
    """
    if not isinstance(layer, type):
        raise ValueError(f"A rule is registered for a module's class, not for {layer!r:.60}.")
    LAYER_RULES[layer] = rule
