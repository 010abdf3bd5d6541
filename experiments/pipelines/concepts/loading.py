"""Turns photos into the arrays that a fit or an experiment reads. All of them load this way."""

from collections.abc import Sequence

import numpy as np

from ...inputs.annotations import Annotations
from ...inputs.dataset import PhotoSet
from ...workdir.cache import ArrayStore
from .data import Reader, Split


def _reader(store: ArrayStore, keys: Sequence[str]) -> Reader:
    """Returns a function that reads rows from a store by their positions in `keys`."""
    return lambda rows: store.read([keys[row] for row in rows], "rows")


def load_split(
    dataset: PhotoSet, keys: Sequence[str], features: ArrayStore, paired: ArrayStore | Annotations
) -> Split:
    """Lines up the readable photos' features with their embeddings, or with their annotations.

    Args:
        keys: Those of all the data set's photos. The stores lack the unreadable ones.
    """
    stores = [features] if isinstance(paired, Annotations) else [features, paired]
    # Dropping a photo from every list at once keeps the rows aligned.
    kept = [row for row, key in enumerate(keys) if all(key in store for store in stores)]
    dataset, keys = dataset.take(np.array(kept, int)), [keys[row] for row in kept]
    if isinstance(paired, Annotations):
        read_paired: Reader = paired.of(dataset.photos).__getitem__
    else:
        read_paired = _reader(paired, keys)
    truths = None if dataset.truths is None else dataset.truths[:, dataset.outputs]
    return Split(
        _reader(features, keys), read_paired, dataset.labels, dataset.photos, keys, truths=truths
    )
