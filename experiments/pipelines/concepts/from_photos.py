"""A fit's data from a classifier and folders of photos."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bridge.errors import UnsupportedArchitectureError
from bridge.progress import logger, spread
from coe_jax.bottleneck.fitting import check_enough_concepts

from ...inputs.annotations import (
    Annotations,
    Validity,
    read_annotations,
    read_validity,
    validity_entries,
)
from ...inputs.classes import UNLABELLED, Classes, folder_labels
from ...inputs.folders import Photo, list_photos, list_splits, paths_of
from ...inputs.lists import NameList
from ...language.local.competence import Competence
from ...language.local.regions import Regions
from ...language.vocabulary.embeddings import are_shipped
from ...language.vocabulary.lexicon import open_vocabulary
from ...language.vocabulary.words import entries
from ...workdir.cache import ArrayStore, Cache
from ...workdir.extraction import Extractor
from ...workdir.hashing import digest
from ...workdir.models import LazyClassifier, LazyEncoder
from ...workdir.places import Grid, Places
from ...workdir.settings import FitInputs, FitOptions
from ...workdir.views import Views
from .builtin_bank import choose_bank, with_words
from .data import FitData, Reader, Split, check_enough_images, choose_classes, positions_among
from .fitting import FIT_VERSION, Pictures
from .named import ConceptFit
from .naming import KnownCue
from .presence import BUILT_IN, OWN, Sighting, class_presence, peak_presence

# A few hundred photos say nothing about most of a thousand classes.
_MAX_BANKLESS_CLASSES = 200
_VOTING_PHOTOS = 5000
# Regions take half a megabyte of cache a photo, and matter less the more photos there are.
_MAX_PHOTOS_WITH_REGIONS = 10_000
_GRID_WITHOUT_PLACES = (7, 7)
_VOTES_FOR_FIRST, _VOTES_FOR_SECOND = 3, 1


class Sources(NamedTuple):
    """The user's files for a fit, read and checked without any model."""

    images: str
    train: list[Photo]
    test: list[Photo]
    bank: NameList | None
    table: Annotations | None
    inputs: FitInputs

    @property
    def concepts(self) -> list[str] | None:
        if self.table is not None:
            return self.table.concepts
        return None if self.bank is None else list(self.bank.names)

    @property
    def bank_name(self) -> str:
        if self.table is not None:
            return str(self.table.path)
        return "the built-in vocabulary" if self.bank is None else self.bank.file or "a list"


def read_sources(images: str, bank: NameList | None, inputs: FitInputs) -> Sources:
    train, test = list_splits(images)
    if inputs.test_images is not None:
        test = list_photos(inputs.test_images)
    check_enough_images(len(train))
    table = None
    if inputs.annotations is not None:
        table = read_annotations(inputs.annotations)
        table.of(train + test)
    if inputs.validity is not None:
        list(validity_entries(inputs.validity))
    return Sources(images, train, test, bank, table, inputs)


def _reader(store: ArrayStore, keys: Sequence[str]) -> Reader:
    return lambda rows: store.read([keys[row] for row in rows], "rows")


def _validity(inputs: FitInputs, classes: Classes, concepts: list[str]) -> Validity | None:
    if inputs.validity is None:
        return None
    return read_validity(inputs.validity, classes, concepts, inputs.validity_threshold)


def _folder_classes(classes: Classes, labels: Sequence[int], training: int) -> list[int] | None:
    """The folders' classes, if every training photo has one and the model has more."""
    seen = sorted(set(labels) - {UNLABELLED})
    if UNLABELLED in labels[:training] or not 1 < len(seen) < len(classes):
        return None
    logger.info("Explaining the folders' %d classes, of the model's %d.", len(seen), len(classes))
    return seen


class Plan(NamedTuple):
    """What will be fitted. Making one has checked all that can be before the long extraction."""

    sources: Sources
    model_classes: int
    classes: Classes
    outputs: list[int]
    head: tuple[np.ndarray, np.ndarray]
    labels: np.ndarray  # of the training photos and then the test photos, among `classes`
    concepts: list[str] | None  # None if they are still to be chosen
    validity: Validity | None


class PhotoFitter:
    def __init__(
        self,
        *,
        cache: Cache,
        extractor: Extractor,
        classifier: LazyClassifier,
        encoder: LazyEncoder,
        views: Views,
        places: Places,
    ):
        self._cache, self._extractor = cache, extractor
        self._classifier, self._encoder = classifier, encoder
        self._views, self._places = views, places
        self._regions = Regions(cache, extractor, views, encoder)

    def _predicted_classes(self, photos: Sequence[Photo]) -> list[int]:
        """The classes that most often come first or second on the photos."""
        keys = self._extractor.identify(paths_of(spread(photos, _VOTING_PHOTOS)))
        store = self._extractor.features(self._classifier, keys)
        keys = [key for key in keys if key in store]
        check_enough_images(len(keys))
        weight, bias = self._classifier.head
        ranked = np.argsort(store.read(keys, "rows") @ weight.T + bias, axis=1)
        votes: Counter[int] = Counter()
        for second, first in ranked[:, -2:].tolist():
            votes[first] += _VOTES_FOR_FIRST
            votes[second] += _VOTES_FOR_SECOND
        chosen = sorted(output for output, _ in votes.most_common(_MAX_BANKLESS_CLASSES))
        logger.info(
            "Explaining the %d classes that the model predicts most on these photos.", len(chosen)
        )
        return chosen

    def plan(self, sources: Sources, everything: Classes) -> Plan:
        train, inputs, concepts = sources.train, sources.inputs, sources.concepts
        labels = folder_labels(everything, train + sources.test)
        wanted = inputs.classes or _folder_classes(everything, labels, len(train))
        if concepts is None and wanted is None and len(everything) > _MAX_BANKLESS_CLASSES:
            wanted = self._predicted_classes(train)
        classes, outputs, head = choose_classes(everything, self._classifier.head, wanted)
        validity = None
        if concepts is not None:
            check_enough_concepts(len(concepts), head[0])
            validity = _validity(inputs, classes, concepts)
        positions = positions_among(outputs, labels)
        return Plan(sources, len(everything), classes, outputs, head, positions, concepts, validity)

    def grid(self, photos: int, options: FitOptions) -> Grid | None:
        """The regions that a fit with an encoder learns from; `None` for whole photos."""
        wanted = photos <= _MAX_PHOTOS_WITH_REGIONS if options.places is None else options.places
        if not wanted or options.fixed_power is not None:
            return None
        if not self._encoder.pools:
            if options.places:
                raise ValueError(f"{self._encoder.name} cannot embed regions; places need SigLIP.")
            return None
        return self._places.grid or _GRID_WITHOUT_PLACES

    def extract(self, keys: Sequence[str], grid: Grid | None) -> tuple[ArrayStore, ArrayStore]:
        """Stores of the readable photos' features, and of their or their regions' embeddings."""
        if grid is None:
            features = self._extractor.features(self._classifier, keys)
            return features, self._extractor.embeddings(self._encoder, keys)
        self._places.prepare(keys)
        features = self._extractor.features(self._classifier, keys)
        return features, self._regions.cells([key for key in keys if key in features], grid)

    def _split(
        self,
        photos: Sequence[Photo],
        labels: np.ndarray,
        table: Annotations | None,
        grid: Grid | None,
    ) -> tuple[Split, str]:
        """The readable photos, and a key for all that is known of them."""
        keys = self._extractor.identify(paths_of(photos))
        if table is None:
            features, embeddings = self.extract(keys, grid)
        else:
            features = embeddings = self._extractor.features(self._classifier, keys)
        # Dropping a photo from every list at once keeps the rows aligned.
        kept = [i for i, key in enumerate(keys) if key in features and key in embeddings]
        photos, keys, labels = [photos[i] for i in kept], [keys[i] for i in kept], labels[kept]
        annotated = None if table is None else table.of(photos)
        paired = _reader(embeddings, keys) if annotated is None else annotated.__getitem__
        content = digest(keys, [str(photo.path) for photo in photos], labels, annotated)

        def read_places(rows: np.ndarray) -> np.ndarray:
            return self._places.read([keys[row] for row in rows])

        places = read_places if grid and self._places.grid else None
        return Split(_reader(features, keys), paired, labels, photos, keys, places), content

    def data(self, plan: Plan, options: FitOptions, cues: Sequence[KnownCue] = ()) -> FitData:
        """Extracts what is missing. The audit's `cues` lend their names to built-in concepts."""
        sources, table = plan.sources, plan.sources.table
        grid = None if table else self.grid(len(plan.labels), options)
        train_labels, test_labels = np.split(plan.labels, [len(sources.train)])
        train, train_key = self._split(sources.train, train_labels, table, grid)
        check_enough_images(len(train))
        test, test_key = self._split(sources.test, test_labels, table, grid)
        texts = None
        if table is None and plan.concepts is not None:
            texts = self._extractor.texts(self._encoder, plan.concepts)
        unreadable = self._extractor.unreadable
        provenance = {
            **self._classifier.origin,
            "model_classes": plan.model_classes,
            **({"encoder": None} if table else self._encoder.origin),
            "images": sources.images,
            "bank": sources.bank_name,
            "skipped": [p.name for p in sources.train + sources.test if p.path in unreadable],
        }
        chosen = plan.concepts, plan.classes.aliases, plan.outputs, plan.validity
        data = FitData(
            train=train,
            test=test or None,
            head=plan.head,
            texts=texts,
            concepts=plan.concepts or [],
            classes=plan.classes,
            outputs=plan.outputs,
            validity=plan.validity,
            provenance=provenance,
            key=digest(train_key, test_key, texts, chosen, grid),
            grid=grid,
        )
        if plan.concepts is not None:
            return data
        data, competence = self._with_chosen_bank(data, sources.inputs), self._competence(data)
        key = digest(data.key, competence.knows, cues)
        return dataclasses.replace(data, doubt=competence.doubt, cues=cues, key=key)

    def _competence(self, data: FitData) -> Competence:
        def classes() -> dict[str, int]:
            rows = np.array(spread(range(len(data.train)), _VOTING_PHOTOS))
            predicted = data.deviations(data.train.features(rows)).argmax(axis=1)
            labels, keys = data.train.labels[rows], np.array(data.train.keys)[rows]
            assumed = np.where(labels == UNLABELLED, predicted, labels)
            return dict(zip(keys.tolist(), assumed.tolist(), strict=True))

        parts = self._cache, self._extractor, self._views, self._encoder
        return Competence(*parts, data.classes.names, classes)

    def _with_chosen_bank(self, data: FitData, inputs: FitInputs) -> FitData:
        logger.info("No concepts were given, so they are chosen from the built-in vocabulary.")
        models = self._classifier.fingerprint, self._encoder.fingerprint
        key = digest(FIT_VERSION, data.key, models, entries())
        vocabulary = open_vocabulary(self._extractor, self._encoder, data.classes.names)

        def choose() -> list[str]:
            return choose_bank(data, Sighting(vocabulary, True, class_presence(data, vocabulary)))

        words = self._cache.records("banks").fetch(key, choose)
        validity = _validity(inputs, data.classes, words)
        data = with_words(data, vocabulary, words)
        return dataclasses.replace(data, validity=validity, key=digest(key, validity))

    def pictures(self, plan: Plan, grid: Grid | None) -> Pictures:
        def sighting(data: FitData) -> Sighting | None:
            own = plan.concepts or ()
            # Other encoders would take minutes over the words that the user's compete with.
            if own and not (grid and are_shipped(self._extractor, self._encoder)):
                return None
            vocabulary = open_vocabulary(self._extractor, self._encoder, data.classes.names, own)
            return Sighting(vocabulary, not own, class_presence(data, vocabulary))

        if grid is None:
            return Pictures(sighting)
        return Pictures(sighting, self._maps, self._views.name)

    def _maps(self, key: str, weight: np.ndarray, bias: np.ndarray) -> np.ndarray | None:
        if self._places.grid is not None:
            values = self._places.read([key])[0] @ weight.T + bias
            return values.T.reshape(len(weight), *self._places.grid)
        try:
            return self._places.maps(self._extractor.require(key), weight, bias)
        except UnsupportedArchitectureError:
            return None

    def seen(self, fit: ConceptFit, keys: Sequence[str]) -> list[np.ndarray] | None:
        """Marks the fit's concepts that the encoder finds in each photo, if the fit asked that."""
        kind, grid = fit.settings.get("presence"), fit.settings.get("grid")
        if not kind or not grid or fit.settings["encoder"] != self._encoder.name:
            return None
        known = {entry.text for entry in entries()}
        own = [name for name in fit.words if kind == "own" or name not in known]
        vocabulary = open_vocabulary(self._extractor, self._encoder, fit.class_names, own)
        least, columns = (
            (OWN if kind == "own" else BUILT_IN).in_photo,
            vocabulary.positions(fit.words),
        )
        cells = self._regions.cells(keys, (grid[0], grid[1]))
        peaks = (peak_presence(cells.read([key], "rows")[0], vocabulary) for key in keys)
        return [(row[columns] >= least) | fit.renamed for row in peaks]
