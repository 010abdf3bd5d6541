"""Reads and writes an atlas's files: `atlas.json`, and the patches that its page shows."""

import contextlib
import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import coe_jax
from bridge.protocols import Layer
from coe_jax.files import ReadOnlyError

from ...workdir import upgrades
from ...workdir.formats import DamagedFileError, read_stored
from ...workdir.hashing import digest
from ...workdir.names import ATLAS_FILE, PATCHES_FILE
from ...workdir.owner import Owner
from ...workdir.records import from_plain, to_plain
from .clustering import Channel
from .index import AtlasIndex

FORMAT_VERSION = 4
PATCHES_VERSION = 1
CPE_VERSIONS = ("cpe", "clustered_cpe", "naive_cpe")


def mean_entropies(
    channels: Sequence[Channel], layers: Sequence[Layer]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Returns the mean of each CPE version: a row for every layer, and one for the model.

    A layer's row also counts its channels, and those of them that are described and named.
    """
    groups = [[c for c in channels if c.layer == layer.name and c.patch_atoms] for layer in layers]
    rows: list[dict[str, Any]] = [
        {
            "layer": layer.name,
            "channels": layer.channels,
            "described": len(group),
            "named": sum(c.name is not None for c in group),
        }
        for layer, group in zip(layers, groups, strict=True)
    ]
    whole: dict[str, Any] = {}
    for version in CPE_VERSIONS:
        values = [[getattr(c, version) for c in group] or [np.nan] for group in groups]
        means, overall = coe_jax.mean_cpe([np.array(row, np.float32) for row in values])
        for row, mean in zip([*rows, whole], [*means.tolist(), float(overall)], strict=True):
            row[version] = None if math.isnan(mean) else mean
    return rows, whole


@dataclasses.dataclass(frozen=True)
class StoredAtlas:
    """The contents of `atlas.json`."""

    index: AtlasIndex
    describer: str
    channels: list[Channel]  # those that have been described
    failures: list[str]
    assumptions: list[str]

    @property
    def made_from(self) -> dict[str, Any]:
        """The atlas's origin, in the form that every result has."""
        index = self.index
        return {
            "model": index.model,
            "checkpoint": index.checkpoint,
            "fingerprint": index.fingerprint,
            "images": os.path.commonpath([image.path for image in index.images]),
            "assumptions": self.assumptions,
            **index.provenance,
        }

    def summary(self) -> dict[str, Any]:
        """Gives what it was made from, and the mean of each CPE version by layer and in all."""
        index, origin = self.index, self.made_from
        layers, whole = mean_entropies(self.channels, index.layers)
        return {
            **{name: origin[name] for name in ("model", "checkpoint", "fingerprint")},
            "folder": origin["images"],
            "images": len(index.images),
            "ranking": index.ranking,
            "masks": index.masks,
            "assumptions": self.assumptions,
            "describer": self.describer,
            **whole,
            "layers": layers,
        }

    def has_words_beyond(self, other: "StoredAtlas") -> bool:
        """Says whether it has descriptions that another lacks, and that cannot be made again."""
        theirs = {(entry.layer, entry.channel): entry.patch_atoms for entry in other.channels}
        return self.describer != "local" and any(
            theirs.get((entry.layer, entry.channel)) != entry.patch_atoms for entry in self.channels
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "summary": self.summary(),
            "channels": [channel.to_json() for channel in self.channels],
            "failures": self.failures,
            "index": self.index.to_json(),
        }

    @classmethod
    def load(cls, path: Path) -> "StoredAtlas":
        """Reads an `atlas.json`, upgrading it if an earlier release wrote it."""
        return cls._parsed(path, digest(path.read_bytes()))

    @classmethod
    @functools.lru_cache(1)
    def _parsed(cls, path: Path, _content: str) -> "StoredAtlas":
        """Parses the file. Every explanation and page reads it, so the last one is kept."""
        stored = read_stored(path, FORMAT_VERSION)
        try:
            stored = upgrades.atlas(stored)
            return cls(
                index=AtlasIndex.from_json(stored["index"]),
                describer=stored["summary"]["describer"],
                channels=[*map(Channel.from_json, stored["channels"])],
                failures=stored["failures"],
                assumptions=stored["summary"]["assumptions"],
            )
        except (KeyError, TypeError) as error:
            raise DamagedFileError(f"{path} is damaged ({error}).") from error


class ShownPatch(NamedTuple):
    """A patch as the atlas's page draws it."""

    photo: int  # a position in `AtlasPatches.photos`
    mask: str  # one bit for each cell, in base 64
    # The square to zoom to, as shares of the photo.
    left: float
    top: float
    side: float


@dataclasses.dataclass(frozen=True)
class AtlasPatches:
    """What the atlas's page shows besides the words. Channels go by their running numbers."""

    key: str  # changes whenever the rest would
    of_index: str  # the `content` of the index that they belong to
    workdir: str  # the work folder that they were made in
    photos: list[tuple[str, str]]  # each one's view within that work folder, and its name
    patches: list[list[ShownPatch]]
    by_class: dict[str, list[int]]  # the channels that stand out for each class
    # What an earlier release's page said of channels that its `atlas.json` did not describe.
    earlier_words: dict[str, Any] = dataclasses.field(default_factory=dict)

    def store(self, owner: Owner) -> None:
        """Writes the patches to the work folder, as compact JSON."""
        stored = {"format_version": PATCHES_VERSION, **to_plain(self)}
        owner.write(PATCHES_FILE, json.dumps(stored, separators=(",", ":")).encode())

    @classmethod
    def load(cls, workdir: Path) -> "AtlasPatches | None":
        """Reads a work folder's patches, or returns None if it has none that can be read."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            stored = read_stored(workdir / PATCHES_FILE, PATCHES_VERSION)
            del stored["format_version"]
            return from_plain(cls, stored)
        return None


class PatchSource(NamedTuple):
    """The key of an atlas's patches, and a function that gathers them when they are needed."""

    key: str
    gather: Callable[[], AtlasPatches]


def store_atlas(
    owner: Owner, atlas: StoredAtlas, earlier: StoredAtlas | None, patches: PatchSource
) -> None:
    """Writes an atlas, and its patches if those have changed.

    If the `earlier` atlas has paid-for words that the new one lacks, it is kept in `earlier/`.
    """
    stored = AtlasPatches.load(owner.root)
    if stored is None or stored.key != patches.key:
        with contextlib.suppress(ReadOnlyError):  # which the next line reports
            patches.gather().store(owner)
    keep = earlier is not None and earlier.has_words_beyond(atlas)
    owner.update_json(ATLAS_FILE, atlas.to_json(), keep)
