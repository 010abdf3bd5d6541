"""Computes a classifier's features and relevances as arrays, with no work folder."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bridge.assumptions import assume
from bridge.classifiers import load_classifier
from bridge.models.names import ModelChoice
from bridge.photos.batches import check_batch_size, load_batches
from bridge.photos.decoding import UnreadableImageError, open_photo, range_of
from bridge.photos.depth import EACH, Range, check_levels, covers, possible_levels
from bridge.photos.sources import Images, Item, items, on_one_scale, peeked, trial_photos
from bridge.progress import logger
from bridge.protocols import MEASURES, Classifier
from coe_jax.files import PathLike, absolute

_PHOTOS_HELD = 512


class Features(NamedTuple):
    """The inputs of a classifier's last layer, and that layer."""

    features: np.ndarray  # (images, features)
    head_weight: np.ndarray  # (classes, features)
    head_bias: np.ndarray  # (classes,)
    names: list[str]  # per row: the path within the folder, or the position in the list


def _opened(chunk: dict[int, Item], levels: str, position: int) -> Any:
    """Opens one photo of a chunk, or warns and returns `None` if it is unreadable.

    An array is normalised already, and is returned as it is.
    """
    item = chunk[position]
    if isinstance(item.picture, np.ndarray):
        return item.picture
    try:
        return open_photo(item.picture, levels)
    except UnreadableImageError as error:
        logger.warning("%s. Skipping it.", error)
        return None


def _levels(chunk: Iterable[Item], classifier: Classifier, earlier: str | None) -> str | None:
    """Returns the black and white levels for all photos of more than 8 bits.

    The first chunk that has such photos decides, and until then the result is `None`. Once
    `earlier` levels are set, a photo that goes beyond them raises an error.
    """
    ranges: list[Range] = []
    for item in (item for item in chunk if not isinstance(item.picture, np.ndarray)):
        with contextlib.suppress(UnreadableImageError):  # reported later, when it is opened
            ranges += filter(None, [range_of(item.picture)])
    if earlier and not all(covers(earlier, values) for values in ranges):
        raise ValueError(
            f"The first photos have the levels {earlier}, and later ones go beyond. Give levels."
        )
    if earlier or not ranges:
        return earlier
    levels = possible_levels(ranges, classifier.account.is_users_function)[0]
    assume(f"Unless preprocess reads them itself, photos of over 8 bits have levels={levels}.")
    return levels


def _batches(
    description: str,
    stream: Iterator[Item],
    classifier: Classifier,
    size: int,
    given_levels: str | None,
) -> Iterator[tuple[list[str], Any]]:
    """Yields batches of preprocessed photos with their names, skipping unreadable ones.

    It raises if no photo at all can be read.
    """

    def preprocess(picture: Any) -> Any:
        normalised = isinstance(picture, np.ndarray)
        return picture if normalised else classifier.preprocessing(picture)

    numbered = enumerate(on_one_scale(stream, lambda: classifier.preprocessing))
    any_read = False
    levels = None
    while chunk := dict(itertools.islice(numbered, _PHOTOS_HELD)):
        levels = given_levels or _levels(chunk.values(), classifier, levels)
        opened = functools.partial(_opened, chunk, levels or EACH)
        batches = load_batches(description, list(chunk), opened, preprocess, size)
        for positions, batch in batches:
            any_read = True
            yield [chunk[i].name or str(i) for i in positions], batch
    if not any_read:
        raise ValueError("None of the images can be read.")


def _loaded(
    model: Any,
    checkpoint: PathLike | None,
    preprocess: Any,
    choice: ModelChoice,
    first: Sequence[Item],
) -> Classifier:
    """Loads the classifier, and tries it on the first photos.

    A `preprocess` that is a string is read as changes to its recipe.
    """
    if isinstance(preprocess, str):
        preprocess, choice = None, choice._replace(preprocess=preprocess)
    path, photos = (
        absolute(checkpoint) if checkpoint else None,
        trial_photos(item.picture for item in first),
    )
    return load_classifier(model, path, preprocess, choice, photos)


def extract_features(
    model: Any,
    images: Images,
    preprocess: Any = None,
    *,
    checkpoint: PathLike | None = None,
    batch_size: int | None = None,
    logits: str | int | None = None,
    weights: str | None = None,
    levels: str | None = None,
) -> Features:
    """Returns a torch classifier's features and last layer, which `coe_jax.fit` needs.

    Args:
        model: "timm:NAME", "torchvision:NAME", "hf:NAME_OR_FOLDER", "python:MODULE:FACTORY", an
            `nn.Module`, or a function that returns one. A module is copied, never changed.
        images: A folder, or photos in memory: see docs/data.md.
        preprocess: From a PIL image to a tensor, in place of the model's own.
        checkpoint: Fine-tuned weights for that architecture.
        batch_size: Images per pass; by default 8 on a CPU and 64 on a GPU.
        logits: The key or position of the output that holds the class scores.
        weights: The part of the checkpoint that is the model, if it holds more.
        levels: "BLACK:WHITE" or "each", for photos of more than 8 bits.

    Returns:
        `features`, `head_weight` and `head_bias`, such that the model's logits are
        `features @ head_weight.T + head_bias`. An unreadable photo is reported and has no row;
        `names` says which photo each row is.
    """
    check_batch_size(batch_size)
    first, sources = peeked(items(images))
    check_levels(levels)
    classifier = _loaded(
        model, checkpoint, preprocess, ModelChoice.of(logits, None, weights), first
    )
    size = batch_size or classifier.batch_size
    names, rows = [], []
    for batch_names, batch in _batches("Features", sources, classifier, size, levels):
        names += batch_names
        rows.append(classifier.features(batch))
    return Features(np.concatenate(rows), *classifier.head, names)


def channel_relevance(
    model: Any,
    images: Images,
    preprocess: Any = None,
    layers: Sequence[str] | None = None,
    *,
    checkpoint: PathLike | None = None,
    batch_size: int | None = None,
    logits: str | int | None = None,
    multi_label: str | int | None = None,
    ranking: str = "relevance",
    weights: str | None = None,
    levels: str | None = None,
) -> dict[str, np.ndarray]:
    """Computes what each channel adds to the logit of the class that the model predicts.

    Args:
        model: As for `extract_features`.
        images: As for `extract_features`, whose rows these line up with.
        preprocess: From a PIL image to a tensor, in place of the model's own.
        layers: Module names. By default a CNN's stages, or four of a transformer's MLPs.
        checkpoint: Fine-tuned weights for that architecture.
        batch_size: Images per pass; by default 4 on a CPU and 32 on a GPU.
        logits: As for `extract_features`.
        multi_label: The one label to explain, if the model's outputs are independent labels.
        ranking: "gradient" gives gradient × activation, for a model that no rules cover.
        weights: As for `extract_features`, and so are `levels`.

    Returns:
        By layer, from shallow to deep, (images, channels): relevance summed over space, and
        scaled so that each row's magnitudes sum to 1. `coe_jax.select_circuit` takes these.

    Raises:
        UnsupportedArchitectureError: If the model does something that no rule covers.
    """
    check_batch_size(batch_size)
    if ranking not in MEASURES[:2]:
        raise ValueError(f"ranking must be relevance or gradient, not {ranking!r}.")
    first, sources = peeked(items(images))
    check_levels(levels)
    classifier = _loaded(
        model, checkpoint, preprocess, ModelChoice.of(logits, multi_label, weights), first
    )
    chosen_layers = classifier.layers([layers] if isinstance(layers, str) else layers)
    tracer = classifier.tracer(chosen_layers, ranking)
    size = batch_size or classifier.batch_size // 2
    rows = []
    for batch_names, batch in _batches("Relevance", sources, classifier, size, levels):
        with tracer.trace(batch, [-1] * len(batch_names)) as trace:
            rows.append(trace.scores())
    ends = np.cumsum([layer.channels for layer in chosen_layers])
    by_layer = np.split(np.concatenate(rows), ends[:-1], axis=1)
    return {layer.name: scores for layer, scores in zip(chosen_layers, by_layer, strict=True)}
