"""Rendering a template to a file. Every name and reply is escaped, so it stays text."""

from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from bridge.inputs.photos import data_url
from coe_jax.files import atomic_write

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def thumbnail(picture: Image.Image, side: int) -> str:
    small = picture.copy()
    small.thumbnail((side, side))
    return data_url(small)


_ENVIRONMENT.filters["thumbnail"] = thumbnail
_ENVIRONMENT.filters["fixed"] = lambda v, places=2: "–" if v is None else f"{v:.{places}f}"
_ENVIRONMENT.filters["signed"] = lambda value: f"{value:+.2f}".replace("-", "−")
_ENVIRONMENT.filters["percent"] = lambda value, places=0: f"{value:.{places}%}"


def write_page(path: Path, template: str, **values: Any) -> Path:
    text = _ENVIRONMENT.get_template(template).render(**values)
    with atomic_write(path) as file:
        file.write(text.encode(errors="replace"))
    return path
