"""Atoms: the short descriptions of a patch, in the paper's 13 semantic directions."""

import re
from typing import NamedTuple

ATOMS_PER_PATCH = 3
DIRECTIONS = (
    "object",
    "scene",
    "part",
    "colour",
    "texture",
    "material",
    "position",
    "transparency",
    "brightness",
    "shape",
    "size",
    "edges",
    "relationship",
)

_FILLERS = frozenset({"a", "an", "and", "at", "in", "of", "on", "the", "with"})
_FOLDS = 3

Atoms = list[list[str]]  # per patch


class ChannelDescription(NamedTuple):
    """A channel's atoms, from a describer that can also hold patches out."""

    atoms: Atoms
    # Per patch, the words that it shows of those that patches share when its fold is left out.
    foreseen: Atoms | None = None


def folds(patches: int) -> list[int]:
    """The fold of each. Every fold has strong and weak patches, and follows no short cycle."""
    return [(patch + patch // _FOLDS) % _FOLDS for patch in range(patches)]


def normalize_atom(text: str) -> str:
    """One spelling per atom. Quotes go, because narratives mark atoms with them."""
    return " ".join(text.translate(dict.fromkeys(map(ord, '"“”'))).split()).strip(" .,;").casefold()


def stems(text: str) -> list[str]:
    """The words of a phrase that carry its meaning, roughly in the singular."""
    words = re.findall(r"[^\W_]+", text.casefold())
    return [re.sub(r"(?<=ch)es$|(?<!s)s$", "", word) for word in words if word not in _FILLERS]


def names_class(word: str, class_name: str) -> bool:
    """Whether it ends in the same noun, as "rubbish truck" and "garbage truck" do."""
    ours, theirs = stems(word), stems(re.sub(r" \(\d+\)$", "", class_name))
    return bool(ours and theirs) and (ours[-1] == theirs[-1] or "".join(ours) == "".join(theirs))
