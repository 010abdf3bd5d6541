"""Matches the rows of a user's table to photos."""

from collections.abc import Container, Iterable, Sequence
from pathlib import PurePath

from bridge.assumptions import assume
from coe_jax.files import PathLike

from ..workdir.paths import without_folders
from .folders import Photo
from .tables import tidy


def listed_name(cell: str) -> str:
    """Normalises a path from a table: forward slashes, and no leading "./" or "/"."""
    return cell.replace("\\", "/").removeprefix("./").removeprefix("/")


def name_among(names: Container[str], path: PurePath) -> str | None:
    """Returns the longest ending of a path that is among the names, or `None`."""
    parts = [tidy(part) for part in path.parts]
    endings = ("/".join(parts[i:]).removeprefix("/") for i in range(len(parts)))
    return next((ending for ending in endings if ending in names), None)


def matched(source: PathLike, names: Iterable[str], photos: Sequence[Photo]) -> list[str | None]:
    """Returns the name under which a table lists each photo, with or without its suffix.

    A photo that is not listed gets `None`. Such photos are reported, and so are names that fit no
    photo.
    """
    names, title = set(names), PurePath(source).name
    listed = [
        name_among(names, photo.path) or name_among(names, photo.path.with_suffix(""))
        for photo in photos
    ]
    if not any(listed):
        raise ValueError(f"{source} names none of the photos, such as {photos[0].name}.")
    paths: dict[str, PurePath] = {}
    for name, photo in zip(listed, photos, strict=True):
        if name and paths.setdefault(name, photo.path) != photo.path:
            raise ValueError(
                f"In {source}, {name!r} fits both {paths[name]} and {photo.path}. Give it with "
                "its folders."
            )
    if lacking := [photo.name for photo, name in zip(photos, listed, strict=True) if not name]:
        example = without_folders(lacking[0])
        assume(f"{title} says nothing of {len(lacking)} of the photos, such as {example}.")
    if unused := sorted(names - set(paths)):
        assume(f"{len(unused)} names in {title} fit no photo, such as {PurePath(unused[0]).name}.")
    return listed
