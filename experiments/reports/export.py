"""The site as one zip file: its pages and the pictures that they use, and nothing else."""

import contextlib
import html
import json
import re
import zipfile
from pathlib import Path

from bridge.progress import logger
from coe_jax.files import PathLike, absolute, atomic_write

from ..workdir.hashing import digest
from ..workdir.names import ATLAS_FILE, METRICS_FILE
from ..workdir.owner import Owner, check_new
from ..workdir.staleness import is_stale_page
from .links import reachable, without_dead_links
from .paths import without_folders
from .site import is_joined, joined_pages

_FOOT = re.compile(r">Made from\. (.*?)</footer>", re.DOTALL)


def _seal(archive: zipfile.ZipFile) -> bytes:
    """An archive's comment, which no longer fits once somebody has changed a file in it."""
    return f"coe-jax export 1 {digest([(i.filename, i.CRC) for i in archive.infolist()])}".encode()


def _is_earlier_export(path: Path) -> bool:
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return archive.comment == _seal(archive)


def _named_models(owner: Owner) -> list[str]:
    """As the stored fit and atlas have them."""
    names = []
    for file, part in ((METRICS_FILE, "settings"), (ATLAS_FILE, "summary")):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads((owner.root / file).read_bytes())[part]
            names += [stored.get("model"), stored.get("encoder")]
    return [name for name in names if name]


def _without_paths(page: str, models: list[str]) -> str:
    """Pages of earlier releases have whole paths at their foot, and in the names of models."""
    entries = [entry for foot in _FOOT.findall(page) for entry in foot.split(" · ")]
    for entry in entries:
        label, _, value = entry.partition(": ")
        page = page.replace(entry, f"{label}: {without_folders(value)}")
    for name in map(html.escape, models):
        page = page.replace(name, without_folders(name))
    return page


def _current_files(owner: Owner) -> dict[str, bytes]:
    joined = joined_pages(owner)

    def read(name: str) -> bytes | None:
        if name in joined or is_joined(name) or not owner.wrote(name):
            return joined.get(name)
        content = (owner.root / name).read_bytes()
        if name.endswith(".html") and is_stale_page(content):
            if "/" not in name:
                logger.warning("%s is out of date, and is left out.", name)
            return None
        return content

    return dict(reachable(owner, read))


def export_site(folder: PathLike, output: PathLike) -> Path:
    """Writes a zip file of the folder's current pages and their pictures, and returns its path.

    Args:
        folder: The work folder, which stays as it is.
        output: The file. One that is there already is replaced only if it is an earlier export.
    """
    owner, path = Owner(folder), Path(absolute(output))
    if not _is_earlier_export(path):
        check_new(path)
    files, models = _current_files(owner), _named_models(owner)
    if not any(name.endswith(".html") and name != "index.html" for name in files):
        raise FileNotFoundError(
            f"{owner.root} holds no current pages. Run coe audit, fit, atlas or explain there."
        )
    with atomic_write(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in sorted(files.items()):
            if name.endswith(".html"):
                page = without_dead_links(name, content.decode(errors="replace"), files)
                content = _without_paths(page, models).encode()
            archive.writestr(name, content)
        archive.comment = _seal(archive)
    return path
