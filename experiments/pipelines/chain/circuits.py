"""One image's circuit, how its nodes feed each other, and what removing it does. No words yet."""

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...language.facts import Ablation, Edge, Strength
from ...workdir.cache import Cache
from ...workdir.hashing import digest
from ...workdir.models import LazyClassifier
from .leads import Decision, decisive_fall, share_of
from .survey import Probe, Survey

if TYPE_CHECKING:
    from bridge.relevance.tracer import Trace

# Part of the cache key: raise it when the same photo would get another circuit.
_VERSION = 2
RULES = ("grown", "paper")
HEATMAP_SIZE = 56
RANDOM_TRIALS = 8
_SIZES = (4, 8, 16, 32, 64, 128)  # channels a layer, up to which a circuit is grown
_LARGEST_SHARE = 0.25  # of a layer
_UNUSUAL = 1.5  # times a channel's mean relevance
_NODES = 3  # a layer
_LEAST_WEIGHT, _LEAST_EXCESS = 0.3, 0.4  # of a node, beside its layer's best


class Circuit(NamedTuple):
    decision: Decision
    numbers: list[int]  # of the nodes' channels, from shallow to deep and by weight
    weights: list[float]
    shares: list[float]  # of their layer's positive score
    edges: list[Edge]
    ablation: Ablation
    strength: Strength
    heatmaps: np.ndarray  # (nodes, size, size), signed, each with a largest magnitude of 1
    regions: np.ndarray  # (nodes, MAP_SIZE, MAP_SIZE), masks like those of the atlas's patches


class _Remover:
    """Sets channels to zero in one photo. A circuit is a mask over all channels."""

    def __init__(
        self, survey: Survey, batch: Any, logits: np.ndarray, decision: Decision, seed: int
    ):
        self._survey, self._batch, self._logits, self._decision = survey, batch, logits, decision
        self._lead, self._seed = float(decision.lead(logits)), seed

    def _logits_without(self, circuits: list[np.ndarray]) -> np.ndarray:
        import torch

        removed = torch.from_numpy(np.array(circuits))
        return self._survey.tracer.logits_without(self._batch, removed).cpu().numpy()

    def _random_like(self, circuit: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        """As many other channels from each layer."""
        drawn = np.zeros_like(circuit)
        for span in self._survey.numbering.spans:
            others = random.permutation(np.flatnonzero(~circuit[span]))
            drawn[span.start + others[: circuit[span].sum()]] = True
        return drawn

    def test(self, circuit: np.ndarray) -> tuple[Ablation, Strength]:
        random = np.random.RandomState(self._seed)
        draws = [self._random_like(circuit, random) for _ in range(RANDOM_TRIALS)]
        remaining = self._logits_without([circuit, *draws])
        drop, *drops = (self._logits - remaining)[:, self._decision.prediction].tolist()
        fall, *falls = (self._lead - self._decision.lead(remaining)).tolist()
        usual = float(np.mean(falls))
        beyond_chance = fall > max(falls) and usual < self._lead / 2
        matters = beyond_chance and fall - max(usual, 0) >= decisive_fall(self._lead)
        shares = share_of(fall, self._lead), share_of(usual, self._lead)
        return (
            Ablation(drop, float(np.mean(drops)), max(drops), RANDOM_TRIALS),
            Strength(int(circuit.sum()), *shares, matters),
        )

    def is_enough(self, circuit: np.ndarray) -> bool:
        """Before any control."""
        remaining = self._decision.lead(self._logits_without([circuit]))
        return bool(self._lead - remaining[0] >= decisive_fall(self._lead))


def _leading(survey: Survey, scores: np.ndarray, count: int) -> np.ndarray:
    """Marks up to `count` channels of each layer."""
    marked = np.zeros(len(scores), bool)
    for span in survey.numbering.spans:
        most = min(count, int(_LARGEST_SHARE * len(scores[span])))
        marked[span.start + np.argsort(-scores[span], kind="stable")[:most]] = True
    return marked & (scores > 0)


def _peculiar(survey: Survey, scores: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Marks each layer's relevant channels that exceed their usual relevance most.

    An early layer's leaders are much the same for every photo, and say little about this one.
    """
    marked = np.zeros(len(scores), bool)
    for span in survey.numbering.spans:
        own = scores[span]
        relevant = (own > 0) & (own >= _LEAST_WEIGHT * own.max())
        excess = np.where(relevant & (own >= _UNUSUAL * usual[span]), own - usual[span], 0)
        best = np.argsort(-excess, kind="stable")[:_NODES]
        marked[span.start + best[excess[best] > _LEAST_EXCESS * excess.max()]] = True
    return marked


def _grown(
    survey: Survey, scores: np.ndarray, remover: _Remover, start: np.ndarray
) -> tuple[Ablation, Strength]:
    """The tests of the smallest circuit that matters; those of `start` if none does."""
    for size in (0, *_SIZES):
        circuit = start | _leading(survey, scores, size)
        if remover.is_enough(circuit) and (tested := remover.test(circuit))[1].matters:
            return tested
    return remover.test(start)


def _edges(trace: "Trace", places: list[tuple[int, int]]) -> list[Edge]:
    """`places` holds each node's layer and channel."""
    edges = []
    for target, (layer, channel) in enumerate(places):
        if layer > 0:
            inflows = trace.inflows(layer, [channel])[0].tolist()
            for source, (before, own) in enumerate(places):
                if before == layer - 1:
                    edges.append(Edge(source, target, inflows[own]))
    return edges


class CircuitFinder:
    """Everything comes from the cache if it is there."""

    def __init__(
        self, cache: Cache, classifier: LazyClassifier, survey: Survey, reference: Sequence[Probe]
    ):
        self._classifier, self._survey, self._reference = classifier, survey, reference
        settings = *survey.key, _VERSION, digest(reference)
        self._records = cache.records("circuits", *settings)
        self._maps = cache.arrays("nodes", *settings)

    @functools.cached_property
    def _usual(self) -> np.ndarray:
        return self._survey.require(self._reference, "scores").mean(axis=0)

    def _trace(self, probe: Probe, rule: str) -> Circuit:
        survey, numbering = self._survey, self._survey.numbering
        tracer, batch = survey.tracer, survey.preprocessed(probe.image)
        from .masks import patch_maps, shrink

        # The prediction comes from the untouched model, on the image as that model expects it.
        logits = self._classifier.loaded.logits(batch)[0].cpu().numpy()
        prediction = int(logits.argmax())
        decision = Decision(prediction, None if probe.label in (-1, prediction) else probe.label)
        against = None if rule == "paper" else decision.rival
        with tracer.trace(batch, [prediction], against) as trace:
            scores = trace.scores().cpu().numpy()[0]
        remover = _Remover(survey, batch, logits, decision, seed=int(probe.image[:8], 16))
        if rule == "grown" and survey.by_class:
            nodes = _peculiar(survey, scores, self._usual)
            if not nodes.any():  # the photo is like every probe photo
                nodes = survey.nodes(scores[None])[0] > 0
            tests = _grown(survey, scores, remover, nodes)
        else:
            nodes = survey.nodes(scores[None])[0] > 0
            tests = remover.test(nodes)
        numbers = np.flatnonzero(nodes).tolist()
        numbers.sort(key=lambda number: (numbering.locate(number)[0], -scores[number]))
        places = [numbering.locate(number) for number in numbers]
        heatmaps, regions, weights, shares = [], [], [], []
        with tracer.trace(batch, [prediction], against) as trace:
            edges = _edges(trace, places) if survey.by_class else []
            for layer, channel in places:
                heatmap = shrink(trace.heatmaps(layer, [channel]), HEATMAP_SIZE)[0]
                heatmaps.append(heatmap.cpu().numpy())
                regions.append(patch_maps(trace.maps(layer)[:, channel])[0])
                own = scores[numbering.span(layer)]
                weights.append(float(own[channel] / own.max()))
                shares.append(float(own[channel] / own.clip(min=0).sum()))
        maps = np.array(heatmaps, np.float16), np.array(regions, np.uint8)
        return Circuit(decision, numbers, weights, shares, edges, *tests, *maps)

    def find(self, probe: Probe, rule: str = "grown") -> Circuit:
        """The circuit behind the model's own prediction. The probe's label is the true one."""
        key = digest(probe.key, rule)

        def rows(numbers: list[int]) -> list[str]:
            return [digest(key, number) for number in numbers]

        stored = self._records.get(key)
        if stored is None or self._maps.missing(rows(stored["numbers"])):
            stored = self._trace(probe, rule)._asdict()
            maps = {name: stored.pop(name) for name in ("heatmaps", "regions")}
            if stored["numbers"]:
                self._maps.add(rows(stored["numbers"]), maps)
            self._records.put(key, stored)
        return Circuit(
            Decision(*stored["decision"]),
            stored["numbers"],
            stored["weights"],
            stored["shares"],
            list(itertools.starmap(Edge, stored["edges"])),
            Ablation(*stored["ablation"]),
            Strength(*stored["strength"]),
            self._maps.read(rows(stored["numbers"]), "heatmaps"),
            self._maps.read(rows(stored["numbers"]), "regions"),
        )

    def concept_shares(self, image: str, directions: np.ndarray) -> np.ndarray:
        """(concepts, the last layer's channels): shares of each concept's positive relevance."""

        def compute() -> list[list[float]]:
            tracer, batch = self._survey.tracer, self._survey.preprocessed(image)
            import torch

            with tracer.trace(batch, [-1]) as trace:
                rows = torch.cat([trace.projected_totals(-1, torch.tensor(d)) for d in directions])
            return (rows / rows.clamp(min=0).sum(dim=1, keepdim=True).clamp(min=1e-30)).tolist()

        return np.array(self._records.fetch(digest("concepts", image, directions), compute))
