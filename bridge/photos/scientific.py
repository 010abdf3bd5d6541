"""Reads the files that Pillow would misread (TIFF, DICOM, deep colour) by other libraries."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bridge.errors import require_bridge
from bridge.photos.depth import Deep
from coe_jax.files import PathLike

DICOM, TIFF = "DICOM", "TIFF"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NO_DATA = "GDAL_NODATA"
# Pillow's modes for a TIFF's colour spaces, by tifffile's names, and their numbers of bands.
_SPACES = {"MINISBLACK": ("L", 1), "MINISWHITE": ("L", 1), "PALETTE": ("P", 1), "RGB": ("RGB", 3)}
_SPACES |= {"SEPARATED": ("CMYK", 4), "YCBCR": ("YCbCr", 3), "CIELAB": ("LAB", 3)}
_JPEG_2000_SIZES = b"\xff\x4f\xff\x51"  # the start of the segment that states the precision


def scientific_format(path: PathLike) -> str | None:
    """Returns `DICOM` or `TIFF` if a file begins as one does, and otherwise `None`."""
    with open(path, "rb") as file:
        start = file.read(132)
    return DICOM if start[128:] == b"DICM" else TIFF if start.startswith(_TIFF) else None


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Turns pixels upright by the orientation that TIFF and Exif number from 1 to 8."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    return np.ascontiguousarray(values[:, ::-1] if orientation in (2, 3, 6, 7) else values)


def _inverted(values: np.ndarray, bits: int) -> np.ndarray:
    """Inverts values of this many bits in which lower is brighter, so that higher is brighter."""
    if values.dtype.kind == "f":
        return (1 if np.nanmax(values) <= 1 else np.nanmax(values)) - values
    return ~values if values.dtype.kind == "i" else (2**bits - 1 - values).astype(values.dtype)


def _picture(values: np.ndarray, bits: int, alpha: np.ndarray | None = None) -> Image.Image | Deep:
    """Makes a picture of grey or RGB values, (rows, columns, bands), and their opacity."""
    values = values[..., 0] if values.shape[2] == 1 else values
    white = 2**bits - 1 if values.dtype.kind == "u" else 0
    if bits > 8 or not white:
        opacity = None if alpha is None else alpha.astype(np.float32) / (white or 1)
        return Deep(values, white if bits <= 16 else 0, opacity)
    picture = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if alpha is not None:
        picture.putalpha(Image.fromarray((alpha * (255 / white)).round().astype(np.uint8)))
    return picture


def _tiff_bands(file: Any, max_pixels: int) -> np.ndarray:
    """Reads a TIFF's one plane upright, as (rows, columns, bands). It raises for a stack."""
    series, *others = file.series
    sizes = dict(zip(series.axes, series.shape, strict=True))
    height, width, bands = sizes.get("Y", 1), sizes.get("X", 1), sizes.get("S", 1)
    planes = series.size // (height * width * bands) + sum(s.size >= series.size for s in others)
    if planes > 1:
        raise ValueError(f"it is a stack of {planes} planes; save the one that the model sees")
    if height * width > max_pixels:
        raise ValueError(f"it is over the limit of {max_pixels:,} pixels")
    values = series.asarray()
    values = np.moveaxis(values, series.axes.index("S"), -1) if "S" in sizes else values
    values = values.reshape(height, width, bands)
    values = values.astype(np.uint8) if values.dtype == bool else values
    return upright(values, series.keyframe.tags.valueof("Orientation", 1))


def read_tiff(path: PathLike, max_pixels: int) -> Image.Image | Deep:
    """Reads a TIFF, with the depth, orientation, transparency and no-data value that it states."""
    require_bridge("tifffile", "imagecodecs", extra="photos")
    import tifffile

    with tifffile.TiffFile(path) as file:
        values, page = _tiff_bands(file, max_pixels), file.series[0].keyframe
        no_data, palette = page.tags.valueof(_NO_DATA), np.asarray(page.colormap)
    space, bits = tifffile.PHOTOMETRIC(page.photometric).name, page.bitspersample
    if space == "YCBCR" and "JPEG" in tifffile.COMPRESSION(page.compression).name:
        space = "RGB"  # the decoder has converted it
    alpha, kinds = None, tifffile.EXTRASAMPLE
    if page.extrasamples and page.extrasamples[-1] != kinds.UNSPECIFIED:
        values, alpha = values[..., :-1], values[..., -1]
        if page.extrasamples[-1] == kinds.ASSOCALPHA and values.dtype.kind == "u":
            opacity = np.maximum(alpha, 1)[..., None] / (2**bits - 1)
            values = np.minimum(values / opacity, 2**bits - 1).round().astype(values.dtype)
    if space == "MINISBLACK" and values.shape[2] == 3:  # as GDAL marks three bands
        space = "RGB"
    if space not in _SPACES:
        raise ValueError(f"its colours are stored as {space}; save it as RGB")
    mode, bands = _SPACES[space]
    if values.shape[2] != bands:
        raise ValueError(
            f"it has {values.shape[2]} bands; save the one or three that the model sees"
        )
    if mode == "P":
        colours = palette.T >> 8 if palette.max() > 255 else palette.T
        return _picture(colours.astype(np.uint8)[values[..., 0]], 8, alpha)
    if mode not in ("L", "RGB"):
        upper = (values >> (bits - 8)).astype(np.uint8)
        return Image.frombytes(mode, upper.shape[1::-1], upper.tobytes())
    missing = None if no_data is None else (values == values.dtype.type(float(no_data))).all(axis=2)
    picture = _picture(_inverted(values, bits) if space == "MINISWHITE" else values, bits, alpha)
    return picture._replace(missing=missing) if isinstance(picture, Deep) else picture


def read_dicom(path: PathLike) -> Image.Image | Deep:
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
        colours = pydicom.pixels.apply_color_lut(values, file)
        return _picture(colours[..., :3], 8 * colours.itemsize)
    if file.PhotometricInterpretation == "MONOCHROME1":
        values = _inverted(values, file.BitsStored)
    rescaled = pydicom.pixels.apply_modality_lut(values, file)
    if not np.array_equal(rescaled, values):
        return Deep(rescaled.astype(np.float32))
    return _picture(np.atleast_3d(values), file.BitsStored)


def colour_bits(image: Any) -> int:
    """Returns the depth that an opened file states, if Pillow would cut it to 8 bits; else 8."""
    if image.mode not in ("RGB", "RGBA", "LA"):
        return 8
    if image.format == "JPEG2000":
        content = Path(image.filename).read_bytes()
        return max(content[content.index(_JPEG_2000_SIZES) + 42] % 128 + 1, 8)
    if image.format == "PPM" and image.tile[0].codec_name == "ppm":
        return max(image.tile[0].args[1].bit_length(), 8)
    return 16 if image.format == "PNG" and "16" in image.tile[0].args else 8


def read_deep_colour(image: Any, bits: int) -> Image.Image | Deep:
    """Reads the file of a picture that Pillow has opened, with all of its `colour_bits`."""
    require_bridge("imagecodecs", extra="photos")
    import imagecodecs

    if image.format == "PPM":  # after its header come the bare values
        count, start = 3 * image.width * image.height, image.tile[0].offset
        values = np.fromfile(image.filename, ">u2", count, offset=start).astype(np.uint16)
        return _picture(values.reshape(image.height, image.width, 3), bits)
    codec = "png" if image.format == "PNG" else "jpeg2k"
    values = imagecodecs.imread(Path(image.filename).read_bytes(), codec)
    if values.shape[2] in (2, 4):
        return _picture(values[..., :-1], bits, values[..., -1])
    return _picture(values, bits)


def was_misread(path: PathLike, is_deep: bool) -> bool:
    """Says whether releases up to e1f7524 could read wrong pixels from a file."""
    if (kind := scientific_format(path)) == DICOM:
        return False
    if kind != TIFF and not is_deep:
        return False
    if kind != TIFF:
        with Image.open(path) as image:
            return colour_bits(image) > 8 and image.tile[0].args != "RGB;16B"
    import tifffile

    with tifffile.TiffFile(path) as file:
        tags = file.series[0].keyframe.tags
        return tags.valueof("Orientation", 1) != 1 or _NO_DATA in tags
