"""Whether a pattern is its class's subject, and what else it may be called."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from coe_jax.audit.marks import COMPARED
from coe_jax.audit.thresholds import ALL_OF_IT, FEWEST, LITTLE_OF_IT, MOST, NAMED, NAMED_KIND

from ...cues.overlay import Overlay
from ...cues.patch import Patch, pasted
from ...cues.photos import Photos
from ...language.boxes import cut, peak_box
from ...language.local import marks
from ...language.local.crop_namer import CropNamer
from ...language.local.mosaics import ABOUT_MOSAICS

SUBJECT, OUTSIDE, UNKNOWN = "subject", "surroundings", "pattern"
UNNAMED, PART = "unnamed pattern", "part of the subject"
_SHOWN = 4  # photos
_CROP_SIDES = 0.3, 0.45  # a larger one would show the subject beside the pattern


def by_outlines(photos: Photos, pattern: Patch) -> tuple[str, Patch] | None:
    """Where the user has outlined the subject. What lies outside is then tried without it."""
    subjects = {key: own for key in pattern.donors if (own := photos.subject(key)) is not None}
    if len(subjects) < FEWEST:
        return None
    beside = {key: pattern.masks[key] & ~subject for key, subject in subjects.items()}
    kept = {key: own for key, own in beside.items() if own.sum() > MOST * pattern.masks[key].sum()}
    if len(kept) <= MOST * len(subjects):
        return SUBJECT, pattern
    return OUTSIDE, Patch(list(kept), pattern.controls, kept, pattern.carried)


class SubjectReader:
    """Asks an encoder that knows these photos."""

    def __init__(self, photos: Photos, namer: CropNamer):
        self._photos, self._namer = photos, namer
        self._vocabulary = vocabulary = namer.vocabulary
        overlays = np.isin(vocabulary.texts, marks.NAMES)
        # A crop has its photo's tint, and enlarging it adds blur and blocks.
        of_a_crop = np.isin([entry.kind for entry in vocabulary.entries], ["colour", "artefact"])
        self._of_a_place = overlays | ~(of_a_crop | np.isin(vocabulary.texts, [*ABOUT_MOSAICS]))
        things = vocabulary.lexicon.things & ~vocabulary.names_a_class
        self._other_things = overlays | things

    def _seen(
        self, pictures: Sequence[Image.Image], index: int, members: Sequence[str]
    ) -> np.ndarray:
        """How much of the class it sees in each, as a share of what it sees in whole photos."""
        wholes = [self._photos.view(key) for key in members[:_SHOWN]]
        name = np.asarray(self._vocabulary.lexicon.subjects)[[index]]
        whole = self._namer.z_scores(wholes, name, across=2).mean()
        seen = self._namer.z_scores(pictures, name, across=2)[:, 0]
        return seen / (whole if whole > 0 else np.nan)

    def _alone(self, pattern: Patch, count: int) -> list[Image.Image]:
        views = {key: self._photos.view(key) for key in pattern.donors[:count]}
        return [
            pasted(Image.new("RGB", view.size, "grey"), view, pattern.masks[key])
            for key, view in views.items()
        ]

    def _crops(self, pattern: Patch) -> list[Image.Image]:
        depths = {
            k: ndimage.distance_transform_edt(pattern.masks[k]) for k in pattern.donors[:_SHOWN]
        }
        return [
            cut(self._photos.view(key), peak_box(depth, _CROP_SIDES).box)
            for key, depth in depths.items()
        ]

    def _word(self, pattern: Patch, index: int, across: int, needed: float) -> int | None:
        """The best word for its crops, if that stands out enough and is not the class misread."""
        best = self._namer.best_word(self._crops(pattern), self._of_a_place, needed, across)
        return None if best is None or self._vocabulary.look_alikes(index)[best] else best

    def _is_another_thing(self, pattern: Patch, index: int) -> bool:
        """A mosaic rules most out. The rest get a pass for each picture."""
        if self._word(pattern, index, 2, NAMED_KIND) is None:
            return False
        word = self._word(pattern, index, 1, NAMED)
        return word is not None and bool(self._other_things[word])

    def kind(self, pattern: Patch, index: int, members: Sequence[str], surrounds: bool) -> str:
        """Little of a class shows in a piece of its fur, too. So what lies outside the subject
        must also be recognised as another thing, unless it `surrounds` photos that differ.
        """
        in_it = self._seen(self._alone(pattern, _SHOWN), index, members).mean()
        if in_it >= ALL_OF_IT:
            return SUBJECT
        if surrounds:
            return OUTSIDE if in_it < LITTLE_OF_IT else UNKNOWN
        if self._seen(self._crops(pattern), index, members).mean() >= ALL_OF_IT:
            return SUBJECT if in_it >= LITTLE_OF_IT else UNKNOWN
        return (
            OUTSIDE if in_it < LITTLE_OF_IT and self._is_another_thing(pattern, index) else UNKNOWN
        )

    def without_the_subject(self, part: Patch, index: int, members: Sequence[str]) -> list[str]:
        """The donors in which it shows little of the class."""
        seen = self._seen(self._alone(part, COMPARED), index, members)
        return [key for key, own in zip(part.donors, seen, strict=False) if own < LITTLE_OF_IT]

    def name(self, pattern: Patch, index: int) -> str:
        word = self._word(pattern, index, 1, NAMED)
        return UNNAMED if word is None else self._vocabulary.texts[word]

    def overlay_name(self, overlay: Overlay) -> str:
        pictures = [self._photos.view(key) for key in overlay.donors[: 1 if overlay.moves else 2]]
        mask = overlay.masks[overlay.donors[0]]
        return self._namer.mark_name(mask, pictures)
