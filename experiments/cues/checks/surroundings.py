"""Checks the background: all that lies outside the subjects that the user has outlined."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from PIL import Image

from ..cue import SURROUNDINGS, Candidate, Cue, Edited
from ..masks import filled, grown, pasted
from ..photos import Photos
from ..search import FEWEST_PHOTOS, ClassSearch

OUTLINED = "It lies outside the subject that you outlined."


def _moved(photos: Photos, key: str, to: str) -> Image.Image:
    """Puts a photo's subject in front of another photo, whose own subject is filled in."""
    subject, theirs = photos.outlined(key), photos.outlined(to)
    assert subject is not None and theirs is not None
    backdrop = filled(photos.view(to), grown(theirs, 2))
    return pasted(photos.view(key), backdrop, ~subject, softness=1)


@dataclasses.dataclass(frozen=True)
class Surroundings(Cue):
    """The background of a class's photos. It is edited by moving a subject into another photo."""

    aspect, order = "surroundings", 70

    @classmethod
    def find(cls, search: ClassSearch) -> Iterator[Candidate]:
        """Proposes the class's surroundings, if enough of its subjects are outlined."""
        keys = search.members + search.controls
        outlined = {key for key in keys if search.photos.outlined(key) is not None}
        cue = cls(search.members, search.controls).among(outlined)
        if len(cue.donors) >= FEWEST_PHOTOS:
            title = "the surroundings of its subject"
            yield Candidate(cue, SURROUNDINGS, "surroundings", title, evidence=OUTLINED)

    def insert(self, photos: Photos, key: str, turn: int) -> Edited | None:
        """Puts a photo's subject before a donor's surroundings, and before a control's."""
        donor, control = self.donor(turn), self.control(turn)
        if not all(self.is_in(photos, photo) for photo in (key, donor, control)):
            return None
        return Edited(_moved(photos, key, donor), _moved(photos, key, control))

    def remove(self, photos: Photos, key: str, turn: int) -> Edited | None:
        """Puts a photo's subject before another class's surroundings. A donor's are the control."""
        edit = self.insert(photos, key, turn)
        return Edited(edit.control, edit.picture) if edit and edit.control else None

    def is_in(self, photos: Photos, key: str) -> bool:
        """Says whether a photo has an outlined subject with any surroundings at all."""
        return self.mask_in(photos, key) is not None

    def mask_in(self, photos: Photos, key: str) -> np.ndarray | None:
        """Returns all that lies outside the photo's outlined subject."""
        subject = photos.outlined(key)
        return None if subject is None or subject.all() else ~subject
