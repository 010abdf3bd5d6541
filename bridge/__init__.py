"""From torch models and photos to arrays. Importing this does not import torch."""

import importlib
import importlib.util
from typing import Any

from bridge.errors import UnsupportedArchitectureError
from bridge.extraction import channel_relevance, extract_features
from bridge.relevance.custom import register_rule

# Names that are public here but live in `coe_experiments`: the only import that runs upward.
_ALIASES = (
    "Atlas",
    "BackendError",
    "ConceptFit",
    "Endpoint",
    "Explanation",
    "ItemError",
    "LocalBackend",
    "Run",
)

__all__ = ["UnsupportedArchitectureError", "channel_relevance", "extract_features", "register_rule"]
__all__ += _ALIASES


def __getattr__(name: str) -> Any:
    if name not in _ALIASES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # In a checkout that has not been installed, the package goes by its folder's name.
    package = "coe_experiments" if importlib.util.find_spec("coe_experiments") else "experiments"
    return getattr(importlib.import_module(package), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_ALIASES})
