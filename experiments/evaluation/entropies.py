"""Compares CPE across channels, layers, rankings and models (CoE, S4)."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bridge.progress import spread
from bridge.protocols import Layer

from ..language.patches import PATCHES_PER_CHANNEL
from ..pipelines.chain.atlas import Atlas
from ..pipelines.chain.clustering import Channel
from ..pipelines.chain.stored import CPE_VERSIONS, mean_entropies
from .results import Plot, Results, ResultTable

_HEADINGS = dict(zip(CPE_VERSIONS, ("Padded", "Clustered", "Naive"), strict=True))
COUNTED = (
    f"A channel counts only if it fires on {PATCHES_PER_CHANNEL} probe photos, or, where none "
    "does, on as many as any. CPEs from different numbers of patches cannot be compared."
)


def described_sample(atlas: Atlas, per_layer: int | None) -> list[Channel]:
    """Describes evenly spaced channels of each layer, and returns those that have atoms."""
    units = []
    for layer in atlas.layers:
        units += [(layer.name, channel) for channel in spread(range(layer.channels), per_layer)]
    entries = atlas.entries(units)
    return [entry for entry in entries if isinstance(entry, Channel) and entry.patch_atoms]


class Described(NamedTuple):
    """A sample of one atlas's described channels, with the atlas's layers."""

    layers: Sequence[Layer]
    channels: list[Channel]

    @classmethod
    def of(cls, atlas: Atlas, per_layer: int | None) -> "Described":
        """Describes a sample of an atlas's channels, and keeps those with the most patches.

        The others are left out because padding would give a lone patch a CPE of 1.
        """
        sample = described_sample(atlas, per_layer)
        if not sample:
            raise ValueError("No channel fires on any probe photo. Give more.")
        most = max(len(channel.patch_atoms) for channel in sample)
        return cls(
            atlas.layers, [channel for channel in sample if len(channel.patch_atoms) == most]
        )

    def by_layer(self) -> dict[Layer, list[Channel]]:
        """Groups the channels by layer, leaving out the layers that have none."""
        grouped = {
            layer: [c for c in self.channels if c.layer == layer.name] for layer in self.layers
        }
        return {layer: channels for layer, channels in grouped.items() if channels}

    def layer_rows(self) -> list[dict[str, Any]]:
        """Returns a table row for each layer, with its mean CPEs and mean numbers of atoms."""
        means = {row["layer"]: row for row in mean_entropies(self.channels, self.layers)[0]}
        rows = []
        for layer, channels in self.by_layer().items():
            atoms = [len(set(itertools.chain(*channel.patch_atoms))) for channel in channels]
            rows.append(
                {
                    "Layer": layer.name,
                    "Stage": self.layers.index(layer) + 1,
                    "Channels": len(channels),
                }
                | {heading: means[layer.name][key] for key, heading in _HEADINGS.items()}
                | {"Atoms": float(np.mean(atoms))}
                | {"After clustering": float(np.mean([len(c.meanings) for c in channels]))}
            )
        return rows

    def overall(self) -> dict[str, Any]:
        """Returns a table row with the mean of each version of CPE over the whole model."""
        whole = mean_entropies(self.channels, self.layers)[1]
        means = {heading: whole[key] for key, heading in _HEADINGS.items()}
        patches = len(self.channels[0].patch_atoms)
        return {"Channels": len(self.channels), "Patches each": patches, **means}

    def along_channels(self, version: str) -> Plot:
        """Plots one version of CPE against each channel's position in its layer."""
        series = {
            layer.name: (
                [entry.channel / max(layer.channels - 1, 1) for entry in entries],
                [getattr(entry, version) for entry in entries],
            )
            for layer, entries in self.by_layer().items()
        }
        labels = "Channel, as a share of its layer's", f"{_HEADINGS[version]} CPE"
        return Plot("channels", *labels, series, joined=False)


def by_stage(name: str, column: str, rows: Mapping[str, list[dict[str, Any]]]) -> Plot:
    """Plots one CPE column against the layer's depth, with a line for each label in `rows`.

    Each value of `rows` is the result of `Described.layer_rows`.
    """
    series = {
        label: ([str(row["Stage"]) for row in layer_rows], [row[column] for row in layer_rows])
        for label, layer_rows in rows.items()
    }
    return Plot(name, "Layer, from shallow to deep", f"{column} CPE", series)


def compare_entropies(described: Mapping[tuple[str, str], Described]) -> Results:
    """Tabulates and plots mean CPE by model, ranking and layer.

    `described` is keyed by (model, ranking), with the models from shallow to deep.
    """
    by_layer, stages = [], {}
    overall: list[dict[str, Any]] = []
    by_ranking: dict[str, tuple[list[Any], list[float]]] = {}
    for (model, ranking), sample in described.items():
        source, rows = {"Model": model, "Ranking": ranking}, sample.layer_rows()
        by_layer += [source | row for row in rows]
        overall.append(source | sample.overall())
        stages[f"{model}, {ranking}"] = rows
        models, values = by_ranking.setdefault(ranking, ([], []))
        models.append(model)
        values.append(overall[-1]["Padded"])
    return Results(
        "Concept Polysemanticity Entropy",
        [
            ResultTable("models", "By model and ranking", overall, COUNTED),
            ResultTable("layers", "By layer", by_layer),
        ],
        [Plot("models", "Model", "Padded CPE", by_ranking), by_stage("layers", "Padded", stages)],
    )
