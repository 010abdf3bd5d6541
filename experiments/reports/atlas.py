"""Draws the browsable atlas, whose page holds the words and loads patches as they are seen."""

import json
from pathlib import Path
from typing import Any

from bridge.progress import batched

from ..language.patches import MAP_SIZE
from ..language.vocabulary.words import plain_name
from ..pipelines.chain.atlas import Atlas
from ..pipelines.chain.clustering import Channel
from ..pipelines.chain.stored import AtlasPatches, StoredAtlas
from ..workdir.names import is_our_page
from ..workdir.numbering import Numbering
from ..workdir.paths import without_folders
from .canvas import Canvas
from .pages import ClassPart, class_page
from .stored import Stored

PAGE = "atlas.html"
_PER_FILE = 64  # channels
_NAMED = 6  # channels on a class's page


def summary(atlas: Atlas) -> str:
    """Sums each layer up in a line, for the terminal."""
    return "\n".join(
        f"{row['layer']}: {row['described']} of {row['channels']} channels described"
        + ("" if row["cpe"] is None else f", {row['named']} named, mean CPE {row['cpe']:.3f}")
        for row in atlas.summary()["layers"]
    )


def is_of_the_first_release(workdir: Path) -> bool:
    """Says whether the folder's atlas page is one that holds its own pictures."""
    return is_our_page(workdir / PAGE) and b'"perFile"' not in (workdir / PAGE).read_bytes()


def _scripts_folder(patches: AtlasPatches) -> str:
    """Names the site's folder for the scripts that hold these patches."""
    return f"site/patches-{patches.key[:8]}"


def draw_patches(canvas: Canvas, patches: AtlasPatches) -> None:
    """Draws the scripts that hold the patches, which a page can load without a server."""
    photos = [
        (canvas.view(view, patches.workdir), without_folders(name)) for view, name in patches.photos
    ]
    for number, channels in enumerate(batched(patches.patches, _PER_FILE)):
        rows = [
            [[*photos[photo], *rest] if photos[photo][0] else None for photo, *rest in channel]
            for channel in channels
        ]
        script = f"patchesLoaded({number}, {json.dumps(rows)});\n"
        canvas.files[f"{_scripts_folder(patches)}/{number}.js"] = script.encode()


def _related(entry: Channel) -> list[str]:
    """Lists the words that are near a channel's patches, with their plain names."""
    near = entry.related or []
    return list(dict.fromkeys(text for word in near for text in (word, plain_name(word))))


def _words(entry: Channel) -> dict[str, Any]:
    """Packs a channel's description for the page's script."""
    rows = {text: row for row, m in enumerate(entry.meanings) for text in (m.atom, *m.synonyms)}
    return {
        "name": entry.name,
        "score": entry.score and round(entry.score, 2),
        "cpe": entry.cpe and round(entry.cpe, 3),
        "meanings": [[m.atom, round(m.share, 3), *m.synonyms] for m in entry.meanings],
        "named": [rows[meaning.atom] for meaning in entry.named],
        "atoms": [[rows[atom] for atom in atoms] for atoms in entry.patch_atoms],
        "kinds": entry.kinds,
        "related": _related(entry),
    }


def _described(atlas: StoredAtlas, patches: AtlasPatches | None) -> dict[str, dict[str, Any]]:
    """Gives the words of each described channel, by its running number."""
    numbering = Numbering(atlas.index.layers)
    words = {str(numbering.number(c.layer, c.channel)): _words(c) for c in atlas.channels}
    return (patches.earlier_words if patches else {}) | words


def draw(canvas: Canvas, stored: Stored[StoredAtlas], patches: AtlasPatches | None) -> None:
    """Draws `atlas.html`."""
    atlas, index = stored.value, stored.value.index
    by_class = patches.by_class if patches else {}
    data = {
        "layers": [[layer.name, layer.channels] for layer in index.layers],
        "patches": [len(images) for images in index.top],
        "unspecific": [*filter(index.is_unspecific, range(len(index.top)))],
        "described": _described(atlas, patches),
        "classes": {
            name: [class_page(name) if canvas.has(class_page(name)) else None, numbers]
            for name, numbers in by_class.items()
        },
        "perFile": _PER_FILE,
        "mapSize": MAP_SIZE,
        "folder": patches and _scripts_folder(patches),
    }
    values = {"summary": atlas.summary(), "failures": atlas.failures, "data": data}
    by_kinds = any(channel.kinds for channel in atlas.channels)
    canvas.page(PAGE, "atlas.html", stored, by_kinds=by_kinds, **values)


def class_parts(canvas: Canvas, atlas: StoredAtlas, patches: AtlasPatches) -> dict[str, ClassPart]:
    """Renders each class's paragraph on the channels that stand out for it."""
    numbering, described, parts = Numbering(atlas.index.layers), _described(atlas, patches), {}
    for name, numbers in patches.by_class.items():
        channel_of: dict[str, str] = {}
        for number in numbers:
            if text := described.get(str(number), {}).get("name"):
                channel_of.setdefault(text, "{}:{}".format(*numbering.unit(number)))
        names = list(channel_of.items())[:_NAMED]
        body = canvas.markup("atlas_class.html", "../", name=name, count=len(numbers), names=names)
        parts[name] = ClassPart(body)
    return parts
