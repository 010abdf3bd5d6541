"""Fine detail, whatever made it: the subject's texture, or processing that has no name here."""

import dataclasses

import numpy as np
from PIL import Image, ImageFilter

from .cue import Cue, Edited, is_nearest_a_donor
from .photos import Photos
from .traces import detail_of

_FINE = 2 / 224  # of the picture's side


def _coarse(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.filter(ImageFilter.GaussianBlur(_FINE * min(picture.size))), int)


def _with_detail(picture: Image.Image, donor: Image.Image) -> Image.Image:
    donor = donor.resize(picture.size)
    pixels = _coarse(picture) + np.asarray(donor) - _coarse(donor)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@dataclasses.dataclass(frozen=True)
class Detail(Cue):
    aspect = "detail"

    def given(self, photos: Photos, key: str, turn: int) -> Edited:
        others = self.donor(turn), self.control(turn)
        return Edited(*(_with_detail(photos.view(key), photos.view(other)) for other in others))

    def robbed(self, photos: Photos, key: str, turn: int) -> Edited:
        return Edited(*self.given(photos, key, turn + 1)[::-1])

    def shows(self, photos: Photos, key: str) -> bool:
        return is_nearest_a_donor(self, detail_of, photos, key)
