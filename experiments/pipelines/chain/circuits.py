"""One image's circuit, where each node acts, and what removing it does. No words yet."""

from typing import Any, NamedTuple

import numpy as np

from bridge.hashing import digest

from ...language.facts import Ablation
from ...workdir.cache import Cache
from ...workdir.models import LazyClassifier
from .survey import Survey

HEATMAP_SIZE = 56
RANDOM_TRIALS = 8


class Circuit(NamedTuple):
    prediction: int
    logit: float
    numbers: list[int]  # of the nodes' channels, from shallow to deep and by weight
    weights: list[float]
    ablation: Ablation
    heatmaps: np.ndarray  # (nodes, size, size), signed, each with a largest magnitude of 1
    regions: np.ndarray  # (nodes, MAP_SIZE, MAP_SIZE), masks like those of the atlas's patches
    measure: str  # what the nodes were chosen by: "relevance" or "activation"


def _random_like(survey: Survey, chosen: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """As many other channels from each layer."""
    drawn = np.zeros_like(chosen)
    for index in range(len(survey.numbering.layers)):
        span = survey.numbering.span(index)
        others = random.permutation(np.flatnonzero(~chosen[span]))
        drawn[span.start + others[: chosen[span].sum()]] = True
    return drawn


def _ablation(survey: Survey, batch: Any, chosen: np.ndarray, seed: int, logits: Any) -> Ablation:
    import torch

    random = np.random.RandomState(seed)
    trials = [chosen] + [_random_like(survey, chosen, random) for _ in range(RANDOM_TRIALS)]
    remaining = survey.tracer.logits_without(batch, torch.from_numpy(np.array(trials)))
    drop, *others = (logits - remaining)[:, logits.argmax()].tolist()
    return Ablation(drop, float(np.mean(others)), max(others), RANDOM_TRIALS)


def _trace(classifier: LazyClassifier, survey: Survey, image: str) -> Circuit:
    tracer, numbering = survey.tracer, survey.numbering
    from bridge.relevance.tracer import patch_maps, shrink

    batch = survey.preprocessed(image)
    # The prediction comes from the untouched model, on the image as that model expects it.
    logits = classifier.loaded.logits(batch)[0]
    prediction = int(logits.argmax())
    heatmaps, regions = [], []
    with tracer.trace(batch, [prediction]) as trace:
        weights = survey.nodes(trace.scores().cpu().numpy())[0]
        numbers = np.flatnonzero(weights).tolist()
        numbers.sort(key=lambda number: (numbering.locate(number)[0], -weights[number]))
        for layer, channel in map(numbering.locate, numbers):
            heatmap = shrink(trace.heatmaps(layer, [channel]), HEATMAP_SIZE)[0]
            heatmaps.append(heatmap.cpu().numpy())
            regions.append(patch_maps(trace.maps(layer)[:, channel])[0])
    return Circuit(
        prediction,
        float(logits[prediction]),
        numbers,
        weights[numbers].tolist(),
        _ablation(survey, batch, weights > 0, int(image[:8], 16), logits),
        np.array(heatmaps, np.float16),
        np.array(regions, np.uint8),
        survey.measure,
    )


def find_circuit(cache: Cache, classifier: LazyClassifier, survey: Survey, image: str) -> Circuit:
    """The circuit behind the model's own prediction, from the cache if it is there."""
    records, arrays = cache.records("circuits", *survey.key), cache.arrays("nodes", *survey.key)

    def keys(numbers: list[int]) -> list[str]:
        return [digest(image, number) for number in numbers]

    stored = records.get(image)
    if stored is None or arrays.missing(keys(stored["numbers"])):
        stored = _trace(classifier, survey, image)._asdict()
        maps = {name: stored.pop(name) for name in ("heatmaps", "regions")}
        if stored["numbers"]:
            arrays.add(keys(stored["numbers"]), maps)
        records.put(image, stored)
    rows = keys(stored["numbers"])
    return Circuit(
        **{**stored, "ablation": Ablation(*stored["ablation"]), "measure": survey.measure},
        heatmaps=arrays.read(rows, "heatmaps"),
        regions=arrays.read(rows, "regions"),
    )
