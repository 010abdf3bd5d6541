"""Scoring descriptions by how well their words predict a channel's activation on new images."""

from collections.abc import Mapping, Sequence

import numpy as np

from bridge.relevance.channels import Numbering
from coe_jax.chain.simulation import simulate

from ..language.local.scoring import RegionScorer
from ..language.patches import whole


def word_scores(
    scorer: RegionScorer, images: Sequence[str], measured: bool, extra: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Each word on each whole image: by the encoder or, with `measured`, from pixels if it can."""
    regions, words = [whole(image) for image in images], [word.text for word in scorer.words]
    texts = list(dict.fromkeys([*words, *extra]))
    scores = dict(zip(texts, scorer.cosines(scorer.regions.embed(regions), texts).T, strict=True))
    if measured:
        scores.update(zip(words, scorer.raw(regions).T, strict=True))
    return scores


def simulation_scores(
    descriptions: Mapping[int, Mapping[str, float]],
    words: Mapping[str, np.ndarray],
    activations: np.ndarray,
    numbering: Numbering,
) -> list[dict[str, float]]:
    """Per layer, `simulate`'s scores. A channel's description maps its atoms to weights."""
    columns = {word: column for column, word in enumerate(words)}
    scores = np.array(list(words.values())).T
    results = []
    for index, layer in enumerate(numbering.layers):
        numbers = [n for n in descriptions if numbering.locate(n)[0] == index and descriptions[n]]
        if not numbers:
            raise ValueError(f"No channel of {layer.name} has a description.")
        weights = np.zeros((len(numbers), len(columns)), np.float32)
        for row, number in enumerate(numbers):
            for atom, weight in descriptions[number].items():
                weights[row, columns[atom]] = weight
        result = simulate(weights, scores, activations[:, numbers])
        results.append({name: float(value) for name, value in result._asdict().items()})
    return results
