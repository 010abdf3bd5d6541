"""The words that the local describer may use, over the paper's 13 semantic directions."""

import importlib.resources
from collections.abc import Sequence
from typing import NamedTuple

from ..atoms import normalize_atom
from . import pixels

# What a unit can only recognise once it sees a good part of the image.
HIGH_LEVEL = frozenset({"object", "scene", "part", "material"})


class Word(NamedTuple):
    text: str
    direction: str


def measured_words() -> list[Word]:
    """In the order of `pixels.measure`, then of `pixels.place`."""
    return [Word(*pair) for pair in (*pixels.MEASURED.items(), *pixels.PLACED.items())]


def encoded_words(extra: Sequence[str] = ()) -> list[Word]:
    """The built-in words for the encoder, then the user's own, which count as objects."""
    words: dict[str, str] = {}
    direction = ""
    source = importlib.resources.files(__package__) / "vocabulary.txt"
    for line in source.read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            direction = line.strip("[]")
        elif line and not line.startswith("#"):
            words |= dict.fromkeys(line.split(", "), direction)
    for text in map(normalize_atom, extra):
        if text and text not in pixels.MEASURED and text not in pixels.PLACED:
            words.setdefault(text, "object")
    return [Word(*pair) for pair in words.items()]
