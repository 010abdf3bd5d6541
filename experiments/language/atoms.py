"""Atoms: the short descriptions of a patch, in the paper's 13 semantic directions."""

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

Atoms = list[list[str]]  # per patch


class Description(NamedTuple):
    """Atoms from a describer that also tests a name for the whole channel."""

    atoms: Atoms
    name: str | None
    score: (
        float | None
    )  # the share of the patches that show the name, of those that did not pick it


def normalize_atom(text: str) -> str:
    """One spelling per atom. Quotes go, because narratives mark atoms with them."""
    return " ".join(text.translate(dict.fromkeys(map(ord, '"“”'))).split()).strip(" .,;").casefold()
