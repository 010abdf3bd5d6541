"""One image's circuit, where each node acts, and what removing it does. No words yet."""

from typing import Any, NamedTuple

import numpy as np

from bridge.cache.store import digest
from bridge.chain.facts import Ablation
from bridge.chain.survey import Survey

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


def _random_like(survey: Survey, chosen: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """As many other channels from each layer."""
    drawn = np.zeros_like(chosen)
    for index in range(len(survey.numbering.layers)):
        span = survey.numbering.span(index)
        others = random.permutation(np.flatnonzero(~chosen[span]))
        drawn[span.start + others[: chosen[span].sum()]] = True
    return drawn


def _trace(survey: Survey, image: str) -> dict[str, Any]:
    tracer, numbering = survey.tracer, survey.numbering
    import torch

    from bridge.relevance.tracer import patch_maps, shrink

    batch = survey.preprocessed(image)
    # The prediction comes from the untouched model, on the image as that model expects it.
    logits = survey.views.classifier.loaded.logits(batch)[0]
    prediction = int(logits.argmax())
    with tracer.trace(batch, [prediction]) as trace:
        weights = survey.nodes(trace.scores().cpu().numpy())[0]
        numbers = sorted(
            np.flatnonzero(weights).tolist(), key=lambda n: (numbering.locate(n)[0], -weights[n])
        )
        places = [numbering.locate(number) for number in numbers]
        heatmaps = [
            shrink(trace.heatmaps(i, [c]), HEATMAP_SIZE)[0].cpu().numpy() for i, c in places
        ]
        regions = [patch_maps(trace.maps(i)[:, c])[0] for i, c in places]
    random = np.random.RandomState(int(image[:8], 16))
    trials = [
        weights > 0,
        *(_random_like(survey, weights > 0, random) for _ in range(RANDOM_TRIALS)),
    ]
    remaining = tracer.logits_without(batch, torch.from_numpy(np.array(trials)))[:, prediction]
    drop, *others = (logits[prediction] - remaining).tolist()
    return {
        "prediction": prediction,
        "logit": float(logits[prediction]),
        "numbers": numbers,
        "weights": weights[numbers].tolist(),
        "ablation": Ablation(drop, float(np.mean(others)), max(others), RANDOM_TRIALS),
        "heatmaps": np.array(heatmaps, np.float16),
        "regions": np.array(regions, np.uint8),
    }


def find_circuit(survey: Survey, image: str) -> Circuit:
    """The circuit behind the model's own prediction, from the cache if it is there."""
    cache = survey.views.extractor.cache
    records, arrays = (
        cache.records("circuits", *survey.settings),
        cache.arrays("nodes", *survey.settings),
    )

    def keys(numbers: list[int]) -> list[str]:
        return [digest(image, number) for number in numbers]

    stored = records.get(image)
    if stored is None or arrays.missing(keys(stored["numbers"])):
        stored = _trace(survey, image)
        maps = {name: stored.pop(name) for name in ("heatmaps", "regions")}
        if stored["numbers"]:
            arrays.add(keys(stored["numbers"]), maps)
        records.put(image, stored)
    rows = keys(stored["numbers"])
    return Circuit(
        **{**stored, "ablation": Ablation(*stored["ablation"])},
        heatmaps=arrays.read(rows, "heatmaps"),
        regions=arrays.read(rows, "regions"),
    )
