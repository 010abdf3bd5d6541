"""What is to be seen in one part of one photo."""

from collections.abc import Sequence

import numpy as np

from coe_jax.chain.atoms import SHOWN

from ..atoms import names_class
from ..boxes import cut, peak_box
from ..patches import PhotoPatch
from .pixels import MEASURED
from .scoring import WordScorer

# A crop of one photo has no other patches to agree with, so a word must stand out further.
_SEEN = 3.0


class Sight:
    """A thing must stand out twice: in a crop, and in the same part as the encoder sees it within
    the whole photo. The crop alone takes fur for feathers, and the other alone sees the subject
    everywhere.
    """

    def __init__(self, scorer: WordScorer):
        self._scorer = scorer

    def _embeddings(self, region: PhotoPatch) -> np.ndarray:
        """Of its crop, of itself within its photo, and of that photo."""
        crop, regions = cut(region.picture(), peak_box(region.map).box), self._scorer.regions
        alone = self._scorer.mosaics.embed([[crop]], across=1)[:, 0]
        within, photo = regions.kept(region.patch), regions.wholes([region.patch.image])
        return np.concatenate([alone, within, photo])

    def _things(self, region: PhotoPatch) -> np.ndarray:
        """The encoded words' scores."""
        alone, within, photo = self._embeddings(region)
        return self._scorer.of_regions(np.array([alone, within]), np.array([photo] * 2)).min(axis=0)

    def _looks(self, region: PhotoPatch) -> dict[str, float]:
        """The measured words that it shows."""
        scores = zip(MEASURED, self._scorer.of_pixels([region.patch])[0].tolist(), strict=True)
        return {word: score for word, score in scores if score >= SHOWN}

    def seen(self, region: PhotoPatch, words: Sequence[str]) -> list[str]:
        """Those of the words that it shows, in their order. They may be any describer's."""
        found, columns = set(self._looks(region)), self._scorer.columns
        if known := [word for word in words if word in columns and word not in MEASURED]:
            things = self._things(region)
            found |= {word for word in known if things[columns[word]] >= _SEEN}
        if others := [word for word in words if word not in columns]:
            scores = self._scorer.of_other_words(self._embeddings(region)[:2], others).min(axis=0)
            found |= {word for word, score in zip(others, scores, strict=True) if score >= _SEEN}
        return [word for word in words if word in found]

    def thing(self, region: PhotoPatch, class_name: str, own_only: bool = False) -> str | None:
        """The word that stands out most. The class's own name says least, and so comes last."""
        if own_only and not self._scorer.own:
            return None
        scores, kinds = self._things(region), self._scorer.kinds
        offered = kinds == "own" if own_only else kinds != "object"
        if not own_only:  # a part shows one object, and the others that score are its look-alikes
            offered[np.where(kinds == "object", scores, -np.inf).argmax()] = True
        best_first = (c for c in np.argsort(-scores) if offered[c] and scores[c] >= _SEEN)
        words = [self._scorer.encoded[column].text for column in best_first]
        return min(words, key=lambda word: names_class(word, class_name), default=None)

    def look(self, region: PhotoPatch, meanings: Sequence[str] = ()) -> str | None:
        """A colour, edge or texture: one of these meanings if it is there, or else a clear one."""
        looks = self._looks(region)
        clear = {word: score for word, score in looks.items() if score >= _SEEN}
        clearest = max(clear, key=clear.__getitem__, default=None)
        return next((word for word in meanings if word in looks), clearest)
