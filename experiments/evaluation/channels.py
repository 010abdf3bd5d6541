"""Experiments on an atlas: CPE across layers, rankings and models, and description quality."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from bridge.progress import spread
from coe_jax.arrays import z_scores
from coe_jax.rivals.scores import soft_wpmi

from ..language.local.scoring import RegionScorer
from ..pipelines.chain.atlas import CPE_VERSIONS, Atlas, mean_entropies
from ..pipelines.chain.clustering import Channel
from ..pipelines.chain.index import AtlasIndex
from ..pipelines.chain.survey import Survey
from .results import Plot, Results, ResultTable
from .simulation import simulation_scores, word_scores

_HEADINGS = dict(zip(CPE_VERSIONS, ("Padded", "Clustered", "Naive"), strict=True))
_DISSECTED_PROBES = 2000


def described_sample(atlas: Atlas, per_layer: int | None) -> list[Channel]:
    """Describes evenly spaced channels of each layer, and returns those that have atoms."""
    units = []
    for layer in atlas.layers:
        units += [(layer.name, channel) for channel in spread(range(layer.channels), per_layer)]
    entries = atlas.entries(units)
    return [entry for entry in entries if isinstance(entry, Channel) and entry.meanings]


def compare_entropies(atlases: Mapping[tuple[str, str], Atlas], per_layer: int | None) -> Results:
    """Figures S2 to S5, for atlases by (model, ranking)."""
    by_layer, overall, curves = [], [], {}
    for (model, ranking), atlas in atlases.items():
        layers, whole = mean_entropies(described_sample(atlas, per_layer), atlas.layers)
        source = {"Model": model, "Ranking": ranking}
        for row in layers:
            counted = {"Layer": row["layer"], "Channels": row["described"]}
            by_layer.append(source | counted | {name: row[key] for key, name in _HEADINGS.items()})
        overall.append(source | {name: whole[key] for key, name in _HEADINGS.items()})
        curves[f"{model}, {ranking}"] = (
            [f"{i}" for i in range(1, len(layers) + 1)],
            [r["cpe"] for r in layers],
        )
    return Results(
        "Concept Polysemanticity Entropy",
        [
            ResultTable("models", "By model and ranking", overall),
            ResultTable("layers", "By layer", by_layer),
        ],
        [Plot("layers", "Layer, from shallow to deep", "Padded CPE", curves)],
    )


def single_labels(
    index: AtlasIndex, survey: Survey, scorer: RegionScorer, measured: bool = False
) -> list[str]:
    """CLIP-Dissect: one word per channel. With `measured`, it also gets our pixel measurements."""
    probes = [image.probe for image in spread(index.images, _DISSECTED_PROBES)]
    words = word_scores(scorer, [probe.image for probe in probes], measured)
    scores = z_scores(jnp.array(list(words.values())).T)
    matches = soft_wpmi(survey.read(probes, "activations"), scores)
    names = list(words)
    return [names[best] for best in np.where(scores.any(axis=0), matches, -np.inf).argmax(axis=1)]


def compare_descriptions(
    channels: Sequence[Channel],
    held_out: Sequence[str],
    *,
    index: AtlasIndex,
    survey: Survey,
    scorer: RegionScorer,
) -> Results:
    """`held_out` are the keys of test photos."""
    seen = {image.key for image in index.images}
    probes = survey.run([survey.probe(key, -1) for key in held_out if key not in seen])
    if len(probes) < 10:
        raise ValueError("This needs at least 10 readable test images that are not probe images.")
    images, activations = [probe.image for probe in probes], survey.read(probes, "activations")
    ours = {}
    for channel in channels:
        number = survey.numbering.number(channel.layer, channel.channel)
        ours[number] = {meaning.atom: meaning.probability for meaning in channel.meanings}
    atoms = sorted({atom for description in ours.values() for atom in description})
    encoded_scores = word_scores(scorer, images, measured=False, extra=atoms)
    measured_scores = word_scores(scorer, images, measured=True, extra=atoms)

    def labelled(measured: bool) -> dict[int, dict[str, float]]:
        labels = single_labels(index, survey, scorer, measured)
        return {number: {labels[number]: 1.0} for number in ours}

    methods = {
        "Atoms": (ours, measured_scores),
        "Single label": (labelled(measured=False), encoded_scores),
        "Single label, with measured words": (labelled(measured=True), measured_scores),
    }
    layers = [layer.name for layer in index.layers]
    rows, curves = [], {}
    for name, (descriptions, scores) in methods.items():
        results = simulation_scores(descriptions, scores, activations, survey.numbering)
        for label, key in ((name, "correlation"), (f"{name}: control", "control")):
            values = [result[key] for result in results]
            rows.append(
                {
                    "Description": label,
                    **dict(zip(layers, values, strict=True)),
                    "Mean": float(np.mean(values)),
                }
            )
        curves[name] = layers, [result["correlation"] for result in results]
    note = (
        f"Mean correlation, over channels, of predicted and true activation on {len(probes)} "
        "held-out images. A control uses the descriptions of the layer's other channels."
    )
    return Results(
        "Description quality",
        [ResultTable("prediction", "Do the words predict the channel?", rows, note)],
        [Plot("prediction", "Layer", "Correlation", curves)],
    )
