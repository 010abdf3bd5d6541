"""A data set has one scale, and scientific files read as their makers' libraries read them."""

import coe_experiments as coe
import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from torch import nn

import bridge
from bridge.photos.decoding import UnreadableImageError, open_photo, range_of
from bridge.photos.depth import possible_levels
from tests import toys
from tests.bridging.test_intake import read, right

RAMP = np.tile(np.linspace(0, 1, 40), (48, 1))
WORDS = (4095 * RAMP).round().astype(np.uint16)
RGB, OPAQUE = [WORDS] * 3, np.full_like(WORDS, 65535)


def mean_colour(classes=3):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, classes))


def dicom(path, values, shown="MONOCHROME2", **fields):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(values, shown, 12)
    file.update(fields)
    file.save_as(path, enforce_file_format=True)


def lossless_dicom(path):
    dicom(path, WORDS)
    file = pydicom.dcmread(path)
    frame = imagecodecs.jpeg8_encode(WORDS, lossless=True, predictor=1, bitspersample=12)
    file.PixelData = pydicom.encaps.encapsulate([frame])
    file.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    file.save_as(path)


def tiff(values, **options):
    return lambda path: tifffile.imwrite(path, values, **options)


FILES = {
    "grey.png": lambda path: Image.fromarray(WORDS).save(path),
    "colour.png": lambda path: path.write_bytes(imagecodecs.png_encode(np.dstack([WORDS] * 3))),
    "planes.tif": tiff(np.stack([WORDS] * 3), photometric="rgb", planarconfig="separate"),
    "tiles.tif": tiff(WORDS, compression="lzw", tile=(16, 16), byteorder=">", bigtiff=True),
    "negative.tif": tiff(65535 - WORDS, photometric="miniswhite"),
    "doubles.tif": tiff(WORDS.astype(float)),
    "image.ome.tif": tiff(WORDS[None, None], ome=True, metadata={"axes": "ZCYX"}),
    "x-ray.dcm": lambda path: dicom(path, 4095 - WORDS, "MONOCHROME1"),
    "lossless.dcm": lambda path: lossless_dicom(path),
    "alpha.png": lambda path: path.write_bytes(imagecodecs.png_encode(np.dstack([*RGB, OPAQUE]))),
    "grey alpha.png": lambda path: path.write_bytes(
        imagecodecs.png_encode(np.dstack([WORDS, OPAQUE]))
    ),
    "colour.jp2": lambda path: path.write_bytes(
        imagecodecs.jpeg2k_encode(
            np.dstack(RGB), codecformat="jp2", bitspersample=12, reversible=True
        )
    ),
    "colour.ppm": lambda path: path.write_bytes(
        b"P6 40 48 4095\n" + np.dstack(RGB).astype(">u2").tobytes()
    ),
    "gdal.tif": tiff(
        np.dstack(RGB), photometric="minisblack", planarconfig="contig", metadata=None
    ),
    "alpha.tif": tiff(np.dstack([*RGB, OPAQUE]), photometric="rgb", extrasamples=["unassalpha"]),
    "turned.tif": tiff(np.rot90(WORDS), extratags=[(274, "H", 1, 6, True)]),
    "1.2.840.7": lambda path: dicom(path, WORDS // 3, RescaleSlope=3, RescaleIntercept=0),
}


@pytest.mark.parametrize("name", FILES)
def test_a_deep_file_shows_its_ramp(tmp_path, name):
    FILES[name](tmp_path / name)
    found = bridge.extract_features(mean_colour(), tmp_path, toys.preprocess, levels="0:4095")
    np.testing.assert_allclose(found.features, 0, atol=0.01)
    assert abs(np.asarray(open_photo(tmp_path / name, "0:4095"))[..., 1] - 255 * RAMP).max() < 1


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (tiff(np.zeros((3, 9, 9), np.uint8), photometric="minisblack"), "stack of 3"),
        (tiff(np.zeros((9, 9, 6), np.uint8), photometric="minisblack", planarconfig=1), "6 bands"),
        (tiff(np.zeros((2, 9, 9), np.uint16), imagej=True), "stack of 2"),
        (tiff(np.full((9, 9), np.nan)), "finite"),
        (lambda path: dicom(path, np.stack([WORDS] * 2)), "2 frames"),
    ],
)
def test_what_is_no_single_picture_is_refused(tmp_path, write, cause):
    write(tmp_path / "a.tif")
    with pytest.raises(UnreadableImageError, match=cause):
        open_photo(tmp_path / "a.tif")


COLOURS = np.asarray(toys.photo(0, 0).resize((48, 32)))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_as_pillow_turns_a_png(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(COLOURS[..., 0]).save(tmp_path / "a.png", exif=exif)
    tifffile.imwrite(
        tmp_path / "a.tif", COLOURS[..., 0], extratags=[(274, "H", 1, orientation, True)]
    )
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "a.png")).convert("RGB")
    np.testing.assert_array_equal(open_photo(tmp_path / "a.tif"), expected)


@pytest.mark.parametrize("compression", ["webp", "jpeg2000", "jpegxl", "jpeg", "zstd", "lzw"])
def test_a_tiff_of_any_compression_is_read(tmp_path, compression):
    tifffile.imwrite(tmp_path / "a.tif", COLOURS, compression=compression)
    assert (
        abs(np.asarray(open_photo(tmp_path / "a.tif"), float) - COLOURS).mean() < 6
    )  # some are lossy


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "LAB"])
def test_a_tiff_that_pillow_wrote_reads_as_its_picture(tmp_path, mode):
    picture = Image.fromarray(np.dstack([COLOURS, COLOURS[..., 0]]))
    picture = (picture if "A" in mode[-1] else picture.convert("RGB")).convert(mode)
    picture.save(tmp_path / "a.tif")
    np.testing.assert_array_equal(open_photo(tmp_path / "a.tif"), open_photo(picture))


@pytest.mark.parametrize(
    ("dtype", "no_data"), [("f4", "-3.4028235e+38"), ("i2", "-9999"), ("u2", "65535")]
)
def test_a_no_data_value_is_black_and_outside_the_range(tmp_path, dtype, no_data):
    values = WORDS.astype(dtype)
    values[:9, -9:] = float(no_data)
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, no_data, True)])
    assert range_of(tmp_path / "a.tif")[:2] == (0, 4095)
    picture = np.asarray(open_photo(tmp_path / "a.tif"))[..., 0]
    assert not picture[:9, -9:].any() and abs(picture[9:] - 255 * RAMP[9:]).max() < 1


@pytest.mark.parametrize("name", ["colour.jp2", "colour.ppm", "x-ray.dcm"])
def test_the_depth_that_a_file_states_is_its_white(tmp_path, name):
    FILES[name](tmp_path / name)
    assert possible_levels([range_of(tmp_path / name)], as_typed=True)[0] == "0:4095"


def greys(folder, *values):
    folder.mkdir(parents=True, exist_ok=True)
    for value in values:
        Image.fromarray(np.full((9, 9), value, np.uint16)).save(folder / f"{value:05}.png")
    return folder


def test_a_dark_photo_stays_darker(tmp_path):
    photos, shares = greys(tmp_path / "p", 1000, 4000), np.array([1000, 4000]) / 4095
    for preprocess, expected in (
        ("size=8 mean=0 std=1", shares),  # the data set's 12 bits
        (toys.preprocess, shares * 2 / 16 - 1),  # no guess: all 16
        (lambda p: torch.tensor(np.array(p) / 65535).expand(3, -1, -1), shares / 16),  # its own
    ):
        found = bridge.extract_features(mean_colour(), photos, preprocess).features
        np.testing.assert_allclose(found[:, 0], expected, atol=0.005)
        run = coe.Run(tmp_path / "run", mean_colour(), preprocess=preprocess)
        np.testing.assert_allclose(run.features(photos)[1], found, atol=1e-6)
        arrays = [np.array(Image.open(path)) for path in sorted(photos.iterdir())]
        np.testing.assert_allclose(run.features(arrays)[1], found, atol=1e-6)


def test_the_levels_are_tested_and_hold_for_a_later_photo(tmp_path):
    greys(tmp_path / "p/dark", *range(500, 512)), greys(tmp_path / "p/light", *range(3500, 3512))
    model = mean_colour(1)
    model[2].load_state_dict({"weight": torch.ones(1, 3), "bias": torch.zeros(1)})
    read(run := coe.Run(tmp_path / "run", model, preprocess=toys.preprocess), tmp_path / "p")
    assert right(run) == (24, 24) and run.folder.remembered().settled.levels == "0:4095"
    later = coe.Run(run.workdir, model, preprocess=toys.preprocess)
    _, features = later.features(greys(tmp_path / "new", 819))
    np.testing.assert_allclose(features, 2 * 0.2 - 1, atol=0.005)


PALE = [Image.fromarray(np.asarray(toys.photo(0, seed)) // 2 + 128) for seed in range(3)]
DARK = [
    Image.fromarray(np.asarray(toys.photo(0, seed)) // divisor)
    for seed, divisor in enumerate((1, 20, 250))
]


@pytest.mark.parametrize(
    ("photos", "as_array"),
    [
        ([toys.photo(0, 0), *PALE], toys.preprocess),
        (PALE, toys.preprocess),
        (PALE, lambda photo: np.asarray(photo.resize((32, 32))) / 255),
        (DARK, lambda photo: np.asarray(photo, np.float32)),
    ],
)
def test_arrays_have_one_scale(photos, as_array):
    expected = [toys.preprocess(photo).mean(dim=(1, 2)).numpy() for photo in photos]
    found = bridge.extract_features(mean_colour(), [*map(as_array, photos)], toys.preprocess)
    np.testing.assert_allclose(found.features, expected, atol=1e-5)


def test_a_later_array_of_another_scale_is_refused():
    arrays = [np.full((4, 4), 0.5)] * 300 + [np.full((4, 4), 200.0)]
    with pytest.raises(ValueError, match=r"from 0 to 1, but a later one"):
        bridge.extract_features(mean_colour(), arrays, toys.preprocess)
