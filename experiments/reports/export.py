"""Exports the site as one zip file of its pages and the pictures that they use, and no more."""

import dataclasses
import zipfile
from pathlib import Path

from bridge.progress import logger
from coe_jax.files import PathLike, absolute, atomic_write

from ..workdir.hashing import digest
from ..workdir.owner import Owner, check_new
from .canvas import Canvas
from .site import plan_site
from .stored import StoredResults, current, read_results


def _seal(archive: zipfile.ZipFile) -> bytes:
    """Returns the zip comment that marks an archive as our export, with a digest of its files.

    The comment no longer matches once somebody has changed a file in the archive.
    """
    return f"coe-jax export 1 {digest([(i.filename, i.CRC) for i in archive.infolist()])}".encode()


def _is_earlier_export(path: Path) -> bool:
    """Says whether a file is a zip file that `export_site` wrote and nobody has changed since."""
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return archive.comment == _seal(archive)


def _current_only(results: StoredResults) -> StoredResults:
    """Leaves out the results that are out of date, and says so."""
    for stored in results.with_pages:
        if stored.notice:
            logger.warning("%s is out of date, and is left out.", stored.name)
    atlas = current(results.atlas)
    return dataclasses.replace(
        results,
        audit=current(results.audit),
        fit=current(results.fit),
        atlas=atlas,
        patches=results.patches if atlas else None,
        explanations=[*filter(current, results.explanations)],
        experiments=[*filter(current, results.experiments)],
    )


def export_site(folder: PathLike, output: PathLike) -> Path:
    """Writes a zip file of the folder's current pages and their pictures, and returns its path.

    Args:
        folder: The work folder, which stays as it is.
        output: The file. One that is there already is replaced only if it is an earlier export.
    """
    owner, path = Owner(folder), Path(absolute(output))
    if not _is_earlier_export(path):
        check_new(path)
    results = _current_only(read_results(owner))
    if not results.with_pages:
        raise FileNotFoundError(
            f"{owner.root} holds no current pages. Run coe audit, fit, atlas or explain there."
        )
    site = plan_site(results)
    canvas = Canvas(owner.root, site.pages)
    for part in site.parts:
        part.draw(canvas)
    with atomic_write(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in sorted({*canvas.files, *canvas.pictures}):
            if name.endswith(".md"):  # an experiment's tables as text, which may name folders
                continue
            archive.writestr(name, canvas.files.get(name) or (owner.root / name).read_bytes())
        archive.comment = _seal(archive)
    return path
