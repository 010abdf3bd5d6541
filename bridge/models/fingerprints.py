"""Telling whether a model is still the one whose results were cached."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from bridge.hashing import digest


def sample_photos() -> list[Image.Image]:
    """Two fixed, smooth pictures for trying a model out."""
    noise = np.random.RandomState(0).randint(0, 256, (2, 9, 9, 3), dtype=np.uint8)
    return [Image.fromarray(cells).resize((301, 263), Image.Resampling.BILINEAR) for cells in noise]


def summarize(tensor: torch.Tensor) -> list[Any]:
    """Its shape and two weighted sums, rounded so that another processor's last bits agree."""
    values = tensor.detach().cpu().double().numpy().ravel()
    mix = np.random.RandomState(0).rand(2, values.size) ** 4
    sums = (mix * np.abs(values)).sum(axis=1)
    return [tuple(tensor.shape), *(f"{total:.3e}" for total in sums)]


def weight_keys(module: nn.Module) -> dict[str, str]:
    return {
        name: digest(name, value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
        for name, value in module.state_dict().items()
        if isinstance(value, torch.Tensor)
    }


def fingerprint(weights: Iterable[str], *behaviour: torch.Tensor) -> str:
    """A key for `weight_keys`, and for what the code around them did with `sample_photos`."""
    return digest(list(weights), [summarize(tensor) for tensor in behaviour])
