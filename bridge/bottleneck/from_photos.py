"""A fit's data from a classifier and folders of photos."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bridge.banks.builtin import MIN_SIZE, vocabulary_bank
from bridge.bottleneck.data import (
    FitData,
    Reader,
    Split,
    check_enough_images,
    choose_classes,
    positions_among,
)
from bridge.cache.store import ArrayStore, digest
from bridge.inputs.annotations import Annotations, read_annotations, read_validity, validity_entries
from bridge.inputs.classes import Classes
from bridge.inputs.folders import Photo, list_photos, list_splits
from bridge.inputs.lists import Names, read_concepts
from bridge.progress import spread
from bridge.workspace import Workspace, absolute
from coe_jax.bottleneck.fitting import check_enough_concepts
from coe_jax.files import PathLike

logger = logging.getLogger(__name__)

# The built-in vocabulary is too small to carry a thousand logits.
_MAX_BANKLESS_CLASSES = 200


class PhotoInputs(NamedTuple):
    """The arguments of `Run.fit` that say what to fit on."""

    images: PathLike | None = None
    concepts: Names | None = None
    annotations: PathLike | None = None
    classes: Sequence[str | int] | str | None = None
    test_images: PathLike | None = None
    validity: PathLike | None = None
    validity_threshold: float = 0


def _reader(store: ArrayStore, keys: Sequence[str]) -> Reader:
    return lambda rows: store.read([keys[row] for row in rows], "rows")


def _split(
    space: Workspace, photos: Sequence[Photo], labels: np.ndarray, table: Annotations | None
) -> tuple[Split, str]:
    """The readable photos, and a key for all that is known of them."""
    keys = space.extractor.identify(photos)
    stores = [space.extractor.features(space.classifier, keys)]
    if table is None:
        stores.append(space.extractor.embeddings(space.encoder, keys))
    # Dropping a photo from every list at once keeps the rows aligned.
    kept = [i for i, key in enumerate(keys) if all(key in store for store in stores)]
    photos, keys, labels = [photos[i] for i in kept], [keys[i] for i in kept], labels[kept]
    annotated = None if table is None else table.of(photos)
    paired = _reader(stores[1], keys) if annotated is None else annotated.__getitem__
    content = digest(keys, [str(photo.path) for photo in photos], labels, annotated)
    return Split(_reader(stores[0], keys), paired, labels, photos), content


def _folder_classes(classes: Classes, labels: Sequence[int], training: int) -> list[int] | None:
    """The folders' classes, if every training photo has one and the model has more."""
    seen = sorted(set(labels) - {-1})
    if -1 in labels[:training] or not 1 < len(seen) < len(classes):
        return None
    logger.info("Explaining the folders' %d classes, of the model's %d.", len(seen), len(classes))
    return seen


def _predicted_classes(space: Workspace, photos: Sequence[Photo]) -> list[int]:
    """The classes that most often come first or second on the photos."""
    keys = space.extractor.identify(spread(photos, 5000))
    store = space.extractor.features(space.classifier, keys)
    check_enough_images(len(keys := [key for key in keys if key in store]))
    weight, bias = space.classifier.head
    ranked = np.argsort(store.read(keys, "rows") @ weight.T + bias, axis=1)
    votes = Counter(ranked[:, [-1, -1, -1, -2]].ravel().tolist())
    chosen = sorted(output for output, _ in votes.most_common(_MAX_BANKLESS_CLASSES))
    logger.info(
        "Explaining the %d classes that the model predicts most on these photos.", len(chosen)
    )
    return chosen


def photo_data(space: Workspace, inputs: PhotoInputs) -> FitData:
    """Extracts what is missing, after every check that can be made without it."""
    images = space.inherit("images", inputs.images)
    train, test = list_splits(images)
    test = test if inputs.test_images is None else list_photos(inputs.test_images)
    check_enough_images(len(train))
    table, concepts = None, None
    if inputs.annotations is not None:
        if inputs.concepts is not None:
            raise ValueError("Give concepts or annotations, not both: a table names its concepts.")
        table = read_annotations(inputs.annotations)
        concepts = table.concepts
        table.of(train + test)
    elif inputs.concepts is not None or space.settings.get("concepts"):
        concepts = read_concepts(space.inherit("concepts", inputs.concepts))
    if inputs.validity is not None:
        list(validity_entries(inputs.validity))

    everything = space.classes(train)
    labels = space.labels(everything, train + test)
    wanted = inputs.classes or _folder_classes(everything, labels, len(train))
    if concepts is None and wanted is None and len(everything) > _MAX_BANKLESS_CLASSES:
        wanted = _predicted_classes(space, train)
    classes, outputs, head = choose_classes(everything, space.classifier.head, wanted)
    remembered = {"concepts": concepts} if concepts and not table else {}
    if concepts is None:
        logger.info("No concepts were given, so they are chosen from the built-in vocabulary.")
        size = max(MIN_SIZE, 2 * min(head[0].shape))
        concepts = vocabulary_bank(space, train, classes.names, size)
    check_enough_concepts(len(concepts), head[0])
    validity = None
    if inputs.validity is not None:
        validity = read_validity(inputs.validity, classes, concepts, inputs.validity_threshold)
    space.remember(images=absolute(images), **remembered)

    positions = positions_among(outputs, labels)
    training, train_key = _split(space, train, positions[: len(train)], table)
    check_enough_images(len(training))
    testing, test_key = _split(space, test, positions[len(train) :], table)
    texts = None if table else space.extractor.texts(space.encoder, concepts)
    provenance = {
        "model": space.classifier.name,
        "fingerprint": space.classifier.fingerprint,
        "model_classes": len(everything),
        "encoder": None if table else space.encoder.name,
        "skipped": [p.name for p in train + test if p.path in space.extractor.unreadable],
    }
    key = digest(
        provenance, train_key, test_key, texts, concepts, classes.aliases, outputs, validity
    )
    return FitData(
        training,
        testing or None,
        head,
        texts,
        concepts,
        classes,
        outputs,
        validity,
        provenance,
        key,
    )
