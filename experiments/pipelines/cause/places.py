"""Says what lies at a place in one photo, and whether a given word is true there.

The encoder reads each place twice: within the photo, and with the rest of the photo hidden.
Within the photo, an empty sky reads as the diver in front of it. Alone, a scrap of rock reads as
fur. A word counts only if both readings have it.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from ...cues.masks import filled
from ...language.local.pixels import COLOURS, colour_shares
from ...language.local.scoring import WordScorer
from ...language.vectors import unit_vectors
from ...language.vocabulary.embeddings import CENTRING, usual_cell
from ...language.vocabulary.lexicon import ANIMAL_TOPICS
from ...language.vocabulary.words import SPECIALIST_TOPICS, plain_name, plain_names
from .segments import is_background

# Scores are in standard deviations among all words.
_SEEN = 4.3  # the least score of a word that is said to be there
_SPECIFIC = 0.5  # how much more a word needs if it has no plain name to fall back on
_SECOND_OBJECT = 1.2  # and if it is an object other than the photo's main one
_PART_FOR_WHOLE = 0.5  # how much more a part needs to name a whole region
_OVER_SCENERY = 1.5  # how far a thing must lead every word for scenery to fill a background
_MIXED = 0.7  # how much more a word needs across several regions, and a thing in a background
_MAIN_OBJECT, _ON_MAIN_OBJECT = 3.8, 3.2  # the least scores of that, in the photo and in a place
_OBJECT_IN_PHOTO = 3  # what a specific object needs in the whole photo
_IN_PHOTO = 2  # and any other thing
_ON_ITS_PLACE = 2.5  # what a given word needs at a place, if the photo clearly shows it
_ABSENT = 3  # the score below which a word is taken not to be there
_NEAR_THE_BEST = 1  # how far a given word may trail the place's best one
# How far a score may exceed the weaker of its two readings. Plain scenery reads weakly in a photo.
_SLACK, _SCENERY_SLACK = 0.5, 2

_PART_OF_PLACE = 0.2  # the share of a place from which a region is read for it
_MOST_OF_PLACE = 0.5
_COLOURED = 0.25  # the share of a place that must have a colour
_GRID, _RIM, _GREY = 14, 2, (128, 128, 128)


def _alone(picture: Image.Image, mask: np.ndarray) -> Image.Image:
    """Hides all of a picture but a region: in grey round a thing, so that it keeps its outline.

    A background is continued instead. The hole that a diver leaves in a sky would read as a diver.
    """
    if is_background(mask):
        return filled(picture, ndimage.binary_dilation(~mask, iterations=_RIM))
    alpha = Image.fromarray(ndimage.binary_dilation(mask, iterations=_RIM)).convert("L")
    grey = Image.new("RGB", picture.size, _GREY)
    return Image.composite(picture, grey, alpha.resize(picture.size, Image.Resampling.BILINEAR))


class PlaceNamer:
    """Names places in one photo. A place is a map of weights, of the size of the regions' masks.

    Args:
        scorer: Without one, or where it does not know the photos, no built-in word is given.
        regions: The masks of the photo's regions. Each is read alone only once it is needed.
    """

    def __init__(self, scorer: WordScorer | None, key: str, regions: np.ndarray):
        self._optional_scorer, self._key, self.regions = scorer, key, regions

    @property
    def _scorer(self) -> WordScorer:
        assert self._optional_scorer is not None
        return self._optional_scorer

    @property
    def can_judge(self) -> bool:
        """Says whether there is an encoder that knows this kind of photo."""
        return self._optional_scorer is not None and self._scorer.knows_the_photos

    @functools.cached_property
    def _side(self) -> int:
        """The side of the grid of cells that the encoder embeds; 1 if it cannot pool regions."""
        return _GRID if self._scorer.models.encoder.pools else 1

    @functools.cached_property
    def _usual(self) -> np.ndarray:
        """What the encoder's cells have in common, whatever they show."""
        return usual_cell(self._scorer.models, self._scorer.mosaics.cells, self._side)

    @functools.cached_property
    def _cells(self) -> np.ndarray:
        """The embeddings of the photo's cells."""
        store = self._scorer.regions.cells([self._key], (self._side, self._side))
        return unit_vectors(store.read([self._key], "rows")[0])

    def _embedding(self, cells: np.ndarray, place: np.ndarray) -> np.ndarray:
        """Averages some cells over a place. A cell that lies only partly in it counts little."""
        size = self._side, self._side
        shares = Image.fromarray(place.astype(np.float32)).resize(size, Image.Resampling.BOX)
        weights = np.asarray(shares).ravel() ** 3
        return weights @ cells / max(weights.sum(), 1e-30) - CENTRING * self._usual

    def _read_alone(self, place: np.ndarray, regions: Sequence[np.ndarray]) -> np.ndarray:
        """Embeds a place from pictures that each show only one of the regions that it lies in."""
        picture = self._scorer.models.views.open(self._key)
        shares = np.array([place[region].sum() for region in regions]) / place.sum()
        embedding = np.zeros_like(self._usual)
        for region, share in zip(regions, shares, strict=True):
            if share >= min(_PART_OF_PLACE, shares.max()):
                (cells,) = self._scorer.mosaics.cells([_alone(picture, region)], self._side)
                embedding += share * self._embedding(unit_vectors(cells), place * region)
        return embedding

    def _scores(
        self,
        texts: np.ndarray,
        place: np.ndarray,
        regions: Sequence[np.ndarray],
        least: np.ndarray,
        slack: np.ndarray | float = _SLACK,
    ) -> np.ndarray:
        """Scores embedded texts at a place: the mean of both readings, held near the weaker one.

        The second reading costs passes of the encoder, so it is spared if no text could reach its
        `least` score.
        """
        within = self._scorer.standardised(self._embedding(self._cells, place), texts)
        if (within + slack < least).all():
            return within
        alone = self._scorer.standardised(self._read_alone(place, regions), texts)
        return np.minimum((within + alone) / 2, np.minimum(within, alone) + slack)

    @functools.cached_property
    def _is_scenery(self) -> np.ndarray:
        """Marks the encoded words whose plain name is one for scenery."""
        names = (plain_names().get(entry.text) for entry in self._scorer.encoded)
        return np.array([name is not None and name.is_scenery for name in names])

    @functools.cached_property
    def _is_part(self) -> np.ndarray:
        """Marks the encoded words for parts that the photo's object could have."""
        topic = self._scorer.encoded[self._best_object].topic
        topics = topic, "animals" if topic in ANIMAL_TOPICS else topic, "general"
        return (self._scorer.kinds == "part") & [e.topic in topics for e in self._scorer.encoded]

    @functools.cached_property
    def _in_photo(self) -> np.ndarray:
        """Each encoded word's score in the whole photo."""
        whole = self._scorer.regions.wholes([self._key])
        return self._scorer.of_regions(whole, whole)[0]

    @functools.cached_property
    def _best_object(self) -> int:
        """The position of the object that suits the whole photo best."""
        return int(np.where(self._scorer.kinds == "object", self._in_photo, -np.inf).argmax())

    @functools.cached_property
    def _needed(self) -> np.ndarray:
        """The score that each encoded word needs to name a place; infinite for one that cannot.

        A scrap of one thing easily passes for another, so a specific word must also suit the photo,
        and a part must be one that the photo's object could have.
        """
        entries, kinds = self._scorer.encoded, self._scorer.kinds
        needed = np.where(kinds == "own", _SEEN, np.inf)
        if not self.can_judge:
            return needed
        is_everyday = np.array([entry.topic not in SPECIALIST_TOPICS for entry in entries])
        is_plain = np.array([entry.text in plain_names() for entry in entries])
        suits = self._in_photo >= np.where(
            (kinds == "object") & ~is_plain, _OBJECT_IN_PHOTO, _IN_PHOTO
        )
        needed[is_everyday & (kinds == "object") & suits] = _SEEN + _SECOND_OBJECT
        needed[is_everyday & self._is_part & suits] = _SEEN + _SPECIFIC
        needed[self._is_scenery | (is_plain & suits)] = _SEEN
        if (main := self._main_object) is not None:
            needed[main] = _SEEN
        return needed

    @functools.cached_property
    def _main_object(self) -> int | None:
        """The position of the object that the whole photo clearly shows, if there is one."""
        main = self._best_object
        is_everyday = self._scorer.encoded[main].topic not in SPECIALIST_TOPICS
        return main if is_everyday and self._in_photo[main] >= _MAIN_OBJECT else None

    @property
    def _has_words(self) -> bool:
        """Says whether any word could name a place: a built-in one, or one of the user's."""
        return self._optional_scorer is not None and (bool(self._scorer.own) or self.can_judge)

    def _best_word(self, scores: np.ndarray, needed: np.ndarray) -> str | None:
        """Returns the plain name of the encoded word that most exceeds its need, if any does."""
        best = int((scores - needed).argmax())
        if scores[best] < needed[best]:
            return None
        entry = self._scorer.encoded[best]
        return entry.text if entry.kind == "own" else plain_name(entry.text)

    def _word_or_main_object(
        self, place: np.ndarray, regions: Sequence[np.ndarray], needed: np.ndarray, margin: float
    ) -> str | None:
        """Names a place by the best word, or else by the photo's object, which needs less."""
        fallback = np.full(len(needed), np.inf)
        if self.can_judge and self._main_object is not None:
            fallback[self._main_object] = _ON_MAIN_OBJECT
        least = np.minimum(needed, fallback) + margin
        scores = self._scores(self._scorer.encoded_embeddings, place, regions, least) - margin
        return self._best_word(scores, needed) or self._best_word(scores, fallback)

    def _name_of_background(self, mask: np.ndarray, needed: np.ndarray) -> str | None:
        """Names a background. A thing may be a small part of it, so it must well outdo scenery."""
        slack = np.where(self._is_scenery, _SCENERY_SLACK, _SLACK)
        scores = self._scores(self._scorer.encoded_embeddings, mask, [mask], needed, slack)
        is_doubtful = ~self._is_scenery & (scores < scores[self._is_scenery].max() + _OVER_SCENERY)
        return self._best_word(scores, needed + _MIXED * is_doubtful)

    def name_of_region(self, mask: np.ndarray) -> str | None:
        """Names what a mask shows, or returns `None` if no word is sure."""
        if not (self._has_words and mask.any()):
            return None
        needed = self._needed + _PART_FOR_WHOLE * (self._scorer.kinds == "part")
        if is_background(mask):
            return self._name_of_background(mask, needed)
        return self._word_or_main_object(mask, [mask], needed, margin=0)

    def name_at(self, place: np.ndarray, own_only: bool = False) -> str | None:
        """Names what lies at a place, which may cross regions; if asked, by a user's word only."""
        if not (place.any() and self._optional_scorer and (self._scorer.own or not own_only)):
            return None
        regions = list(self.regions)
        if own_only:
            needed = np.where(self._scorer.kinds == "own", _SEEN, np.inf)
            scores = self._scores(self._scorer.encoded_embeddings, place, regions, needed)
            return self._best_word(scores, needed)
        if not self._has_words:
            return None
        return self._word_or_main_object(place, regions, self._needed, margin=_MIXED)

    def region_name_at(self, place: np.ndarray) -> str | None:
        """Returns the name that the regions under most of a place have, if they have one."""
        shares: dict[str | None, float] = {}
        for region in self.regions:
            if (share := place[region].sum() / place.sum()) >= _PART_OF_PLACE / 2:
                name = self.name_of_region(region)
                shares[name] = shares.get(name, 0) + share
        return next((name for name, share in shares.items() if share >= _MOST_OF_PLACE), None)

    def shows(self, word: str, place: np.ndarray) -> bool | None:
        """Says whether any word or phrase is true at a place. Returns `None` if that is unsure.

        To be true it must score nearly as well as the best word there, since every word for a
        shore scores well on every shore; or else the whole photo must clearly show it. A colour is
        measured from the pixels instead.
        """
        if word in COLOURS:
            shares = colour_shares(self._scorer.models.views.open(self._key), place > 0)
            return shares[word] >= _COLOURED
        text = self._scorer.embed_texts([word])
        texts = np.vstack([unit_vectors(text), self._scorer.encoded_embeddings])
        least = np.append(_ON_ITS_PLACE, np.full(len(texts) - 1, np.inf))
        scores = self._scores(texts, place, list(self.regions), least)
        score, behind = scores[0], scores[1:].max() - scores[0]
        whole = self._scorer.regions.wholes([self._key])[0]
        (in_photo,) = self._scorer.standardised(whole, texts[:1])
        if score >= _SEEN and behind <= _NEAR_THE_BEST:
            return True
        if in_photo >= _MAIN_OBJECT and score >= _ON_ITS_PLACE:
            return True
        is_part = word in (e.text for e in itertools.compress(self._scorer.encoded, self._is_part))
        if is_part or in_photo >= _OBJECT_IN_PHOTO:
            return None  # it may lie beside the place, since a map is blurred
        return False if score < _ABSENT or behind > 2 * _NEAR_THE_BEST else None
