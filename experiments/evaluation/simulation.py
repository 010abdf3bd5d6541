"""Scores descriptions by how well their words predict a channel's activation on new images."""

from collections.abc import Mapping, Sequence

import numpy as np

from coe_jax.chain import simulate

from ..language.local.scoring import WordScorer
from ..workdir.numbering import Numbering


def word_scores(
    scorer: WordScorer, images: Sequence[str], extra: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Scores each of the scorer's words, and each `extra` text, on each whole image.

    A word is measured from the pixels where that is possible, and otherwise by the encoder.
    """
    scores = dict(zip(scorer.columns, scorer.of_photos(images).T, strict=True))
    if others := [text for text in extra if text not in scores]:
        scores.update(zip(others, scorer.of_texts(images, others).T, strict=True))
    return scores


def simulation_scores(
    descriptions: Mapping[int, Mapping[str, float]],
    words: Mapping[str, np.ndarray],
    activations: np.ndarray,
    numbering: Numbering,
) -> list[dict[str, float]]:
    """Returns, for each layer, `simulate`'s scores of how well descriptions predict activations.

    `descriptions` are keyed by channel number, and each maps the channel's atoms to weights.
    """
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
