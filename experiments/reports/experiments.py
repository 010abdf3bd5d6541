"""Stores what an experiment returns, whether it ran by itself or as a paper's item."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bridge.assumptions import assumptions

from ..evaluation.comparison import comparison
from ..evaluation.papers.items import PaperItem
from ..evaluation.ratings import RatingStudy
from ..evaluation.results import Illustration, Results, ResultTable
from ..inputs.tables import csv_bytes
from ..language.protocols import CRITERIA, RUBRIC
from ..workdir import upgrades
from ..workdir.formats import DamagedFileError, read_stored
from ..workdir.names import FITS
from ..workdir.owner import Owner
from .evaluation import grid, markdown
from .pages import render
from .pictures import thumbnail
from .plots import plot_png, png_url
from .site import update_site
from .stored import EXPERIMENT_VERSION, Json

_PHOTO_SIDE, _PATCH_SIDE = 224, 96


def _table(table: ResultTable) -> Json:
    """Converts a table to JSON, without its fields that are `None`."""
    return {name: value for name, value in table._asdict().items() if value is not None}


def _example(example: Illustration) -> Json:
    """Converts an illustration to JSON, with its pictures as thumbnails in data URLs."""
    side = _PHOTO_SIDE if len(example.pictures) == 1 else _PATCH_SIDE
    pictures = [thumbnail(picture, side) for picture in example.pictures]
    return example._asdict() | {"pictures": pictures}


def _section(results: Results) -> Json:
    """Converts an experiment's results to JSON, with each departure listed once."""
    return {
        "title": results.title,
        "tables": [*map(_table, results.tables)],
        "plots": [plot._asdict() for plot in results.plots],
        "examples": [*map(_example, results.examples)],
        "departures": list(dict.fromkeys(results.departures)),
        "failures": results.failures,
    } | ({} if results.sweep is None else {"sweep": results.sweep})


def _store(owner: Owner, folder: str, contents: Json, made_from: dict[str, Any]) -> Path:
    """Writes `results.json`, updates the site, and returns the page's path."""
    assumed = sorted({*made_from.get("assumptions", ()), *assumptions()})
    made_from = {"digests": {}, **made_from, "assumptions": assumed}
    stored = {"format_version": EXPERIMENT_VERSION, **contents, "made_from": made_from}
    owner.write_json(f"{folder}/results.json", stored)
    update_site(owner.root)
    return owner.root / folder / "results.html"


def write_results(
    results: Results, workdir: Path, folder: str, made_from: dict[str, Any]
) -> tuple[str, Path]:
    """Stores an experiment, with a CSV file for each table and a PNG file for each plot.

    Returns:
        Its tables as Markdown, and its page's path.
    """
    owner, section = Owner(workdir), _section(results)
    owner.check()
    for table in section["tables"]:
        owner.write(f"{folder}/{table['name']}.csv", csv_bytes(grid(table)))
    for plot in results.plots:
        owner.write(f"{folder}/{plot.name}.png", plot_png(plot))
    return markdown(section), _store(owner, folder, section, made_from)


def write_comparison(workdir: Path) -> tuple[str, Path]:
    """Stores the table of a work folder's sweeps. Returns what `write_results` does."""
    with Owner(workdir).alone():  # so that the last shard to write has seen all others
        results, digests = comparison(workdir)
        return write_results(results, workdir, FITS, {"digests": digests})


def _item(item: PaperItem, results: Results | None) -> Json:
    """Describes one of a paper's items. It has no `results` if it has not been run."""
    section = _section(results or Results())
    for stored, plot in zip(section["plots"], results.plots if results else (), strict=True):
        stored["picture"] = png_url(plot_png(plot, plot.name))
    return section | {
        "number": item.number,
        "title": item.title,
        "claim": item.claim,
        "status": item.status(results) if results else "not run",
        "lacks": [need._asdict() for need in item.lacks(results or Results())],
    }


def write_item(
    item: PaperItem,
    results: Results,
    paper: Sequence[PaperItem],
    title: str,
    workdir: Path,
    folder: str,
) -> Path:
    """Adds one item's results to those of its paper that are stored. Returns the page's path."""
    earlier: Json = {"items": [], "made_from": {}}
    with contextlib.suppress(FileNotFoundError, DamagedFileError):
        stored = read_stored(workdir / folder / "results.json", EXPERIMENT_VERSION)
        earlier = upgrades.experiment(stored)
    known = {entry["number"]: entry for entry in earlier["items"]}
    known[item.number] = _item(item, results)
    items = [known.get(listed.number) or _item(listed, None) for listed in paper]
    made_from = {"assumptions": earlier["made_from"].get("assumptions", ())}
    return _store(Owner(workdir), folder, {"title": title, "items": items}, made_from)


def write_study(study: RatingStudy, workdir: Path) -> list[Path]:
    """Writes the pages for raters, and their key. An earlier study's are kept in `earlier/`."""
    owner = Owner(workdir)
    header = {name: study.key[name] for name in ("format_version", "study")}
    owner.write_json("evaluation/ratings/key.json", study.key)

    def write(name: str, **questions: Any) -> Path:
        """Renders and writes one page of questions for raters, and returns its path."""
        values = {"header": header, "criteria": CRITERIA, "rubric": RUBRIC, "notice": None}
        page = render("rating.html", "", **values, **questions)
        return owner.write(f"evaluation/ratings/rate-{name}.html", page.encode(errors="replace"))

    return [
        write("channels", pairs=study.pairs, cases=[]),
        write("explanations", pairs=[], cases=study.cases),
    ]
