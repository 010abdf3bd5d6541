"""Reads what a training script recorded beside the weights: preprocessing, options, class names."""

from collections import defaultdict
from typing import Any

import torch

from bridge.assumptions import assume
from bridge.checkpoints.files import CheckpointFile, entries

_SIZES = ("img_size", "image_size", "input_size", "val_crop_size")
_SETTINGS = (*_SIZES, "val_resize_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")
_SIDES = range(16, 2049)


def _value(stored: Any) -> Any:
    """Returns a stored setting as a number, a string or a tuple of up to three numbers.

    Anything else gives `None`, as do zero and the empty string.
    """
    if isinstance(stored, torch.Tensor) and stored.numel() <= 3:
        stored = stored.flatten().tolist()
    if isinstance(stored, list | tuple) and all(isinstance(v, int | float) for v in stored):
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


def recorded_timm_options(file: CheckpointFile) -> dict[str, Any]:
    """Returns the options of timm's training script that change a model's architecture.

    These are the ones that need not change its weights, such as the pooling and the activation.
    """
    arguments = file.tree.get("args") if isinstance(file.tree, dict) else None
    if not isinstance(arguments, dict):
        return {}
    model_kwargs = arguments.get("model_kwargs")
    options = {"global_pool": arguments.get("gp"), "bn_eps": arguments.get("bn_eps")}
    for name in ("img_size", "act_layer", "norm_layer", "output_stride", "global_pool"):
        if isinstance(model_kwargs, dict) and name in model_kwargs:
            options[name] = model_kwargs[name]
    return {name: _value(value) for name, value in options.items() if _value(value) is not None}


def recorded_classes(file: CheckpointFile) -> list[str] | None:
    """Returns the class names that the file records, in the order of the outputs, or `None`."""
    for _, key, stored in entries(file.tree):
        if key == "class_to_idx" and isinstance(stored, dict):
            numbers = list(stored.values())
            if all(number in numbers for number in range(len(numbers))):
                return [str(name) for name in sorted(stored, key=stored.__getitem__)]
        listing = key in ("classes", "class_names") and isinstance(stored, list | tuple)
        if listing and all(isinstance(name, str) for name in stored):
            return list(stored)
    return None
