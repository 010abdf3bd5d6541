"""One page and one JSON file per explained image."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from PIL import Image

from bridge.hashing import digest
from coe_jax.files import PathLike

from ..pipelines.explanation import Explanation
from ..workdir.formats import write_json
from .graph import circuit_graph
from .pages import write_page
from .pictures import boxed, overlay, spotlight


def _nodes(explanation: Explanation) -> list[dict[str, Any]]:
    if (chain := explanation.chain) is None:
        return []
    rows = zip(chain.nodes, chain.channels, chain.heatmaps, chain.patches, strict=True)
    return [
        {
            "node": node,
            "entry": entry,
            "heatmap": overlay(explanation.picture, heat),
            "patches": cut,
        }
        for node, entry, heat, cut in rows
    ]


def _focused(explanation: Explanation) -> Image.Image:
    chain, picture = explanation.chain, explanation.picture
    return boxed(picture, chain.focus.box) if chain and chain.focus.decisive else picture


def _file_stem(explanation: Explanation) -> str:
    """Safe on every file system, and different for different photos of one name."""
    name = re.sub(r"[^\w-]+", "_", PurePosixPath(explanation.image).stem)[:50].strip("_-")
    return f"{name or 'image'}-{digest(explanation.image, explanation.key)[:8]}"


def write_explanations(explanations: Sequence[Explanation], folder: PathLike) -> Path:
    """Writes into `folder/explanations`. Returns the page, or for several an index of them.

    Args:
        explanations: What `Run.explain` or `Run.explain_all` returned.
        folder: Usually the work folder.
    """
    target = Path(folder) / "explanations"
    pages = []
    for explanation in explanations:
        stem = _file_stem(explanation)
        write_json(target / f"{stem}.json", explanation.to_json())
        path = target / f"{stem}.html"
        maps = explanation.concept_maps.items()
        lit = {name: spotlight(explanation.picture, values) for name, values in maps}
        shown = {
            "it": explanation,
            "picture": _focused(explanation),
            "nodes": _nodes(explanation),
            "graph": circuit_graph(explanation),
            "lit": lit,
        }
        pages.append(write_page(path, "explanation.html", explanation.made_from, **shown))
    if len(pages) == 1:
        return pages[0]
    entries = [(page.name, one) for page, one in zip(pages, explanations, strict=True)]
    made_from = explanations[0].made_from if explanations else {}
    return write_page(target / "index.html", "index.html", made_from, entries=entries)
