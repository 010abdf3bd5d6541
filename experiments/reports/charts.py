"""Lays out small line charts, which a page draws as SVG without a plotting library."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

WIDTH, HEIGHT = 340, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 316, 12, 160
_MOST_TICKS = 6


class Point(NamedTuple):
    """A value at a place along a chart, and how far it spreads either way."""

    place: float
    value: float
    spread: float = 0


class Chart(NamedTuple):
    """A chart in pixels. Each of a line's points is its x, its y and the half height of its bar."""

    title: str
    lines: list[tuple[str, list[Point]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _labels(values: np.ndarray) -> list[str]:
    """Formats an axis's values with as few digits as tell them apart, and at least two."""
    for digits in range(2, 8):
        labels = [
            f"{value:.{digits}g}" if abs(value) < 100 else f"{value:,.0f}" for value in values
        ]
        if len(set(labels)) == len(labels):
            break
    return labels


def chart(title: str, lines: Mapping[str, Sequence[Point]], ticks: Mapping[float, str]) -> Chart:
    """Scales lines to a chart's pixels. `ticks` labels places along it, from first to last."""
    points = [point for line in lines.values() for point in line]
    low = min(point.value - point.spread for point in points)
    high = max(point.value + point.spread for point in points)
    levels = np.unique(np.linspace(low, high, 3))
    scale = (_BOTTOM - _TOP) / (high - low or 1)

    def x(place: float) -> float:
        return round(float(np.interp(place, [min(ticks), max(ticks)], [_LEFT + 14, _RIGHT])), 1)

    def y(value: float) -> float:
        return round((_TOP + _BOTTOM) / 2 - (value - (low + high) / 2) * scale, 1)

    placed = [
        (name, [Point(x(p.place), y(p.value), round(p.spread * scale, 1)) for p in line])
        for name, line in lines.items()
    ]
    shown = list(ticks.items())[:: -(-len(ticks) // _MOST_TICKS)]
    y_ticks = [(y(level), label) for level, label in zip(levels, _labels(levels), strict=True)]
    return Chart(title, placed, [(x(place), label) for place, label in shown], y_ticks)
