"""Loads models and image processors from Hugging Face."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image


def from_hub(loader: Any, name: str | None, **options: Any) -> Any:
    """Calls `loader.from_pretrained` without its warnings, and loads models in float32 by default.

    Callers check for themselves that the weights have loaded.
    """
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    # transformers' bar for loading would interrupt ours. The hub's bar for a download stays.
    hook = logging.set_tqdm_hook(lambda bar, args, given: bar(*args, **given | {"disable": True}))
    if "Model" in loader.__name__ or issubclass(loader, torch.nn.Module):
        options.setdefault("dtype", torch.float32)
    try:
        return loader.from_pretrained(name, **options)
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def image_processor(name: str) -> Callable[[Image.Image], torch.Tensor]:
    """Loads a model's image processor, as a function from a PIL image to a tensor."""
    from transformers import AutoImageProcessor

    processor = from_hub(AutoImageProcessor, name)
    return lambda image: processor(images=image, return_tensors="pt")["pixel_values"][0]
