"""From torch models, photos and language models to explanations. Start with `Run`.

Only the names below are public. Importing them does not import torch.
"""

from bridge.bottleneck.named import ConceptFit
from bridge.chain.atlas import Atlas
from bridge.errors import BackendError, ItemError, UnsupportedArchitectureError
from bridge.explanation import Explanation
from bridge.language.client import Endpoint
from bridge.language.local import LocalBackend
from bridge.run import Run

__all__ = [
    "Atlas",
    "BackendError",
    "ConceptFit",
    "Endpoint",
    "Explanation",
    "ItemError",
    "LocalBackend",
    "Run",
    "UnsupportedArchitectureError",
]
