"""CPE across channels, layers, rankings and models (CoE, S4)."""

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
    return [entry for entry in entries if isinstance(entry, Channel) and entry.meanings]


class Described(NamedTuple):
    """Some channels of one atlas."""

    layers: Sequence[Layer]
    channels: list[Channel]

    @classmethod
    def of(cls, atlas: Atlas, per_layer: int | None) -> "Described":
        """Only those with the most patches: padding would give a lone patch a CPE of 1."""
        sample = described_sample(atlas, per_layer)
        if not sample:
            raise ValueError("No channel fires on any probe photo. Give more.")
        most = max(len(one.patch_atoms) for one in sample)
        return cls(atlas.layers, [one for one in sample if len(one.patch_atoms) == most])

    def by_layer(self) -> dict[Layer, list[Channel]]:
        found = {
            layer: [c for c in self.channels if c.layer == layer.name] for layer in self.layers
        }
        return {layer: own for layer, own in found.items() if own}

    def layer_rows(self) -> list[dict[str, Any]]:
        means = {row["layer"]: row for row in mean_entropies(self.channels, self.layers)[0]}
        rows = []
        for layer, own in self.by_layer().items():
            atoms = [len(set(itertools.chain(*channel.patch_atoms))) for channel in own]
            rows.append(
                {"Layer": layer.name, "Stage": self.layers.index(layer) + 1, "Channels": len(own)}
                | {heading: means[layer.name][key] for key, heading in _HEADINGS.items()}
                | {"Atoms": float(np.mean(atoms))}
                | {"After clustering": float(np.mean([len(one.meanings) for one in own]))}
            )
        return rows

    def overall(self) -> dict[str, Any]:
        whole = mean_entropies(self.channels, self.layers)[1]
        means = {heading: whole[key] for key, heading in _HEADINGS.items()}
        patches = len(self.channels[0].patch_atoms)
        return {"Channels": len(self.channels), "Patches each": patches, **means}

    def along_channels(self, version: str) -> Plot:
        series = {
            layer.name: (
                [one.channel / max(layer.channels - 1, 1) for one in own],
                [getattr(one, version) for one in own],
            )
            for layer, own in self.by_layer().items()
        }
        labels = "Channel, as a share of its layer's", f"{_HEADINGS[version]} CPE"
        return Plot("channels", *labels, series, joined=False)


def by_stage(name: str, column: str, rows: Mapping[str, list[dict[str, Any]]]) -> Plot:
    """For each label, a column of its `layer_rows`."""
    series = {
        label: ([str(row["Stage"]) for row in own], [row[column] for row in own])
        for label, own in rows.items()
    }
    return Plot(name, "Layer, from shallow to deep", f"{column} CPE", series)


def compare_entropies(described: Mapping[tuple[str, str], Described]) -> Results:
    """By (model, ranking), with the models from shallow to deep."""
    by_layer, stages = [], {}
    overall: list[dict[str, Any]] = []
    by_ranking: dict[str, tuple[list[Any], list[float]]] = {}
    for (model, ranking), own in described.items():
        source, rows = {"Model": model, "Ranking": ranking}, own.layer_rows()
        by_layer += [source | row for row in rows]
        overall.append(source | own.overall())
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
