"""Defines atoms, the short descriptions of a patch, in the paper's 13 semantic directions."""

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
    """A channel's atoms, from a describer that also tests them."""

    atoms: Atoms
    # A cross-validation. Per patch: the words that it shows, among those that several patches
    # share when its own fold is left out.
    foreseen: Atoms | None = None
    # From a describer that groups by pictures: the patches of each kind, the largest first; the
    # score of each word that has passed its test as a name, in the order of how well they
    # follow the channel over other photos; and words to search by.
    kinds: list[list[int]] | None = None
    scores: dict[str, float] | None = None
    related: list[str] | None = None


def folds(patches: int) -> list[int]:
    """Assigns each patch to a fold, for cross-validation.

    Patches come strongest first, so every fold gets strong and weak ones, in no short cycle.
    """
    return [(patch + patch // _FOLDS) % _FOLDS for patch in range(patches)]


def normalize_atom(text: str) -> str:
    """Returns an atom's one spelling: lower case, with single spaces and no closing punctuation.

    Quotes are removed, because narratives mark atoms with them.
    """
    return " ".join(text.translate(dict.fromkeys(map(ord, '"“”'))).split()).strip(" .,;").casefold()


def stems(text: str) -> list[str]:
    """Returns the words of a phrase that carry its meaning, roughly in the singular."""
    words = re.findall(r"[^\W_]+", text.casefold())
    return [re.sub(r"(?<=ch)es$|(?<!s)s$", "", word) for word in words if word not in _FILLERS]


def names_class(word: str, class_name: str) -> bool:
    """Says whether a word names a class, or ends in the same noun as the class's name.

    "Rubbish truck" names the class "garbage truck".
    """
    ours, theirs = stems(word), stems(re.sub(r" \(\d+\)$", "", class_name))
    return bool(ours and theirs) and (ours[-1] == theirs[-1] or "".join(ours) == "".join(theirs))
