"""Measures how present each word is in the regions of photos that count towards each class."""

import math
from typing import NamedTuple

import jax
import numpy as np

from bridge.progress import progress, spread
from coe_jax.arrays import unit_rows
from coe_jax.bottleneck import weighted_presence, word_presence

from ...language.atoms import stems
from ...language.vocabulary.lexicon import Vocabulary
from .data import FitData

_PHOTOS_PER_CLASS = 40
_FEWEST_PHOTOS = 2
_BATCH = 16
# Words whose centred embeddings have a higher cosine than this say much the same of one class.
_ALIKE = 0.6
_ECHO = 0.35  # a phrase with less than this share of a like phrase's presence only echoes it


class PresenceThresholds(NamedTuple):
    """The least presence at which a word counts as seen."""

    in_class: float
    in_photo: float  # in its best region


# A built-in word is picked as the best of thousands, so it has to win clearly. A user's word
# competes with its own finer paraphrases, and only has to be among the plausible ones.
BUILT_IN, OWN = PresenceThresholds(0.009, 0.01), PresenceThresholds(0.0005, 0.001)


def typical_presence(
    regions: np.ndarray, weights: np.ndarray, vocabulary: Vocabulary
) -> np.ndarray:
    """Returns each word's average presence in some photos, whose regions have these weights.

    Square roots are averaged, so that no single photo can dominate a word's result.
    """
    lexicon, total = jax.device_put(vocabulary.lexicon), np.zeros(len(vocabulary.entries))
    for start in range(0, len(regions), _BATCH):
        rows = np.arange(start, start + _BATCH)
        padded = rows % len(regions)  # so that it compiles once
        shares = np.asarray(weighted_presence(regions[padded], weights[padded], lexicon))
        total += np.sqrt(shares[rows < len(regions)]).sum(axis=0)
    return (total / len(regions)) ** 2


def class_presence(data: FitData, vocabulary: Vocabulary) -> np.ndarray:
    """Returns each word's presence in each class, as (classes, words).

    It is measured on training photos that the model predicts as the class, with each region
    weighted by what it adds to that class. A class with too few such photos gets zeros. The
    classes are those of all the data's `contests`.
    """
    return np.concatenate([_contest_presence(contest, vocabulary) for contest in data.contests()])


def _contest_presence(data: FitData, vocabulary: Vocabulary) -> np.ndarray:
    """Computes `class_presence` for one set of rival classes."""
    everything = np.arange(len(data.train))
    (chunks,) = data.chunks(everything)
    features = (data.train.features(rows) for rows in chunks)
    predicted = np.concatenate([data.deviations(batch).argmax(axis=1) for batch in features])
    presence = np.zeros((len(data.classes), len(vocabulary.entries)), np.float32)
    with progress("Words", len(presence)) as bar:
        for index in range(len(presence)):
            rows = np.array(spread(everything[predicted == index].tolist(), _PHOTOS_PER_CLASS))
            if len(rows) >= _FEWEST_PHOTOS:
                weights = data.evidence(data.train, rows, predicted[rows])
                presence[index] = typical_presence(data.train.regions(rows), weights, vocabulary)
            bar.update()
    return presence


def general_presence(data: FitData, vocabulary: Vocabulary) -> np.ndarray:
    """Returns each word's presence in a sample of the training photos.

    All regions count equally, whether or not the model uses them.
    """
    rows = np.array(spread(range(len(data.train)), 4 * _PHOTOS_PER_CLASS))
    weights = np.ones((len(rows), math.prod(data.grid or ())), np.float32)
    return typical_presence(data.train.regions(rows), weights, vocabulary)


def peak_presence(regions: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    """Returns each word's highest presence in any region of one photo."""
    return np.asarray(word_presence(regions.astype(np.float32), vocabulary.lexicon)).max(axis=0)


class WordSimilarity:
    """Tells which of some built-in words repeat or contradict each other."""

    def __init__(self, vocabulary: Vocabulary, texts: list[str]):
        embeddings = unit_rows(vocabulary.lexicon.embeddings)
        centred = embeddings[np.array(vocabulary.positions(texts))] - embeddings.mean(axis=0)
        self._directions = np.asarray(unit_rows(centred))
        self._stems = [stems(text) for text in texts]

    def cosine(self, first: int, second: int) -> float:
        """Returns the cosine of two words' embeddings, less the vocabulary's mean embedding."""
        return float(self._directions[first] @ self._directions[second])

    def _clash(self, first: int, second: int) -> bool:
        """Says whether two words repeat or contradict each other.

        They do if they end alike ("white muzzle" and "grey muzzle"), if one contains the other
        ("spotted" and "spotted breast"), or if their embeddings are close.
        """
        ours, theirs = self._stems[first], self._stems[second]
        within = set(ours) <= set(theirs) or set(theirs) <= set(ours)
        return ours[-1] == theirs[-1] or within or self.cosine(first, second) > _ALIKE

    def echoes(self, presence: np.ndarray) -> np.ndarray:
        """Marks the phrases that begin with the same word as a far more present phrase.

        Encoders bind adjectives to nouns loosely: beside a clear "yellow head", they also see a
        faint "yellow beak".
        """
        openings = np.array([stem[0] for stem in self._stems])
        strongest = np.array([presence[openings == opening].max() for opening in openings])
        return presence < _ECHO * strongest

    def distinct(self, strengths: np.ndarray, most: int) -> list[int]:
        """Picks the strongest words above zero, skipping any that clashes with an earlier pick."""
        kept: list[int] = []
        for word in np.argsort(-strengths, kind="stable")[: np.count_nonzero(strengths > 0)]:
            if len(kept) < most and not any(self._clash(word, other) for other in kept):
                kept.append(int(word))
        return kept


class WordPresence(NamedTuple):
    """The presence of a vocabulary's words in each class's photos."""

    vocabulary: Vocabulary
    built_in: bool  # whether the bank was chosen from the vocabulary
    by_class: np.ndarray  # `class_presence`

    @property
    def thresholds(self) -> PresenceThresholds:
        """The thresholds that suit the bank: those for built-in words, or for the user's own."""
        return BUILT_IN if self.built_in else OWN
