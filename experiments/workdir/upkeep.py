"""Seeing what a work folder's cache holds, and freeing what can be computed again."""

import shutil
from collections import Counter
from collections.abc import Collection
from pathlib import Path

# Nothing else is ever pruned: replies, atoms and captions may have been paid for, and views, maps
# and channels are how those are found again.
PRUNABLE = {
    "regions": "the encoder's tokens",
    "pixels": "measured colours, edges and textures",
    "cells": "embeddings of photos' regions",
    "wholes": "embeddings of whole views, in older work folders",
    "mosaics": "embeddings of crops",
    "places": "the classifier's features by place",
    "features": "the classifier's features",
    "embeddings": "embeddings of photos",
    "texts": "embeddings of words",
}


def _stores(workdir: Path) -> list[tuple[str, Path]]:
    if not (workdir / "cache").is_dir():
        raise FileNotFoundError(f"{workdir} has no cache.")
    return [(path.name.partition("-")[0], path) for path in sorted(workdir.glob("cache/v*/*"))]


def cache_sizes(workdir: Path) -> Counter[str]:
    """Bytes by kind."""
    sizes: Counter[str] = Counter()
    for kind, store in _stores(workdir):
        sizes[kind] += sum(file.stat().st_size for file in store.rglob("*") if file.is_file())
    return sizes


def prune(workdir: Path, kinds: Collection[str]) -> None:
    if refused := [kind for kind in kinds if kind not in (*PRUNABLE, "all")]:
        raise ValueError(
            f"{refused[0]!r} cannot be pruned; choose all, or of {', '.join(PRUNABLE)}."
        )
    for kind, store in _stores(workdir):
        if kind in PRUNABLE and (kind in kinds or "all" in kinds):
            shutil.rmtree(store)
