"""Draws the page of a work folder's sweeps: the best setting, plots, the table and each fit."""

import statistics
from collections import defaultdict
from typing import Any, NamedTuple

from ..pipelines.concepts.job_records import DONE
from ..workdir.paths import told_apart
from .canvas import Canvas
from .charts import HEIGHT, WIDTH, Chart, Point, chart
from .evaluation import markdown, page_cell, page_grid, page_of
from .stored import Json, Stored

_JUDGED_BY = "median_remainder"  # which needs neither labels, test images nor a validity table
_PLOTTED = {
    "median_remainder": "Median remainder",
    "median_r2": "Median R², held out",
    "reliable_concepts": "Reliable concepts",
    "x_factuality": "X-Factuality",
    "accuracy": "Accuracy",
    "seconds": "Seconds",
}
_CLASSES_SHOWN = 30


class _Setting(NamedTuple):
    """The finished fits that differ only in their seed."""

    values: dict[str, str]  # of the swept flags, as the page shows them
    rows: list[Json]

    def name(self, without: str | None = None) -> str:
        """Writes the setting as flags, leaving one out."""
        named = (f"{flag}={value}" for flag, value in self.values.items() if flag != without)
        return " ".join(named)

    def point(self, measure: str, place: float = 0) -> Point | None:
        """Returns a measure's mean and standard deviation over the seeds, if it was measured."""
        if not (values := [row[measure] for row in self.rows if row.get(measure) is not None]):
            return None
        spread = statistics.stdev(values) if len(values) > 1 else 0
        return Point(place, statistics.mean(values), spread)


def _settings(rows: list[Json], swept: list[str]) -> list[_Setting]:
    """Groups the finished fits by their swept flags, in the table's order."""
    done = [row for row in rows if row["status"] == DONE]
    shown = {flag: told_apart([_flag_value(row[flag]) for row in done]) for flag in swept}
    groups = defaultdict(list)
    for index, row in enumerate(done):
        groups[tuple(shown[flag][index] for flag in swept)].append(row)
    return [_Setting(dict(zip(swept, key, strict=True)), own) for key, own in groups.items()]


def _flag_value(value: Any) -> str:
    """Writes a flag's value as it would be given."""
    return "default" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _charts(settings: list[_Setting], flag: str) -> list[Chart]:
    """Plots each measure against one flag, with a line for each setting of the other flags.

    A measure that is the same in all is left out.
    """
    given = {setting.values[flag]: setting.rows[0][flag] for setting in settings}
    numbers = sorted((shown for shown in given if isinstance(given[shown], int | float)), key=float)
    places = [*(shown for shown in given if shown not in numbers), *numbers]
    charts = []
    for measure, title in _PLOTTED.items():
        lines = defaultdict(list)
        for setting in settings:
            if point := setting.point(measure, places.index(setting.values[flag])):
                lines[setting.name(without=flag)].append(point)
        if len(places) > 1 and len({point[1:] for line in lines.values() for point in line}) > 1:
            ordered = {name: sorted(line) for name, line in lines.items()}
            charts.append(chart(title, ordered, dict(enumerate(places))))
    return charts


def _best(settings: list[_Setting]) -> dict[str, Any] | None:
    """Finds the setting with the lowest remainder, and those within the seeds' spread of it."""
    scored = [(point, s) for s in settings if (point := s.point(_JUDGED_BY))]
    if len(scored) < 2:
        return None
    (score, best), *others = sorted(scored, key=lambda pair: pair[0].value)
    close = [s.name() for p, s in others if p.value - score.value <= p.spread + score.spread]
    return {"setting": best, "score": score, "close": close}


def _loss_chart(curve: list[list[float]] | None) -> Chart | None:
    """Plots an adam fit's loss against its steps."""
    if not curve:
        return None
    ticks = {step: str(step) for step, _ in curve}
    return chart("Loss by step", {"": [Point(step, loss) for step, loss in curve]}, ticks)


def draw(canvas: Canvas, stored: Stored[Json]) -> None:
    """Draws the page, and writes its tables as Markdown."""
    results, sweep = stored.value, stored.value["sweep"]
    every, *others = results["tables"]
    settings = _settings(every["rows"], sweep["swept"])
    fits = [
        {
            "row": row,
            "name": setting.name(),
            "leading": sweep["fits"][row["folder"]]["leading"],
            "losses": _loss_chart(sweep["fits"][row["folder"]]["loss_curve"]),
        }
        for setting in settings
        for row in setting.rows
    ]
    canvas.page(
        page_of(stored),
        "sweep.html",
        stored,
        best=_best(settings),
        plots={flag: _charts(settings, flag) for flag in sweep["swept"]},
        tables=[table | {"grid": page_grid(table)} for table in (every, *others)],
        fits=fits,
        folders={fit["row"]["folder"] for fit in fits},
        cell=page_cell,
        size=(WIDTH, HEIGHT),
        classes_shown=_CLASSES_SHOWN,
    )
    text = "\n\n".join(filter(None, [stored.notice, markdown(results)]))
    canvas.files[f"{stored.name.rpartition('/')[0]}/tables.md"] = text.encode(errors="replace")
