"""One photo, as the RGB picture that a viewer would show."""

import contextlib
import os
import re
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from coe_jax.files import PathLike

# Above any camera's frame but the 200-megapixel modes, and under Pillow's own hard limit.
MAX_PIXELS = 170_000_000
# Resizing a thin strip by its short side takes gigabytes.
MAX_ASPECT = 100
# In a picture's `info`: it is what a model sees, and is not to be cropped again.
MODEL_VIEW = "coe-jax model view"
# Listed with the photos, so that they are reported rather than passed over.
UNSUPPORTED = {
    **dict.fromkeys((".heic", ".heif"), "HEIC"),
    **dict.fromkeys((".dcm", ".dicom"), "DICOM"),
    **dict.fromkeys((".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"), "camera raw"),
    ".exr": "OpenEXR",
    ".jxl": "JPEG XL",
    ".nii": "NIfTI",
}
_TURNS = Image.Transpose
_UPRIGHT = {2: _TURNS.FLIP_LEFT_RIGHT, 3: _TURNS.ROTATE_180, 4: _TURNS.FLIP_TOP_BOTTOM}
_UPRIGHT |= {5: _TURNS.TRANSPOSE, 6: _TURNS.ROTATE_270, 7: _TURNS.TRANSVERSE, 8: _TURNS.ROTATE_90}


class UnreadableImageError(ValueError):
    """A file that cannot be used as a photo."""


def stretched(values: np.ndarray) -> Image.Image:
    """X-rays often fill only 12 of their 16 bits, so the picture's own range is used."""
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    values -= min(values.min(), 0)
    return Image.fromarray((values * (255 / (values.max() or 1))).round().astype(np.uint8))


def _check_size(image: Image.Image) -> None:
    size = f"{image.width} x {image.height}"
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{size} is over the limit of {MAX_PIXELS:,} pixels")
    if max(image.size) > MAX_ASPECT * min(image.size) or 0 in image.size:
        raise ValueError(f"{size} is over {MAX_ASPECT} times as long as it is wide")


def to_rgb(image: Image.Image) -> Image.Image:
    """Turns it upright, stretches deep greyscale to 8 bits, and lays transparency on white."""
    _check_size(image)
    image.load()
    turn = None
    with contextlib.suppress(Exception):  # a viewer shows a photo whatever its metadata
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    marks: Any = {MODEL_VIEW: "1"} if MODEL_VIEW in image.info else {}
    if turn is not None:
        image = image.transpose(turn)
    if image.mode.startswith(("I", "F")):
        image = stretched(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = marks
    return image


def _other_byte(layout: Any) -> Any:
    """A decoder's arguments, changed to give the byte of each 16-bit sample that Pillow drops."""
    if isinstance(layout, tuple):
        return _other_byte(layout[0]), *layout[1:]
    return re.sub(r"(?<=;16)[BLN]$", lambda end: "L" if end[0] == "B" else "B", layout)


def _decoded(path: PathLike) -> Image.Image:
    with Image.open(path) as image:
        deep = any(re.search(r"RGB[AX]?;16[BLN]", str(tile.args)) for tile in image.tile[:1])
        picture = to_rgb(image)
    if not deep or np.asarray(picture).max() >= 64:
        return picture
    with Image.open(path) as image:  # it fills at most 14 of its 16 bits
        image.tile = [tile._replace(args=_other_byte(tile.args)) for tile in image.tile]
        return stretched(np.asarray(picture, np.uint16) * 256 + np.asarray(to_rgb(image)))


def open_photo(source: PathLike | Image.Image) -> Image.Image:
    """Reads a photo, or raises `UnreadableImageError` with the file's name and the cause."""
    try:
        return to_rgb(source) if isinstance(source, Image.Image) else _decoded(source)
    except Exception as error:  # each of Pillow's decoders fails in its own way
        name, cause = "a picture" if isinstance(source, Image.Image) else str(source), str(error)
        if isinstance(error, Image.UnidentifiedImageError):
            kind = UNSUPPORTED.get(os.path.splitext(name)[1].lower())
            cause = f"{kind} is not supported; convert it to PNG" if kind else "not an image"
        raise UnreadableImageError(f"Cannot read {name}: {cause}") from error


def sample_photos() -> list[Image.Image]:
    """Two fixed, smooth pictures for trying a model out."""
    noise = np.random.RandomState(0).randint(0, 256, (2, 9, 9, 3), dtype=np.uint8)
    return [Image.fromarray(cells).resize((301, 263), Image.Resampling.BILINEAR) for cells in noise]
