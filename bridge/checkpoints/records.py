"""Reads what a training script recorded beside the weights: preprocessing, options, class names."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from bridge.assumptions import assume
from bridge.checkpoints.files import CheckpointFile, entries
from bridge.checkpoints.unpickling import Inert, StoredArray

_SIZES = ("img_size", "image_size", "input_size", "val_crop_size")
_SETTINGS = (*_SIZES, "val_resize_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")
_SIDES = range(16, 2049)
_ARCHITECTURES = ("arch", "architecture", "model", "model_name", "backbone")
# Options of timm's script, by the names that its constructors give them.
_TIMM_OPTIONS = {"gp": "global_pool", "bn_eps": "bn_eps", "in_chans": "in_chans"}


def _as_python(stored: Any) -> Any:
    """Converts arrays, small tensors and NumPy's numbers to lists and Python's, in lists too."""
    if isinstance(stored, StoredArray):
        stored = stored.values
    if isinstance(stored, torch.Tensor) and stored.numel() <= 3:
        return stored.flatten().tolist()
    if isinstance(stored, np.ndarray | np.generic):
        return (stored.ravel() if stored.ndim else stored).tolist()
    return [*map(_as_python, stored)] if isinstance(stored, list | tuple) else stored


def _value(stored: Any) -> Any:
    """Returns a stored setting as a number, a string or a tuple of up to three numbers.

    Anything else gives `None`, as do zero and the empty string.
    """
    stored = _as_python(stored)
    if isinstance(stored, list) and all(isinstance(v, int | float) for v in stored):
        return tuple(stored) if 1 <= len(stored) <= 3 else None
    return stored or None if isinstance(stored, int | float | str) else None


def _settings(file: CheckpointFile, names: tuple[str, ...]) -> dict[str, Any]:
    """Returns those of the named settings that have one value throughout the file.

    A setting with several values is left out, and noted as an assumption.
    """
    values_by_name = defaultdict(set)
    for _, key, stored in entries(file.tree):
        if key.lower() in names and (value := _value(stored)) is not None:
            values_by_name[key.lower()].add(value)
    if unclear := [name for name, values in values_by_name.items() if len(values) > 1]:
        assume(f"{file.name} records several values of {', '.join(unclear)}; none is used.")
    return {name: values.pop() for name, values in values_by_name.items() if len(values) == 1}


def recorded_preprocessing(file: CheckpointFile) -> dict[str, Any]:
    """Returns the preprocessing that the file records, as fields of a `Recipe`.

    It looks for the names that timm's and torchvision's training scripts use.
    """
    settings = _settings(file, _SETTINGS)
    fields: dict[str, Any] = {}
    for size in (settings[name] for name in _SIZES if name in settings):
        lengths = size if isinstance(size, tuple) else (size,)
        sides = lengths[-2:] if len(lengths) > 1 else (lengths[0], lengths[0])
        if all(side in _SIDES for side in sides):
            fields["size"] = sides
    if all(isinstance(settings.get(name), tuple) for name in ("mean", "std")):
        scale = 255 if max(settings["std"]) > 2 else 1
        fields |= {name: tuple(v / scale for v in settings[name]) for name in ("mean", "std")}
    if isinstance(settings.get("crop_pct"), int | float):
        fields["crop"] = settings["crop_pct"]
    elif "size" in fields and settings.get("val_resize_size") in _SIDES:
        fields["crop"] = fields["size"][0] / settings["val_resize_size"]
    if "crop_mode" in settings:
        fields["fit"] = settings["crop_mode"]
    if settings.get("interpolation") in ("nearest", "bilinear", "bicubic", "lanczos"):
        fields["interpolation"] = settings["interpolation"]
    return fields


def recorded_architectures(file: CheckpointFile) -> list[str]:
    """Returns the texts that the file records under the usual names for an architecture."""
    items = ((key.lower(), stored) for _, key, stored in entries(file.tree))
    return [stored for key, stored in items if key in _ARCHITECTURES and isinstance(stored, str)]


def recorded_timm_options(file: CheckpointFile) -> dict[str, Any]:
    """Returns the options that timm's training script gave the model's constructor.

    It raises for one that is an object, such as a class of activation, which cannot be read.
    """
    arguments = file.tree.get("args") if isinstance(file.tree, dict) else None
    if not isinstance(arguments, dict):
        return {}
    options = {ours: _value(arguments.get(theirs)) for theirs, ours in _TIMM_OPTIONS.items()}
    options = {name: value for name, value in options.items() if value is not None}
    given = arguments.get("model_kwargs")
    for name, value in given.items() if isinstance(given, dict) else ():
        if isinstance(value, Inert) or callable(value):
            raise ValueError(
                f"{file.path} records that the model was built with an object as its {name}. Give "
                "a python: factory that builds it so."
            )
        options[name] = value
    return options


def recorded_classes(file: CheckpointFile) -> list[str] | None:
    """Returns the class names that the file records, in the order of the outputs, or `None`."""
    for _, key, stored in entries(file.tree):
        if key == "class_to_idx" and isinstance(stored, dict):
            numbers = list(stored.values())
            if all(number in numbers for number in range(len(numbers))):
                return [str(name) for name in sorted(stored, key=stored.__getitem__)]
        if key in ("classes", "classes_", "class_names"):
            names = _as_python(stored)
            if isinstance(names, list) and all(isinstance(name, str) for name in names):
                return names
    return None
