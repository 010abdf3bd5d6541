"""Reads the files that Pillow would misread (DICOM, TIFF, 16-bit colour PNG) by other libraries."""

import numpy as np

from bridge.errors import require_bridge
from coe_jax.files import PathLike

_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def _start(path: PathLike) -> bytes:
    """Returns a file's first 132 bytes, which are enough to tell its format."""
    with open(path, "rb") as file:
        return file.read(132)


def is_dicom(path: PathLike) -> bool:
    return _start(path)[128:] == b"DICM"


def _inverted(values: np.ndarray, bits: int) -> np.ndarray:
    """Inverts values of this many bits in which lower is brighter, so that higher is brighter."""
    if values.dtype.kind == "f":
        return (1 if np.nanmax(values) <= 1 else np.nanmax(values)) - values
    return ~values if values.dtype.kind == "i" else (2**bits - 1 - values).astype(values.dtype)


def _tiff(path: PathLike, max_pixels: int) -> np.ndarray | None:
    """Reads a TIFF of more than 8 bits, and returns `None` for one that Pillow can read.

    It raises for a stack of planes, or for bands that are not one grey or three colours.
    """
    require_bridge("tifffile", "imagecodecs")
    import tifffile

    with tifffile.TiffFile(path) as file:
        series, *others = file.series
        page, kinds = series.keyframe, tifffile.PHOTOMETRIC
        sizes = dict(zip(series.axes, series.shape, strict=True))
        planes = series.size // (sizes["Y"] * sizes["X"] * sizes.get("S", 1))
        if (planes := planes + sum(other.size >= series.size for other in others)) > 1:
            raise ValueError(f"it is a stack of {planes} planes; save the one that the model sees")
        is_colour, bands = page.photometric == kinds.RGB, sizes.get("S", 1)
        is_grey = page.photometric in (kinds.MINISBLACK, kinds.MINISWHITE)
        alphas = sum(extra != tifffile.EXTRASAMPLE.UNSPECIFIED for extra in page.extrasamples)
        is_deep = series.dtype not in (np.uint8, bool)
        counted_bands = bands if is_deep else bands - alphas  # Pillow handles 8-bit transparency
        if (is_colour or is_grey) and counted_bands != (3 if is_colour else 1):
            raise ValueError(f"it has {bands} bands; save the one or three that the model sees")
        if not is_deep:
            return None
        if not (is_colour or is_grey) or page.tags.valueof("Orientation", 1) != 1:
            raise ValueError("it has over 8 bits, and is not upright grey or RGB")
        if sizes["Y"] * sizes["X"] > max_pixels:
            raise ValueError(f"it is over the limit of {max_pixels:,} pixels")
        values = series.asarray()
        values = np.moveaxis(values, series.axes.index("S"), -1) if is_colour else values
        height, width = sizes["Y"], sizes["X"]
        values = values.reshape((height, width, 3) if is_colour else (height, width))
    is_negative = page.photometric == kinds.MINISWHITE
    return _inverted(values, page.bitspersample) if is_negative else values


def _dicom(path: PathLike) -> np.ndarray:
    """Reads a one-frame DICOM file, with its palette or rescaling applied. Higher is brighter."""
    try:
        import pydicom
    except ImportError:
        raise ValueError('DICOM needs the dicom extra: pip install ".[dicom]"') from None
    file = pydicom.dcmread(path)
    if int(file.get("NumberOfFrames") or 1) > 1:
        raise ValueError(f"it has {file.NumberOfFrames} frames; save the one that the model sees")
    values = file.pixel_array
    if file.PhotometricInterpretation == "PALETTE COLOR":
        return pydicom.pixels.apply_color_lut(values, file)
    if file.PhotometricInterpretation == "MONOCHROME1":
        values = _inverted(values, file.BitsStored)
    rescaled = pydicom.pixels.apply_modality_lut(values, file)
    return values if np.array_equal(rescaled, values) else rescaled.astype(np.float32)


def _is_deep_colour_png(start: bytes) -> bool:
    """Says whether a file's first bytes are those of a 16-bit RGB PNG."""
    return start.startswith(b"\x89PNG") and start[24:26] == b"\x10\x02"


def needs_a_library(path: PathLike) -> bool:
    """Says whether a file is of a kind that Pillow may misread: DICOM, TIFF or 16-bit RGB PNG."""
    start = _start(path)
    return start[128:] == b"DICM" or start.startswith(_TIFF) or _is_deep_colour_png(start)


def read_values(path: PathLike, max_pixels: int) -> np.ndarray | None:
    """Returns a file's pixel values, or `None` if Pillow reads the file correctly."""
    start = _start(path)
    if start[128:] == b"DICM":
        return _dicom(path)
    if start.startswith(_TIFF):
        return _tiff(path, max_pixels)
    if not _is_deep_colour_png(start):
        return None
    require_bridge("imagecodecs")
    import imagecodecs

    if int.from_bytes(start[16:20]) * int.from_bytes(start[20:24]) > max_pixels:
        raise ValueError(f"it is over the limit of {max_pixels:,} pixels")
    with open(path, "rb") as file:  # Pillow would keep only the upper byte
        return imagecodecs.png_decode(file.read())[..., :3]
