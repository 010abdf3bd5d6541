"""Occludes a part of one photo, for explanations."""

import dataclasses
import functools

import numpy as np
from PIL import Image

from ..cue import Cue, Edited
from ..masks import as_much_elsewhere, filled, pasted
from ..photos import Photos

_SIDE, _CONTRAST = 224, 45


@functools.cache
def _grey_noise() -> Image.Image:
    """Draws grey noise whose amplitude falls with its frequency, as a photo's does."""
    frequencies = np.hypot(*np.meshgrid(*[np.fft.fftfreq(_SIDE)] * 2)).clip(min=8 / _SIDE)
    white = np.random.RandomState(0).randn(_SIDE, _SIDE)
    noise = np.fft.ifft2(np.fft.fft2(white) / frequencies).real
    levels = 127 + _CONTRAST * (noise - noise.mean()) / noise.std()
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8)).convert("RGB")


@dataclasses.dataclass(frozen=True)
class Occlusion(Cue):
    """A part of one photo that is filled in, whatever it shows.

    It has no donors. Its control fills in as much of the rest of the photo. The fill is smooth,
    unless it `is_rough`.
    """

    aspect, order = "occlusion", 90
    mask: np.ndarray
    is_rough: bool

    @classmethod
    def of(cls, mask: np.ndarray, is_rough: bool = False) -> "Occlusion":
        """Makes the occlusion of a mask."""
        return cls([], [], mask, is_rough)

    def insert(self, photos: Photos, key: str, turn: int) -> None:
        """Returns `None`: an occlusion has nothing to put into another photo."""
        return None

    def remove(self, photos: Photos, key: str, turn: int) -> Edited:
        """Fills the masked part of a photo in. The control fills in as much of the rest."""
        view = photos.view(key)

        def occluded(mask: np.ndarray) -> Image.Image:
            if self.is_rough:
                return pasted(view, _grey_noise(), mask, softness=1)
            return filled(view, mask, fades=True)

        return Edited(occluded(self.mask), occluded(as_much_elsewhere(self.mask)))

    def is_in(self, photos: Photos, key: str) -> bool:
        """Returns `True`, since any photo can be occluded."""
        return True

    def mask_in(self, photos: Photos, key: str) -> np.ndarray:
        """Returns the mask, which is the same in every photo."""
        return self.mask
