"""Naming what some crops show, by the word that stands out most among all words."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from bridge.progress import batched
from coe_jax.bottleneck.presence import word_z_scores

from ..boxes import cut, mask_box
from ..vocabulary.lexicon import Vocabulary
from . import marks
from .mosaics import Mosaics

_MARGIN = 0.03  # of the photo, round a mark that is to be named
_NAMES_A_MARK = 3  # standard deviations among all words, for one of the few kinds of mark


class CropNamer:
    """Crops are encoded `across`² to a pass."""

    def __init__(self, mosaics: Mosaics, vocabulary: Vocabulary):
        self._mosaics, self.vocabulary = mosaics, vocabulary

    def z_scores(self, crops: Sequence[Image.Image], texts: np.ndarray, across: int) -> np.ndarray:
        """(tiles, texts): how far each of these embeddings stands out."""
        tiles = np.concatenate(self._mosaics.embed([*batched(crops, across**2)], across))
        return np.asarray(word_z_scores(tiles, self.vocabulary.lexicon.embeddings, texts))

    def best_word(
        self, crops: Sequence[Image.Image], allowed: np.ndarray, needed: float, across: int = 1
    ) -> int | None:
        """The position of the best `allowed` word, if the typical crop shows it clearly enough."""
        words = np.asarray(self.vocabulary.lexicon.embeddings)
        scores = np.where(allowed, np.median(self.z_scores(crops, words, across), axis=0), -np.inf)
        return int(scores.argmax()) if scores.max() >= needed else None

    def mark_name(self, mask: np.ndarray, pictures: Sequence[Image.Image]) -> str:
        """A kind of mark, if one stands out; otherwise its plain name."""
        if (plain := marks.plain_name(mask)) != marks.OVERLAY:
            return plain
        # Only its own box, padded: a square round a line of text would show mostly the subject.
        box = tuple((np.array(mask_box(mask)) + _MARGIN * np.array([-1, -1, 1, 1])).clip(0, 1))
        crops = [ImageOps.pad(cut(one, box), (224, 224), color="grey") for one in pictures[:2]]
        texts = self.vocabulary.texts
        word = self.best_word(crops, np.isin(texts, marks.KINDS), _NAMES_A_MARK)
        return plain if word is None else texts[word]
