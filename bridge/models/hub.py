"""Loads models and image processors from Hugging Face."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from bridge.photos.charts import patterns

_MID_GREY = 127.5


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


def _as_function(processor: Any) -> Callable[[Image.Image], torch.Tensor]:
    return lambda image: processor(images=image, return_tensors="pt")["pixel_values"][0]


def image_processor(name: str) -> Callable[[Image.Image], torch.Tensor]:
    """Loads a model's image processor, as a function from a PIL image to a tensor."""
    from transformers import AutoImageProcessor

    return _as_function(from_hub(AutoImageProcessor, name))


def encoder_processor(name: str) -> Callable[[Image.Image], torch.Tensor]:
    """Loads an image processor for RGB pictures, made quicker if it only resizes and scales.

    Those steps take a third of the processor's time when they are done directly, which they are
    if that gives the same bits.
    """
    function, picture = image_processor(name), patterns()[0]
    expected = function(picture)

    def directly(mode: str, image: Image.Image) -> torch.Tensor:
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
        (resized,) = interpolate(pixels, expected.shape[1:], mode=mode, antialias=True)
        inputs = resized.to(torch.float32, memory_format=torch.contiguous_format)
        return inputs.sub_(_MID_GREY).div_(_MID_GREY)

    for mode in ("bicubic", "bilinear"):
        if torch.equal(directly(mode, picture), expected):
            return functools.partial(directly, mode)
    return function


def saved_processor(name: str) -> Callable[[Image.Image], torch.Tensor] | None:
    """Loads a model's image processor, or returns `None` if its folder has none.

    A Trainer's `checkpoint-500` may have left that in the folder above it.
    """
    if not (folder := Path(name)).is_dir():
        return image_processor(name)
    folders = [folder, folder.parent] if folder.name.startswith("checkpoint-") else [folder]
    for searched in folders:
        if any(searched.glob("*processor_config.json")):
            return image_processor(str(searched))
    return None


def usual_processor(config: Any) -> Callable[[Image.Image], torch.Tensor] | None:
    """Returns transformers' default image processor for an architecture, if it has one."""
    from transformers import IMAGE_PROCESSOR_MAPPING

    classes = IMAGE_PROCESSOR_MAPPING.get(type(config), None)
    return _as_function(classes["torchvision"]()) if classes else None
