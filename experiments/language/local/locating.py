"""Finds where in a photo a phrase is true, and where its scenery is.

The encoder's cells are noisy: in a plain sky, many hold a summary of the whole photo. So each
superpixel is read from all the cells nearby that look like it, and least from such summaries. The
phrase must then score about as well there as any built-in word. Nothing here depends on a concept
bank or on the names of the classes.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from coe_jax.audit import MASK_SIDE

from ...workdir.cached import CachedModels
from ..atoms import stems
from ..vectors import unit_vectors
from ..vocabulary.embeddings import CENTRING, usual_cell, vocabulary_embeddings
from ..vocabulary.words import SPECIALIST_TOPICS, Entry, entries, plain_name, plain_names
from . import marks
from .mosaics import Mosaics
from .regions import FINEST, Regions
from .superpixels import Superpixels

_PHOTOS_KEPT, _MASKS_KEPT = 128, 2048
_CONTEXT = 0.4  # the share of the whole photo's embedding that is taken off a place's
_COLOUR_REACH, _PIXEL_REACH = 8, 25  # the distances over which superpixels stop being alike
_SUMMARY_SCALE = 0.08  # of a cell's cosine with the whole photo, over which its weight falls
_MARKS = *marks.KINDS, "digits"
_SPREADINGS = 3
_CENTRE = 0.85  # the radius, in half sides, beyond which nothing is kept as a photo's subject


@dataclasses.dataclass(frozen=True)
class PhraseThresholds:
    """The values at which a phrase is located. Scores are standard deviations among all words."""

    seen: float = 4  # the score that the phrase must reach somewhere in the photo
    shown: float = 3  # and at each place that votes for it
    near_the_best: float = 1  # how far it may trail the best other word at such a place
    votes: float = 0.35  # the share of the places that look alike, for a place to be masked
    backdrop_votes: float = 0.5  # the same, for a place to join the backdrop
    faint: float = 1.5  # the score below which a place is never masked
    akin: float = 0.45  # the centred cosine from which a word may say the same as the phrase
    lent: float = 2  # how much a word for the same scenery may add to its score
    least_area: float = 0.01  # of the photo


THRESHOLDS = PhraseThresholds()


def _is_scenery(word: str) -> bool:
    return word in plain_names() and plain_names()[word].is_scenery


def _can_fill_a_place(entry: Entry) -> bool:
    """Says whether a built-in word competes for places: a common thing, part or scene."""
    is_everyday = entry.topic not in SPECIALIST_TOPICS and not entry.rare
    is_named = entry.text in plain_names() or entry.text in _MARKS
    return is_named or (is_everyday and entry.kind in ("object", "part", "scene"))


class _PlaceScores(NamedTuple):
    """The superpixels of one photo, read at one scale."""

    directions: np.ndarray  # (places, width): their product with a text is its score
    words: np.ndarray  # (places, competing words)


class _ReadPhoto(NamedTuple):
    """One photo's superpixels, with what the encoder sees at each."""

    superpixels: Superpixels
    likeness: np.ndarray  # (places, places), with rows that sum to 1
    pooled: _PlaceScores  # from all the places that look alike
    alone: Callable[[], _PlaceScores]  # from their own cells, which is how a small thing shows
    is_backdrop: np.ndarray


class _Sought(NamedTuple):
    """A phrase, and the competing words that are no rivals since they say much the same."""

    text: np.ndarray  # its embedding, less the mean of all words
    kin: np.ndarray
    is_scenery: bool


class PhraseFinder:
    """Locates phrases in photos, as masks. The encoder must be able to pool regions."""

    def __init__(self, models: CachedModels):
        self._models, self._regions = models, Regions(models)
        self._read = functools.lru_cache(_PHOTOS_KEPT)(self._read_photo)
        self._sought = functools.cache(self._look_up)
        self.subject = functools.lru_cache(_MASKS_KEPT)(self._subject)
        self.mask = functools.lru_cache(_MASKS_KEPT)(self._mask)

        words = unit_vectors(vocabulary_embeddings(models.extractor, models.encoder))
        self._mean_word = words.mean(axis=0)
        self._covariance = np.cov(words.T, bias=True).astype(np.float32)
        competing = [*map(_can_fill_a_place, entries())]
        self._words = (words - self._mean_word)[competing]
        self._texts = np.array([entry.text for entry in entries()])[competing]
        self._plain = np.array([*map(plain_name, self._texts.tolist())])
        self._scenery = np.array([*map(_is_scenery, self._texts.tolist())])
        self._usual = usual_cell(models, Mosaics(models).cells, FINEST[0])

    def prepare(self, keys: Sequence[str]) -> None:
        """Encodes the photos that are new, in batches."""
        self._regions.cells(keys, FINEST)
        self._regions.cells(keys, (1, 1))

    def _scores(self, places: np.ndarray, photo: np.ndarray) -> _PlaceScores:
        """Scores the competing words at places, less a part of what the whole photo says."""
        usual = unit_vectors(self._usual)
        context = unit_vectors(photo - (photo @ usual) * usual)
        places = places - _CONTEXT * np.outer(np.maximum(places @ context, 0), context)
        places = places.astype(np.float32)
        spreads = np.sqrt(np.sum(places @ self._covariance * places, axis=1, keepdims=True))
        directions = places / np.maximum(spreads, 1e-30)
        return _PlaceScores(directions, (directions @ self._words.T).astype(np.float16))

    def _read_photo(self, key: str) -> _ReadPhoto:
        """Cuts a photo into superpixels, and embeds each at two scales."""
        superpixels = Superpixels.of(self._models.views.open(key))
        roughness = 3 * ndimage.gaussian_gradient_magnitude(superpixels.colours[..., 0], 0.7)
        looks = superpixels.means(np.dstack([superpixels.colours, roughness])) / _COLOUR_REACH
        positions = superpixels.means(np.indices((MASK_SIDE, MASK_SIDE)).transpose(1, 2, 0))
        traits = np.hstack([looks, positions / _PIXEL_REACH])
        likeness = np.exp(-np.sum((traits[:, None] - traits) ** 2, axis=2) / 2)

        cells = self._regions.cells([key], FINEST).read([key], "rows")[0]
        cells = unit_vectors(cells.astype(np.float32))
        photo = unit_vectors(self._regions.wholes([key])[0])
        summaries = cells @ photo
        weights = superpixels.overlaps(*FINEST).toarray()
        weights *= np.exp((summaries.min() - summaries) / _SUMMARY_SCALE)
        cells = cells - CENTRING * self._usual

        def averaged(shares: np.ndarray) -> np.ndarray:
            return (shares / shares.sum(axis=1, keepdims=True)).astype(np.float32) @ cells

        alone = averaged(weights)
        contents = unit_vectors(alone - cells.mean(axis=0))
        pooled = averaged(likeness * np.exp(contents @ contents.T - 1) @ weights)
        scores = self._scores(pooled, photo)
        likeness /= likeness.sum(axis=1, keepdims=True)
        is_backdrop = self._scenery[scores.words.astype(np.float32).argmax(axis=1)]
        is_backdrop |= np.hypot(*(2 * positions / MASK_SIDE - 1).T) > _CENTRE
        # The plain sky round a diver reads as "diver", but looks like the sky further out.
        for _ in range(_SPREADINGS):
            is_backdrop |= likeness @ is_backdrop > THRESHOLDS.backdrop_votes
        small_things = functools.cache(lambda: self._scores(alone, photo))
        return _ReadPhoto(superpixels, likeness, scores, small_things, is_backdrop)

    def _look_up(self, phrase: str) -> _Sought:
        """Embeds a phrase, and finds the built-in words that say much the same."""
        (embedding,) = self._models.extractor.texts(self._models.encoder, [phrase])
        text = unit_vectors(embedding) - self._mean_word
        closeness = unit_vectors(self._words) @ unit_vectors(text)
        is_close, nearest = closeness > THRESHOLDS.akin, int(closeness.argmax())
        noun = stems(phrase)[-1:]
        kin = self._plain == phrase.casefold()
        is_scenery = bool(self._scenery[kin if kin.any() else nearest].any())
        if is_scenery:
            name = self._plain[kin.argmax() if kin.any() else nearest]
            kin |= self._scenery & (is_close | (self._plain == name))
        for word in np.flatnonzero(is_close):
            kin[word] |= stems(self._texts[word])[-1:] == noun
        return _Sought(text, kin, is_scenery)

    def is_scenery(self, phrase: str) -> bool:
        """Says whether a phrase is nearest to a built-in word for scenery."""
        return self._sought(phrase).is_scenery

    def _where_it_leads(
        self, sought: _Sought, scores: _PlaceScores, is_backdrop: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the phrase's score at each place, and marks where it is about the best.

        In the backdrop, it is enough for scenery to beat all other scenery.
        """
        own = scores.directions @ sought.text
        if sought.is_scenery:  # each kind of water has its word, and "water" fits none of them best
            of_kin = scores.words[:, sought.kin].max(axis=1)
            own = np.clip(of_kin, own, own + THRESHOLDS.lent)
        candidates = np.flatnonzero(own > THRESHOLDS.shown)
        words = np.where(sought.kin, -np.inf, scores.words[candidates].astype(np.float32))
        to_beat = words.max(axis=1) - THRESHOLDS.near_the_best
        if sought.is_scenery:
            best_scenery = np.minimum(words[:, self._scenery].max(axis=1), to_beat)
            to_beat = np.where(is_backdrop[candidates], best_scenery, to_beat)
        leads = np.zeros(len(own), bool)
        leads[candidates] = own[candidates] > to_beat
        return own, leads

    def _mask(self, phrase: str, key: str) -> np.ndarray | None:
        """Masks where a phrase is true in a photo, or returns `None` if it is not seen there."""
        sought, photo = self._sought(phrase), self._read(key)
        own, leads = self._where_it_leads(sought, photo.pooled, photo.is_backdrop)
        inside = (photo.likeness @ leads > THRESHOLDS.votes) & (own > THRESHOLDS.faint)
        inside &= (inside & leads & (own > THRESHOLDS.seen)).any()
        if not sought.is_scenery:
            own, leads = self._where_it_leads(sought, photo.alone(), photo.is_backdrop)
            inside |= leads & (own > THRESHOLDS.seen)
        mask = inside[photo.superpixels.numbers]
        return mask if mask.mean() >= THRESHOLDS.least_area else None

    def _subject(self, key: str) -> np.ndarray:
        """Masks what is neither scenery nor at the photo's rim, and does not look like those."""
        photo = self._read(key)
        return ~photo.is_backdrop[photo.superpixels.numbers]

    def names_in(self, key: str, mask: np.ndarray | None = None) -> Counter[str]:
        """Counts, by plain name, the pixels of a photo or a mask where its words are the best.

        Only words that have a plain name count, and those for marks. A specific word is too often
        that of a look-alike.
        """
        photo = self._read(key)
        numbers = photo.superpixels.numbers
        areas = np.bincount(numbers.ravel(), None if mask is None else mask.ravel())
        best = photo.pooled.words.astype(np.float32).argmax(axis=1)
        names: Counter[str] = Counter()
        for word, area in zip(self._texts[best].tolist(), areas.tolist(), strict=True):
            if area and (word in plain_names() or word in _MARKS):
                names[plain_name(word)] += int(area)
        return names
