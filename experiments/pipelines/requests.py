"""Defines requests, which say what a command is to do with every setting filled in.

`resolving` builds them.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..inputs.lists import NameList
from ..workdir.records import to_plain
from ..workdir.settings import (
    AtlasOptions,
    AuditInputs,
    FitInputs,
    FitOptions,
    ModelSettings,
    Remembered,
)

# Results leave these out of their record of the request: they are long, or nobody asked for them.
_UNRECORDED = {"memory", "array_data", "needs_embeddings", "atlas", "bank", "class_names"}
_UNRECORDED |= {"fingerprint", "settled", "folder_names", "label_outputs"}


class Memory(NamedTuple):
    """The remembered settings that a request used or dropped, and those that it will store."""

    after: Remembered  # to be stored once the request has proved usable, so that no typo is kept
    recalled: tuple[str, ...] = ()  # as in "checkpoint=tuned.pt"
    forgotten: tuple[str, ...] = ()  # since it belonged to other photos

    @property
    def lines(self) -> list[str]:
        """Words the recalled and the forgotten settings as sentences, for the receipt."""
        lines = []
        if self.recalled:
            lines.append(f"Remembered from an earlier command: {', '.join(self.recalled)}.")
        if self.forgotten:
            lines.append(f"Not used, as it was for other photos: {', '.join(self.forgotten)}.")
        return lines


def _recorded(record: object) -> dict[str, Any]:
    """Converts a dataclass to JSON values, without the fields that results do not record."""
    fields = vars(record).items()
    return {name: to_plain(value) for name, value in fields if name not in _UNRECORDED}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The base of all requests: the model's settings, and what the work folder remembers."""

    model: ModelSettings | None  # None for a fit of arrays
    memory: Memory

    def to_json(self) -> dict[str, Any]:
        """Gives the request as a result records it."""
        return _recorded(self) | {"model": self.model and _recorded(self.model)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PhotosRequest(Request):
    """A request that reads a set of photos."""

    model: ModelSettings
    images: str
    test_images: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class PhotoFitRequest(PhotosRequest):
    """A request to fit CBM-zero on photos."""

    bank: NameList | None  # None for annotations, or for the built-in words
    inputs: FitInputs
    options: FitOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArrayFitRequest(Request):
    """A request to fit CBM-zero on arrays that the user already has."""

    array_data: str | Mapping[str, Any]  # their file, or the arrays themselves
    needs_embeddings: bool  # a power was given, which does nothing to given targets
    inputs: FitInputs
    options: FitOptions


FitRequest = PhotoFitRequest | ArrayFitRequest


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuditRequest(PhotosRequest):
    """A request to audit a model for shortcuts on some photos."""

    inputs: AuditInputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class RepairRequest(PhotosRequest):
    """A request for a checkpoint whose last layer ignores a finding, a concept or a channel.

    At most one of `finding`, `concept` and `channel` is set. Without any, and without `examples`,
    it is the first suspect.
    """

    finding: int | None
    concept: str | None
    channel: str | None
    classes: tuple[str | int, ...] | str | None  # for any repair but that of a finding
    subject: str | None
    examples: str | None  # labelled photos to refit on
    output: str | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class AtlasRequest(PhotosRequest):
    """A request to build an atlas from probe photos."""

    options: AtlasOptions
    most_probes: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExplainRequest(Request):
    """A request to explain the predictions for a photo or a folder of photos."""

    model: ModelSettings
    images: str
    label: str | int | None
    against: str | int | None
    chain: bool
    judge: bool
    circuit: str | None
    atlas: AtlasRequest  # whose options also serve where there is no atlas
    builds_atlas: bool  # if the work folder has none that is current


@dataclasses.dataclass(frozen=True, kw_only=True)
class BankRequest(Request):
    """A request to make a concept bank."""

    model: ModelSettings
    source: str
    images: str | None
    path: str | None  # of ConceptNet's dump, or the CUB or AwA folder
    size: int
    bank: NameList | None  # for a language model to rate
