"""Each kind of cue, on pictures alone."""

import functools
import io
import types

import numpy as np
import pytest
import skimage.data
from coe_experiments.cues.checks import palette, read_cue
from coe_experiments.cues.checks.detail import Detail
from coe_experiments.cues.checks.overlay import fixed_overlay, moving_overlay
from coe_experiments.cues.checks.region import Region
from coe_experiments.cues.masks import box_mask, shift_beside
from coe_experiments.cues.photos import Photos
from coe_experiments.cues.processes import quality_of
from coe_experiments.language import boxes
from coe_experiments.pipelines.cause.backdrop import backdrop_of
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from tests.shapes import STAMP, grainy, shape, stamped


def photos_of(pictures):
    """A photo goes by its position."""
    photos = types.SimpleNamespace(view=lambda key: pictures[int(key)])
    photos.small = functools.partial(Photos.small, photos)
    photos.subject_map = lambda key: np.zeros((112, 112))
    return photos


def keys(start, stop):
    return [str(number) for number in range(start, stop)]


def overlay_in(pictures, members):
    return fixed_overlay(photos_of(pictures), keys(0, members), keys(members, len(pictures)))


def overlay_under(photos, masks, controls):
    donors = list(masks)[:12]
    return fixed_overlay(photos, donors, controls) or moving_overlay(
        photos, masks.items(), donors, controls
    )


def test_a_stamp_in_most_photos_is_found_without_a_pattern():
    pictures = [stamped(shape(0, i)) if i < 10 else shape(i // 15, i) for i in range(30)]
    stamp = overlay_in(pictures, 15)
    assert set(stamp.donors) == set(keys(0, 10)) and stamp.masks["0"][80:108, 80:108].all()
    np.testing.assert_array_equal(read_cue(stamp.to_json()).masks["3"], stamp.masks["3"])
    assert overlay_in(pictures[10:], 5) is None
    pink = Image.new("RGB", (224, 224), "hotpink")
    washed = [Image.blend(shape(0, i), pink, 0.3) for i in range(15)] + pictures[15:]
    assert overlay_in(washed, 15) is None
    assert overlay_in([Image.new("RGB", (224, 224), "tomato")] * 15 + pictures[15:], 15) is None


@pytest.mark.parametrize("softness", [0, 4])
def test_an_organ_that_is_framed_alike_is_no_overlay(softness):
    """The class's photos are those that happen to be aligned, as a pattern's are."""
    pictures = []
    for number, shift in enumerate([0] * 16 + [-8, -6, -4, 4, 6, 8] * 4):
        picture = shape(0, number)
        ImageDraw.Draw(picture).ellipse((90 + shift, 90, 190 + shift, 210), "white")
        pictures.append(picture.filter(ImageFilter.GaussianBlur(softness)))
    assert overlay_in(pictures, 16) is None


def test_a_stamp_that_moves_is_followed():
    corners = np.random.default_rng(0).integers(0, 168, (13, 2))
    pictures, masks = [shape(i // 13, i) for i in range(24)], {}
    for row, (left, top) in enumerate(corners.tolist()):
        pictures[row].paste(stamped(shape(0, 0)).crop(STAMP), (left, top))
        cells = np.zeros((14, 14))
        cells[(top + 28) // 16, (left + 28) // 16] = 1
        masks[str(row)] = cells
    photos = photos_of(pictures)
    stamp = overlay_under(photos, masks, keys(14, 24))
    assert stamp.moves and len(stamp.masks) == 12
    for key, mask in stamp.masks.items():
        corner = np.array(boxes.mask_box(mask)[:2]) * 224
        np.testing.assert_allclose(corner, corners[int(key)], atol=16)
    assert [stamp.is_in(photos, key) for key in ("12", "13")] == [True, False]
    scene = np.asarray(pictures[0])
    pictures[:13] = [Image.fromarray(np.roll(scene, c - corners[0], (1, 0))) for c in corners]
    assert overlay_under(photos, masks, keys(14, 24)) is None


def test_scratches_that_can_be_lined_up_are_no_overlay():
    pictures, masks = [shape(1, i).resize((3, 3)).resize((224, 224)) for i in range(24)], {}
    for row, column in enumerate(np.random.default_rng(0).integers(2, 12, 12).tolist()):
        ImageDraw.Draw(pictures[row]).line((16 * column + 8, 0, 16 * column + 8, 224), "white", 6)
        masks[str(row)] = np.outer(np.arange(14) == 7, np.arange(14) == column)
    assert overlay_under(photos_of(pictures), masks, keys(12, 24)) is None


def test_a_backdrop_is_one_cue_and_leaves_out_what_it_surrounds():
    pictures = [shape(i // 12, i) for i in range(24)]
    assert backdrop_of(photos_of(pictures), keys(0, 12), keys(12, 24)) is None
    for row in range(9):
        pictures[row] = ImageOps.expand(pictures[row].resize((128, 128)), 48, (200, 90 + row, 60))
    found = [
        backdrop_of(photos_of(pictures), keys(first, 12) + keys(0, first), keys(12, 24))
        for first in range(12)
    ]
    assert [mask is not None for mask in found] == [True] * 9 + [False] * 3
    np.testing.assert_allclose(
        boxes.mask_box(~found[0]), np.array([48, 48, 176, 176]) / 224, atol=0.02
    )


@pytest.fixture(scope="module")
def crops():
    photo, random = Image.fromarray(skimage.data.astronaut()), np.random.default_rng(0)
    return [photo.crop((x, y, x + 400, y + 400)) for x, y in random.integers(0, 112, (24, 2))]


def test_a_palette_is_given_and_its_control_is_another_photos(crops):
    pictures = [crops[0], ImageEnhance.Brightness(crops[1]).enhance(0.4), crops[2]]
    edit = palette.Palette(["1"], ["2"]).insert(photos_of(pictures), "0", 0)
    for edited, donor in zip(edit, pictures[1:], strict=True):
        ours, theirs = (np.quantile(one, [0.3, 0.5, 0.9], axis=(0, 1)) for one in (edited, donor))
        np.testing.assert_allclose(ours, theirs, atol=3)


def with_a_green_subject(picture):
    picture = picture.copy()
    ImageDraw.Draw(picture).ellipse((90, 90, 310, 310), (60, 160, 70))
    return picture


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (lambda picture: picture, None),
        (with_a_green_subject, None),
        (lambda picture: ImageEnhance.Contrast(picture).enhance(9), "clipped contrast"),
        (lambda picture: ImageEnhance.Contrast(picture).enhance(0.5), "washed-out contrast"),
        (lambda picture: ImageEnhance.Brightness(picture).enhance(0.5), "dark exposure"),
        (lambda p: Image.blend(p, Image.new("RGB", p.size, "blue"), 0.3), "blue colour cast"),
    ],
)
def test_a_cameras_sign_is_told_from_a_subjects_colour(crops, edit, name):
    own = np.array([palette.levels_of(edit(picture)) for picture in crops[:12]])
    others = np.array([palette.levels_of(picture) for picture in crops[12:]])
    shown = [sign.name for sign in palette.signs(own, others, 1) if sign.shown.mean() > 0.6]
    assert next(iter(shown), None) == name


@pytest.mark.parametrize("quality", [8, 14, 35, 75])
def test_a_jpegs_quality_is_read_from_its_pixels(quality):
    photo, file = Image.fromarray(skimage.data.chelsea()), io.BytesIO()
    photo.save(file, "JPEG", quality=quality)
    assert quality_of(Image.open(file)) == pytest.approx(quality, abs=1)
    assert quality_of(photo) == quality_of(Image.new("RGB", (40, 30), "grey")) == 100


def roughness(picture):
    return np.abs(np.diff(np.asarray(picture, float), axis=1)).mean()


def test_a_photo_takes_a_donors_fine_detail_and_none_of_its_outlines():
    plain = Image.new("RGB", (224, 200), "grey")
    pictures = [plain, grainy(shape(0, 1)), stamped(shape(0, 1)).resize((99, 99))]
    given, control = Detail(["1"], ["2"]).insert(photos_of(pictures), "0", 0)
    assert given.size == plain.size and roughness(given) > 5
    assert np.abs(np.asarray(control, int) - plain).max() <= 3


def test_a_subjects_texture_is_not_taken_from_beside_it():
    textured = Image.new("RGB", (224, 224), "grey")
    textured.paste(grainy(textured).crop((50, 50, 174, 174)), (50, 50))
    photos = photos_of([shape(0, 0), textured, grainy(shape(0, 1))])
    rim = ~box_mask((1 / 7, 1 / 7, 6 / 7, 6 / 7))
    cue = Detail(["1"], ["2"], {"1": rim})
    from_subject, from_processing = cue.insert(photos, "0", 0)
    assert roughness(from_subject) < 1.5 < 5 < roughness(from_processing)
    released = {"aspect": "detail", "donors": ["1"], "controls": ["2"], "from_the_rim": True}
    for stored in (cue.to_json(), released):
        np.testing.assert_array_equal(read_cue(stored).taken_from["1"], rim)


def test_a_palette_leaves_out_the_backdrop_that_is_a_finding_already():
    on_black = ImageOps.expand(Image.new("RGB", (112, 112), (40, 160, 60)), 56)
    photos = photos_of([shape(0, 0), on_black, shape(0, 1)])
    cue = palette.Palette(["1"], ["2"], {"1": box_mask((0.3, 0.3, 0.7, 0.7))})
    assert cue.insert(photos, "0", 0).picture.getcolors() == [(224 * 224, (40, 160, 60))]


def test_a_region_moves_beside_the_subject_and_its_control_brings_no_subject():
    """Each photo is of one colour, with a square of another in its upper left."""

    def square(ground, colour):
        picture = Image.new("RGB", (224, 224), ground)
        picture.paste(colour, (32, 32, 96, 96))
        return picture

    place = box_mask((32 / 224, 32 / 224, 96 / 224, 96 / 224))
    photos = photos_of([square("white", "red"), square("black", "blue"), square("yellow", "lime")])
    photos.subject_map = lambda key: place.astype(np.float32)
    edit = Region(["1"], ["2"], {"1": place}).insert(photos, "0", 0)
    with_cue, control = ({c: n / 64**2 for n, c in own.getcolors(9999)} for own in edit)
    assert with_cue[255, 0, 0] > 0.85 and with_cue[0, 0, 255] > 0.9 and (0, 0, 0) not in with_cue
    assert control[255, 0, 0] > 0.85 and control[255, 255, 0] > 0.7 and (0, 255, 0) not in control


def test_what_the_edge_of_a_photo_cuts_off_stays_at_that_edge():
    subject = box_mask((0, 0, 0.4, 0.4)).astype(np.float32)
    down, right = shift_beside(box_mask((0, 0.1, 0.3, 0.3)), subject)
    assert right == 0 and down >= 0.2 * 112
    assert shift_beside(~box_mask((0.2, 0.2, 0.8, 0.8)), subject) == (0, 0)


def test_a_thing_that_is_mostly_elsewhere_is_not_said_to_be_in_a_corner():
    corner = box_mask((0.8, 0, 1, 0.2))
    strewn = [corner | box_mask((0.2 * i, 0.4, 0.2 * i + 0.2, 1)) for i in range(4)]
    assert boxes.whereabouts([corner] * 4) == "in the upper right corner"
    assert boxes.whereabouts(strewn) is None


def test_a_tint_is_a_sign_beside_a_region_and_a_backdrop_is_none(crops):
    """Beside its region the tint has another hue, and the backdrop is gone."""
    middle, controls = box_mask((0.2, 0.2, 0.8, 0.8)), keys(12, 24)

    def tinted(picture):
        picture = Image.blend(picture, Image.new("RGB", picture.size, "orange"), 0.4)
        picture.paste((120, 120, 0), (80, 80, 320, 320))
        return picture

    def on_blue(picture):
        return ImageOps.expand(picture.resize((240, 240)), 80, "blue")

    for edit, region, is_a_sign in ((tinted, middle, True), (on_blue, ~middle, False)):
        photos = photos_of([*map(edit, crops[:12]), *crops[12:]])
        photos.measure = lambda measure, key, photos=photos: measure(photos.view(key))
        search = types.SimpleNamespace(
            photos=photos,
            found=[],
            controls=controls,
            survey=types.SimpleNamespace(class_of={key: int(key) % 2 for key in controls}),
            regions=types.SimpleNamespace(peculiar=dict.fromkeys(keys(0, 12), region)),
        )
        own = np.array([palette.levels_of(photos.view(key)) for key in keys(0, 12)])
        assert (palette._sign_of(search, own) is not None) == is_a_sign
