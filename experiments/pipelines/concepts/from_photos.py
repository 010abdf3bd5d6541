"""A fit's data from a classifier and folders of photos."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bridge.hashing import digest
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
from ...workdir.cache import ArrayStore
from ...workdir.extraction import Extractor
from ...workdir.models import LazyClassifier, LazyEncoder
from ...workdir.settings import FitInputs
from .builtin_bank import MIN_SIZE, vocabulary_bank
from .data import FitData, Reader, Split, check_enough_images, choose_classes, positions_among

# The built-in vocabulary is too small to carry a thousand logits.
_MAX_BANKLESS_CLASSES = 200
_VOTING_PHOTOS = 5000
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
    concepts: list[str]
    validity: Validity | None


class PhotoFitter:
    def __init__(self, *, extractor: Extractor, classifier: LazyClassifier, encoder: LazyEncoder):
        self._extractor, self._classifier, self._encoder = extractor, classifier, encoder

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
        if concepts is None:
            logger.info("No concepts were given, so they are chosen from the built-in vocabulary.")
            size = max(MIN_SIZE, 2 * min(head[0].shape))
            concepts = vocabulary_bank(
                train, classes.names, size, extractor=self._extractor, encoder=self._encoder
            )
        check_enough_concepts(len(concepts), head[0])
        validity = None
        if inputs.validity is not None:
            validity = read_validity(inputs.validity, classes, concepts, inputs.validity_threshold)
        positions = positions_among(outputs, labels)
        return Plan(sources, len(everything), classes, outputs, head, positions, concepts, validity)

    def _split(
        self, photos: Sequence[Photo], labels: np.ndarray, table: Annotations | None
    ) -> tuple[Split, str]:
        """The readable photos, and a key for all that is known of them."""
        keys = self._extractor.identify(paths_of(photos))
        features = self._extractor.features(self._classifier, keys)
        embeddings = features if table else self._extractor.embeddings(self._encoder, keys)
        # Dropping a photo from every list at once keeps the rows aligned.
        kept = [i for i, key in enumerate(keys) if key in features and key in embeddings]
        photos, keys, labels = [photos[i] for i in kept], [keys[i] for i in kept], labels[kept]
        annotated = None if table is None else table.of(photos)
        paired = _reader(embeddings, keys) if annotated is None else annotated.__getitem__
        content = digest(keys, [str(photo.path) for photo in photos], labels, annotated)
        return Split(_reader(features, keys), paired, labels, photos), content

    def data(self, plan: Plan) -> FitData:
        """Extracts what is missing."""
        sources, table = plan.sources, plan.sources.table
        train_labels, test_labels = np.split(plan.labels, [len(sources.train)])
        train, train_key = self._split(sources.train, train_labels, table)
        check_enough_images(len(train))
        test, test_key = self._split(sources.test, test_labels, table)
        texts = None if table else self._extractor.texts(self._encoder, plan.concepts)
        unreadable = self._extractor.unreadable
        provenance = {
            **self._classifier.origin,
            "model_classes": plan.model_classes,
            "encoder": None if table else self._encoder.name,
            "images": sources.images,
            "bank": sources.bank_name,
            "skipped": [p.name for p in sources.train + sources.test if p.path in unreadable],
        }
        chosen = plan.concepts, plan.classes.aliases, plan.outputs, plan.validity
        return FitData(
            train=train,
            test=test or None,
            head=plan.head,
            texts=texts,
            concepts=plan.concepts,
            classes=plan.classes,
            outputs=plan.outputs,
            validity=plan.validity,
            provenance=provenance,
            key=digest(train_key, test_key, texts, chosen),
        )
