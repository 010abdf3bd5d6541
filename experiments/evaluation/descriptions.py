"""Measures how well a channel's words predict its activation, beside two baselines."""

from collections.abc import Sequence

import numpy as np

from bridge.progress import spread
from coe_jax.arrays import z_scores
from coe_jax.rivals import soft_wpmi

from ..language.local.scoring import WordScorer
from ..pipelines.chain.clustering import Channel
from ..pipelines.chain.index import AtlasIndex
from ..pipelines.chain.survey import Survey
from .results import Plot, Results, ResultTable
from .simulation import simulation_scores, word_scores

_DISSECTED_PROBES = 2000
_LINEAR_WORDS = 5


class Baselines:
    """Two other ways to describe a channel, over the same words and measurements."""

    def __init__(self, index: AtlasIndex, survey: Survey, scorer: WordScorer):
        probes = [image.probe for image in spread(index.images, _DISSECTED_PROBES)]
        self._words = list(scorer.columns)
        self._scores = np.asarray(z_scores(scorer.of_photos([probe.image for probe in probes])))
        self._activations = survey.require(probes, "activations")

    def single_labels(self) -> list[str]:
        """Returns one word for each channel, chosen by soft WPMI as in CLIP-Dissect."""
        matches = np.where(
            self._scores.any(axis=0), soft_wpmi(self._activations, self._scores), -np.inf
        )
        return [self._words[best] for best in matches.argmax(axis=1)]

    def sparse_linear(self, number: int) -> dict[str, float]:
        """Fits a channel's activation with five words, and returns their weights, highest first."""
        from sklearn.linear_model import OrthogonalMatchingPursuit

        pursuit = OrthogonalMatchingPursuit(n_nonzero_coefs=_LINEAR_WORDS)
        weights = pursuit.fit(self._scores, self._activations[:, number]).coef_
        order = np.argsort(-weights)
        return {self._words[word]: float(weights[word]) for word in order if weights[word]}


def compare_descriptions(
    channels: Sequence[Channel],
    held_out: Sequence[str],
    *,
    index: AtlasIndex,
    survey: Survey,
    scorer: WordScorer,
) -> Results:
    """Scores how well atoms, single labels and sparse linear fits predict channels' activations.

    `held_out` are the keys of the test photos to score on. Probe photos among them are left out.
    """
    seen = {image.key for image in index.images}
    probes = survey.run([survey.probe(key, -1) for key in held_out if key not in seen])
    if len(probes) < 10:
        raise ValueError("This needs at least 10 readable test images that are not probe images.")
    images, activations = [probe.image for probe in probes], survey.read(probes, "activations")
    ours, names = {}, {}
    for channel in channels:
        if not channel.named:
            continue
        number = survey.numbering.number(channel.layer, channel.channel)
        ours[number] = {meaning.atom: meaning.probability for meaning in channel.meanings}
        names[number] = {meaning.atom: meaning.share for meaning in channel.named}
    atoms = sorted({atom for description in ours.values() for atom in description})
    scores, baselines = word_scores(scorer, images, atoms), Baselines(index, survey, scorer)
    labels = baselines.single_labels()
    methods = {
        "Atoms": ours,
        "Name": names,
        "Single label": {number: {labels[number]: 1.0} for number in ours},
        "Sparse linear": {number: baselines.sparse_linear(number) for number in ours},
    }
    layers = [layer.name for layer in index.layers]
    rows, curves = [], {}
    for name, descriptions in methods.items():
        results = simulation_scores(descriptions, scores, activations, survey.numbering)
        correlation = np.array([result["correlation"] for result in results])
        control = np.array([result["control"] for result in results])
        lines = {
            name: correlation,
            f"{name}: control": control,
            f"{name}: beyond it": correlation - control,
        }
        for label, values in lines.items():
            by_layer = dict(zip(layers, values.tolist(), strict=True))
            rows.append({"Description": label, **by_layer, "Mean": float(values.mean())})
        curves[name] = layers, correlation.tolist()
    note = (
        f"Mean correlation, over channels, of predicted and true activation on {len(probes)} "
        "held-out images. Only named channels count. "
        "A control uses the descriptions of the layer's other channels."
    )
    return Results(
        "Description quality",
        [ResultTable("prediction", "Do the words predict the channel?", rows, note)],
        [Plot("prediction", "Layer", "Correlation", curves)],
    )
