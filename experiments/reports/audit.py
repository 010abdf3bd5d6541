"""The page of an audit."""

from pathlib import Path
from typing import Any

from bridge.photos.decoding import UnreadableImageError, open_photo
from coe_jax.files import PathLike

from ..pipelines.audit.findings import Audit, Place
from ..pipelines.audit.verdict import evidence
from .pages import thumbnail, write_page
from .pictures import boxed

_MAX_MATRIX = 30  # classes
_MAX_PICTURED = 600  # wrong photos; the others are listed by name


def write_audit(audit: Audit, folder: PathLike) -> Path:
    """Writes `audit.html`, one file that holds its pictures, and returns its path.

    Args:
        audit: What `Run.audit` returned.
        folder: The work folder.
    """

    def picture(view: str, side: int, box: Any = (0, 0, 1, 1)) -> str | None:
        try:
            return thumbnail(boxed(open_photo(Path(folder) / view), box), side)
        except UnreadableImageError:  # the cache is gone
            return None

    def place(example: Place, side: int) -> str | None:
        return picture(example.view, side, example.view_box)

    errors = sum(len(group["photos"]) for group in audit.errors)
    return write_page(
        Path(folder) / "audit.html",
        "audit.html",
        audit.made_from,
        audit=audit,
        evidence=evidence,
        picture=picture,
        place=place,
        show_matrix=len(audit.classes) <= _MAX_MATRIX,
        pictured=max(_MAX_PICTURED // len(audit.errors), 1) if errors > _MAX_PICTURED else errors,
    )
