"""Loads image-text encoders by their names, which have the form "SOURCE:NAME".

A source is a module here with a `load(name)`, or one call of `register`. Importing this needs no
torch.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING

from bridge.models.names import check_source

if TYPE_CHECKING:
    from bridge.encoders.base import Encoder

_REGISTERED: dict[str, Callable[[str], "Encoder"]] = {}


def register(source: str, load: Callable[[str], "Encoder"]) -> None:
    """Makes "SOURCE:NAME" mean `load(NAME)`."""
    _REGISTERED[source] = load


def check_encoder(spec: str) -> None:
    """Raises unless an encoder's name starts with a known source. It loads nothing."""
    modules = {module.name for module in pkgutil.iter_modules(__path__)} - {"base"}
    check_source(spec, sorted({*modules, *_REGISTERED}), "open_clip:ViT-L-14:openai")


def load_encoder(spec: str) -> "Encoder":
    """Loads the encoder that is named "SOURCE:NAME"."""
    check_encoder(spec)
    source, _, name = spec.partition(":")
    load = _REGISTERED.get(source) or importlib.import_module(f"{__name__}.{source}").load
    return load(name)
