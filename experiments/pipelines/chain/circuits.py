"""Finds one image's circuit, how its nodes feed each other, and what ablating it does.

No words are chosen here.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bridge.protocols import Trace
from coe_jax.chain import Decision, decisive_fall, leading_channels, share_of, unusual_channels

from ...language.facts import Ablation, Edge, Strength
from ...language.patches import shrunk
from ...workdir.cached import CachedModels
from ...workdir.models import LazyClassifier
from .survey import Probe, Survey

# Part of the cache key: raise it when the same photo would get another circuit.
_VERSION = 4
RULES = ("grown", "paper")
HEATMAP_SIZE = 56
RANDOM_TRIALS = 8
_SIZES = (4, 8, 16, 32, 64, 128)  # channels a layer, up to which a circuit is grown


class Circuit(NamedTuple):
    """The channels behind one decision, with their edges, their maps and their ablation test."""

    decision: Decision
    numbers: list[int]  # of the nodes' channels, from shallow to deep and by weight
    weights: list[float]
    shares: list[float]  # of their layer's positive score
    edges: list[Edge]
    ablation: Ablation
    strength: Strength
    heatmaps: np.ndarray  # (nodes, size, size), signed, each with a largest magnitude of 1


class _Ablator:
    """Ablates channels in one photo, by setting them to zero.

    Its methods take a circuit as a mask over all channels.
    """

    def __init__(self, classifier: LazyClassifier, survey: Survey, probe: Probe):
        self._classifier, self._survey, self._seed = classifier, survey, int(probe.image[:8], 16)
        self.batch = survey.preprocessed(probe.image)
        # The prediction comes from the untouched model, on the image as that model expects it.
        self._logits = classifier.logits(classifier.loaded.features(self.batch)[0])
        prediction = int(self._logits.argmax())
        rival = None if probe.label in (-1, prediction) else probe.label
        self.decision = Decision(prediction, rival)
        self._lead = float(self.decision.lead(self._logits))

    def _logits_without(self, circuits: list[np.ndarray]) -> np.ndarray:
        """Returns a row of logits for each circuit, with that circuit ablated."""
        copies = self.batch.repeat(len(circuits), axis=0)
        features = self._survey.tracer.features_without(copies, np.array(circuits))
        return self._classifier.logits(features)

    def _random_like(self, circuit: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        """Draws a control: from each layer, as many other channels as the circuit has there."""
        drawn = np.zeros_like(circuit)
        for span in self._survey.numbering.spans:
            others = random.permutation(np.flatnonzero(~circuit[span]))
            drawn[span.start + others[: circuit[span].sum()]] = True
        return drawn

    def test(self, circuit: np.ndarray) -> tuple[Ablation, Strength]:
        """Ablates a circuit and random controls, and compares the falls in logit and in lead."""
        random = np.random.RandomState(self._seed)
        draws = [self._random_like(circuit, random) for _ in range(RANDOM_TRIALS)]
        remaining = self._logits_without([circuit, *draws])
        drop, *drops = (self._logits - remaining)[:, self.decision.prediction].tolist()
        fall, *falls = (self._lead - self.decision.lead(remaining)).tolist()
        usual = float(np.mean(falls))
        beyond_chance = fall > max(falls) and usual < self._lead / 2
        matters = beyond_chance and fall - max(usual, 0) >= decisive_fall(self._lead)
        shares = share_of(fall, self._lead), share_of(usual, self._lead)
        return (
            Ablation(drop, float(np.mean(drops)), max(drops), RANDOM_TRIALS),
            Strength(int(circuit.sum()), *shares, matters),
        )

    def is_enough(self, circuit: np.ndarray) -> bool:
        """Says whether ablating a circuit lowers the lead decisively, before any control is run."""
        remaining = self.decision.lead(self._logits_without([circuit]))
        return bool(self._lead - remaining[0] >= decisive_fall(self._lead))


def _grown(
    survey: Survey, scores: np.ndarray, ablator: _Ablator, start: np.ndarray
) -> tuple[Ablation, Strength]:
    """Grows the circuit `start` by each layer's leading channels until its ablation matters.

    Returns the test results of the smallest circuit that matters, or those of `start` if none does.
    """
    for size in (0, *_SIZES):
        leaders = [leading_channels(scores[span], size) for span in survey.numbering.spans]
        circuit = start | np.concatenate(leaders)
        if ablator.is_enough(circuit):
            ablation, strength = ablator.test(circuit)
            if strength.matters:
                return ablation, strength
    return ablator.test(start)


def _edges(trace: Trace, units: list[tuple[int, int]]) -> list[Edge]:
    """Links nodes of adjacent layers, by the earlier one's share of the later one's relevance.

    `units` holds each node's layer and channel.
    """
    edges = []
    for target, (layer, channel) in enumerate(units):
        if layer > 0:
            inflows = trace.inflows(layer, [channel])[0].tolist()
            for source, (source_layer, source_channel) in enumerate(units):
                if source_layer == layer - 1:
                    edges.append(Edge(source, target, inflows[source_channel]))
    return edges


class CircuitFinder:
    """Finds circuits with `find`, and their edges to concepts with `concept_shares`."""

    def __init__(self, models: CachedModels, survey: Survey, reference: Sequence[Probe]):
        self._classifier, self._survey, self._reference = models.classifier, survey, reference
        settings = *survey.key, _VERSION, reference
        self.find = models.cache.memoised(self._trace, "circuits", *settings)
        self.concept_shares = models.cache.memoised(self._concept_shares, "shares", *settings)

    @functools.cached_property
    def _mean_scores(self) -> np.ndarray:
        """Each channel's mean score over the reference probes; zero if there are none."""
        if not self._reference:
            return np.zeros(len(self._survey.numbering), np.float32)
        return self._survey.require(self._reference, "scores").mean(axis=0)

    def _nodes(self, scores: np.ndarray, is_grown: bool) -> np.ndarray:
        """Marks a circuit's nodes: the unusual channels if it is grown, and else the paper's."""
        if is_grown:
            spans = self._survey.numbering.spans
            unusual = [unusual_channels(scores[span], self._mean_scores[span]) for span in spans]
            if (nodes := np.concatenate(unusual)).any():  # or the photo is like every probe photo
                return nodes
        return self._survey.nodes(scores[None])[0] > 0

    def _trace(self, probe: Probe, rule: str = "grown") -> Circuit:
        """Finds the circuit behind the model's prediction. The probe's label is the true one."""
        survey, numbering = self._survey, self._survey.numbering
        ablator, is_grown = (
            _Ablator(self._classifier, survey, probe),
            rule == "grown" and survey.by_class,
        )
        decision = ablator.decision
        against = None if rule == "paper" else decision.rival
        with survey.tracer.trace(ablator.batch, [decision.prediction], against) as trace:
            scores = trace.scores()[0]
            nodes = self._nodes(scores, is_grown)
            numbers = np.flatnonzero(nodes).tolist()
            numbers.sort(key=lambda number: (numbering.locate(number)[0], -scores[number]))
            units = [numbering.locate(number) for number in numbers]
            edges = _edges(trace, units) if survey.by_class else []
            heatmaps = [trace.heatmaps(layer, [channel])[0] for layer, channel in units]
        tests = _grown(survey, scores, ablator, nodes) if is_grown else ablator.test(nodes)
        weights, shares = [], []
        for layer, channel in units:
            layer_scores = scores[numbering.span(layer)]
            weights.append(float(layer_scores[channel] / layer_scores.max()))
            shares.append(float(layer_scores[channel] / layer_scores.clip(min=0).sum()))
        maps = np.array([shrunk(heatmap, HEATMAP_SIZE) for heatmap in heatmaps], np.float16)
        return Circuit(decision, numbers, weights, shares, edges, *tests, maps)

    def _concept_shares(self, image: str, directions: np.ndarray) -> np.ndarray:
        """Gives each last-layer channel's share of each concept's positive relevance.

        Returns:
            (concepts, channels).
        """
        tracer, batch = self._survey.tracer, self._survey.preprocessed(image)
        with tracer.trace(batch, [-1]) as trace:
            rows = np.concatenate([trace.projected_totals(-1, d) for d in directions])
        return rows / rows.clip(min=0).sum(axis=1, keepdims=True).clip(min=1e-30)
