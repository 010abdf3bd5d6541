"""Whether a pattern is its class's subject, and what else it may be called."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

import coe_jax
from coe_jax.arrays import z_scores

from ...cues.overlay import Overlay
from ...cues.patch import Patch, pasted
from ...cues.photos import Photos
from ...language.boxes import crop_box, cut
from ...language.local import marks
from ...language.local.mosaics import ABOUT_MOSAICS, Mosaics
from ...language.vocabulary.lexicon import Vocabulary
from ...thresholds import ALL_OF_IT, FEWEST, LITTLE_OF_IT, MOST, NAMED

SUBJECT, OUTSIDE, UNKNOWN = "subject", "surroundings", "pattern"
UNNAMED, PART = "unnamed pattern", "part of the subject"
_SHOWN = 4  # photos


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


class Reader:
    """Asks an encoder that knows these photos."""

    def __init__(self, photos: Photos, mosaics: Mosaics, vocabulary: Vocabulary):
        self._photos, self._mosaics, self._vocabulary = photos, mosaics, vocabulary
        # A crop has its photo's tint, and enlarging it adds blur and blocks.
        self._of_a_place = np.array(
            [
                entry.kind not in ("colour", "artefact") and entry.text not in ABOUT_MOSAICS
                for entry in vocabulary.entries
            ]
        )

    def _standing(self, pictures: Sequence[Image.Image], index: int, across: int) -> np.ndarray:
        """(pictures, words + 1): how far each word, and last the class's name, stands out."""
        groups = [[picture] for picture in pictures] if across == 1 else [pictures]
        tiles, lexicon = (
            np.concatenate(self._mosaics.embed(groups, across)),
            self._vocabulary.lexicon,
        )
        texts = np.vstack([lexicon.embeddings, lexicon.subjects[index]])
        return np.asarray(z_scores(coe_jax.cosine_similarity(tiles, texts).T)).T

    def kind(self, pattern: Patch, index: int, members: Sequence[str]) -> str:
        """Mosaics settle what is plainly the subject. The rest get a pass for each picture."""
        wholes = [self._photos.view(key) for key in members[:_SHOWN]]
        alone = []
        for key in pattern.donors[:_SHOWN]:
            view = self._photos.view(key)
            alone.append(pasted(Image.new("RGB", view.size, "grey"), view, pattern.masks[key]))
        for across in (2, 1):
            own, whole = (self._standing(p, index, across)[:, -1].mean() for p in (alone, wholes))
            if own >= ALL_OF_IT * whole > 0:
                return SUBJECT
        return OUTSIDE if whole > 0 and own < LITTLE_OF_IT * whole else UNKNOWN

    def name(self, pattern: Patch, index: int) -> str:
        keys = pattern.donors[:_SHOWN]
        crops = [cut(self._photos.view(key), crop_box(pattern.masks[key] * 1.0)) for key in keys]
        standing = np.median(self._standing(crops, index, 1), axis=0)[:-1] * self._of_a_place
        return self._vocabulary.texts[standing.argmax()] if standing.max() >= NAMED else UNNAMED

    def overlay_name(self, overlay: Overlay) -> str:
        pictures = [self._photos.view(key) for key in overlay.donors[: 1 if overlay.moves else 2]]
        mask = overlay.masks[overlay.donors[0]]
        return marks.mark_name(mask, pictures, self._mosaics, self._vocabulary)
