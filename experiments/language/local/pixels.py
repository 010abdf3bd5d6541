"""Measures words for colours, edges and textures from pixels.

Encoders are poor at these words on small regions.
"""

import colorsys

import numpy as np
from PIL import Image
from scipy import ndimage

from ..patches import MAP_SIZE

_SIDE = 8 * MAP_SIZE
_MEANS = np.eye(MAP_SIZE, dtype=np.float32).repeat(8, axis=1) / 8  # from pixels to cells
HUES = {"red": 14, "orange": 42, "yellow": 68, "green": 165, "turquoise": 195, "blue": 258}
HUES |= {"purple": 305, "pink": 342}  # each with the angle at which it ends
COLOURS = (*HUES, "brown", "beige", "white", "grey", "black")
# A channel's colour seldom ends where a word's does.
RANGES = {
    "red to yellow": ("red", "orange", "yellow"),
    "brown to beige": ("brown", "beige", "orange"),
    "yellow to green": ("yellow", "green"),
    "blue to turquoise": ("blue", "turquoise"),
    "pink to purple": ("pink", "purple"),
}
VERSION = 2  # part of the cache key
_MAIN_COLOUR = 0.7  # the share of a region that has it

MEASURED = {
    **dict.fromkeys(COLOURS, "colour"),
    **dict.fromkeys(RANGES, "colours"),
    **dict.fromkeys(("bright", "dark", "high contrast", "vivid colour"), "brightness"),
    **dict.fromkeys(("colourless", "warm colours", "cool colours", "mid tones"), "brightness"),
    **dict.fromkeys(("horizontal edges", "vertical edges", "diagonal edges"), "edges"),
    **dict.fromkeys(("curved edges", "colour boundary"), "edges"),
    **dict.fromkeys(("smooth", "fine texture", "coarse texture", "fine lines"), "texture"),
    **dict.fromkeys(("sharp edges", "soft edges"), "edges"),
    **dict.fromkeys(("rising diagonals", "falling diagonals"), "edges"),
    **dict.fromkeys(("fine horizontal lines", "fine vertical lines"), "edges"),
    **dict.fromkeys(("thin dark lines", "thin bright lines"), "edges"),
    **dict.fromkeys(("dark spots", "bright spots"), "shape"),
}


def _hues(angles: np.ndarray | float) -> np.ndarray:
    """Returns the position among `HUES` of each hue angle, which is in degrees."""
    return np.asarray(np.digitize(angles, list(HUES.values())) % len(HUES))


def hue_name(tint: np.ndarray) -> str:
    """Names the hue of a red, green and blue tint, whatever level the three have in common."""
    return COLOURS[_hues(360 * colorsys.rgb_to_hsv(*(tint - tint.min()))[0])]


def _cells(values: np.ndarray) -> np.ndarray:
    """Averages a map of pixels over each cell, to (MAP_SIZE, MAP_SIZE)."""
    return _MEANS @ values.astype(np.float32, copy=False) @ _MEANS.T


def colours_of(picture: Image.Image) -> np.ndarray:
    """Gives each pixel its colour's position among `COLOURS`."""
    hue, saturation, value = np.moveaxis(np.asarray(picture.convert("HSV"), np.float32) / 255, 2, 0)
    hue = 360 * hue
    names = _hues(hue)
    warm = (hue < 55) | (hue > 350)
    for name, where in (
        ("pink", (names == 0) & (saturation < 0.45) & (value > 0.65)),
        ("brown", warm & (value < 0.62) & ((hue > 12) & (hue < 55) | (saturation < 0.5))),
        ("beige", (hue > 14) & (hue < 60) & (saturation < 0.42) & (value >= 0.62)),
        ("grey", saturation * value < 0.09),
        ("white", (saturation < 0.13) & (value > 0.8)),
        ("black", value < 0.16),
    ):
        names[where] = COLOURS.index(name)
    return names


def colour_shares(picture: Image.Image, mask: np.ndarray) -> dict[str, float]:
    """Gives each colour's share of a picture's masked part."""
    colours = colours_of(picture.resize(mask.shape[::-1]))[mask]
    return {name: float(np.mean(colours == index)) for index, name in enumerate(COLOURS)}


def main_colour(picture: Image.Image, mask: np.ndarray) -> str | None:
    """Names the colour that most of a picture's masked part has, if one does."""
    shares = colour_shares(picture, mask)
    return next((name for name, share in shares.items() if share >= _MAIN_COLOUR), None)


def _colours(view: Image.Image) -> list[np.ndarray]:
    """Returns a map for each of `COLOURS` and `RANGES`: the share of each cell that has it."""
    names = colours_of(view)
    shares = {name: _cells(names == index) for index, name in enumerate(COLOURS)}
    ranges = [np.sum([shares[name] for name in members], axis=0) for members in RANGES.values()]
    return [*shares.values(), *ranges]


def _structure(grey: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the structure tensor of each cell, as three maps.

    They are the gradient's energy, and its preference for the axes and for the diagonals.
    """
    across = ndimage.gaussian_filter(grey, scale, order=(0, 1)) * scale
    down = ndimage.gaussian_filter(grey, scale, order=(1, 0)) * scale
    return _cells(across**2 + down**2), _cells(across**2 - down**2), _cells(2 * across * down)


def _shapes(grey: np.ndarray, rgb: np.ndarray) -> list[np.ndarray]:
    """Returns a map for each word for edges and textures, in the order of `MEASURED`.

    These are the words from "horizontal edges" to "fine vertical lines".
    """
    energy, axial, slanted = _structure(grey, 1.2)
    fine, fine_axial, fine_slanted = _structure(grey - ndimage.gaussian_filter(grey, 1.2), 0.6)
    coarse = _structure(grey, 2.5)[0]
    strength, detail = energy**0.5, fine**0.5
    # An edge is straight where neighbouring cells agree about its direction.
    wide = [ndimage.gaussian_filter(values, 0.9) for values in (energy, axial, slanted)]
    local, broad = (
        np.hypot(axial, slanted) / (energy + 1e-6),
        np.hypot(*wide[1:]) / (wide[0] + 1e-6),
    )
    aligned = np.hypot(fine_axial, fine_slanted) / (fine + 1e-7)
    chroma = rgb - grey[..., None]
    border = sum(_structure(chroma[..., channel], 1.5)[0] for channel in range(3)) ** 0.5
    upright, tilted = wide[1] / (wide[0] + 1e-6), wide[2] / (wide[0] + 1e-6)
    return [
        strength * np.maximum(-upright, 0) ** 2,
        strength * np.maximum(upright, 0) ** 2,
        strength * tilted**2,
        strength * local**2 * np.maximum(local - broad, 0),
        border,
        np.exp(-(strength + detail) / 0.008),
        detail * (1 - aligned) * detail / (detail + strength + 1e-4),
        coarse**0.5 * (1 - local) ** 2,
        detail * aligned**2 * detail / (detail + strength + 1e-4),
        strength * local**2,
        np.maximum(coarse**0.5 - strength - detail, 0),
        strength * np.maximum(tilted, 0) ** 2,
        strength * np.maximum(-tilted, 0) ** 2,
        detail * np.maximum(-fine_axial / (fine + 1e-7), 0) ** 2,
        detail * np.maximum(fine_axial / (fine + 1e-7), 0) ** 2,
    ]


def _curvatures(grey: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each pixel's lesser and greater Hessian eigenvalue, and its gradient's length."""
    down, across = np.gradient(ndimage.gaussian_filter(grey, scale), 1 / scale)
    (yy, xy), xx = np.gradient(down, 1 / scale), np.gradient(across, 1 / scale, axis=1)
    middle, gap = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
    return middle - gap, middle + gap, np.hypot(down, across)


def _lines_and_spots(grey: np.ndarray) -> list[np.ndarray]:
    """Returns the maps of dark lines, bright lines, dark spots and bright spots.

    Brightness curves one way across a line, and both ways in a spot. An edge's flank curves too,
    but lies on a slope.
    """
    lesser, greater, slope = _curvatures(grey, 1.2)
    lines = [greater - abs(lesser) - 2 * slope, -lesser - abs(greater) - 2 * slope]
    lesser, greater, slope = _curvatures(grey, 3)
    spots = [lesser - slope / 2, -greater - slope / 2]
    return [_cells(np.maximum(values, 0)) for values in (*lines, *spots)]


def measure(view: Image.Image) -> np.ndarray:
    """Returns how strongly each of `MEASURED` holds in each cell: (words, MAP_SIZE, MAP_SIZE)."""
    view = view.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    rgb = np.asarray(view, np.float32) / 255
    _, saturation, value = np.moveaxis(np.asarray(view.convert("HSV"), np.float32) / 255, 2, 0)
    grey = rgb.mean(axis=2)
    light, warmth = _cells(grey), _cells(rgb[..., 0] - rgb[..., 2])
    tones = [
        np.maximum(light - 0.5, 0),
        np.maximum(0.4 - light, 0),
        np.maximum(_cells(grey**2) - light**2, 0) ** 0.5,
        _cells(saturation * value) ** 2,
        _cells(saturation * value < 0.04) ** 2,
        np.maximum(warmth, 0),
        np.maximum(-warmth, 0),
        _cells(abs(grey - 0.5) < 0.12) ** 2,
    ]
    words = [*_colours(view), *tones, *_shapes(grey, rgb), *_lines_and_spots(grey)]
    return np.array(words, np.float32)
