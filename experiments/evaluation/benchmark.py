"""Turns a data set into the arrays that all methods share, training a black box if need be."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bridge.assumptions import assume
from bridge.progress import logger
from coe_jax.bottleneck import find_originals, held_out_images, held_out_rows
from coe_jax.files import PathLike
from coe_jax.rivals import Images, Task, training

from ..inputs.annotations import (
    IMAGE_COLUMNS,
    Annotations,
    Validity,
    read_annotations,
    read_validity,
)
from ..inputs.classes import UNLABELLED, Classes
from ..inputs.dataset import PhotoSet
from ..inputs.folders import Photo, list_splits, paths_of
from ..inputs.lists import read_names
from ..pipelines.concepts.data import FitData, Split
from ..pipelines.concepts.loading import load_split
from ..workdir.extraction import Extractor
from ..workdir.hashing import digest
from ..workdir.models import LazyClassifier, LazyEncoder

_MOST_VALUES = 60_000_000  # images × concepts
_MLP_SCHEDULES = [training.Schedule(1e-3, 60), training.Schedule(3e-3, 60)]


class Benchmark(NamedTuple):
    """A data set on which methods are compared: a training task, test images and validity table."""

    task: Task
    test: Images
    validity: Validity
    certainty: np.ndarray | None = None  # (test images, concepts), as in CUB's certainty table
    photos: tuple[list[Photo], list[Photo]] = ([], [])
    concepts: Sequence[str] = ()
    classes: Sequence[str] = ()
    note: str = ""
    black_box: dict[str, Any] | None = None  # the weights of an MLP that was trained here

    @property
    def key(self) -> str:
        """Returns a digest of everything that a measurement on this benchmark depends on."""
        names = self.concepts, self.classes
        return digest(self.task, self.test, self.validity, self.certainty, *names)


@dataclasses.dataclass(frozen=True)
class PhotoBenchmark:
    """The photos, concepts and tables from which `from_photos` makes a `Benchmark`."""

    dataset: PhotoSet
    concepts: Sequence[str]
    validity: PathLike
    validity_threshold: float = 0
    annotations: PathLike | None = None
    certainty: PathLike | None = None
    mlp_hidden: int = 0  # of the black box, if one has to be trained


def checked(data: FitData) -> FitData:
    """Returns `data`, or raises if it lacks test arrays, text embeddings or a validity table."""
    if data.test is None or data.texts is None or data.validity is None:
        raise ValueError("An evaluation needs test arrays, embeddings, and a validity table.")
    return data


def _in_memory(split: Split, rows: np.ndarray, annotations: np.ndarray | None = None) -> Images:
    """Reads the features, embeddings and labels of some rows of a split into memory."""
    return Images(split.features(rows), split.paired(rows), split.labels[rows], annotations)


def from_arrays(data: FitData, limit: int | None = None) -> Benchmark:
    """Makes a benchmark from the labelled images of `data`, with at most `limit` in each split.

    The rivals train on all their images at once, so a large split is sampled, and every method gets
    the same sample. Without a `limit`, the sample's size depends on the number of concepts.
    """
    assert data.test is not None and data.texts is not None and data.validity is not None
    notes: list[str] = []

    def labelled_sample(split: Split) -> Images:
        """Loads a split's labelled images, or a seeded sample if there are too many."""
        rows = np.flatnonzero(split.labels >= 0)
        if len(rows) == 0:
            raise ValueError("An evaluation needs train_labels and test_labels.")
        most = limit or max(_MOST_VALUES // len(data.concepts), 10)
        if len(rows) > most:
            notes.append(f"A random {most:,} of {len(rows):,} images are used (--max_images).")
            logger.warning("%s", notes[-1])
            rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
        return _in_memory(split, rows)

    names: dict[str, Any] = {"concepts": data.concepts, "classes": data.classes.names}
    task = Task(labelled_sample(data.train), data.texts, data.head)
    test = labelled_sample(data.test)
    return Benchmark(task, test, data.validity, **names, note=" ".join(notes))


def as_fit_data(benchmark: Benchmark) -> FitData:
    """Converts a benchmark into the input of a streamed fit, with blank concept and class names."""
    task, annotated = benchmark.task, benchmark.task.train.annotations is not None

    def split(images: Images) -> Split:
        """Wraps images as a `Split`, paired with their annotations or else their embeddings."""
        paired = images.embeddings if images.annotations is None else images.annotations
        return Split(images.features.__getitem__, paired.__getitem__, images.labels)

    return FitData(
        train=split(task.train),
        test=split(benchmark.test),
        head=task.head,
        texts=None if annotated else task.texts,
        concepts=[""] * len(task.texts),
        classes=Classes([[]] * task.classes),
        outputs=list(range(task.classes)),
        validity=benchmark.validity,
        provenance={},
        key=benchmark.key,
    )


def split_photos(
    images: PathLike, test_images: PathLike | None, test_list: PathLike | None = None
) -> tuple[list[Photo], list[Photo]]:
    """Divides a folder's photos into training and test photos.

    The test photos are those of `test_images`; else those that `test_list` names; else the folder's
    own test split; else a held-out fifth.
    """
    train, test, _ = list_splits(images, test_images)
    if test_images is not None:
        return train, test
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


def _train_black_box(parts: list[Images], hidden: int, classes: int) -> tuple[list[Images], dict]:
    """Trains an MLP classifier on the frozen encoder's embeddings of the first of `parts`.

    Returns the parts, with the MLP's last hidden layer as their features, and the MLP's weights.
    """
    train, held = parts[0], held_out_images(parts[0].embeddings)
    start = training.mlp_start(train.embeddings.shape[1], hidden, classes)
    fitting, validation = ((train.embeddings[rows], train.labels[rows]) for rows in (~held, held))
    schedule = training.search(training.mlp, start, fitting, validation, _MLP_SCHEDULES)
    mlp = training.train(training.mlp, start, train.embeddings, train.labels, schedule)
    parts = [
        p._replace(features=np.asarray(training.mlp_features(mlp, p.embeddings))) for p in parts
    ]
    return parts, {name: np.asarray(weights) for name, weights in mlp.items()}


def _images(
    dataset: PhotoSet,
    table: Annotations | None,
    extractor: Extractor,
    encoder: LazyEncoder,
    classifier: LazyClassifier | None,
) -> tuple[Images, list[Photo]]:
    """Returns the arrays of a set's readable, labelled photos, and those photos.

    Without a classifier, the embeddings are the features.
    """
    labelled = dataset.take(np.flatnonzero(dataset.labels != UNLABELLED))
    keys = extractor.identify(labelled.paths)
    embeddings = extractor.embeddings(encoder, keys)
    features = embeddings if classifier is None else extractor.features(classifier, keys)
    split = load_split(labelled, keys, features, embeddings)
    if not len(split):
        raise ValueError("An evaluation needs readable training and test photos in class folders.")
    annotations = None if table is None else table.of(split.photos)
    return _in_memory(split, np.arange(len(split)), annotations), list(split.photos)


def _without_copies(train: Images, test: Images, photos: list[Photo]) -> tuple[Images, list[Photo]]:
    """Returns the test images and photos that are not copies or near-copies of training photos."""
    count = len(train.labels)
    unseen = find_originals(np.concatenate([train.features, test.features]))[count:] >= count
    if not unseen.any():
        raise ValueError("Every test photo is a copy of a training photo.")
    if not unseen.all():
        assume(f"Leaving out {np.sum(~unseen)} test photos that copy training photos.")
    return test.take(unseen), list(itertools.compress(photos, unseen))


def from_photos(
    inputs: PhotoBenchmark,
    extractor: Extractor,
    encoder: LazyEncoder,
    classifier: LazyClassifier | None = None,
) -> Benchmark:
    """Makes a benchmark by extracting the features and embeddings of labelled photos.

    Without a classifier, the paper's black box is trained on the labels.
    """
    table = None if inputs.annotations is None else read_annotations(inputs.annotations)
    concepts = table.concepts if table else list(inputs.concepts)
    outputs = sorted(set(inputs.dataset.train.labels.tolist()) - {UNLABELLED})
    if len(outputs) < 2:
        raise ValueError("An evaluation needs photos in at least two class folders.")
    dataset = inputs.dataset.among(outputs, len(classifier.head[0] if classifier else outputs))
    classes = dataset.classes
    validity = read_validity(inputs.validity, classes, concepts, inputs.validity_threshold)
    train, train_photos = _images(dataset.train, table, extractor, encoder, classifier)
    test, test_photos = _images(dataset.test, table, extractor, encoder, classifier)
    test, test_photos = _without_copies(train, test, test_photos)
    mlp = None
    if classifier is None:
        (train, test), mlp = _train_black_box([train, test], inputs.mlp_hidden, len(classes))
        head = mlp["head"], mlp["head_bias"]
    else:
        head = classifier.head_of(dataset.outputs)
    certainty = None
    if inputs.certainty is not None:
        marks = read_annotations(inputs.certainty)
        if marks.concepts != concepts:
            raise ValueError(f"{inputs.certainty} must have the bank's concepts as its columns.")
        certainty = marks.of(test_photos)
    task = Task(train, extractor.texts(encoder, concepts), head)
    photos = train_photos, test_photos
    return Benchmark(
        task, test, validity, certainty, photos, concepts, classes.names, black_box=mlp
    )


def with_encoder(benchmark: Benchmark, extractor: Extractor, encoder: LazyEncoder) -> Benchmark:
    """Returns the benchmark with the same black box, and its concepts scored by another encoder."""

    def embedded(images: Images, photos: list[Photo]) -> Images:
        """Replaces the images' embeddings by those that the new encoder gives their photos."""
        keys = extractor.identify(paths_of(photos))
        return images._replace(embeddings=extractor.embeddings(encoder, keys).read(keys, "rows"))

    train_photos, test_photos = benchmark.photos
    task = benchmark.task._replace(
        train=embedded(benchmark.task.train, train_photos),
        texts=extractor.texts(encoder, benchmark.concepts),
    )
    return benchmark._replace(task=task, test=embedded(benchmark.test, test_photos))
