"""A fit's data from a classifier and folders of photos."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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
from bridge.inputs.folders import Photo, list_photos, list_splits
from bridge.inputs.lists import Names, read_concepts
from bridge.workspace import Workspace, absolute
from coe_jax.bottleneck.fitting import check_enough_concepts
from coe_jax.files import PathLike

logger = logging.getLogger(__name__)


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


def photo_data(space: Workspace, inputs: PhotoInputs) -> FitData:
    """Extracts what is missing, after every check that can be made without it."""
    images = space.inherit("images", inputs.images)
    train, test = list_splits(images)
    test = test if inputs.test_images is None else list_photos(inputs.test_images)
    check_enough_images(len(train))
    table = None
    if inputs.annotations is None:
        concepts = read_concepts(space.inherit("concepts", inputs.concepts))
    elif inputs.concepts is None:
        table = read_annotations(inputs.annotations)
        concepts = table.concepts
        table.of(train + test)
    else:
        raise ValueError("Give concepts or annotations, not both: the table names its concepts.")
    if inputs.validity is not None:
        list(validity_entries(inputs.validity))

    everything = space.classes(train)
    labels = space.labels(everything, train + test)
    wanted = inputs.classes
    if (
        wanted is None
        and 1 < len(seen := sorted(set(labels) - {-1})) < len(everything)
        and -1 not in labels[: len(train)]
    ):
        logger.info(
            "Explaining the folders' %d classes, of the model's %d.", len(seen), len(everything)
        )
        wanted = seen
    classes, outputs, head = choose_classes(everything, space.classifier.head, wanted)
    check_enough_concepts(len(concepts), head[0])  # type: ignore[arg-type]
    validity = None
    if inputs.validity is not None:
        validity = read_validity(inputs.validity, classes, concepts, inputs.validity_threshold)
    space.remember(images=absolute(images), **({} if table else {"concepts": concepts}))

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
