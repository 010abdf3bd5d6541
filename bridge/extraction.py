"""A classifier's features and relevances as arrays, with no work folder."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from bridge.errors import require_bridge
from bridge.models.names import check_model
from bridge.photos.batches import check_batch_size, default_batch_size, load_batches
from bridge.photos.decoding import UnreadableImageError, open_photo, to_rgb
from bridge.photos.listing import find_photos
from bridge.progress import logger
from bridge.relevance.channels import Numbering
from coe_jax.files import PathLike, absolute

if TYPE_CHECKING:
    from bridge.models.classifier import Classifier

Source = PathLike | Image.Image
Images = Source | Sequence[Source]


class Features(NamedTuple):
    """The inputs of a classifier's last layer, and that layer."""

    features: np.ndarray  # (images, features)
    head_weight: np.ndarray  # (classes, features)
    head_bias: np.ndarray  # (classes,)
    names: list[str]  # per row: the path within the folder, or the position in the list


def _named(images: Images) -> dict[str, Source]:
    if isinstance(images, str | os.PathLike):
        return dict(find_photos(images))
    listed: Sequence[Any] = images if isinstance(images, list | tuple) else [images]
    for item in listed:
        if not isinstance(item, str | os.PathLike | Image.Image):
            raise ValueError(f"An image must be a path or a PIL image, not {type(item).__name__}.")
    return {str(position): item for position, item in enumerate(listed)}


def _batches(
    description: str, sources: dict[str, Source], classifier: "Classifier", size: int
) -> Iterator[tuple[list[str], Any]]:
    def open_image(name: str) -> Image.Image | None:
        source = sources[name]
        try:
            return to_rgb(source) if isinstance(source, Image.Image) else open_photo(source)
        except UnreadableImageError as error:
            logger.warning("%s. Skipping it.", error)
            return None

    batches = load_batches(description, list(sources), open_image, classifier.preprocess, size)
    first = next(batches, None)
    if first is None:
        raise ValueError("None of the images can be read.")
    yield first
    yield from batches


def _load(model: Any, checkpoint: PathLike | None, preprocess: Any) -> "Classifier":
    path = None if checkpoint is None else absolute(checkpoint)
    check_model(model, path)
    require_bridge()
    from bridge.models.classifier import Classifier

    return Classifier(model, path, preprocess)


def extract_features(
    model: Any,
    images: Images,
    preprocess: Any = None,
    *,
    checkpoint: PathLike | None = None,
    batch_size: int | None = None,
) -> Features:
    """What `coe_jax.fit` needs of a torch classifier.

    Args:
        model: "timm:NAME", "torchvision:NAME", "hf:NAME_OR_FOLDER", "python:MODULE:FACTORY", an
            `nn.Module`, or a function that returns one. A module is copied, never changed.
        images: A folder, a photo's path, a PIL image, or a list of paths and PIL images.
        preprocess: From a PIL image to a tensor, in place of the model's own.
        checkpoint: Fine-tuned weights for that architecture.
        batch_size: Images per pass; by default 8 on a CPU and 64 on a GPU.

    Returns:
        `features`, `head_weight` and `head_bias`, such that the model's logits are
        `features @ head_weight.T + head_bias`. An unreadable photo is reported and has no row;
        `names` says which photo each row is.
    """
    check_batch_size(batch_size)
    sources = _named(images)
    classifier = _load(model, checkpoint, preprocess)
    size = batch_size or default_batch_size(classifier.device)
    names, rows = [], []
    for done, batch in _batches("Features", sources, classifier, size):
        names += done
        rows.append(classifier.features(batch).float().cpu().numpy())
    return Features(np.concatenate(rows), *classifier.head_arrays(), names)


def channel_relevance(
    model: Any,
    images: Images,
    preprocess: Any = None,
    layers: Sequence[str] | None = None,
    *,
    checkpoint: PathLike | None = None,
    batch_size: int | None = None,
) -> dict[str, np.ndarray]:
    """What each channel adds to the logit of the class that the model predicts.

    Args:
        model: As for `extract_features`.
        images: As for `extract_features`, whose rows these line up with.
        preprocess: From a PIL image to a tensor, in place of the model's own.
        layers: Module names. By default a CNN's stages, or four of a transformer's MLPs.
        checkpoint: Fine-tuned weights for that architecture.
        batch_size: Images per pass; by default 4 on a CPU and 32 on a GPU.

    Returns:
        By layer, from shallow to deep, (images, channels): relevance summed over space, and
        scaled so that each row's magnitudes sum to 1. `coe_jax.select_circuit` takes these.

    Raises:
        UnsupportedArchitectureError: If the model does something that no rule covers.
    """
    check_batch_size(batch_size)
    sources = _named(images)
    classifier = _load(model, checkpoint, preprocess)
    from bridge.relevance.layers import find_layers
    from bridge.relevance.tracer import Tracer

    names = [layers] if isinstance(layers, str) else layers
    found = find_layers(classifier.module, classifier.sample.to(classifier.device), names)
    tracer = Tracer(classifier, found, relevance=True)
    size = batch_size or default_batch_size(classifier.device) // 2
    rows = []
    for done, batch in _batches("Relevance", sources, classifier, size):
        with tracer.trace(batch, [-1] * len(done)) as trace:
            rows.append(trace.scores().cpu().numpy())
    scores, numbering = np.concatenate(rows), Numbering(found)
    return {layer.name: scores[:, numbering.span(index)] for index, layer in enumerate(found)}
