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
        """Returns two embeddings: of the region's crop, and of the region within its photo."""
        crop, regions = cut(region.picture(), peak_box(region.map).box), self._scorer.regions
        alone = self._scorer.mosaics.embed([[crop]], across=1)[:, 0]
        return np.concatenate([alone, regions.kept(region.patch)])

    def _encoded_words(self, region: PhotoPatch, words: Sequence[str]) -> list[str]:
        """Returns those of some encoded words that stand out both within the photo and in a crop.

        The crop takes a pass of the encoder, so it is made only if a word passes the first test.
        """
        scorer, photo = self._scorer, self._scorer.regions.wholes([region.patch.image])
        (within,) = scorer.of_regions(scorer.regions.kept(region.patch), photo)
        if not (words := [word for word in words if within[scorer.columns[word]] >= _SEEN]):
            return []
        (alone,) = scorer.of_regions(self._embeddings(region)[:1], photo)
        return [word for word in words if alone[scorer.columns[word]] >= _SEEN]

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
            shown.update(self._encoded_words(region, known))
        if others := [word for word in words if word not in columns]:
            texts = self._scorer.embed_texts(others)
            scores = self._scorer.z_scores(self._embeddings(region), texts).min(axis=0)
            shown |= {word for word, score in zip(others, scores, strict=True) if score >= _SEEN}
        return [word for word in words if word in shown]

    def first_seen(self, region: PhotoPatch, words: Sequence[str]) -> str | None:
        """Returns the first word that `seen` would, without trying any after a measured one."""
        measured = self._measured_scores(region)
        last = next(
            (position for position, word in enumerate(words) if word in measured), len(words)
        )
        return next(iter(self.seen(region, words[: last + 1])), None)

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
