"""An experiment's results as JSON, CSV, Markdown, plots and a page; and the pages for raters."""

import base64
import io
import math
from pathlib import Path
from typing import Any

from bridge.assumptions import assumptions

from ..evaluation.ratings import Study
from ..evaluation.results import Plot, Results, ResultTable
from ..inputs.tables import csv_bytes
from ..language.protocols import CRITERIA, RUBRIC
from ..workdir.owner import Owner
from .pages import render, write_page
from .paths import told_apart
from .site import open_site, update_site

FORMAT_VERSION = 1


def _grid(table: ResultTable) -> list[list[Any]]:
    columns = list(dict.fromkeys(column for row in table.rows for column in row))
    return [columns, *([row.get(column) for column in columns] for row in table.rows)]


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def _shown(table: ResultTable) -> list[tuple[str, ...]]:
    columns = (told_apart([*map(_cell, column)]) for column in zip(*_grid(table), strict=True))
    return list(zip(*columns, strict=True))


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
        axes.lines,
        told_apart(list(plot.series)),
        loc="outside right upper",
        frameon=False,
        fontsize=9,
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
    made_from = {**made_from, "assumptions": assumptions()}
    stored = {"format_version": FORMAT_VERSION, "title": results.title, "made_from": made_from}
    for kind in ("tables", "plots"):
        stored[kind] = [part._asdict() for part in getattr(results, kind)]
    text = "\n".join(map(_markdown, results.tables))
    tables = {f"{table.name}.csv": csv_bytes(_grid(table)) for table in results.tables}
    plots = {f"{plot.name}.png": _png(plot) for plot in results.plots}
    with open_site(workdir) as owner:
        owner.write_json(f"{name}/results.json", stored)
        for file, content in {**tables, "tables.md": text.encode(), **plots}.items():
            owner.write(f"{name}/{file}", content)
        page = write_page(
            owner,
            f"{name}/results.html",
            "evaluation.html",
            made_from,
            title=results.title,
            tables=[(table, _shown(table)) for table in results.tables],
            plots=[base64.b64encode(content).decode() for content in plots.values()],
        )
        update_site(owner)
    return text, page


def write_study(study: Study, workdir: Path) -> list[Path]:
    """An earlier study's key and pages are kept, so that its raters' files can still be read."""
    owner = Owner(workdir)
    header = {name: study.key[name] for name in ("format_version", "study")}
    owner.write_json("evaluation/ratings/key.json", study.key)

    def write(name: str, **questions: Any) -> Path:
        page = render(
            "rating.html", "", header=header, criteria=CRITERIA, rubric=RUBRIC, **questions
        )
        return owner.write(f"evaluation/ratings/rate-{name}.html", page.encode(errors="replace"))

    return [
        write("channels", pairs=study.pairs, cases=[]),
        write("explanations", pairs=[], cases=study.cases),
    ]
