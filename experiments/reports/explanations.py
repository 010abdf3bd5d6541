"""One page and one JSON file per explained image."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from bridge.hashing import digest
from coe_jax.files import PathLike

from ..pipelines.explanation import Explanation
from ..workdir.formats import write_json
from .pages import write_page

_FOR, _AGAINST = (255, 70, 20), (40, 120, 255)


def _overlay(picture: Image.Image, heatmap: np.ndarray) -> Image.Image:
    """A dimmed grey picture, orange where the node speaks for the class and blue against it."""
    shown = picture.convert("L").point(lambda value: 25 + int(value * 0.55)).convert("RGB")
    for colour, values in ((_FOR, heatmap), (_AGAINST, -heatmap)):
        opacity = Image.fromarray((values.astype(np.float32).clip(0, 1) * 235).astype(np.uint8))
        shown.paste(colour, mask=opacity.resize(picture.size, Image.Resampling.BICUBIC))
    return shown


def _nodes(explanation: Explanation) -> list[dict[str, Any]]:
    if (chain := explanation.chain) is None:
        return []
    rows = zip(chain.nodes, chain.channels, chain.heatmaps, chain.patches, strict=True)
    return [
        {
            "node": node,
            "entry": entry,
            "heatmap": _overlay(explanation.picture, heat),
            "patches": cut,
        }
        for node, entry, heat, cut in rows
    ]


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
        shown = {"it": explanation, "nodes": _nodes(explanation)}
        pages.append(write_page(path, "explanation.html", explanation.made_from, **shown))
    if len(pages) == 1:
        return pages[0]
    entries = [(page.name, one) for page, one in zip(pages, explanations, strict=True)]
    made_from = explanations[0].made_from if explanations else {}
    return write_page(target / "index.html", "index.html", made_from, entries=entries)
