"""The built-in words, each with its topic and its kind."""

import functools
import importlib.resources
from typing import NamedTuple


class Entry(NamedTuple):
    text: str
    topic: str  # such as "birds" or "industry"
    kind: str  # such as "object", "part" or "texture"
    rare: bool = False  # seldom true, even of photos of its topic


@functools.cache
def entries() -> tuple[Entry, ...]:
    found: list[Entry] = []
    topic = kind = ""
    source = importlib.resources.files(__package__) / "words.txt"
    for line in source.read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            topic, kind = line.strip("[]").split(": ")
        elif line and not line.startswith("#"):
            found += [
                Entry(text.rstrip("*"), topic, kind, text.endswith("*"))
                for text in line.split(", ")
            ]
    return tuple(found)
