"""The built-in words, each with its topic and its kind."""

import functools
import importlib.resources
import re
from typing import NamedTuple

_FILLERS = frozenset({"a", "an", "and", "at", "in", "of", "on", "the", "with"})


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


def stems(text: str) -> list[str]:
    """The words of a phrase that carry its meaning, roughly in the singular."""
    words = re.findall(r"[^\W_]+", text.casefold())
    return [re.sub(r"(?<=ch)es$|(?<!s)s$", "", word) for word in words if word not in _FILLERS]
