"""Decodes one photo into the RGB picture that a viewer would show."""

import contextlib
import os
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from bridge.assumptions import assume
from bridge.photos.depth import EACH, Deep, Range
from bridge.photos.scientific import (
    DICOM,
    colour_bits,
    read_deep_colour,
    read_dicom,
    read_tiff,
    scientific_format,
)
from coe_jax.files import PathLike

Source = PathLike | Image.Image | Deep

# Above any camera's frame but the 200-megapixel modes, and under Pillow's own hard limit.
MAX_PIXELS = 170_000_000
# Resizing a thin strip by its short side takes gigabytes.
MAX_ASPECT = 100
# This key in a picture's `info` marks it as a model's view, which must not be cropped again.
MODEL_VIEW = "coe-jax model view"
# Listed with the photos, so that they are reported rather than passed over.
UNSUPPORTED = {
    **dict.fromkeys((".heic", ".heif"), "HEIC"),
    **dict.fromkeys((".czi", ".lif", ".nd2", ".ndpi", ".svs"), "a microscope's own format"),
    **dict.fromkeys((".mha", ".mhd", ".nrrd"), "a volume"),
    **dict.fromkeys((".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"), "camera raw"),
    ".exr": "OpenEXR",
    ".jxl": "JPEG XL",
    ".nii": "NIfTI",
}
_TURNS = Image.Transpose
_UPRIGHT = {2: _TURNS.FLIP_LEFT_RIGHT, 3: _TURNS.ROTATE_180, 4: _TURNS.FLIP_TOP_BOTTOM}
_UPRIGHT |= {5: _TURNS.TRANSPOSE, 6: _TURNS.ROTATE_270, 7: _TURNS.TRANSVERSE, 8: _TURNS.ROTATE_90}


class UnreadableImageError(ValueError):
    """Raised for a file or picture that cannot be used as a photo."""


def _check_size(image: Image.Image) -> None:
    """Raises if an image is empty, has too many pixels, or is too long and thin."""
    size = f"{image.width} x {image.height}"
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{size} is over the limit of {MAX_PIXELS:,} pixels")
    if max(image.size) > MAX_ASPECT * min(image.size) or 0 in image.size:
        raise ValueError(f"{size} is over {MAX_ASPECT} times as long as it is wide")


def _from_pillow(image: Image.Image, is_ours: bool = True) -> Image.Image | Deep:
    """Turns a PIL image upright, and converts it to RGB with any transparency laid on white.

    An image of more than 8 bits is returned as a `Deep`. One that is not ours is copied.
    """
    _check_size(image)
    image.load()
    turn = None
    with contextlib.suppress(Exception):  # a viewer shows a photo whatever its metadata
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    marks: Any = {MODEL_VIEW: "1"} if MODEL_VIEW in image.info else {}
    if turn is not None:
        image = image.transpose(turn)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        return Deep(values.astype(values.dtype.newbyteorder("=")))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB" or not is_ours:
        image = image.convert("RGB")
    image.info = marks
    return image


def _from_file(path: PathLike) -> Image.Image | Deep:
    """Decodes a file with Pillow, or with another library if Pillow would misread it."""
    if kind := UNSUPPORTED.get(os.path.splitext(path)[1].lower()):
        with contextlib.suppress(Image.UnidentifiedImageError), Image.open(path) as image:
            if image.format != "TIFF":  # the TIFF in a raw file is only a preview
                return _from_pillow(image)
        raise ValueError(f"{kind} is not supported; convert it to PNG")
    if kind := scientific_format(path):
        read = read_dicom(path) if kind == DICOM else read_tiff(path, MAX_PIXELS)
        return read if isinstance(read, Deep) else _from_pillow(read)
    with Image.open(path) as image:
        if (bits := colour_bits(image)) > 8:
            _check_size(image)
            return read_deep_colour(image, bits)
        if getattr(image, "is_animated", False) and image.format != "MPO":
            assume(f"Of the animation {os.path.basename(path)}, only the first frame is read.")
        return _from_pillow(image)


def decode(source: Source) -> Image.Image | Deep:
    """Reads a photo, or raises `UnreadableImageError` with the file's name and the cause."""
    try:
        if isinstance(source, Image.Image):
            source = _from_pillow(source, is_ours=False)
        elif not isinstance(source, Deep):
            source = _from_file(source)
        if isinstance(source, Deep):
            source.range()
        return source
    except Exception as error:  # each decoder fails in its own way
        name = source if isinstance(source, str | os.PathLike) else "a picture"
        cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UnreadableImageError(f"Cannot read {name}: {cause}") from error


def open_photo(source: Source, levels: str = EACH) -> Image.Image:
    """Reads a photo as an RGB picture.

    One of more than 8 bits is scaled by `levels`, and keeps its values in the attribute `deep`.
    """
    decoded = decode(source)
    if not isinstance(decoded, Deep):
        return decoded
    picture = decoded.picture(levels)
    picture.deep = decoded  # type: ignore[attr-defined]  # no copy or edit of the picture has it
    return picture


def range_of(source: Source) -> Range | None:
    """Returns the range of values of a photo of more than 8 bits, or `None` for any other.

    Of an ordinary 8-bit file it reads only the header. It raises as `decode` does.
    """
    if isinstance(source, str | os.PathLike):
        with contextlib.suppress(Exception), Image.open(source) as image:
            is_deep = image.mode.startswith(("I", "F")) or colour_bits(image) > 8
            if not (is_deep or image.format == "TIFF"):
                _check_size(image)
                return None
    decoded = decode(source)
    return decoded.range() if isinstance(decoded, Deep) else None
