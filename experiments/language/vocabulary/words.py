"""Reads the built-in words, each with its topic and its kind."""

import functools
import importlib.resources
from typing import NamedTuple

from ..atoms import stems


class Entry(NamedTuple):
    """One word of the vocabulary."""

    text: str
    topic: str  # such as "birds" or "industry"
    kind: str  # such as "object", "part" or "texture"
    rare: bool = False  # seldom true, even of photos of its topic


@functools.cache
def entries() -> tuple[Entry, ...]:
    """Returns the built-in words, in the order of words.txt."""
    words: list[Entry] = []
    topic = kind = ""
    source = importlib.resources.files(__package__) / "words.txt"
    for line in source.read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            topic, kind = line.strip("[]").split(": ")
        elif line and not line.startswith("#"):
            words += [
                Entry(text.rstrip("*"), topic, kind, text.endswith("*"))
                for text in line.split(", ")
            ]
    return tuple(words)


def is_place_or_material(name: str) -> bool:
    """Says whether a name ends like a built-in word for scenery, as "forest" and "gravel" do."""
    ending = stems(name)
    kinds = "scene", "material", "texture"
    words = (stems(entry.text) for entry in entries() if entry.kind in kinds)
    return bool(ending) and any(word[-len(ending) :] == ending for word in words)
