"""Chooses a bank from the built-in vocabulary, for a user who has nothing but photos."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from bridge.progress import spread
from coe_jax.bottleneck import held_out_rows, ridge_r2

from ...inputs.folders import Photo, paths_of
from ...language.vocabulary.lexicon import Vocabulary, open_vocabulary
from ...workdir.extraction import Extractor
from ...workdir.models import LazyEncoder
from .data import FitData
from .presence import WordPresence, WordSimilarity, general_presence, typical_presence
from .targets import Targets

MIN_SIZE = 100
_PER_CLASS = 10
_SYNONYMS = 0.8  # the cosine above which two words count as one
_READABLE = 0.05  # the held-out R² of a ridge regression at which the features predict a word
_SAMPLE = 2000


def _by_turns(presence: np.ndarray, vocabulary: Vocabulary, size: int) -> list[str]:
    """Picks `size` words, letting the rows of `presence` (classes, words) take turns.

    Every row's most present distinct word comes first, then every row's second, and so on; then the
    other words, by presence. Class names, and synonyms of a picked word, are skipped.
    """
    presence = np.where(vocabulary.names_a_class, 0, presence + 1e-30)
    likeness = WordSimilarity(vocabulary, vocabulary.texts)
    turns = np.full(presence.shape[1], _PER_CLASS)
    for row in presence:
        shortlist = np.where(row >= max(np.sort(row)[-8 * _PER_CLASS], 1e-20), row, 0)
        for turn, word in enumerate(likeness.distinct(shortlist, _PER_CLASS)):
            turns[word] = min(turns[word], turn)
    chosen: list[int] = []
    for word in np.lexsort((-presence.max(axis=0), turns)):
        if len(chosen) == size:
            break
        repeats = any(likeness.cosine(word, other) > _SYNONYMS for other in chosen)
        if not repeats and not vocabulary.names_a_class[word]:
            chosen.append(int(word))
    return [vocabulary.entries[word].text for word in chosen]


def with_words(data: FitData, vocabulary: Vocabulary, words: list[str]) -> FitData:
    """Returns the data with these words of the vocabulary as its concepts."""
    texts = np.asarray(vocabulary.lexicon.embeddings)[vocabulary.positions(words)]
    return dataclasses.replace(data, concepts=words, texts=texts)


def choose_bank(data: FitData, present: WordPresence) -> list[str]:
    """Chooses words that are present in the photos, preferring those the features predict."""
    vocabulary = present.vocabulary
    size = max(MIN_SIZE, 2 * min(data.head[0].shape), len(data.classes))
    presence = np.vstack([present.by_class, general_presence(data, vocabulary)])
    candidates = _by_turns(presence, vocabulary, 2 * size)
    # The held-out photos are left alone, so that they can judge the words that are chosen.
    fitted = data.rows.fitted
    scored = held_out_rows(len(fitted))
    targets = Targets(with_words(data, vocabulary, candidates), power=None)
    (learnt, _), (held, _) = targets.learnt_and_photos(fitted[~scored], fitted[scored])
    r2 = np.asarray(ridge_r2(learnt, held))
    order = np.argsort(~(r2 >= _READABLE), kind="stable")
    return sorted(candidates[index] for index in order[:size])


def bank_without_model(
    photos: Sequence[Photo],
    classes: Sequence[str],
    size: int,
    extractor: Extractor,
    encoder: LazyEncoder,
) -> list[str]:
    """Chooses the words that are most present in each class folder's photos."""
    photos = spread(photos, _SAMPLE)
    keys = extractor.identify(paths_of(photos))
    store = extractor.embeddings(encoder, keys)
    by_folder = defaultdict(list)
    for photo, key in zip(photos, keys, strict=True):
        if key in store:
            by_folder[photo.folder].append(key)
    if not by_folder:
        raise ValueError("None of the images can be read.")
    vocabulary = open_vocabulary(extractor, encoder, classes)
    presence = [
        typical_presence(
            store.read(folder_keys, "rows")[:, None], np.ones((len(folder_keys), 1)), vocabulary
        )
        for folder_keys in by_folder.values()
    ]
    return sorted(_by_turns(np.array(presence), vocabulary, size))
