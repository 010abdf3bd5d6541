"""Names marks, cutouts, colours and textures, and checks a channel's words against a region."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from coe_jax.chain import SHOWN

from ..boxes import cut, mask_box, peak_box
from ..patches import PhotoPatch
from . import marks
from .pixels import MEASURED
from .scoring import WordScorer

# Scores are in standard deviations among all words.
# A crop of one photo has no other patches to agree with, so a word must stand out further.
_SEEN = 3.0
_NAMES_A_MARK = 3  # the least score for one of the few kinds of mark
_NAMES_A_CUTOUT = 4  # the least score for a cutout's name
# A cutout is still scenery if a thing's word leads by this much: sky on grey looks like a map.
_SHAPE_ALLOWANCE = 1
_MARGIN = 0.03  # of the photo, round a mark that is to be named


class CutoutName(NamedTuple):
    """A name for some cutouts, and whether they show scenery."""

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
        """Returns three embeddings: the region's crop, the region in its photo, and the photo."""
        crop, regions = cut(region.picture(), peak_box(region.map).box), self._scorer.regions
        alone = self._scorer.mosaics.embed([[crop]], across=1)[:, 0]
        within, photo = regions.kept(region.patch), regions.wholes([region.patch.image])
        return np.concatenate([alone, within, photo])

    def _encoded_scores(self, region: PhotoPatch) -> np.ndarray:
        """Scores the encoded words in a region: the lower of its crop's score and its own."""
        embeddings = self._embeddings(region)
        return self._scorer.of_regions(embeddings[:2], embeddings[[2, 2]]).min(axis=0)

    def _measured_scores(self, region: PhotoPatch) -> dict[str, float]:
        """Returns the measured words that a region shows, with their scores."""
        scores = zip(MEASURED, self._scorer.of_pixels([region.patch])[0].tolist(), strict=True)
        return {word: score for word, score in scores if score >= SHOWN}

    def seen(self, region: PhotoPatch, words: Sequence[str]) -> list[str]:
        """Returns those of the words that a region shows, in their order.

        The words may come from any describer, and need not be in the vocabulary.
        """
        shown, columns = set(self._measured_scores(region)), self._scorer.columns
        if known := [word for word in words if word in columns and word not in MEASURED]:
            things = self._encoded_scores(region)
            shown |= {word for word in known if things[columns[word]] >= _SEEN}
        if others := [word for word in words if word not in columns]:
            texts = self._scorer.embed_texts(others)
            scores = self._scorer.z_scores(self._embeddings(region)[:2], texts).min(axis=0)
            shown |= {word for word, score in zip(others, scores, strict=True) if score >= _SEEN}
        return [word for word in words if word in shown]

    def look(self, region: PhotoPatch, meanings: Sequence[str] = ()) -> str | None:
        """Returns a measured word for a region, such as a colour, an edge or a texture.

        It is the first of `meanings` that the region shows, or else the word that best sets the
        region apart from the rest of its photo. A mast against the sky is not "blue".
        """
        looks = self._measured_scores(region)
        in_photo = dict(zip(MEASURED, self._scorer.of_pixels_in_photo(region.patch), strict=True))
        apart = {word: min(score, in_photo[word]) for word, score in looks.items()}
        clearest = max((w for w in apart if apart[w] >= SHOWN), key=apart.__getitem__, default=None)
        return next((word for word in meanings if word in looks), clearest)
