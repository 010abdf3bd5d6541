"""The browsable atlas. Each photo is embedded once, and the page cuts the patches itself."""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from bridge.relevance.channels import MAP_SIZE
from coe_jax.files import PathLike

from ..language.patches import MASK_THRESHOLD
from ..pipelines.chain.atlas import Atlas
from .pages import thumbnail, write_page

_THUMBNAIL = 112


def summary(atlas: Atlas) -> str:
    return "\n".join(
        f"{row['layer']}: {row['described']} of {row['channels']} channels described"
        + ("" if row["cpe"] is None else f", {row['named']} named, mean CPE {row['cpe']:.3f}")
        for row in atlas.summary()["layers"]
    )


def _packed(values: np.ndarray) -> str:
    """A mask at one bit per cell."""
    return base64.b64encode(np.packbits(values > MASK_THRESHOLD * 255).tobytes()).decode()


def write_atlas(atlas: Atlas, folder: PathLike) -> Path:
    """Writes `atlas.html` into `folder` and returns its path.

    Args:
        atlas: What `Run.atlas` returned.
        folder: Usually the work folder.
    """
    described = {(entry.layer, entry.channel): entry for entry in atlas.described()}
    overview = atlas.summary()
    positions: dict[str, int] = {}
    pictures: list[list[str]] = []
    channels: list[dict[str, Any]] = []
    for layer in atlas.layers:
        for channel in range(layer.channels):
            entry = described.get((layer.name, channel))
            # Heatmap masks cost a pass each, which an undescribed channel has not paid for.
            patches = (
                atlas.patches(layer.name, channel) if entry or overview["masks"] == "layer" else []
            )
            for patch in patches:
                if positions.setdefault(patch.name, len(pictures)) == len(pictures):
                    pictures.append([patch.name, thumbnail(patch.picture(), _THUMBNAIL)])
            channels.append(
                {
                    "layer": layer.name,
                    "channel": channel,
                    "described": entry is not None,
                    "name": entry and entry.name,
                    "score": entry and entry.score,
                    "cpe": entry and entry.cpe and round(entry.cpe, 3),
                    "unspecific": atlas.unspecific(layer.name, channel),
                    "meanings": [
                        [m.atom, round(m.probability, 3), m.synonyms]
                        for m in (entry.meanings if entry else [])
                    ],
                    "atoms": entry.patch_atoms if entry else [],
                    "patches": [[positions[patch.name], _packed(patch.map)] for patch in patches],
                }
            )
    data = {"pictures": pictures, "channels": channels, "mapSize": MAP_SIZE}
    return write_page(
        Path(folder) / "atlas.html",
        "atlas.html",
        made_from=overview | {"images": overview["folder"]},
        summary=overview,
        failures=atlas.failures,
        data=data,
    )
