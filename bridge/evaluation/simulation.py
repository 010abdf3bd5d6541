"""Description quality with no judge: do a channel's words predict its activation on new images?"""

from collections.abc import Mapping, Sequence

import numpy as np

from bridge.chain.channels import Numbering
from bridge.language.regions import RegionScorer, whole


def standardized(columns: np.ndarray) -> np.ndarray:
    centred = columns - columns.mean(axis=0)
    spread = centred.std(axis=0)
    return np.where(spread > 1e-6 * np.abs(columns).max(axis=0), centred, 0) / (spread + 1e-30)


def word_scores(
    scorer: RegionScorer, images: Sequence[str], measured: bool, extra: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Each word on each whole image: by the encoder or, with `measured`, from pixels if it can."""
    regions, words = [whole(image) for image in images], [word.text for word in scorer.words]
    texts = list(dict.fromkeys([*words, *extra]))
    scores = dict(zip(texts, scorer.cosines(scorer.embed(regions), texts).T, strict=True))
    return scores | dict(zip(words, scorer.raw(regions).T, strict=True)) if measured else scores


def simulation_scores(
    descriptions: Mapping[int, Mapping[str, float]],
    words: Mapping[str, np.ndarray],
    activations: np.ndarray,
    numbering: Numbering,
) -> list[dict[str, float]]:
    """Per layer, the mean correlation between predicted and true activation.

    A description maps atoms to weights, and predicts the weighted sum of its atoms' z-scores.
    The control gives each channel the descriptions of the layer's other channels instead.
    """
    z = dict(zip(words, standardized(np.array(list(words.values())).T).T, strict=True))
    results = []
    for index in range(len(numbering.layers)):
        numbers = [n for n in descriptions if numbering.locate(n)[0] == index and descriptions[n]]
        if not numbers:
            raise ValueError(f"No channel of {numbering.layers[index].name} has a description.")
        predicted = np.array(
            [sum(weight * z[atom] for atom, weight in descriptions[n].items()) for n in numbers]
        ).T
        pairs = standardized(predicted).T @ standardized(activations[:, numbers]) / len(predicted)
        own = np.diag(pairs)
        results.append(
            {
                "correlation": float(own.mean()),
                "control": float((pairs.sum() - own.sum()) / max(pairs.size - len(own), 1)),
            }
        )
    return results
