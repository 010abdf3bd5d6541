"""Draws an experiment's plot as a picture."""

import base64
import io
import itertools

import numpy as np

from ..evaluation.results import Plot
from ..workdir.paths import told_apart, without_folders


def plot_png(plot: Plot, title: str = "") -> bytes:
    """Draws a plot with matplotlib, and returns the bytes of a PNG file.

    A spread is a band around a line, or a bar across a point.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes, lines = figure.subplots(), []
    for (label, (x, values)), marker in zip(plot.series.items(), itertools.cycle("osD^vP*X")):
        x = [without_folders(tick, parts=2) if isinstance(tick, str) else tick for tick in x]
        y, spread = np.array(values, float), np.array((plot.spreads or {}).get(label, []))
        (line,) = axes.plot(x, y, marker=marker, linestyle="-" if plot.joined else "")
        lines.append(line)
        if len(spread) and plot.joined:
            axes.fill_between(x, y - spread, y + spread, color=line.get_color(), alpha=0.1, lw=0)
        elif len(spread):
            axes.errorbar(x, y, xerr=spread, color=line.get_color(), linestyle="", capsize=3)
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    axes.set_title(title, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    labels = told_apart(list(plot.series))
    legend = figure.legend(lines, labels, loc="outside right upper", frameon=False, fontsize=9)
    for text in (*legend.get_texts(), *axes.get_xticklabels()):
        text.set_parse_math(False)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return file.getvalue()


def png_url(content: bytes) -> str:
    """Encodes the bytes of a PNG file as a data URL."""
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"
