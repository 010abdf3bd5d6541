"""All that lies outside the subject, where the user has said what that is."""

import dataclasses

import numpy as np
from PIL import Image
from scipy import ndimage

from .cue import Cue, Edited
from .patch import filled, pasted
from .photos import Photos


def _moved(photos: Photos, key: str, to: str) -> Image.Image:
    """A photo's subject, before the surroundings of another whose own subject is filled in."""
    subject, theirs = photos.subject(key), photos.subject(to)
    assert subject is not None and theirs is not None
    backdrop = filled(photos.view(to), ndimage.binary_dilation(theirs, iterations=2))
    return pasted(photos.view(key), backdrop, ~subject, softness=1)


@dataclasses.dataclass(frozen=True)
class Surroundings(Cue):
    aspect = "surroundings"

    def given(self, photos: Photos, key: str, turn: int) -> Edited | None:
        others = self.donor(turn), self.control(turn)
        if not all(self.shows(photos, own) for own in (key, *others)):
            return None
        return Edited(*(_moved(photos, key, other) for other in others))

    def robbed(self, photos: Photos, key: str, turn: int) -> Edited | None:
        edit = self.given(photos, key, turn)
        return edit and Edited(edit.control, edit.picture)

    def shows(self, photos: Photos, key: str) -> bool:
        return self.mask_in(photos, key) is not None

    def mask_in(self, photos: Photos, key: str) -> np.ndarray | None:
        subject = photos.subject(key)
        return None if subject is None or subject.all() else ~subject
