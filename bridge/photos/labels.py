"""Reads a data set's labels as names, numbers or vectors of flags, and finds its class names."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

LABEL_KEYS = ("label", "labels", "fine_label", "target", "targets", "class", "cls", "y")


class Label(NamedTuple):
    """One photo's label: a name, a class number, or a flag for each output. It may be empty."""

    name: str | None = None
    number: int | None = None
    flags: tuple[int, ...] | None = None  # 0 or 1 for each of the model's outputs
    unclear: str | None = None  # its text, if it is none of these
    value: float | None = None  # a number that is not whole, which only a regression can use

    def named_by(self, names: Mapping[int, str]) -> "Label":
        """Returns the label with the name that `names` gives its number, if it has a number."""
        return self if self.number is None else self._replace(name=names.get(self.number))


def read_label(value: Any) -> Label:
    """Converts what a data set returns as a label to a `Label`. `None` and NaN mean no label."""
    if value is None or isinstance(value, str):
        return Label(value or None)
    if isinstance(value, bytes):
        return Label(value.decode(errors="replace"))
    try:
        values = np.array(value.tolist() if hasattr(value, "tolist") else value, float).squeeze()
    except (TypeError, ValueError):
        return Label(unclear=f"a {type(value).__name__}")
    if values.ndim == 0 and math.isnan(values):
        return Label()
    if values.ndim == 0 and float(values).is_integer():
        return Label(number=int(values))
    if values.ndim == 0:
        return Label(value=float(values))
    if values.ndim == 1 and values.size and np.isin(values, (0, 1)).all():
        return Label(flags=tuple(values.astype(int).tolist()))
    shown = np.array2string(values, precision=2, threshold=6)
    return Label(unclear=shown if values.ndim < 2 else f"an array of shape {values.shape}")


def is_torch_wrapper(dataset: Any) -> bool:
    """Says whether a data set is one of torch's own wrappers, such as a loader or a subset.

    A user's own wrapper does not count, because it may do anything to the labels.
    """
    return hasattr(dataset, "dataset") and type(dataset).__module__.startswith("torch")


def label_column(dataset: Any) -> str | None:
    """Returns the name of a Hugging Face dataset's label column, or `None`.

    That is a column with a usual name, or else the only one that lists its classes.
    """
    features = getattr(dataset, "features", None)
    if not isinstance(features, Mapping):
        return label_column(dataset.dataset) if is_torch_wrapper(dataset) else None
    listing = [key for key, feature in features.items() if hasattr(feature, "names")]
    usual = [key for key in LABEL_KEYS if key in features]
    return next(iter(usual or (listing if len(listing) == 1 else [])), None)


def class_names(dataset: Any) -> dict[int, str]:
    """Returns a data set's class names, by the numbers that it returns as labels.

    A number that stands for several classes has no name.
    """
    if is_torch_wrapper(dataset):
        return class_names(dataset.dataset)
    names = getattr(dataset, "classes", None)
    if (column := label_column(dataset)) is not None:
        names = getattr(dataset.features[column], "names", None)
    if names is None or not hasattr(names, "__len__"):
        return {}
    transform = getattr(dataset, "target_transform", None) or int
    numbers = []
    for position in range(len(names)):
        try:
            numbers.append(read_label(transform(position)).number)
        except (LookupError, TypeError):  # a class that it does not return
            numbers.append(None)
    # torchvision's ImageNet lists each class's synonyms.
    pairs = zip(numbers, (n[0] if isinstance(n, tuple | list) else n for n in names), strict=True)
    return {n: str(name) for n, name in pairs if n is not None and numbers.count(n) == 1}
