"""Reads the built-in words, each with its topic and its kind."""

import functools
import importlib.resources
from typing import NamedTuple

from ..atoms import stems

SPECIALIST_TOPICS = "medicine", "industry", "aerial"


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


class PlainName(NamedTuple):
    """The name that stands for several words which an encoder confuses with each other."""

    text: str
    is_scenery: bool


@functools.cache
def plain_names() -> dict[str, PlainName]:
    """Maps built-in words to their plain names, as plain.txt lists them."""
    names: dict[str, PlainName] = {}
    is_scenery = False
    source = importlib.resources.files(__package__) / "plain.txt"
    for line in source.read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            is_scenery = line == "[scenery]"
        elif line and not line.startswith("#"):
            name, words = line.split(": ")
            names |= dict.fromkeys(words.split(", "), PlainName(name, is_scenery))
    return names


def plain_name(word: str) -> str:
    """Returns a word's plain name, or the word itself if it has none."""
    return plain_names()[word].text if word in plain_names() else word


def is_place_or_material(name: str) -> bool:
    """Says whether a name ends like a built-in word for scenery, as "forest" and "gravel" do."""
    ending = stems(name)
    kinds = "scene", "material", "texture"
    words = (stems(entry.text) for entry in entries() if entry.kind in kinds)
    return bool(ending) and any(word[-len(ending) :] == ending for word in words)
