"""Atoms: the short descriptions of a patch, in the paper's 13 semantic directions."""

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


def normalize_atom(text: str) -> str:
    """One spelling per atom. Quotes go, because narratives mark atoms with them."""
    return " ".join(text.translate(dict.fromkeys(map(ord, '"“”'))).split()).strip(" .,;").casefold()
