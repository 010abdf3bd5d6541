"""Scores photos and their patches against the vocabulary.

Encoded words, which the encoder scores, and measured words, which come from pixels, share one
scale. On it, a patch shows a word from a score of `SHOWN`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

import coe_jax
from bridge.progress import batched
from coe_jax.bottleneck import word_z_scores, word_z_scores_in_photos

from ..atoms import normalize_atom
from ..backend import Context
from ..patches import MAP_SIZE, Patch, whole
from ..vectors import unit_vectors
from ..vocabulary.embeddings import CENTRING, usual_cell
from ..vocabulary.lexicon import Vocabulary, open_vocabulary
from ..vocabulary.words import Entry
from .mosaics import Mosaics
from .pixels import MEASURED
from .regions import FINEST, Regions

_BASELINE_PHOTOS, _REGIONS_PER_PHOTO, _REGIONS_OF_ONE_PHOTO = 96, 8, 64
_FEWEST_BASELINE_PHOTOS = 5  # to say what is bright, dark or vivid
_LEAST_COLOUR_SPREAD = 0.15
# A measured word that is three deviations above its usual level counts as much as a clear thing.
_MEASURED_SCALE, _MOST_DEVIATIONS = 1.5, 3
_NEVER = -100  # the score of a built-in word, where the encoder could only guess


def random_regions(images: Sequence[str], per_image: int) -> list[Patch]:
    """Draws blobs of all sizes, as a baseline of regions that no channel has chosen."""
    random = np.random.RandomState(0)
    steps = np.linspace(0, 1, MAP_SIZE)
    regions = []
    for image in images:
        for row, column, size in random.rand(per_image, 3):
            distance = (steps[:, None] - row) ** 2 + (steps - column) ** 2
            blob = np.exp(-distance / (2 * (0.05 + 0.25 * size) ** 2))
            regions.append(Patch(image, (255 * blob / blob.max()).astype(np.uint8)))
    return regions


def _is_usable(entry: Entry) -> bool:
    """Says whether the encoder should score a word in regions. A user's word always is.

    Rare words are left out. So are artefacts, since an enlarged crop is all blur and blocks, and
    colours and other words that are measured from pixels.
    """
    unusable = entry.kind in ("colour", "artefact") or entry.rare or entry.text in MEASURED
    return entry.kind == "own" or not unusable


class WordScorer:
    """Scores words in photos, regions and crops.

    Its words are the `encoded` ones, which the encoder scores, and then those of `MEASURED`.
    """

    def __init__(self, context: Context, own: Sequence[str] = (), classes: Sequence[str] = ()):
        self._context, self._classes = context, classes
        self.models = context.models
        self._extractor, self._encoder = context.models.extractor, context.models.encoder
        self.own = [text for text in map(normalize_atom, own) if text and text not in MEASURED]
        self.regions = Regions(context.models)
        self.mosaics = Mosaics(context.models)
        self._baseline_in = functools.lru_cache(1)(self._photo_baseline)

    @property
    def key(self) -> tuple[Any, ...]:
        """Gives all that its choice of words depends on, for cache keys."""
        return self._encoder.fingerprint, self._context.competence.key, self.own

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        """Returns the built-in words together with the user's own."""
        unique = list(dict.fromkeys(self.own))
        return open_vocabulary(self._extractor, self._encoder, self._classes, unique)

    @property
    def knows_the_photos(self) -> bool:
        """Says whether the encoder knows these photos, so that the built-in words may be used."""
        return self._context.competence.knows

    def prepare(self, images: Sequence[str]) -> None:
        """Encodes and measures these photos now, so that scoring finds them cached."""
        self.regions.prepare(images)
        self.regions.measurements(images)

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        return self._extractor.texts(self._encoder, texts)

    @functools.cached_property
    def _usable(self) -> np.ndarray:
        """Marks the entries of the vocabulary that are `encoded`."""
        return np.array([*map(_is_usable, self.vocabulary.entries)])

    @functools.cached_property
    def encoded(self) -> list[Entry]:
        """Returns the entries of the vocabulary that the encoder scores."""
        return [*filter(_is_usable, self.vocabulary.entries)]

    @functools.cached_property
    def _directions(self) -> np.ndarray:
        """Returns the embeddings of all the vocabulary's words, scaled to a length of 1."""
        return unit_vectors(self.vocabulary.lexicon.embeddings)

    @functools.cached_property
    def encoded_embeddings(self) -> np.ndarray:
        """Returns the embeddings of the `encoded` words, scaled to a length of 1."""
        return self._directions[self._usable]

    def standardised(self, embedding: np.ndarray, texts: np.ndarray) -> np.ndarray:
        """Gives the `z_scores` of texts of length 1 on one embedding, without leaving the host."""
        known = self._directions @ embedding
        return (texts @ embedding - known.mean()) / max(known.std(), 1e-30)

    @functools.cached_property
    def kinds(self) -> np.ndarray:
        """Returns the kind of each encoded word, such as "object" or "texture"."""
        return np.array([entry.kind for entry in self.encoded])

    @functools.cached_property
    def columns(self) -> dict[str, int]:
        """Maps each encoded or measured word to its column in the scores."""
        texts = [*(entry.text for entry in self.encoded), *MEASURED]
        return {text: column for column, text in enumerate(texts)}

    def of_photos(self, images: Sequence[str]) -> np.ndarray:
        """Scores every word in whole photos, as (photos, words).

        The encoded words' cosines come first, then the measurements, each in its own unit.
        """
        words = self.vocabulary.lexicon.embeddings[self._usable]
        cosines = coe_jax.cosine_similarity(self.regions.wholes(images), words)
        return np.hstack([cosines, self.regions.measure([whole(image) for image in images])])

    def of_texts(self, images: Sequence[str], texts: Sequence[str]) -> np.ndarray:
        """Returns the encoder's cosines between photos and any texts, as (photos, texts)."""
        words = self.embed_texts(texts)
        return np.asarray(coe_jax.cosine_similarity(self.regions.wholes(images), words))

    @functools.cached_property
    def _common_part(self) -> np.ndarray:
        """Gives most of what the encoder's finest cells have in common, whatever they show."""
        return CENTRING * usual_cell(self.models, self.mosaics.cells, FINEST[0])

    def contents(self, patches: Sequence[Patch]) -> np.ndarray:
        """Embeds what fills each patch, for scoring words there."""
        if not self._encoder.pools:
            return unit_vectors(self.regions.embed(patches))
        return self.regions.averaged(patches) - self._common_part

    def contents_of(self, picture: Image.Image) -> np.ndarray:
        """Embeds a picture that is none of the work folder's photos, as `contents` would."""
        if not self._encoder.pools:
            return self.mosaics.embed([[picture]], across=1)[0, 0]
        (cells,) = self.mosaics.cells([picture], FINEST[0])
        return unit_vectors(cells).mean(axis=0) - self._common_part

    def spreads(self, contents: np.ndarray) -> np.ndarray:
        """Returns the unit of each place's scores, which is larger where its contents are clearer.

        Scores times their units can be compared between places.
        """
        return (contents @ self._directions.T).std(axis=1)

    def of_any_regions(self, regions: np.ndarray, photos: np.ndarray) -> np.ndarray:
        """Scores the encoded words in regions, as (regions, words), for a caller that tests them.

        It takes the embeddings of the regions, and of each one's photo.
        """
        scores = word_z_scores_in_photos(regions, photos, self.vocabulary.lexicon)
        return np.asarray(scores)[:, self._usable]

    def of_regions(self, regions: np.ndarray, photos: np.ndarray) -> np.ndarray:
        """Does as `of_any_regions`, but with no built-in word if the encoder could only guess."""
        is_allowed = self.knows_the_photos | (self.kinds == "own")
        return np.where(is_allowed, self.of_any_regions(regions, photos), _NEVER)

    def z_scores(self, embeddings: np.ndarray, texts: np.ndarray) -> np.ndarray:
        """Scores embedded texts on embedded pictures, in standard deviations among all words."""
        return np.asarray(word_z_scores(embeddings, self.vocabulary.lexicon.embeddings, texts))

    def of_crops(self, crops: Sequence[Image.Image], texts: Any, across: int = 1) -> np.ndarray:
        """Gives the `z_scores` of crops, which are encoded `across`² to a pass: (tiles, texts)."""
        tiles = np.concatenate(self.mosaics.embed([*batched(crops, across**2)], across))
        return self.z_scores(tiles, texts)

    def _baseline(self, regions: Sequence[Patch]) -> tuple[np.ndarray, np.ndarray]:
        """Returns each measured word's mean and standard deviation over these regions."""
        values = self.regions.measure(regions)
        colours = np.isin([*MEASURED.values()], ("colour", "colours"))
        # A colour that these regions lack must still cover a good part of a patch to be named.
        least = np.where(colours, _LEAST_COLOUR_SPREAD, 1e-4)
        return values.mean(axis=0), np.maximum(values.std(axis=0), least)

    @functools.cached_property
    def _usual(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `_baseline` of random regions of the probe photos."""
        photos = self._context.reference[:_BASELINE_PHOTOS]
        return self._baseline(random_regions(photos, _REGIONS_PER_PHOTO))

    def _measured(
        self, patches: Sequence[Patch], mean: np.ndarray, spread: np.ndarray
    ) -> np.ndarray:
        """Scores the measured words in patches, by their capped deviations from a baseline."""
        deviations = (self.regions.measure(patches) - mean) / spread
        # Where several words reach the cap, one for brightness yields to a more telling one.
        most = _MOST_DEVIATIONS - 0.01 * np.isin([*MEASURED.values()], "brightness")
        return _MEASURED_SCALE * np.minimum(deviations, most)

    def of_pixels(self, patches: Sequence[Patch]) -> np.ndarray:
        """Scores the measured words against regions of the probe photos, as (patches, words)."""
        scores = self._measured(patches, *self._usual)
        if len(self._context.reference) < _FEWEST_BASELINE_PHOTOS:
            # The palest spot of one vivid photo is not "colourless".
            scores[:, np.isin([*MEASURED.values()], "brightness")] = _NEVER
        return scores

    def of_pixels_in_photo(self, patch: Patch) -> np.ndarray:
        """Scores the measured words in one patch, against other regions of its own photo."""
        return self._measured([patch], *self._baseline_in(patch.image))[0]

    def _photo_baseline(self, image: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `_baseline` of random regions of one photo."""
        return self._baseline(random_regions([image], _REGIONS_OF_ONE_PHOTO))
