"""From a trace's maps to the small ones that are stored. Importing this imports torch."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.functional import gaussian_blur

from bridge.relevance.channels import MAP_SIZE


def shrink(maps: Tensor, size: int = MAP_SIZE) -> Tensor:
    """(maps, size, size), each scaled so that its largest magnitude is 1."""
    resized = nn.functional.interpolate(
        maps[:, None], (size, size), mode="bilinear", antialias=True
    )
    return nn.functional.normalize(resized[:, 0], p=torch.inf, dim=(1, 2), eps=1e-30)  # type: ignore[arg-type]


def patch_maps(maps: Tensor) -> Any:
    """The positive part as bytes. A map without one, like a class token's, is the whole image."""
    # Strided shortcuts leave relevance on every other position only; the blur closes the gaps.
    smooth = gaussian_blur(shrink(maps.clamp(min=0)), [5, 5], [0.9, 0.9])
    peaks = smooth.amax(dim=(1, 2), keepdim=True)
    return (torch.where(peaks > 0, smooth / peaks, 1) * 255).round().byte().cpu().numpy()
