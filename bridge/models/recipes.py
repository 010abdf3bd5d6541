"""Describes ordinary preprocessing by a few values, which a flag can give and a test can vary."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

_SCALINGS = (
    "mean=0.485,0.456,0.406 std=0.229,0.224,0.225",
    "mean=0.5 std=0.5",
    "mean=0 std=1",
)
_SIDES = 32, 64, 96, 128, 224, 320, 448
BGR = "colours=bgr"
# What people commonly train with. Each changes only what it names.
COMMON_COLOURS = (*_SCALINGS, BGR, *(f"{BGR} {scaling}" for scaling in _SCALINGS))
COMMON = (
    *COMMON_COLOURS,
    *(
        f"size={side} crop=1 fit=squash {scaling}"
        for side, scaling in itertools.product(_SIDES, _SCALINGS)
    ),
)
EXAMPLE = '--preprocess="size=128 crop=1 mean=0.5 std=0.5"'
INTERPOLATIONS = "bilinear", "bicubic", "lanczos", "nearest"
NEEDED = "size", "crop", "fit", "interpolation", "mean", "std"  # for a whole recipe


def _numbers(text: str) -> tuple[float, ...]:
    """Parses numbers that are separated by commas."""
    return tuple(map(float, text.split(",")))


def _sides(text: str) -> tuple[int, ...]:
    """Parses "SIDE" or "HEIGHTxWIDTH" as a height and a width."""
    return tuple(map(int, text.split("x") if "x" in text else [text, text]))


_READERS: dict[str, Callable[[str], Any]] = {
    "size": _sides,
    "crop": float,
    "fit": str,
    "interpolation": str,
    "mean": _numbers,
    "std": _numbers,
    "colours": str.lower,
}


def named_settings(text: str | None) -> dict[str, Any]:
    """Parses a text such as "size=128 crop=1" into the fields of a `Recipe` that it names."""
    pairs = [word.partition("=")[::2] for word in (text or "").split()]
    if unknown := [name for name, _ in pairs if name not in _READERS]:
        raise ValueError(f"{unknown[0]!r} is none of {', '.join(_READERS)}")
    return {name: _READERS[name](value) for name, value in pairs}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The resizing, cropping and normalisation of a photo, by default ImageNet's.

    `mean` and `std` are of pixels from 0 to 1, in the order of `colours`.
    """

    size: tuple[int, ...] = (224, 224)
    crop: float = 0.875  # the share of the side that is kept
    fit: str = "center"  # "squash" ignores the proportions, and "border" pads
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    colours: str = "rgb"
    grey: bool = False

    def __post_init__(self) -> None:
        if len(self.size) != 2 or min(*self.size, *self.std, self.crop) <= 0:
            raise ValueError("size is SIDE or HEIGHTxWIDTH; it, crop and std are above zero")
        if not {len(self.mean), len(self.std)} <= {1, 3}:
            raise ValueError("mean and std are one number or three")
        if self.fit not in ("center", "squash", "border"):
            raise ValueError("fit is center, squash or border")
        if self.interpolation not in INTERPOLATIONS:
            raise ValueError("interpolation is nearest, bilinear, bicubic or lanczos")
        if self.colours not in ("rgb", "bgr"):
            raise ValueError("colours is rgb or bgr")

    def changed(self, text: str) -> "Recipe":
        """Returns a copy with the changes in a text such as "size=128 crop=1"."""
        try:
            return dataclasses.replace(self, **named_settings(text))
        except ValueError as error:
            raise ValueError(f"Cannot read the preprocessing {text!r}: {error}.") from error

    def __str__(self) -> str:
        """Writes the recipe in the form that `changed` reads."""
        mean, std = (",".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std))
        text = (
            f"size={self.size[0]}x{self.size[1]} crop={self.crop:.4g} fit={self.fit} "
            f"interpolation={self.interpolation} mean={mean} std={std}"
        )
        if self.grey:
            return f"{text}, in greyscale"
        return f"{text} {BGR}" if self.colours == "bgr" else text

    @property
    def resizing(self) -> tuple[Any, ...]:
        """Gives the settings that act before the colours are ordered and scaled."""
        return tuple(self.size), round(self.crop, 4), self.fit, self.interpolation, self.grey

    @property
    def _mean_and_std(self) -> list[tuple[float, ...]]:
        """Gives the mean and the deviation for the channels that there are."""
        return [(float(np.mean(v)),) if self.grey else v for v in (self.mean, self.std)]

    def function(self) -> Callable[[Image.Image], Any]:
        """Returns the function that applies this recipe to a PIL image."""
        from timm.data import create_transform

        mean, std = self._mean_and_std
        transform = create_transform(
            (3, *self.size),
            interpolation=self.interpolation,
            crop_pct=self.crop,
            crop_mode=self.fit,
            mean=mean,
            std=std,
        )
        if self.grey:
            return lambda photo: transform(photo.convert("L"))
        transform = _without_copies(transform)
        return (
            (lambda photo: transform(red_for_blue(photo))) if self.colours == "bgr" else transform
        )

    def rescaled(
        self, function: Callable[[Image.Image], Any], its: "Recipe"
    ) -> Callable[[Image.Image], Any]:
        """Returns a function that resizes as another does, and scales the colours by this recipe.

        `its` is the other function's recipe.
        """
        its_mean, its_std, mean, std = (
            np.array(values, np.float32).reshape(-1, 1, 1)
            for values in (*its._mean_and_std, *self._mean_and_std)
        )

        def apply(photo: Image.Image) -> np.ndarray:
            pixels = np.asarray(function(photo)) * its_std + its_mean
            return ((pixels if its.colours == self.colours else pixels[::-1]) - mean) / std

        return apply


def _without_copies(transform: Any) -> Callable[[Image.Image], Any]:
    """Speeds up a timm transform of RGB pictures, and leaves every bit of its result as it is.

    Its last two steps make a tensor and normalise it, each by way of several copies.
    """
    import torch

    *resizing, _, normalise = transform.transforms
    mean, std = normalise.mean.reshape(-1, 1, 1), normalise.std.reshape(-1, 1, 1)

    def apply(photo: Image.Image) -> Any:
        for step in resizing:
            photo = step(photo)
        pixels = torch.from_numpy(np.array(photo)).permute(2, 0, 1)
        inputs = pixels.to(torch.float32, memory_format=torch.contiguous_format)
        return inputs.div_(255).sub_(mean).div_(std)

    return apply


def red_for_blue(photo: Image.Image) -> Image.Image:
    """Exchanges an RGB picture's red and blue."""
    return Image.merge("RGB", photo.split()[::-1])
