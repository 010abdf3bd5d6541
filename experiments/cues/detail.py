"""Fine detail, whatever made it: the subject's texture, or processing that has no name here."""

import dataclasses

import numpy as np
from PIL import Image, ImageFilter

from .cue import Swap, is_nearest_a_donor
from .photos import Photos
from .traces import detail_of

_FINE = 2 / 224  # of the picture's side


def _coarse(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.filter(ImageFilter.GaussianBlur(_FINE * min(picture.size))), int)


@dataclasses.dataclass(frozen=True)
class Detail(Swap):
    aspect = "detail"

    def swapped(self, picture: Image.Image, donor: Image.Image) -> Image.Image:
        donor = donor.resize(picture.size)
        pixels = _coarse(picture) + np.asarray(donor) - _coarse(donor)
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

    def shows(self, photos: Photos, key: str) -> bool:
        return is_nearest_a_donor(self, detail_of, photos, key)
