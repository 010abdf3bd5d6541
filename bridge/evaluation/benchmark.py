"""A data set as the arrays that all methods share, with the black box trained if need be."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bridge.bottleneck.data import FitData, Split, choose_classes, positions_among
from bridge.inputs.annotations import (
    IMAGE_COLUMNS,
    Annotations,
    Validity,
    read_annotations,
    read_validity,
)
from bridge.inputs.classes import Classes, class_key
from bridge.inputs.folders import Photo, list_photos, list_splits
from bridge.inputs.lists import Names, read_concepts, read_names
from bridge.models.lazy import LazyEncoder
from bridge.workspace import Workspace
from coe_jax.bottleneck.fitting import held_out_rows
from coe_jax.files import PathLike
from coe_jax.rivals import training
from coe_jax.rivals.methods import Images, Task

_MLP_SCHEDULES = [training.Schedule(1e-3, 60), training.Schedule(3e-3, 60)]


class Benchmark(NamedTuple):
    task: Task
    test: Images
    validity: Validity
    certainty: np.ndarray | None = None  # (test images, concepts), as in CUB's certainty table
    photos: tuple[list[Photo], list[Photo]] = ([], [])
    concepts: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class PhotoBenchmark:
    images: PathLike
    concepts: Names | None
    validity: PathLike
    validity_threshold: float = 0
    test_images: PathLike | None = None
    test_list: PathLike | None = None
    annotations: PathLike | None = None
    certainty: PathLike | None = None
    mlp_hidden: int | None = None  # trains the paper's black box, in place of the model


def from_arrays(data: FitData) -> Benchmark:
    if data.test is None or data.texts is None or data.validity is None:
        raise ValueError("An evaluation needs test arrays, embeddings, and a validity table.")

    def whole(split: Split) -> Images:
        rows = np.flatnonzero(split.labels >= 0)
        if len(rows) == 0:
            raise ValueError("An evaluation needs train_labels and test_labels.")
        return Images(split.features(rows), split.paired(rows), split.labels[rows], None)

    return Benchmark(
        Task(whole(data.train), data.texts, data.head), whole(data.test), data.validity
    )


def split_photos(
    images: PathLike, test_images: PathLike | None, test_list: PathLike | None = None
) -> tuple[list[Photo], list[Photo]]:
    """The given test photos; else the listed ones; else the folder's own split; else a fifth."""
    train, test = list_splits(images)
    if test_images is not None:
        return train, list_photos(test_images)
    if test_list is not None:
        listed = {name.rsplit(".", 1)[0] for name in read_names(test_list, IMAGE_COLUMNS)}
        chosen = [photo.name.rsplit(".", 1)[0] in listed for photo in train]
        if not any(chosen):
            raise ValueError(f"{test_list} names none of the photos in {images}.")
    elif test:
        return train, test
    else:
        chosen = held_out_rows(len(train)).tolist()
    pairs = list(zip(train, chosen, strict=True))
    return [photo for photo, held in pairs if not held], [photo for photo, held in pairs if held]


def _train_black_box(parts: list[Images], hidden: int, classes: int) -> tuple[list[Images], tuple]:
    """An MLP on the frozen encoder; its last hidden layer becomes the features."""
    train, held = parts[0], held_out_rows(len(parts[0].labels))
    start = training.mlp_start(train.embeddings.shape[1], hidden, classes)
    fitting, validation = ((train.embeddings[rows], train.labels[rows]) for rows in (~held, held))
    schedule = training.search(training.mlp, start, fitting, validation, _MLP_SCHEDULES)
    mlp = training.train(training.mlp, start, train.embeddings, train.labels, schedule)
    parts = [
        p._replace(features=np.asarray(training.mlp_features(mlp, p.embeddings))) for p in parts
    ]
    return parts, (np.asarray(mlp["head"]), np.asarray(mlp["head_bias"]))


def _images(
    space: Workspace,
    photos: list[Photo],
    labels: np.ndarray,
    table: Annotations | None,
    own_model: bool,
) -> tuple[Images, list[Photo]]:
    keys = space.extractor.identify(photos)
    embeddings = space.extractor.embeddings(space.encoder, keys)
    features = space.extractor.features(space.classifier, keys) if own_model else embeddings
    kept = [
        i for i, key in enumerate(keys) if key in embeddings and key in features and labels[i] >= 0
    ]
    if not kept:
        raise ValueError("An evaluation needs readable training and test photos in class folders.")
    keys, photos = [keys[i] for i in kept], [photos[i] for i in kept]
    annotations = None if table is None else table.of(photos)
    return Images(
        features.read(keys, "rows"), embeddings.read(keys, "rows"), labels[kept], annotations
    ), photos


def from_photos(space: Workspace, inputs: PhotoBenchmark) -> Benchmark:
    splits = split_photos(inputs.images, inputs.test_images, inputs.test_list)
    table = None if inputs.annotations is None else read_annotations(inputs.annotations)
    concepts = (
        table.concepts if table else read_concepts(space.inherit("concepts", inputs.concepts))
    )
    own_model = inputs.mlp_hidden is None
    folders = sorted({class_key(photo.folder) for photo in splits[0] if photo.folder})
    classes = space.classes(splits[0]) if own_model else Classes.named(folders)
    labels = [space.labels(classes, photos) for photos in splits]
    outputs = sorted(set(labels[0]) - {-1})
    if len(outputs) < 2:
        raise ValueError("An evaluation needs photos in at least two class folders.")
    if own_model:
        classes, outputs, head = choose_classes(classes, space.classifier.head, outputs)
    validity = read_validity(inputs.validity, classes, concepts, inputs.validity_threshold)
    (train, train_photos), (test, test_photos) = (
        _images(space, photos, positions_among(outputs, own), table, own_model)
        for photos, own in zip(splits, labels, strict=True)
    )
    if inputs.mlp_hidden is not None:
        (train, test), head = _train_black_box([train, test], inputs.mlp_hidden, len(classes))
    certainty = None
    if inputs.certainty is not None:
        marks = read_annotations(inputs.certainty)
        if marks.concepts != concepts:
            raise ValueError(f"{inputs.certainty} must have the bank's concepts as its columns.")
        certainty = marks.of(test_photos)
    task = Task(train, space.extractor.texts(space.encoder, concepts), head)
    return Benchmark(task, test, validity, certainty, (train_photos, test_photos), concepts)


def with_encoder(space: Workspace, benchmark: Benchmark, name: str) -> Benchmark:
    """The same black box, with concepts scored by another encoder."""
    encoder, extractor = LazyEncoder(space.cache, name), space.extractor
    train, test = (
        images._replace(embeddings=extractor.embeddings(encoder, keys).read(keys, "rows"))
        for images, keys in zip(
            (benchmark.task.train, benchmark.test),
            map(extractor.identify, benchmark.photos),
            strict=True,
        )
    )
    task = benchmark.task._replace(train=train, texts=extractor.texts(encoder, benchmark.concepts))
    return benchmark._replace(task=task, test=test)
