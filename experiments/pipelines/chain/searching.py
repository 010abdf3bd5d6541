"""Finds the channels whose patches are most like a text or a photo."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from bridge.photos.decoding import Source, open_photo

from ...language.local.evidence import for_each_list
from ...language.local.scoring import WordScorer
from ...language.patches import Patch
from ...language.vectors import unit_vectors

_BEST_PATCHES = 5  # by which a channel is judged, so that one of its several meanings is found


class Match(NamedTuple):
    """A channel that a search found."""

    layer: str
    channel: int
    name: str | None  # if it has been described, and has one
    likeness: float  # of its best patches, in standard deviations among all patches


class PatchSearch:
    """Compares a query with the patches of some channels, which it embeds once."""

    def __init__(self, scorer: WordScorer, patches: Sequence[Sequence[Patch]]):
        self._scorer, self._ends = scorer, np.cumsum([*map(len, patches)])[:-1]
        contents = unit_vectors(np.concatenate(for_each_list(scorer.contents, patches)))
        self._contents = contents - contents.mean(axis=0)

    def _embedding(self, query: str | Source) -> np.ndarray:
        """Embeds a text, or a photo as patches are embedded."""
        if isinstance(query, os.PathLike | Image.Image):
            return self._scorer.contents_of(open_photo(query))
        if not isinstance(query, str) or not query.strip():
            raise ValueError("Search for a text, or for a photo as a Path or a PIL image.")
        return self._scorer.embed_texts([query])[0]

    def likeness(self, query: str | Source) -> np.ndarray:
        """Returns how like the query each channel's best patches are."""
        cosines = self._contents @ self._embedding(query)
        by_channel = np.split(cosines / max(cosines.std(), 1e-30), self._ends)
        return np.array([np.sort(own)[-_BEST_PATCHES:].mean() for own in by_channel])
