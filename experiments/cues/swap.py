"""A cue that every whole photo has in some form, so that one can only be exchanged for another."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from PIL import Image

from .cue import WHOLE_PHOTO, Candidate, Cue, Edited
from .masks import Masks, masks_from_json, masks_to_json
from .photos import Photos
from .search import FEWEST_PHOTOS, ClassSearch


@dataclasses.dataclass(frozen=True)
class Swap(Cue):
    """A cue of the whole photo, such as its palette, that is edited by swapping in another's."""

    # By donor, the part that it is taken from. Without an entry, that is the whole photo.
    taken_from: Masks = dataclasses.field(default_factory=dict)

    @abc.abstractmethod
    def swapped(
        self, picture: Image.Image, donor: Image.Image, part: np.ndarray | None
    ) -> Image.Image:
        """Gives a picture the aspect of a donor, or of the masked `part` of one."""

    def insert(self, photos: Photos, key: str, turn: int) -> Edited:
        """Swaps in a donor's aspect. The control edit swaps in a control photo's.

        If the donor's is taken from beside its subject, so is the control's.
        """
        view, donor, control = photos.view(key), self.donor(turn), self.control(turn)
        part, controls_part = self.taken_from.get(donor), None
        if part is not None:
            subject = photos.subject_map(control)
            controls_part = subject <= np.quantile(subject, part.mean())
        return Edited(
            self.swapped(view, photos.view(donor), part),
            self.swapped(view, photos.view(control), controls_part),
        )

    def remove(self, photos: Photos, key: str, turn: int) -> Edited:
        """Swaps in a control's aspect. The control edit swaps in another donor's."""
        with_donors, with_controls = self.insert(photos, key, turn + 1)
        assert with_controls is not None
        return Edited(with_controls, with_donors)

    @classmethod
    def candidates(
        cls, search: ClassSearch, name: str, evidence: str | None, parts: Masks
    ) -> Iterator[Candidate]:
        """Proposes the class's own form of the aspect, such as its palette, for a trial.

        Without `evidence` about the whole photos, it is taken from their `parts` beside a region.
        A subject's fur or a backdrop's black is then one finding, and not a detail or palette too.
        """
        if evidence:
            cue = cls(search.members, search.controls)
            yield Candidate(cue, WHOLE_PHOTO, name, name, evidence=evidence)
        elif len(parts) >= FEWEST_PHOTOS:
            cue = cls(list(parts), search.controls, parts)
            peculiarity = search.regions.peculiarity_of(parts)
            yield Candidate(cue, WHOLE_PHOTO, name, name, peculiarity=peculiarity)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"taken_from": masks_to_json(self.taken_from)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        taken_from = masks_from_json(stored.get("taken_from", {}))
        return super().from_json(stored | {"taken_from": taken_from})
