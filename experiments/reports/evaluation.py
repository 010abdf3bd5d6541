"""An experiment's results as JSON, CSV, Markdown, plots and a page; and the pages for raters."""

import base64
import io
import math
from pathlib import Path
from typing import Any

from ..evaluation.ratings import Study
from ..evaluation.results import Plot, Results, ResultTable
from ..inputs.tables import write_csv
from ..language.protocols import CRITERIA, RUBRIC
from ..workdir.formats import write_bytes, write_json
from .pages import write_page

FORMAT_VERSION = 1


def _grid(table: ResultTable) -> list[list[Any]]:
    columns = list(dict.fromkeys(column for row in table.rows for column in row))
    return [columns, *([row.get(column) for column in columns] for row in table.rows)]


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def _markdown(table: ResultTable) -> str:
    header, *rows = ([_cell(value).replace("|", "\\|") for value in row] for row in _grid(table))
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"## {table.title}", "", *lines, "", table.note]).rstrip() + "\n"


def _png(plot: Plot) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for (x, y), marker in zip(plot.series.values(), "osD^vP*X" * len(plot.series), strict=False):
        axes.plot(x, [math.nan if value is None else value for value in y], marker=marker)
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(
        axes.lines, list(plot.series), loc="outside right upper", frameon=False, fontsize=9
    )
    for text in (*legend.get_texts(), *axes.get_xticklabels()):
        text.set_parse_math(False)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return file.getvalue()


def write_results(
    results: Results, workdir: Path, name: str, made_from: dict[str, Any]
) -> tuple[str, Path]:
    """Returns the tables as Markdown, and the page's path. `name` is their folder's."""
    folder = workdir / name
    stored = {
        kind: [part._asdict() for part in getattr(results, kind)] for kind in ("tables", "plots")
    }
    write_json(
        folder / "results.json",
        {
            "format_version": FORMAT_VERSION,
            "title": results.title,
            "made_from": made_from,
            **stored,
        },
    )
    for table in results.tables:
        write_csv(folder / f"{table.name}.csv", _grid(table))
    text = "\n".join(map(_markdown, results.tables))
    plots = {f"{plot.name}.png": _png(plot) for plot in results.plots}
    for file, content in {"tables.md": text.encode(), **plots}.items():
        write_bytes(folder / file, content)
    return text, write_page(
        workdir,
        f"{name}/results.html",
        "evaluation.html",
        made_from,
        title=results.title,
        tables=[(table, [[*map(_cell, row)] for row in _grid(table)]) for table in results.tables],
        plots=[base64.b64encode(content).decode() for content in plots.values()],
    )


def write_study(study: Study, workdir: Path) -> list[Path]:
    folder = workdir / "evaluation" / "ratings"
    header = {name: study.key[name] for name in ("format_version", "study")}
    shared: dict[str, Any] = {
        "header": header,
        "criteria": CRITERIA,
        "rubric": RUBRIC,
    }
    pages = [
        write_page(
            folder, "rate-channels.html", "rating.html", pairs=study.pairs, cases=[], **shared
        ),
        write_page(
            folder, "rate-explanations.html", "rating.html", pairs=[], cases=study.cases, **shared
        ),
    ]
    write_json(folder / "key.json", study.key)
    return pages
