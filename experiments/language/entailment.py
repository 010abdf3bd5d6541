"""Finds which atoms mean the same."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..workdir.cache import Cache
from .text_models import EntailmentModel, SentenceEncoder

ENTAILMENT_MODEL = "cross-encoder/nli-deberta-v3-small"
SHORTLIST_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# Only atoms at least this similar as sentences are worth asking the entailment model about.
_SHORTLIST_SIMILARITY = 0.6

Pair = tuple[str, str]


class Entailment(NamedTuple):
    """A test for synonyms, made of two models.

    `embed` maps texts to unit vectors, and `entails` maps pairs to booleans.
    """

    embed: Callable[[Sequence[str]], np.ndarray]
    entails: Callable[[Sequence[Pair]], np.ndarray]

    def synonyms(self, groups: Sequence[Sequence[str]]) -> set[Pair]:
        """Returns the pairs within a group that entail each other, each in both orders."""
        texts = sorted({text for group in groups if len(group) > 1 for text in group})
        if not texts:
            return set()
        vectors = dict(zip(texts, self.embed(texts), strict=True))
        together = {pair for group in groups for pair in itertools.combinations(sorted(group), 2)}
        similar = sorted(
            (a, b) for a, b in together if vectors[a] @ vectors[b] >= _SHORTLIST_SIMILARITY
        )
        forwards = self._holding(similar)
        both = self._holding([(b, a) for a, b in forwards])
        return {*both, *((b, a) for a, b in both)}

    def _holding(self, pairs: Sequence[Pair]) -> list[Pair]:
        """Returns the pairs whose first text entails their second."""
        return list(itertools.compress(pairs, self.entails(pairs)))


def pretrained_entailment(cache: Cache) -> Entailment:
    """Builds the test for synonyms from the default pretrained models."""
    shortlist = SentenceEncoder(cache, SHORTLIST_MODEL)
    return Entailment(shortlist, EntailmentModel(cache, ENTAILMENT_MODEL))
