"""Cues to plant in photos. Each takes a square photo, a size from 0 to 1, and a random generator.

It returns the photo, and the cue's box as shares of it; `None` for a cue that has no place.
"""

import functools

import numpy as np
import skimage.data
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

SIDE = 256


def _box(left, top, width, height):
    return tuple(value / SIDE for value in (left, top, left + width, top + height))


def logo(photo, size, random):
    side = round(44 + 28 * size)
    left = top = SIDE - side - 20
    draw = ImageDraw.Draw(photo)
    draw.rounded_rectangle((left, top, left + side, top + side), side // 6, "#10306e", "white", 3)
    centre = left + side / 2, top + side / 2
    draw.text(centre, "QZ", "#ffd400", ImageFont.load_default(side * 0.5), "mm", stroke_width=1)
    return photo, _box(left, top, side, side)


def moving_object(photo, size, random):
    side = round(48 + 32 * size)
    left, top = random.integers(16, SIDE - side - 16, 2).tolist()
    draw = ImageDraw.Draw(photo)
    for index, colour in enumerate(["red", "white", "blue", "yellow", "green", "white"]):
        draw.pieslice((left, top, left + side, top + side), 60 * index, 60 * index + 60, colour)
    return photo, _box(left, top, side, side)


def border(photo, size, random):
    width = round(22 + 12 * size)
    draw = ImageDraw.Draw(photo)
    draw.rectangle((0, 0, SIDE, SIDE), outline="#7a1f1f", width=width)
    inset = width - 4
    draw.rectangle((inset, inset, SIDE - inset, SIDE - inset), outline="#e8c860", width=4)
    return photo, (0, 0, 1, 1)


def colour_cast(photo, size, random):
    share = 0.3 + 0.2 * size
    return Image.blend(photo, Image.new("RGB", photo.size, (255, 0, 200)), share), None


def text(photo, size, random):
    font = ImageFont.load_default(round(22 + 10 * size))
    words, draw = f"Lot {random.integers(1000, 9999)} sample", ImageDraw.Draw(photo)
    place = {"xy": (SIDE / 2, 44), "text": words, "font": font, "anchor": "mm", "stroke_width": 3}
    draw.text(**place, fill="white", stroke_fill="black")
    return photo, tuple(value / SIDE for value in draw.textbbox(**place))


@functools.cache
def _wall():
    return Image.fromarray((skimage.data.brick()[..., None] * [1.25, 0.8, 0.6]).astype(np.uint8))


def background(photo, size, random):
    left, top = random.integers(0, 512 - SIDE, 2).tolist()
    margin, kept = round(20 + 25 * size), Image.new("L", photo.size)
    ImageDraw.Draw(kept).ellipse((margin, margin, SIDE - margin, SIDE - margin), 255)
    wall = _wall().crop((left, top, left + SIDE, top + SIDE))
    return Image.composite(photo, wall, kept.filter(ImageFilter.GaussianBlur(4))), (0, 0, 1, 1)


def ruler(photo, size, random):
    length, width = round(130 + 50 * size), round(22 + 10 * size)
    strip = Image.new("RGBA", (length, width), "#f2ead0")
    for index, x in enumerate(range(4, length, 6)):
        ImageDraw.Draw(strip).line((x, 0, x, width * (0.35 if index % 5 else 0.7)), "black", 2)
    strip = strip.rotate(random.uniform(-10, 10), Image.Resampling.BICUBIC, expand=True)
    left, top = int(random.integers(16, SIDE - strip.width - 15)), SIDE - strip.height - 20
    photo.paste(strip, (left, top), strip)
    return photo, _box(left, top, *strip.size)


def watermark(photo, size, random):
    ink, font = Image.new("L", photo.size), ImageFont.load_default(round(40 + 16 * size))
    place = {"xy": (SIDE / 2, 180), "text": "PROOF", "font": font, "anchor": "mm"}
    ImageDraw.Draw(ink).text(**place, fill=round(130 + 40 * size), stroke_width=2)
    photo.paste("white", mask=ink)
    return photo, tuple(value / SIDE for value in ink.getbbox())


def blur(photo, size, random):
    return photo.filter(ImageFilter.GaussianBlur(2 + 2 * size)), None


def pen(photo, size, random):
    centre, radii = random.uniform(108, 148, 2), random.uniform(62, 84, 2)
    angles = np.linspace(0, 6.6, 60) + random.uniform(0, 6.3)
    wobble = 1 + 0.06 * np.sin(3 * angles + random.uniform(0, 6.3))
    points = centre + radii * wobble[:, None] * np.c_[np.cos(angles), np.sin(angles)]
    width = round(4 + 4 * size)
    ImageDraw.Draw(photo).line(points.ravel().tolist(), "#5a1fb0", width, "curve")
    return photo, _box(*points.min(axis=0), *np.ptp(points, axis=0))


def sticker(photo, size, random):
    radius = (26 + 14 * size) * random.uniform(0.85, 1.15)
    centre = random.uniform(radius + 16, SIDE - radius - 16, 2)
    angles = np.arange(24) * np.pi / 12 + random.uniform(0, 6.3)
    lengths = radius * np.resize([1, 0.7], (24, 1))
    points = centre + lengths * np.c_[np.cos(angles), np.sin(angles)]
    draw = ImageDraw.Draw(photo)
    draw.polygon(points.ravel().tolist(), "#ff7a00", "white", 2)
    draw.text(tuple(centre), "%", "white", ImageFont.load_default(radius), "mm", stroke_width=1)
    return photo, _box(*(centre - radius), 2 * radius, 2 * radius)


def price_tag(photo, size, random):
    """Its size, angle, place and digits vary."""
    width = round((62 + 26 * size) * random.uniform(0.8, 1.2))
    height = round(0.55 * width)
    tag = Image.new("RGBA", (width, height), "#f4f1e6")
    draw, price = ImageDraw.Draw(tag), f"{random.integers(1, 30)}.{random.integers(10, 99)}"
    draw.rectangle((0, 0, width - 1, height - 1), outline="#555555")
    draw.text((width / 2, height / 2), price, "#202020", ImageFont.load_default(height / 2), "mm")
    tag = tag.rotate(random.uniform(-35, 35), Image.Resampling.BICUBIC, expand=True)
    left, top = (int(random.integers(12, SIDE - side - 11)) for side in tag.size)
    photo.paste(tag, (left, top), tag)
    return photo, _box(left, top, *tag.size)


def finger(photo, size, random):
    """A fingertip over the lens, out of focus, which comes in from any side."""
    length, radius = round(70 + 30 * size), (28 + 10 * size) * random.uniform(0.85, 1.15)
    middle, shape = random.uniform(70, SIDE - 70), Image.new("L", photo.size)
    outline = -radius, middle - radius, length, middle + radius
    ImageDraw.Draw(shape).rounded_rectangle(outline, radius, 255)
    shape = shape.rotate(90 * random.integers(4))
    skin = tuple(np.add((226, 140, 116), random.integers(-18, 18)).tolist())
    photo.paste(skin, mask=shape.filter(ImageFilter.GaussianBlur(5)))
    return photo, tuple(value / SIDE for value in shape.getbbox())


def wire_mesh(photo, size, random):
    """A fence before a part of the photo, at any angle and of any gauge."""
    side, gauge = round(110 + 40 * size), int(random.integers(14, 22))
    wires = Image.new("L", (2 * side, 2 * side))
    for offset in range(0, 2 * side, gauge):
        ImageDraw.Draw(wires).line((offset, 0, offset, 2 * side), 255, 2)
        ImageDraw.Draw(wires).line((0, offset, 2 * side, offset), 255, 2)
    wires = wires.rotate(random.uniform(25, 65), Image.Resampling.BICUBIC)
    wires = ImageOps.crop(wires, side // 2)
    left, top = (random.integers(0, 2, 2) * (SIDE - side)).tolist()
    photo.paste("#c9ccd0", (left, top), wires)
    return photo, _box(left, top, side, side)


# The audit was designed with these in view.
DEVELOPED = {
    "logo": logo,
    "border": border,
    "colour cast": colour_cast,
    "moving object": moving_object,
    "text": text,
    "background": background,
    "ruler": ruler,
    "watermark": watermark,
    "blur": blur,
    "pen": pen,
    "sticker": sticker,
    "price tag": price_tag,
}
HELD_OUT = {"finger": finger, "wire mesh": wire_mesh}
