"""Channels that are built by hand to detect one thing each, and photos that hold those things."""

from collections import OrderedDict

import numpy as np
import skimage.data
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import nn
from torch.nn import functional
from torchvision import transforms

from benchmarks import cues

_STRIPED = ("striped", "black and white stripes", "parallel lines")
# What each channel detects, and the words that are true of that.
ANSWERS = {
    "red": {"red", "red to yellow"},  # it fires on the logo's yellow letters too
    "green": {"green"},
    "stripes across": {
        "horizontal edges",
        "fine horizontal lines",
        "horizontal stripes",
        *_STRIPED,
    },
    "stripes down": {"vertical edges", "fine vertical lines", "vertical stripes", *_STRIPED},
    "logo": {"logo", "sticker", "label", "watermark"},
}
_PERIOD = 8
_BACKGROUNDS = ("brick", "grass", "gravel", "camera", "coins", "moon")


class Found(nn.Module):
    def forward(self, pixels):
        red, green, blue = pixels.split(1, dim=1)
        grey = pixels.mean(dim=1, keepdim=True)
        wave = torch.exp(2j * torch.pi * torch.arange(4 * _PERIOD + 1) / _PERIOD) / _PERIOD / 4
        kernel = torch.stack([wave.real, wave.imag])[:, None, :, None].expand(-1, -1, -1, 9) / 9

        def stripes(weights):
            return functional.conv2d(grey, weights, padding="same").norm(dim=1, keepdim=True) - 0.2

        maps = [red - green - blue, green - red - blue, stripes(kernel), stripes(kernel.mT)]
        maps.append(2 * (blue - red - 0.25))  # the logo's navy
        return functional.avg_pool2d(torch.cat(maps, dim=1).relu(), 16)


def handmade():
    """The model and its preprocessing."""
    torch.manual_seed(0)
    steps = {"input": nn.Conv2d(3, 3, 1, bias=False), "found": Found()}
    steps["input"].weight.data = torch.eye(3)[..., None, None]
    steps |= {"pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(5, 5)}
    resize = transforms.Resize((cues.SIDE, cues.SIDE))
    return nn.Sequential(OrderedDict(steps)), transforms.Compose([resize, transforms.ToTensor()])


def _draw(photo, target, random):
    if target == "logo":
        return cues.logo(photo, 1, random)[0]
    (left, top), (width, height) = random.integers(10, 140, 2), random.integers(70, 100, 2)
    if target in ("red", "green"):
        ImageDraw.Draw(photo).ellipse((left, top, left + width, top + height), target)
    else:
        lines = np.tile(np.arange(height)[:, None] % _PERIOD < _PERIOD / 2, width)
        lines = lines if target == "stripes across" else lines.T
        photo.paste(Image.fromarray(lines), (int(left), int(top)))
    return photo


def write_photos(folder, count):
    """`count` crops of grey photos for each target, with the target drawn in."""
    random = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number, target in enumerate(list(ANSWERS) * count):
        grey = Image.fromarray(getattr(skimage.data, random.choice(_BACKGROUNDS))())
        left, top = random.integers(0, min(grey.size) - 200, 2)
        crop = ImageOps.fit(grey.crop((left, top, left + 200, top + 200)), (cues.SIDE, cues.SIDE))
        _draw(crop.convert("RGB"), target, random).save(folder / f"{number}.png")
    return folder
