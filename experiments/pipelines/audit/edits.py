"""Putting a cue into a photo and taking it out, each beside a control edit of the same size."""

import base64
import dataclasses
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFilter
from scipy import ndimage

from ...language.local.marks import MASK_SIDE

Picture = Image.Image


class Edited(NamedTuple):
    picture: Picture
    control: Picture


def filled(picture: Picture, mask: Picture) -> Picture:
    """The masked part gives way to a smooth continuation of what surrounds it."""
    side = 28
    known = np.asarray(mask.resize((side, side), Image.Resampling.BOX))[..., None] == 0
    colours = np.asarray(picture.resize((side, side), Image.Resampling.BOX), np.float32) * known
    sums, counts = 1e-9 * 127, 1e-9
    for sigma, weight in ((1.5, 1), (4, 1e-2), (12, 1e-4)):
        sums += weight * ndimage.gaussian_filter(colours, (sigma, sigma, 0))
        counts += weight * ndimage.gaussian_filter(known.astype(np.float32), (sigma, sigma, 0))
    fill = Image.fromarray(np.asarray(sums / counts).clip(0, 255).astype(np.uint8))
    return _pasted(picture, fill, mask)


def _pasted(picture: Picture, source: Picture, mask: Picture) -> Picture:
    smooth = Image.Resampling.BILINEAR
    return Image.composite(source.resize(picture.size), picture, mask.resize(picture.size, smooth))


def _elsewhere(mask: Picture) -> Picture:
    """The same shape, shifted to where it overlaps itself least."""
    values, step = np.asarray(mask), MASK_SIDE // 4
    shifts = [(y * step, x * step) for y in range(4) for x in range(4)]
    moved = [np.roll(values, shift, axis=(0, 1)) for shift in shifts]
    return Image.fromarray(min(moved, key=lambda other: np.minimum(other, values).sum()))


class Donor(NamedTuple):
    row: int  # a photo that shows the cue
    mask: Picture


@dataclasses.dataclass(frozen=True)
class PlacedCue:
    """A part of some photos, which is pasted into others where it was."""

    donors: list[Donor]
    view: Callable[[int], Picture]

    @property
    def rows(self) -> list[int]:
        return [donor.row for donor in self.donors]

    def among(self, rows: Sequence[int]) -> "PlacedCue":
        wanted = set(rows)
        return PlacedCue([donor for donor in self.donors if donor.row in wanted], self.view)

    def added(self, picture: Picture, turn: int, neutral: Picture) -> Edited:
        """The control gets the same part of `neutral`, a photo without the cue."""
        row, mask = self.donors[turn % len(self.donors)]
        # If every seam were alike, a repair could learn the seam in place of the cue.
        mask = mask.filter(ImageFilter.GaussianBlur(turn // len(self.donors) % 2 + turn % 2))
        return Edited(_pasted(picture, self.view(row), mask), _pasted(picture, neutral, mask))

    def covered(self, picture: Picture, row: int) -> Edited:
        """A photo that is no donor has some donor's place covered."""
        mask = dict(self.donors).get(row) or self.donors[row % len(self.donors)].mask
        return Edited(filled(picture, mask), filled(picture, _elsewhere(mask)))

    def to_json(self, names: Sequence[str]) -> dict[str, Any]:
        masks = {}
        for row, mask in self.donors:
            file = io.BytesIO()
            mask.convert("1").save(file, "PNG")
            masks[names[row]] = base64.b64encode(file.getvalue()).decode()
        return {"masks": masks}


@dataclasses.dataclass(frozen=True)
class GlobalCue:
    """A change to the whole picture. Its control is the opposite change."""

    change: str  # "tone", "saturation", "blur" or "noise"
    amounts: list[float]  # for a tone, three gains and three offsets; otherwise one number
    rows: list[int]  # the photos that show it

    def among(self, rows: Sequence[int]) -> "GlobalCue":
        wanted = set(rows)
        return dataclasses.replace(self, rows=[row for row in self.rows if row in wanted])

    def _applied(self, picture: Picture, turn: int) -> np.ndarray:
        pixels = np.asarray(picture, np.float32)
        if self.change == "tone":
            return pixels * self.amounts[:3] + self.amounts[3:]
        (amount,) = self.amounts
        if self.change == "saturation":
            grey = pixels.mean(axis=2, keepdims=True)
            return grey + amount * (pixels - grey)
        if self.change == "blur":
            return np.asarray(picture.filter(ImageFilter.GaussianBlur(amount)), np.float32)
        return pixels + np.random.default_rng(turn).normal(0, amount, pixels.shape)

    def added(self, picture: Picture, turn: int, neutral: Picture | None = None) -> Edited:
        pixels, changed = np.asarray(picture, np.float32), self._applied(picture, turn)
        # The opposite of noise is noise again, so that is set against a slight blur.
        opposite = _softened(pixels) if self.change == "noise" else 2 * pixels - changed
        return Edited(_picture(changed), _picture(opposite))

    def covered(self, picture: Picture, row: int) -> Edited | None:
        """`None` where what the cue took away cannot be put back."""
        pixels = np.asarray(picture, np.float32)
        if self.change == "tone":
            undone = (pixels - self.amounts[3:]) / self.amounts[:3]
        elif self.change == "noise":
            undone = _softened(pixels)
        else:
            return None
        return Edited(_picture(undone), _picture(2 * pixels - undone))

    def to_json(self, names: Sequence[str]) -> dict[str, Any]:
        images = [names[row] for row in self.rows]
        return {"change": self.change, "amounts": self.amounts, "images": images}


Cue = PlacedCue | GlobalCue


def _picture(pixels: np.ndarray) -> Picture:
    return Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8))


def _softened(pixels: np.ndarray) -> np.ndarray:
    return ndimage.gaussian_filter(pixels, (0.8, 0.8, 0))


def read_cue(stored: dict[str, Any], names: Sequence[str], view: Callable[[int], Picture]) -> Cue:
    """The inverse of `to_json`, among the photos that are still there."""
    rows = {name: row for row, name in enumerate(names)}
    if "masks" not in stored:
        shown = [rows[name] for name in stored["images"] if name in rows]
        return GlobalCue(stored["change"], stored["amounts"], shown)
    donors = [
        Donor(rows[name], Image.open(io.BytesIO(base64.b64decode(mask))).convert("L"))
        for name, mask in stored["masks"].items()
        if name in rows
    ]
    return PlacedCue(donors, view)
