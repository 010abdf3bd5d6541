"""A cue that has a place: it is inserted by pasting, and removed by filling in."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from PIL import Image

from .cue import WHOLE_PHOTO, Candidate, Cue, Edited
from .masks import (
    Masks,
    elsewhere,
    filled,
    masks_from_json,
    masks_to_json,
    pasted,
    shift_beside,
    shifted,
)
from .photos import Photos

_SUBJECT_LEVEL = 0.5  # of a subject map's peak, above which a control's pixels are filled in
_MOST_FILLED = 0.4  # of a control photo; more, and too little would be left to fill it from


@dataclasses.dataclass(frozen=True)
class MaskedCue(Cue):
    """A cue that lies under a mask in each donor, such as an overlay or a region."""

    inserts_into_crops = True  # a part of a photo has a small effect

    masks: Masks  # by donor
    # A cue of the donors' whole photos. Their pixels bring it along, so the control's must too.
    carried: Cue | None = None

    @abc.abstractmethod
    def locate(self, photos: Photos, key: str) -> np.ndarray | None:
        """Finds the cue's mask in a photo that is no donor."""

    def shift_for(self, photos: Photos, key: str, mask: np.ndarray) -> tuple[int, int]:
        """Chooses how far a donor's mask moves in a recipient. By default it stays where it was."""
        return 0, 0

    def control_view(self, photos: Photos, turn: int) -> Image.Image:
        """Gives this turn's control photo, with the `carried` cue."""
        key = self.control(turn)
        carrying = self.carried and self.carried.insert(photos, key, turn)
        return carrying.picture if carrying else photos.view(key)

    def _control_pixels(self, photos: Photos, turn: int, mask: np.ndarray) -> Image.Image:
        """Gives a control photo that has none of its own subject under the mask."""
        picture, subject = self.control_view(photos, turn), photos.subject_map(self.control(turn))
        down, right = shift_beside(mask, subject)
        level = max(_SUBJECT_LEVEL, np.quantile(subject, 1 - _MOST_FILLED))
        return shifted(filled(picture, subject > level), -down, -right)

    def insert(self, photos: Photos, key: str, turn: int) -> Edited | None:
        """Pastes a donor's masked pixels into a photo. The control pastes a control photo's."""
        view, donor = photos.view(key), self.donor(turn)
        mask = self.masks[donor]
        shift = self.shift_for(photos, key, mask)
        # If every seam were alike, a repair could learn the seam in place of the cue.
        softness = turn // len(self.donors) % 2 + turn % 2

        def with_pixels_of(source: Image.Image) -> Image.Image:
            return pasted(view, shifted(source, *shift), np.roll(mask, shift, (0, 1)), softness)

        control = self._control_pixels(photos, turn, mask)
        return Edited(with_pixels_of(photos.view(donor)), with_pixels_of(control))

    def remove(self, photos: Photos, key: str, turn: int) -> Edited:
        """Removes the cue by occlusion, since another class's pixels would speak for that class.

        The control fills in the same shape elsewhere. A photo without the cue has a donor's place
        filled in, which a repair needs.
        """
        view, mask = photos.view(key), self.mask_in(photos, key)
        if mask is None:
            mask = self.masks[self.donor(turn)]
        return Edited(filled(view, mask), filled(view, elsewhere(mask)))

    def is_in(self, photos: Photos, key: str) -> bool:
        """Says whether the cue can be located in a photo."""
        return self.mask_in(photos, key) is not None

    @functools.cached_property
    def _known_masks(self) -> dict[str, np.ndarray | None]:
        """Holds the masks located so far, by photo. `None` marks a photo without the cue."""
        return dict(self.masks)

    def mask_in(self, photos: Photos, key: str) -> np.ndarray | None:
        """Returns a donor's mask, or else locates the cue in the photo, once."""
        if key not in self._known_masks:
            self._known_masks[key] = self.locate(photos, key)
        return self._known_masks[key]

    def beyond(self, followed: Sequence[Candidate]) -> Self | None:
        """Sets `carried` to the first cue of the whole photo that the model relies on, if any."""
        whole_photo_cues = (earlier.cue for earlier in followed if earlier.kind == WHOLE_PHOTO)
        return dataclasses.replace(self, carried=next(whole_photo_cues, None))

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"masks": masks_to_json(self.masks), "carried": None}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return super().from_json(stored | {"masks": masks_from_json(stored["masks"])})
