"""The atlas: every channel's patches and, once asked for, its meanings."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import coe_jax
from bridge.chain.channels import Layer
from bridge.chain.clustering import Channel
from bridge.chain.descriptions import Descriptions
from bridge.chain.views import AtlasPatch
from bridge.errors import ItemError

CPE_VERSIONS = ("cpe", "clustered_cpe", "naive_cpe")


def mean_entropies(
    channels: Sequence[Channel], layers: Sequence[Layer]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Each CPE version for every layer, and for the model."""
    groups = [[c for c in channels if c.layer == layer.name and c.meanings] for layer in layers]
    rows: list[dict[str, Any]] = [
        {"layer": layer.name, "channels": layer.channels, "described": len(group)}
        for layer, group in zip(layers, groups, strict=True)
    ]
    whole: dict[str, Any] = {}
    for version in CPE_VERSIONS:
        values = [[getattr(c, version) for c in group] or [np.nan] for group in groups]
        means, overall = coe_jax.mean_cpe([np.array(row, np.float32) for row in values])
        for row, mean in zip([*rows, whole], [*means.tolist(), float(overall)], strict=True):
            row[version] = None if math.isnan(mean) else mean
    return rows, whole


class Atlas:
    """What `Run.atlas` returns. A channel is described when first needed, and never again."""

    def __init__(self, descriptions: Descriptions, path: Path):
        self._descriptions, self._path = descriptions, path
        self._numbering = descriptions.survey.numbering
        self.layers: list[Layer] = descriptions.index.layers

    @property
    def failures(self) -> list[str]:
        """Why channels could not be described. They are tried again when next asked for."""
        return list(self._descriptions.failures.values())

    def channel(self, layer: str, channel: int) -> Channel:
        """One channel's meanings and CPE."""
        number = self._numbering.number(layer, channel)
        self._descriptions.describe([number])
        if number in self._descriptions.failures:
            raise ItemError(self._descriptions.failures[number])
        return self._descriptions.channels[number]

    def patches(self, layer: str, channel: int) -> list[AtlasPatch]:
        """The channel's patches, strongest first."""
        return self._descriptions.pictures(self._numbering.number(layer, channel))

    def unspecific(self, layer: str, channel: int) -> bool:
        """Whether the channel leads for nearly every probe image."""
        return self._descriptions.unspecific(self._numbering.number(layer, channel))

    def describe(self) -> list[Channel]:
        """Describes every channel that has not been, saves, and returns `described`."""
        self._descriptions.describe(range(len(self._numbering)))
        self.save()
        return self.described()

    def described(self) -> list[Channel]:
        """The channels that this back end has described, in this run or an earlier one."""
        self._descriptions.recall(range(len(self._numbering)))
        return [channel for _, channel in sorted(self._descriptions.channels.items())]

    def summary(self) -> dict[str, Any]:
        """What the atlas was made from, and the mean of each CPE version by layer and in all."""
        index = self._descriptions.index
        layers, whole = mean_entropies(self.described(), self.layers)
        return {
            "model": index.model,
            "images": len(index.images),
            "ranking": index.ranking,
            "masks": index.masks,
            "describer": self._descriptions.language.name,
            **whole,
            "layers": layers,
        }

    def save(self) -> None:
        """Writes the work folder's `atlas.json`, with every channel described so far."""
        channels = [
            {**dataclasses.asdict(c), "meanings": [meaning._asdict() for meaning in c.meanings]}
            for c in self.described()
        ]
        self._descriptions.index.save(self._path, {"summary": self.summary(), "channels": channels})
