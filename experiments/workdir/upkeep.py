"""Measures what a work folder's cache holds, and frees what can be computed again."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from .names import cached_files
from .owner import Owner

# Nothing else is ever pruned: replies, atoms and captions may have been paid for, and views, maps
# and channels are how those are found again.
PRUNABLE = {
    "regions": "the encoder's tokens",
    "pixels": "measured colours, edges and textures",
    "cells": "embeddings of photos' regions",
    "wholes": "embeddings of whole views, in older work folders",
    "mosaics": "embeddings of crops",
    "places": "the classifier's features cell by cell",
    "features": "the classifier's features",
    "embeddings": "embeddings of photos",
    "texts": "embeddings of words",
}


def _cached(owner: Owner) -> list[tuple[str, Path]]:
    """Lists the cache's files, each with the kind of its store. Raises outside a work folder."""
    if not owner.is_work_folder:
        raise FileNotFoundError(f"{owner.root} is no work folder, so it has no cache of ours.")
    return [(path.parent.name.partition("-")[0], path) for path in cached_files(owner.root)]


def cache_sizes(workdir: Path) -> Counter[str]:
    """Counts the bytes in a work folder's cache, by kind of store."""
    sizes: Counter[str] = Counter()
    for kind, path in _cached(Owner(workdir)):
        sizes[kind] += path.stat().st_size
    return sizes


def prune(workdir: Path, kinds: Collection[str]) -> None:
    """Deletes the cached files of some `PRUNABLE` kinds, or of every such kind for "all"."""
    if refused := [kind for kind in kinds if kind not in (*PRUNABLE, "all")]:
        raise ValueError(
            f"{refused[0]!r} cannot be pruned; choose all, or of {', '.join(PRUNABLE)}."
        )
    owner = Owner(workdir)
    for kind, path in _cached(owner):
        if kind in PRUNABLE and (kind in kinds or "all" in kinds):
            owner.remove(path.relative_to(owner.root).as_posix())
