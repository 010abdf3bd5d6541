"""Draws concepts' weights or contributions as a Matplotlib figure."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def bar_chart(terms: Sequence[Any], title: str, axis: str) -> "Figure":
    """Draws a horizontal bar for each term, hatched if the term is not to be relied on.

    Each term must have a `label`, a `value` and a `poor` flag.
    """
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6, 1.1 + 0.28 * len(terms)), layout="constrained")
    pyplot.close(figure)  # or a notebook would show it twice
    axes.barh(
        range(len(terms)),
        [term.value for term in terms],
        color=["#d9531e" if term.value >= 0 else "#2a6fb0" for term in terms],
        hatch=["///" if term.poor else "" for term in terms],
        edgecolor="white",
    )
    # Names are the user's text: a dollar sign must not start a formula.
    axes.set_yticks(range(len(terms)), [term.label for term in terms], parse_math=False)
    axes.set_title(title, parse_math=False)
    note = "\nhatched: not to be relied on" if any(term.poor for term in terms) else ""
    axes.set_xlabel(axis + note, parse_math=False)
    axes.axvline(0, color="0.4", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    return figure
