"""Builds a fit's data from a classifier and folders of photos."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bridge.assumptions import note
from bridge.errors import UnsupportedArchitectureError
from bridge.progress import logger, spread
from coe_jax.bottleneck import EXCLUSIVE, check_enough_concepts

from ...inputs.annotations import (
    Annotations,
    Validity,
    read_annotations,
    read_validity,
    validity_entries,
)
from ...inputs.classes import UNLABELLED, Classes
from ...inputs.dataset import PhotoSet
from ...inputs.lists import NameList
from ...language.local.competence import Competence, sure_answers
from ...language.local.regions import Regions
from ...language.vocabulary.embeddings import are_shipped, vocabulary_embeddings
from ...language.vocabulary.lexicon import open_vocabulary
from ...language.vocabulary.words import entries
from ...workdir.cache import ArrayStore
from ...workdir.cached import CachedModels
from ...workdir.cells import Grid
from ...workdir.hashing import digest
from ...workdir.settings import FitInputs, FitOptions
from .builtin_bank import choose_bank, with_words
from .class_choice import with_chosen_classes
from .data import FitData, Split, check_enough_images
from .fitting import FIT_VERSION, Pictures
from .loading import load_split
from .naming import KnownCue
from .presence import WordPresence, class_presence
from .scenes import SHARED_SCENES, share_scenes

_TESTED_PHOTOS = 5000  # the size of the sample from which the encoder's test photos are chosen
# Regions take half a megabyte of cache a photo, and matter less the more photos there are.
_MAX_PHOTOS_WITH_REGIONS = 10_000
_GRID_WITHOUT_PLACES = (7, 7)
_GENERAL_WORDS_STEP = 8  # every eighth built-in word is used; all of them would serve no better


class Plan(NamedTuple):
    """The photos, classes and concepts that will be fitted.

    Making a plan checks all that can be checked before the long extraction.
    """

    dataset: PhotoSet
    inputs: FitInputs
    table: Annotations | None
    bank_name: str
    concepts: list[str] | None  # None if they are still to be chosen
    validity: Validity | None


def _validity(inputs: FitInputs, classes: Classes, concepts: list[str]) -> Validity | None:
    """Reads the user's validity table for these classes and concepts, if there is one."""
    if inputs.validity is None:
        return None
    return read_validity(inputs.validity, classes, concepts, inputs.validity_threshold)


class PhotoFitter:
    """Prepares what a fit needs from photos, through the cached classifier and encoder."""

    def __init__(self, models: CachedModels):
        self._models, self._extractor, self._cells = models, models.extractor, models.cells
        self._classifier, self._encoder = models.classifier, models.encoder
        self._regions = Regions(models)

    def plan(self, dataset: PhotoSet, bank: NameList | None, inputs: FitInputs) -> Plan:
        """Settles the classes and concepts of a fit, and checks the user's tables against them."""
        table, concepts, name = None, None, "the built-in vocabulary"
        if inputs.annotations is not None:
            table = read_annotations(inputs.annotations)
            table.of(dataset.photos)
            concepts, name = table.concepts, str(table.path)
        elif bank is not None:
            concepts, name = list(bank.names), bank.file or "a list"
        dataset = with_chosen_classes(dataset, inputs.classes, self._models, bool(concepts))
        validity = None
        if concepts is not None:
            check_enough_concepts(len(concepts), self._classifier.head_of(dataset.outputs)[0])
            validity = _validity(inputs, dataset.classes, concepts)
        elif inputs.validity is not None:
            list(validity_entries(inputs.validity))
        return Plan(dataset, inputs, table, name, concepts, validity)

    def grid(self, photos: int, options: FitOptions) -> Grid | None:
        """Chooses the grid of regions that a fit with an encoder learns from.

        Returns `None` if it is to learn from whole photos.
        """
        wanted = photos <= _MAX_PHOTOS_WITH_REGIONS if options.places is None else options.places
        if not wanted or options.fixed_power is not None:
            return None
        if not self._encoder.pools:
            if options.places:
                raise ValueError(f"{self._encoder.name} cannot embed regions; places need SigLIP.")
            return None
        return self._cells.grid or _GRID_WITHOUT_PLACES

    def extract(self, keys: Sequence[str], grid: Grid | None) -> tuple[ArrayStore, ArrayStore]:
        """Extracts the readable photos' features and embeddings, and returns the two stores.

        With a `grid`, the embeddings are those of the photos' regions.
        """
        if grid is None:
            return self._extractor.features_and_embeddings(self._classifier, self._encoder, keys)
        self._cells.prepare(keys)
        features = self._extractor.features(self._classifier, keys)
        return features, self._regions.cells([key for key in keys if key in features], grid)

    def _split(
        self, dataset: PhotoSet, table: Annotations | None, grid: Grid | None
    ) -> tuple[Split, str]:
        """Loads the readable photos as a `Split`, and returns it with a digest of its contents."""
        keys = self._extractor.identify(dataset.paths)
        if table is None:
            split = load_split(dataset, keys, *self.extract(keys, grid))
        else:
            split = load_split(
                dataset, keys, self._extractor.features(self._classifier, keys), table
            )
        annotated = None if table is None else split.paired(np.arange(len(split)))
        paths = [str(photo.path) for photo in split.photos]
        content = digest(split.keys, paths, split.labels, annotated, split.truths)

        def read_cells(rows: np.ndarray) -> np.ndarray:
            return self._cells.read([split.keys[row] for row in rows])

        has_cells = grid and self._cells.grid
        return dataclasses.replace(split, cells=read_cells if has_cells else None), content

    def data(self, plan: Plan, options: FitOptions, cues: Sequence[KnownCue] = ()) -> FitData:
        """Builds a plan's `FitData`, extracting whatever the cache lacks.

        If the plan has no concepts, built-in ones are chosen, which may later be renamed after the
        audit's `cues`.
        """
        dataset, table = plan.dataset, plan.table
        grid = None if table else self.grid(len(dataset), options)
        train, train_key = self._split(dataset.train, table, grid)
        check_enough_images(len(train))
        test, test_key = self._split(dataset.test, table, grid)
        texts = None
        if table is None and plan.concepts is not None:
            texts = self._extractor.texts(self._encoder, plan.concepts)
        unreadable = self._extractor.unreadable
        provenance = {
            **self._classifier.origin,
            "model_classes": len(self._classifier.aliases),
            **({"encoder": None} if table else self._encoder.origin),
            "images": dataset.source,
            "bank": plan.bank_name,
            "skipped": [p.name for p in dataset.photos if p.path in unreadable],
        }
        chosen = (
            plan.concepts,
            dataset.classes.aliases,
            dataset.outputs,
            plan.validity,
            dataset.output_kind,
        )
        data = FitData(
            train=train,
            test=test or None,
            head=self._classifier.head_of(dataset.outputs),
            texts=texts,
            concepts=plan.concepts or [],
            classes=dataset.classes,
            outputs=dataset.outputs,
            validity=plan.validity,
            provenance=provenance,
            key=digest(train_key, test_key, texts, chosen, grid),
            grid=grid,
            output_kind=dataset.output_kind,
            seed=options.seed,
            general_words=grid
            and vocabulary_embeddings(self._extractor, self._encoder, _GENERAL_WORDS_STEP),
        )
        self._note_shared_scenes(data)
        if plan.concepts is not None:
            return data
        data, competence = self._with_chosen_bank(data, plan.inputs), self._competence(data)
        key = digest(data.key, competence.knows, cues)
        return dataclasses.replace(data, doubt=competence.doubt, cues=cues, key=key)

    def _note_shared_scenes(self, data: FitData) -> None:
        """Adds a note to the result if held-out photos overlap fitted ones."""

        def overlap() -> bool:
            return share_scenes(data, self._extractor.require)

        settings = self._classifier.backbone_key, data.train.keys, data.seed
        if self._models.cache.memoised(overlap, "scenes", *settings)():
            note([SHARED_SCENES])

    def _competence(self, data: FitData) -> Competence:
        """Sets up the test of whether the encoder knows this kind of photo."""

        def classes() -> dict[str, int]:
            """Maps photos' keys to their labels or, without one, to the model's sure answer."""
            rows = np.array(spread(range(len(data.train)), _TESTED_PHOTOS))
            predicted = np.full(len(rows), UNLABELLED)
            if data.output_kind == EXCLUSIVE:
                predicted = sure_answers(data.deviations(data.train.features(rows)))
            labels, keys = data.train.labels[rows], np.array(data.train.keys)[rows]
            assumed = np.where(labels == UNLABELLED, predicted, labels)
            return dict(zip(keys.tolist(), assumed.tolist(), strict=True))

        return Competence(self._models, data.classes.names, classes)

    def _with_chosen_bank(self, data: FitData, inputs: FitInputs) -> FitData:
        """Returns the data with concepts from the built-in vocabulary. The choice is cached."""
        logger.info("No concepts were given, so they are chosen from the built-in vocabulary.")
        models = self._classifier.fingerprint, self._encoder.fingerprint
        key = digest(FIT_VERSION, data.key, models, entries())
        vocabulary = open_vocabulary(self._extractor, self._encoder, data.classes.names)

        def choose() -> list[str]:
            return choose_bank(
                data, WordPresence(vocabulary, True, class_presence(data, vocabulary))
            )

        words = self._models.cache.memoised(choose, "banks", key, data.seed)()
        validity = _validity(inputs, data.classes, words)
        data = with_words(data, vocabulary, words)
        return dataclasses.replace(data, validity=validity, key=digest(key, validity))

    def pictures(self, plan: Plan, grid: Grid | None) -> Pictures:
        """Returns the fit's source of word presence and, with a `grid`, of maps and views."""

        def present(data: FitData) -> WordPresence | None:
            user_words = plan.concepts or ()
            # The user's words compete with the built-in ones, which would take minutes to embed
            # for an encoder whose embeddings are not shipped.
            if user_words and not (grid and are_shipped(self._extractor, self._encoder)):
                return None
            vocabulary = open_vocabulary(
                self._extractor, self._encoder, data.classes.names, user_words
            )
            return WordPresence(vocabulary, not user_words, class_presence(data, vocabulary))

        if grid is None:
            return Pictures(present)
        return Pictures(present, self._maps, self._models.views.name)

    def _maps(self, key: str, weight: np.ndarray, bias: np.ndarray) -> np.ndarray | None:
        """Maps concepts, given as rows of W and h, over a photo; None if the model cannot."""
        if self._cells.grid is not None:
            values = self._cells.read([key])[0] @ weight.T + bias
            return values.T.reshape(len(weight), *self._cells.grid)
        try:
            return self._cells.maps(self._extractor.require(key), weight, bias)
        except UnsupportedArchitectureError:
            return None
