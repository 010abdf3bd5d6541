"""Draws the page of an experiment or of a paper's items, and writes its tables as Markdown."""

from pathlib import Path
from typing import Any

from ..workdir.paths import told_apart
from .canvas import Canvas
from .plots import png_url
from .stored import Json, Stored


def page_of(stored: Stored[Json]) -> str:
    """Returns the name of a stored experiment's page, which lies beside its JSON file."""
    return stored.name.removesuffix(".json") + ".html"


def grid(table: Json, columns: list[str] | None = None) -> list[list[Any]]:
    """Lays a table's rows out under their headings; by default under all of them."""
    columns = columns or list(dict.fromkeys(column for row in table["rows"] for column in row))
    return [columns, *([row.get(column) for column in columns] for row in table["rows"])]


def _cell(value: Any) -> str:
    """Formats a table's value: floats to three decimals, or two significant digits if tiny."""
    if isinstance(value, float):
        return f"{value:.2g}" if 0 < abs(value) < 0.01 else f"{value:.3f}"
    return "" if value is None else str(value)


def page_cell(value: Any) -> str:
    """Formats a value for the page, where a failure is shown without its reason.

    The reason may name any of the user's folders, so it stays off the page.
    """
    text = _cell(value)
    return "failed" if text.startswith("failed: ") else text


def page_grid(table: Json) -> list[tuple[str, ...]]:
    """Formats a table's headings and rows for the page, with paths shortened but distinct."""
    by_column = zip(*grid(table, table.get("shown")), strict=True)
    return list(zip(*(told_apart([*map(page_cell, column)]) for column in by_column), strict=True))


def _markdown_table(table: Json) -> str:
    """Writes one table as Markdown, with its title and its note."""
    cells = grid(table, table.get("shown"))
    header, *rows = ([_cell(value).replace("|", "\\|") for value in row] for row in cells)
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"## {table['title']}", "", *lines, "", table["note"]]).rstrip() + "\n"


def markdown(results: Json) -> str:
    """Writes an experiment's tables as Markdown."""
    return "\n".join(map(_markdown_table, results["tables"]))


def _plot(plot: Json, folder: Path) -> Json:
    """Returns a stored plot with its picture as a data URL, or with `None` if that is missing.

    An experiment's plot is a file beside its results, and an item's is stored within them.
    """
    file = folder / f"{plot['name']}.png"
    if "picture" in plot:
        return plot
    return plot | {"picture": png_url(file.read_bytes()) if file.is_file() else None}


def _section(results: Json, folder: Path) -> Json:
    """Prepares one experiment or item for the template: its tables' grids and plots' pictures."""
    tables = [table | {"grid": page_grid(table)} for table in results["tables"]]
    return results | {"tables": tables, "plots": [_plot(plot, folder) for plot in results["plots"]]}


def draw(canvas: Canvas, stored: Stored[Json]) -> None:
    """Draws an experiment as one section, and a paper as one for each of its items."""
    results, folder = stored.value, stored.name.rpartition("/")[0]
    is_paper = "items" in results
    sections = [_section(part, canvas.workdir / folder) for part in results.get("items", [results])]
    values = {"title": results["title"], "sections": sections, "is_paper": is_paper}
    canvas.page(page_of(stored), "evaluation.html", stored, **values)
    if not is_paper:
        text = "\n\n".join(filter(None, [stored.notice, markdown(results)]))
        canvas.files[f"{folder}/tables.md"] = text.encode(errors="replace")
