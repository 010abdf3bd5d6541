"""Takes all colour out of a photo, for an answer that rests on no one region."""

import dataclasses

from PIL import ImageOps

from ...cues.cue import Cue, Edited
from ...cues.photos import Photos


@dataclasses.dataclass(frozen=True)
class Colour(Cue):
    """A whole photo's colour. It has no donors, and its control is the photo as it is."""

    def insert(self, photos: Photos, key: str, turn: int) -> None:
        """Returns `None`: there is no donor whose colour could be put into a photo."""
        return None

    def remove(self, photos: Photos, key: str, turn: int) -> Edited:
        """Turns a photo grey."""
        return Edited(ImageOps.grayscale(photos.view(key)).convert("RGB"), None)

    def is_in(self, photos: Photos, key: str) -> bool:
        """Returns `True`; turning a grey photo grey merely changes nothing."""
        return True
