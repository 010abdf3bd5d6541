"""Models' names, such as "timm:resnet18". Checking one needs no torch."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

CLASSIFIER_SOURCES = ("timm", "torchvision", "hf", "python")


class Choice(NamedTuple):
    """What to explain of a model that has several outputs."""

    logits: str | None = None  # the key or position of the output that holds the class scores
    label: str | None = None  # one label of a multi-label model, by its name or number

    @classmethod
    def of(cls, logits: str | int | None, label: str | int | None) -> "Choice":
        return cls(*(None if value in (None, "") else str(value) for value in (logits, label)))


def label_position(label: str, aliases: Sequence[Sequence[str]]) -> int:
    named = [row for row, names in enumerate(aliases) if label in names]
    if not named and not (label.isdecimal() and int(label) < len(aliases)):
        raise ValueError(
            f"multi_label must be one of the model's {len(aliases)} labels, by its number or by a "
            f"name in class_names; not {label!r}."
        )
    return named[0] if named else int(label)


def check_source(spec: str, sources: Collection[str], example: str) -> None:
    source, _, name = spec.partition(":")
    if source not in sources or not name:
        options = ", ".join(f"{source}:" for source in sources)
        raise ValueError(f"{spec!r} must start with one of {options} as in {example}.")


def check_model(model: Any, checkpoint: str | None) -> None:
    """Raises for what can be known to be wrong without loading anything."""
    if isinstance(model, str):
        check_source(model, CLASSIFIER_SOURCES, "timm:resnet18.a1_in1k")
    if checkpoint is not None and not Path(checkpoint).is_file():
        raise FileNotFoundError(f"There is no checkpoint file at {checkpoint}.")
