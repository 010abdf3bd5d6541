"""Experiments on an atlas: CPE across layers, rankings and models, and description quality."""

from collections.abc import Mapping, Sequence

import numpy as np

from bridge.chain.atlas import CPE_VERSIONS, mean_entropies
from bridge.chain.descriptions import Descriptions
from bridge.evaluation.results import Plot, Results, Table
from bridge.evaluation.simulation import simulation_scores, standardized, word_scores
from bridge.inputs.folders import Photo
from bridge.language.regions import RegionScorer
from bridge.progress import spread
from coe_jax.rivals.scores import soft_wpmi

_HEADINGS = dict(zip(CPE_VERSIONS, ("Padded", "Clustered", "Naive"), strict=True))
_DISSECTED_PROBES = 2000


def described_sample(atlas: Descriptions, per_layer: int | None) -> list[int]:
    """Describes evenly spaced channels of each layer, and returns those that have atoms."""
    numbering = atlas.survey.numbering
    spans = map(numbering.span, range(len(numbering.layers)))
    numbers = [n for span in spans for n in spread(range(span.start, span.stop), per_layer)]
    atlas.describe(numbers)
    return [n for n in numbers if n in atlas.channels and atlas.channels[n].meanings]


def compare_entropies(
    atlases: Mapping[tuple[str, str], Descriptions], per_layer: int | None
) -> Results:
    """Figures S2 to S5, for atlases by (model, ranking)."""
    by_layer, overall, curves = [], [], {}
    for (model, ranking), atlas in atlases.items():
        channels = [atlas.channels[number] for number in described_sample(atlas, per_layer)]
        layers, whole = mean_entropies(channels, atlas.index.layers)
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
        [Table("models", "By model and ranking", overall), Table("layers", "By layer", by_layer)],
        [Plot("layers", "Layer, from shallow to deep", "Padded CPE", curves)],
    )


def single_labels(atlas: Descriptions, scorer: RegionScorer, measured: bool = False) -> list[str]:
    """CLIP-Dissect: one word per channel. With `measured`, it also gets our pixel measurements."""
    probes = [image.probe for image in spread(atlas.index.images, _DISSECTED_PROBES)]
    words = word_scores(scorer, [probe.image for probe in probes], measured)
    scores = standardized(np.array(list(words.values())).T)
    matches = np.asarray(soft_wpmi(atlas.survey.read(probes, "activations"), scores))
    names = list(words)
    return [names[best] for best in np.where(scores.any(axis=0), matches, -np.inf).argmax(axis=1)]


def compare_descriptions(
    atlas: Descriptions, scorer: RegionScorer, held_out: Sequence[Photo], per_layer: int | None
) -> Results:
    survey, numbers = atlas.survey, described_sample(atlas, per_layer)
    seen = {image.key for image in atlas.index.images}
    keys = [key for key in survey.views.extractor.identify(held_out) if key not in seen]
    probes = survey.run([survey.probe(key, -1) for key in keys])
    if len(probes) < 10:
        raise ValueError("This needs at least 10 readable test images that are not probe images.")
    images, activations = [probe.image for probe in probes], survey.read(probes, "activations")
    ours = {n: {m.atom: m.probability for m in atlas.channels[n].meanings} for n in numbers}
    atoms = sorted({atom for description in ours.values() for atom in description})
    words = {measured: word_scores(scorer, images, measured, atoms) for measured in (False, True)}
    labels = {measured: single_labels(atlas, scorer, measured) for measured in (False, True)}
    methods = {
        "Atoms": (ours, words[True]),
        "Single label": ({n: {labels[False][n]: 1.0} for n in numbers}, words[False]),
        "Single label, with measured words": (
            {n: {labels[True][n]: 1.0} for n in numbers},
            words[True],
        ),
    }
    layers = [layer.name for layer in atlas.index.layers]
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
        [Table("prediction", "Do the words predict the channel?", rows, note)],
        [Plot("prediction", "Layer", "Correlation", curves)],
    )
