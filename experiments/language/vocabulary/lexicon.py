"""Joins the built-in words and a user's own into a lexicon, in which they compete for regions."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coe_jax.arrays import unit_rows
from coe_jax.bottleneck import Lexicon, word_z_scores

from ...workdir.extraction import Extractor
from ...workdir.models import LazyEncoder
from ..atoms import stems
from .embeddings import vocabulary_embeddings
from .words import Entry, entries

ANIMAL_TOPICS = ("animals", "mammals", "birds", "water life", "reptiles", "insects")
# "Amber eyes" needs some animal in the photo, of whatever kind.
_WITHIN = {"animals": ANIMAL_TOPICS[1:]}
# Any photo can show these, whatever else is in it.
_FLOORS = {"general": 0.15, "photo": 0.3, "own": 1.0}
_RARE = 0.2
_LOOKS_ALIKE = 3.6  # standard deviations by which a word is nearer a class's name than others


class Vocabulary(NamedTuple):
    """The words that may name a region, with the arrays by which they are scored."""

    entries: list[Entry]
    lexicon: Lexicon
    names_a_class: np.ndarray  # per word; such a word would explain nothing about the class

    @property
    def texts(self) -> list[str]:
        return [entry.text for entry in self.entries]

    def positions(self, texts: Sequence[str]) -> list[int]:
        """Returns the position of each of these words among the entries."""
        by_text = {text: position for position, text in enumerate(self.texts)}
        return [by_text[text] for text in texts]

    def look_alikes(self, index: int) -> np.ndarray:
        """Marks the objects whose names are close to that of class `index`, but name no class.

        A part of the subject is easily taken for one of these: half a horn passes for a tuba.
        """
        words, name = unit_rows(self.lexicon.embeddings), unit_rows(self.lexicon.subjects)[index]
        usual = words.mean(axis=0)
        (closeness,) = np.asarray(word_z_scores((name - usual)[None], words - usual, words - usual))
        return (closeness >= _LOOKS_ALIKE) & self.lexicon.objects & ~self.names_a_class


def _topics(words: Sequence[Entry]) -> np.ndarray:
    """Returns a (words, topics) matrix, with 1 where a word belongs to a topic."""
    names = sorted({word.topic for word in words} - set(_WITHIN) - set(_FLOORS))
    rows = {
        topic: np.isin(names, _WITHIN.get(topic, topic)) for topic in {word.topic for word in words}
    }
    return np.array([rows[word.topic] for word in words], np.float32)


@functools.cache
def _built_in_stems() -> list[list[str]]:
    """Returns the stems of each built-in word."""
    return [stems(entry.text) for entry in entries()]


def open_vocabulary(
    extractor: Extractor, encoder: LazyEncoder, classes: Sequence[str], own: Sequence[str] = ()
) -> Vocabulary:
    """Builds the vocabulary of the built-in words and the user's `own`, for these classes.

    The user's words come last, take the place of equal built-in ones, and compete in every photo
    whatever its topic.
    """
    taken = {text.casefold() for text in own}
    kept = [position for position, entry in enumerate(entries()) if entry.text not in taken]
    words = [entries()[position] for position in kept] + [Entry(t, "own", "own") for t in own]
    embeddings = vocabulary_embeddings(extractor, encoder)[kept]
    if own:
        embeddings = np.concatenate([embeddings, extractor.texts(encoder, own)])
    subjects = extractor.texts(encoder, classes) if classes else embeddings[:0]

    class_stems = [stems(name) for name in classes]
    any_stem = {stem for name in class_stems for stem in name}
    whole = {"".join(name) for name in class_stems}
    last = {name[-1] for name in class_stems if name}
    word_stems = [*(_built_in_stems()[position] for position in kept), *map(stems, own)]
    objects = np.array([word.kind == "object" for word in words])
    lexicon = Lexicon(
        embeddings=embeddings,
        objects=objects,
        things=objects | np.array([word.kind == "scene" for word in words]),
        topics=_topics(words),
        base_rates=np.array([_RARE if word.rare else 1 for word in words], np.float32),
        floors=np.array([_FLOORS.get(word.topic, 0) for word in words], np.float32),
        # "Broken seal" matches seals by its spelling, and is no sign of a factory.
        signals_topic=objects | np.array([any_stem.isdisjoint(word) for word in word_stems]),
        subjects=subjects,
    )
    named = ["".join(word) in whole or (len(word) == 1 and word[0] in last) for word in word_stems]
    return Vocabulary(words, lexicon, np.array(named))
