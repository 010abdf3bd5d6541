"""A bank chosen from the built-in vocabulary, for a user who has nothing but photos."""

from collections.abc import Sequence

import numpy as np

import coe_jax
from bridge.progress import spread

from ...inputs.classes import class_key
from ...inputs.folders import Photo, paths_of
from ...language.local.vocabulary import encoded_words, measured_words
from ...workdir.extraction import Extractor
from ...workdir.models import LazyEncoder

MIN_SIZE = 100
_SAMPLE = 2000


def candidate_words(classes: Sequence[str]) -> list[str]:
    """A class's own name would explain nothing about it."""
    taken = set(map(class_key, classes))
    words = encoded_words() + [word for word in measured_words() if word.direction == "colour"]
    return [word.text for word in words if word.text not in taken]


def vocabulary_bank(
    photos: Sequence[Photo],
    classes: Sequence[str],
    size: int,
    *,
    extractor: Extractor,
    encoder: LazyEncoder,
) -> list[str]:
    """The `size` words that match their best twentieth of the photos most closely."""
    keys = extractor.identify(paths_of(spread(photos, _SAMPLE)))
    store = extractor.embeddings(encoder, keys)
    if not (keys := [key for key in keys if key in store]):
        raise ValueError("None of the images can be read.")
    words = candidate_words(classes)
    texts = extractor.texts(encoder, words)
    cosines = np.sort(coe_jax.cosine_similarity(store.read(keys, "rows"), texts), axis=0)
    best = cosines[-max(1, len(keys) // 20) :].mean(axis=0)
    return sorted(words[index] for index in np.argsort(-best)[:size])
