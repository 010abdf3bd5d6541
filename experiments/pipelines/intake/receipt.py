"""Sums up what was read: the weights, the preprocessing, the photos and a first accuracy."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from bridge.protocols import Account
from coe_jax.bottleneck import EXCLUSIVE

from ...inputs.classes import UNLABELLED
from ...inputs.dataset import PhotoSet
from ...workdir.paths import without_folders

FORMAT_VERSION = 1
_SHOWN = 8  # names, in a line
_NO_LABEL = "(no label)"


def _some(names: Sequence[str]) -> str:
    """Joins the first few names for a line, and says how many more there are."""
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def _stems(names: Sequence[str]) -> Sequence[str]:
    """Shortens a long list of tensors' names, by giving those that begin alike as "stem.*"."""
    if len(names) <= _SHOWN:
        return names
    groups = collections.defaultdict(list)
    for name in names:
        groups[".".join(name.split(".")[:2])].append(name)
    return [f"{stem}.*" if len(group) > 1 else group[0] for stem, group in groups.items()]


def counted(dataset: PhotoSet, readable: np.ndarray) -> dict[str, dict[str, int]]:
    """Counts the readable photos by split, and then by class."""
    counts: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    rows = zip(dataset.photos, dataset.labels.tolist(), dataset.is_test, readable, strict=True)
    for photo, label, is_test, is_read in rows:
        name = _NO_LABEL if label == UNLABELLED else dataset.classes.names[label]
        counts[photo.split or ("test" if is_test else "train")][name] += bool(is_read)
    return {split: dict(by_class) for split, by_class in counts.items()}


@dataclasses.dataclass(frozen=True)
class Receipt:
    """A record of how the model and the photos were read, and of how a first sample fared."""

    account: Account
    levels: str | None  # if some photos have more than 8 bits
    photos: dict[str, dict[str, int]]
    skipped: dict[str, list[str]]  # names, by reason
    right: int
    tried: int
    settled: list[str]  # what was assumed, or changed after a test
    sampled_split: str  # "training" or "test"
    opening: list[str]  # what the request took from earlier commands, and its files' encodings
    output_kind: str = EXCLUSIVE

    @property
    def lines(self) -> list[str]:
        """Returns the receipt as sentences for the user, one a line."""
        account = self.account
        lines = [*self.opening, f"Weights: {account.weights}."]
        for reason, names in account.left_out.items():
            lines.append(f"Left out, {len(names)}, as {reason}: {_some(_stems(names))}.")
        lines.append(f"Preprocessing: {account.preprocessing}.")
        if self.levels:
            lines.append(f"Levels of photos with more than 8 bits: {self.levels}.")
        for split, counts in self.photos.items():
            classes = _some([f"{name} {count}" for name, count in counts.items()])
            told = ", without labels" if [*counts] == [_NO_LABEL] else f" ({classes})"
            told = told if self.output_kind == EXCLUSIVE else ""
            lines.append(f"Photos in {split}: {sum(counts.values())}{told}.")
        for reason, names in self.skipped.items():
            lines.append(
                f"Skipped, {len(names)}, as {reason}: {_some([*map(without_folders, names)])}."
            )
        accuracy = f"right on {self.right} of {self.tried} {self.sampled_split} photos"
        untested = "none has a label, so nothing above was tested"
        if self.output_kind != EXCLUSIVE:
            untested = f"with outputs={self.output_kind}, labels test nothing above"
        return [*lines, f"First sample: {accuracy if self.tried else untested}.", *self.settled]

    def to_json(self, made_from: dict[str, Any]) -> dict[str, Any]:
        account = self.account
        return {
            "format_version": FORMAT_VERSION,
            "lines": self.lines,
            "weights": {"used": account.weights, "left_out": account.left_out},
            "preprocessing": account.preprocessing,
            "levels": self.levels,
            "photos": self.photos,
            "skipped": self.skipped,
            "sample": {"right": self.right, "photos": self.tried},
            "made_from": made_from,
        }
