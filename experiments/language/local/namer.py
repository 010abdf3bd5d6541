"""Naming a region of a photo: a mark, a thing, a place, or a colour or texture."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from coe_jax.chain import SHOWN

from ..atoms import names_class
from ..boxes import cut, mask_box, peak_box
from ..patches import PhotoPatch
from . import marks
from .pixels import MEASURED
from .scoring import WordScorer

# Scores are in standard deviations among all words.
# A crop of one photo has no other patches to agree with, so a word must stand out further.
_SEEN = 3.0
# And further still if it goes against the photo: another object than its main one, a scene in a
# mere crop, or a word that is to stand for a part of the class's own subject.
_SURE = 3.6
_NAMES_A_MARK = 3  # for one of the few kinds of mark
_NAMES_A_CUTOUT = 4
_SHAPE_ALLOWANCE = 1  # by which a thing's word may lead: a piece of sky on grey looks like a map
_MARGIN = 0.03  # of the photo, round a mark that is to be named


class CutoutName(NamedTuple):
    name: str | None  # if a word stands out
    is_scenery: bool


class RegionNamer:
    """Chooses words for regions, by the scores of a `WordScorer`.

    In a single photo, a thing must stand out twice: in a crop, and in the same part as the encoder
    sees it within the whole photo. The crop alone takes fur for feathers, and the other alone sees
    the subject everywhere.
    """

    def __init__(self, scorer: WordScorer):
        self._scorer = scorer

    def mark_name(self, mask: np.ndarray, pictures: Sequence[Image.Image]) -> str:
        """Names a mark by its kind, such as "logo", if one stands out; otherwise by its shape."""
        plain = marks.plain_name(mask)
        if not self._scorer.knows_the_photos or plain != marks.OVERLAY:
            return plain
        # Only its own box, padded: a square round a line of text would show mostly the subject.
        box = tuple((np.array(mask_box(mask)) + _MARGIN * np.array([-1, -1, 1, 1])).clip(0, 1))
        crops = [ImageOps.pad(cut(view, box), (224, 224), color="grey") for view in pictures[:2]]
        vocabulary = self._scorer.vocabulary
        scores = np.median(self._scorer.of_crops(crops, vocabulary.lexicon.embeddings), axis=0)
        scores = np.where(np.isin(vocabulary.texts, marks.KINDS), scores, -np.inf)
        return vocabulary.texts[scores.argmax()] if scores.max() >= _NAMES_A_MARK else plain

    def cutout_name(
        self, cutouts: Sequence[Image.Image], of_class: int, may_be_scenery: bool
    ) -> CutoutName:
        """Names what a few cutouts from one class's photos show, and says whether it is scenery.

        It is scenery if a word for a place fits it better than its class's name.
        """
        vocabulary = self._scorer.vocabulary
        texts = np.vstack([vocabulary.lexicon.embeddings, vocabulary.lexicon.subjects[of_class]])
        *scores, class_score = self._scorer.of_crops(cutouts, texts, across=2).mean(axis=0)

        kinds = np.array([entry.kind for entry in vocabulary.entries])
        is_thing = np.isin(kinds, ["object", "part"]) | np.isin(vocabulary.texts, marks.KINDS)
        places = np.where(kinds == "scene", scores, -np.inf)
        things = np.where(is_thing, scores, -np.inf)
        to_beat = max(class_score, things.max() - _SHAPE_ALLOWANCE)
        is_scenery = bool(may_be_scenery and places.max() > to_beat)

        # Half a horn passes for a tuba, so a look-alike of the class is no name.
        fitting = places if is_scenery else things
        best = int(fitting.argmax())
        is_named = fitting[best] >= _NAMES_A_CUTOUT and not vocabulary.look_alikes(of_class)[best]
        return CutoutName(vocabulary.texts[best] if is_named else None, is_scenery)

    def _embeddings(self, region: PhotoPatch) -> np.ndarray:
        """Of its crop, of itself within its photo, and of that photo."""
        crop, regions = cut(region.picture(), peak_box(region.map).box), self._scorer.regions
        alone = self._scorer.mosaics.embed([[crop]], across=1)[:, 0]
        within, photo = regions.kept(region.patch), regions.wholes([region.patch.image])
        return np.concatenate([alone, within, photo])

    def _things(self, region: PhotoPatch) -> tuple[np.ndarray, np.ndarray]:
        """The encoded words' scores in the region, and in its whole photo."""
        embeddings = self._embeddings(region)
        alone, within, photo = self._scorer.of_regions(embeddings, embeddings[[2, 2, 2]])
        return np.minimum(alone, within), photo

    def _looks(self, region: PhotoPatch) -> dict[str, float]:
        """The measured words that it shows."""
        scores = zip(MEASURED, self._scorer.of_pixels([region.patch])[0].tolist(), strict=True)
        return {word: score for word, score in scores if score >= SHOWN}

    def seen(self, region: PhotoPatch, words: Sequence[str]) -> list[str]:
        """Those of the words that it shows, in their order. They may be any describer's."""
        found, columns = set(self._looks(region)), self._scorer.columns
        if known := [word for word in words if word in columns and word not in MEASURED]:
            things, _ = self._things(region)
            found |= {word for word in known if things[columns[word]] >= _SEEN}
        if others := [word for word in words if word not in columns]:
            texts = self._scorer.embed_texts(others)
            scores = self._scorer.z_scores(self._embeddings(region)[:2], texts).min(axis=0)
            found |= {word for word, score in zip(others, scores, strict=True) if score >= _SEEN}
        return [word for word in words if word in found]

    def own_word(self, region: PhotoPatch) -> str | None:
        """The user's word that stands out most."""
        if not self._scorer.own:
            return None
        scores = np.where(self._scorer.kinds == "own", self._things(region)[0], -np.inf)
        return self._scorer.encoded[scores.argmax()].text if scores.max() >= _SEEN else None

    def thing(self, region: PhotoPatch, class_name: str) -> str | None:
        """The word that stands out most. The class's own name says least, so another may do."""
        (scores, in_photo), kinds = self._things(region), self._scorer.kinds
        # A part shows one object, and the others that score are its look-alikes.
        best, main = np.where(kinds == "object", [scores, in_photo], -np.inf).argmax(axis=1)
        needed = np.select([kinds == "object", kinds == "scene"], [np.inf, _SURE], _SEEN)
        needed[best] = _SEEN if best == main else _SURE
        seen = [column for column in np.argsort(-scores) if scores[column] >= needed[column]]
        words = {self._scorer.encoded[column].text: scores[column] for column in seen}
        sure = (word for word, score in words.items() if score >= _SURE)
        others = (word for word in sure if not names_class(word, class_name))
        return next(others, next(iter(words), None))

    def look(self, region: PhotoPatch, meanings: Sequence[str] = ()) -> str | None:
        """A colour, edge or texture: one of these meanings if it is there, or else one that sets
        the region apart from the rest of its photo. A mast against the sky is not "blue".
        """
        looks = self._looks(region)
        in_photo = dict(zip(MEASURED, self._scorer.of_pixels_in_photo(region.patch), strict=True))
        apart = {word: min(score, in_photo[word]) for word, score in looks.items()}
        clearest = max((w for w in apart if apart[w] >= SHOWN), key=apart.__getitem__, default=None)
        return next((word for word in meanings if word in looks), clearest)
