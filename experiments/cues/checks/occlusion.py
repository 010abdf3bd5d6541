"""Occludes a part of one photo, for explanations."""

import dataclasses

import numpy as np

from ..cue import Cue, Edited
from ..masks import filled
from ..photos import Photos


@dataclasses.dataclass(frozen=True)
class Occlusion(Cue):
    """A part of one photo that is filled in, whatever it shows.

    It has no donors. Its control is what the photo's other occlusions do.
    """

    aspect, order = "occlusion", 90
    mask: np.ndarray

    @classmethod
    def of(cls, mask: np.ndarray) -> "Occlusion":
        """Makes the occlusion of a mask."""
        return cls([], [], mask)

    def insert(self, photos: Photos, key: str, turn: int) -> None:
        """Returns `None`: an occlusion has nothing to put into another photo."""
        return None

    def remove(self, photos: Photos, key: str, turn: int) -> Edited:
        """Fills the masked part of a photo in."""
        return Edited(filled(photos.view(key), self.mask), None)

    def is_in(self, photos: Photos, key: str) -> bool:
        """Returns `True`, since any photo can be occluded."""
        return True

    def mask_in(self, photos: Photos, key: str) -> np.ndarray:
        """Returns the mask, which is the same in every photo."""
        return self.mask
