"""Parses and checks models' names, such as "timm:resnet18". This needs no torch."""

import os
import pkgutil
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bridge.models.recipes import Recipe

CLASSIFIER_SOURCES = ("timm", "torchvision", "hf", "open_clip", "python")


class ModelChoice(NamedTuple):
    """The choices of how to read a model, where that can be done in several ways."""

    logits: str | None = None  # the key or position of the output that holds the class scores
    label: str | None = None  # one label of a multi-label model, by its name or number
    weights: str | None = None  # the part of the checkpoint that is the model
    preprocess: str | None = None  # changes to its `Recipe`
    from_scratch: bool = False  # built as torchvision builds it without pretrained weights
    classes: tuple[str, ...] | None = None  # of an image tower, which has none of its own

    @classmethod
    def of(cls, *values: str | int | None) -> "ModelChoice":
        """Makes a choice from values in the fields' order, as strings. An empty one is `None`."""
        texts: list[Any] = [None if value in (None, "") else str(value) for value in values]
        return cls(*texts)

    @property
    def of_outputs(self) -> tuple[str | None, str | None]:
        """Returns the choices of output and label, which show in neither weights nor inputs."""
        return self.logits, self.label


def local_path(spec: str) -> tuple[str, str]:
    """Splits a model's name into its prefix and the part that may be a path.

    That part may hold the colon of a Windows drive.
    """
    parts = spec.split(":", 2 if spec.startswith("open_clip:") else 1)
    return ":".join(parts[:-1]), parts[-1]


def label_position(label: str, aliases: Sequence[Sequence[str]]) -> int:
    """Returns the output row of a label that is given by its name or by its number."""
    named = [row for row, names in enumerate(aliases) if label in names]
    if not named and not (label.isdecimal() and int(label) < len(aliases)):
        raise ValueError(
            f"multi_label must be one of the model's {len(aliases)} labels, by its number or by a "
            f"name in class_names; not {label!r}."
        )
    return named[0] if named else int(label)


def check_source(spec: str, sources: Collection[str], example: str) -> None:
    """Raises unless `spec` has the form "SOURCE:NAME", with one of these sources."""
    source, _, name = spec.partition(":")
    if source not in sources or not name:
        options = ", ".join(f"{source}:" for source in sources)
        raise ValueError(f"{spec!r} must start with one of {options} as in {example}.")


def check_model(model: Any, checkpoint: str | None, choice: ModelChoice) -> None:
    """Raises for what can be known to be wrong without loading anything."""
    if isinstance(model, str):
        check_source(model, CLASSIFIER_SOURCES, "timm:resnet18.a1_in1k")
    if checkpoint is not None and Path(checkpoint, "config.json").is_file():
        raise ValueError(
            f"{checkpoint} is a whole model's folder. Give it as --model=hf:{checkpoint}."
        )
    if checkpoint is not None and not Path(checkpoint).is_file():
        raise FileNotFoundError(f"There is no checkpoint file at {checkpoint}.")
    if choice.weights is not None and checkpoint is None:
        raise ValueError("weights names a part of the checkpoint, and none was given.")
    Recipe().changed(choice.preprocess or "")


def imported(name: str, role: str) -> Any:
    """Imports "MODULE:FUNCTION". `role` says what it is for, in the error if that fails."""
    # Installed commands do not search the current folder, where a user's file usually is.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot import the {role} {name!r}: {error}") from error
