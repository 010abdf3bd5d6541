"""Makes one table of every fit and job in a work folder's `fits`."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bridge.assumptions import note
from coe_jax.bottleneck import STEPS

from ..pipelines.concepts.job_records import DONE, JobRecord, JobRecords
from ..pipelines.concepts.named import ConceptFit
from ..workdir import upgrades
from ..workdir.names import FITS, MODEL_FILE
from ..workdir.owner import Owner
from ..workdir.remembering import load_remembered
from ..workdir.settings import FitOptions
from ..workdir.staleness import Digests
from .results import Results, ResultTable

_SOURCES = "arrays", "model", "checkpoint", "encoder", "images", "test_images", "concepts"
_INPUTS = "annotations", "classes", "validity", "validity_threshold", "outputs", "multi_label"
_OPTIONS = dataclasses.asdict(FitOptions())
# "data" is a digest of what was fitted.
_SETTINGS = (*_SOURCES, *_INPUTS, *_OPTIONS, "data")
_IMPLIED_BY = {"power": "preset", "steps": "solver"}
_SCORES = "accuracy", "median_r2", "reliable_concepts", "median_remainder", "x_factuality"
_MEASURES = ("used_penalty", "used_shrinkage", "predictions_changed", *_SCORES, "seconds")
_OVER_SEEDS = ("seeds", *(f"{name}_{part}" for name in _SCORES for part in ("mean", "std")))
_NOTE = (
    "Each fit is kept in the folder that its row names, and comparison.csv has all its settings, "
    "and the reason for a failure. "
    "The remainder is the share of a typical decision that its short explanation leaves out. A "
    "setting that is picked by X-Factuality or by test images has been tuned on them."
)
_SEEDS_NOTE = (
    "Means and sample standard deviations. A seed changes which images are held out, and the "
    "solver's start."
)

Row = dict[str, Any]


def _measures(metrics: Mapping[str, Any]) -> Row:
    """Picks the table's measured columns out of a fit's metrics."""
    accuracy = metrics["accuracy"].get("test") or metrics["accuracy"]["train"]
    values = (
        metrics["fit"]["penalty"],
        metrics["fit"]["shrinkage"],
        metrics["exactness"]["changed_predictions"],
        accuracy and accuracy["model"],
        metrics["r2"]["median"],
        metrics["summary"]["reliable_concepts"],
        metrics["summary"]["median_remainder"],
        metrics["x_factuality"] and metrics["x_factuality"]["mean"],
        metrics.get("seconds"),
    )
    return dict(zip(_MEASURES, values, strict=True))


def _cell(value: Any) -> Any:
    """Joins a list into one comma-separated text, and returns any other value as it is."""
    return ", ".join(map(str, value)) if isinstance(value, list) else value


def _row(record: JobRecord, metrics: Mapping[str, Any] | None) -> Row:
    """Returns a job's table row: its settings, and its measures if it has a fit."""
    settings, measures = dict(_OPTIONS), {}
    if metrics is not None:
        stored, measures = metrics["settings"], _measures(metrics)
        settings |= stored | {"concepts": stored.get("bank"), "data": stored.get("data", "")[:8]}
        note(upgrades.made_from(stored).get("assumptions", ()))
    settings |= {name: value for name, value in record.settings.items() if value is not None}
    if settings["steps"] is None:
        settings["steps"] = STEPS.get(settings["solver"])
    columns = {name: _cell(settings.get(name)) for name in _SETTINGS}
    return {"folder": record.folder, "status": record.status, **columns} | measures


def _order(row: Row) -> list[tuple[bool, Any]]:
    """Returns the key that sorts rows by their settings, which may mix numbers and text."""
    values = (row[name] for name in _SETTINGS)
    return [(True, v) if isinstance(v, int | float) else (False, str(v or "")) for v in values]


def _over_seeds(rows: Sequence[Row]) -> Row:
    """Returns each score's mean and standard deviation over fits that differ only in seed."""
    summary: Row = {"seeds": len(rows)}
    for name in _SCORES:
        values = [row[name] for row in rows if row[name] is not None]
        summary[f"{name}_mean"] = statistics.fmean(values) if values else None
        summary[f"{name}_std"] = statistics.stdev(values) if len(values) > 1 else None
    return summary


def _table(
    name: str, title: str, rows: list[Row], columns: Sequence[str], text: str
) -> ResultTable:
    """Makes a table of `rows` under `columns`, and chooses the columns that its page shows.

    The page leaves out the columns that are empty, and the settings that all rows share.
    """

    def is_informative(column: str) -> bool:
        """Says whether a column is a setting that varies, or another that is not empty."""
        values = {row.get(column) for row in rows} - {None}
        if column == "data":  # shown only if it separates fits whose other inputs are the same
            others = [name for name in _SETTINGS if name not in (*_OPTIONS, "data")]
            fitted = [row for row in rows if row.get("data")]
            return len(values) > len({tuple(row.get(name) for name in others) for row in fitted})
        has_gaps = any(row.get(column) is None for row in rows if row["status"] == DONE)
        return len(values) + has_gaps > 1 if column in _SETTINGS else bool(values)

    whole = [{column: row.get(column) for column in columns} for row in rows]
    return ResultTable(name, title, whole, text, [*filter(is_informative, columns)])


def _swept(rows: Sequence[Row], varying: Sequence[str]) -> list[str]:
    """Lists the settings that vary, without those that only follow from a preset or a solver."""

    def distinct(*names: str) -> int:
        return len({tuple(row[name] for name in names) for row in rows})

    implied = [name for name, by in _IMPLIED_BY.items() if distinct(name, by) == distinct(by)]
    return [name for name in varying if name not in implied]


def comparison(workdir: Path) -> tuple[Results, Digests]:
    """Tabulates a work folder's sweeps. A fit that no job points to has a row too.

    Also returns the present digests of the fits' inputs, by which their statuses were judged.
    """
    jobs, (remembered, _) = JobRecords(Owner(workdir)), load_remembered(workdir)
    records = jobs.all()
    others = {path.parent.name for path in (workdir / FITS).glob(f"*/{MODEL_FILE}")}
    others -= {record.folder for record in records}
    records += [JobRecord({}, DONE, folder) for folder in sorted(others)]
    rows, inputs, fits = [], set[str](), {}
    for record in records:
        metrics = jobs.metrics(record)
        rows.append(_row(jobs.checked(record, remembered), metrics))
        inputs.update(metrics["settings"].get("digests", ()) if metrics else ())
        if metrics:
            fits[record.folder] = {name: metrics.get(name) for name in ("leading", "loss_curve")}
    rows.sort(key=_order)
    shared, groups = [name for name in _SETTINGS if name != "seed"], defaultdict(list)
    for row in rows:
        if row["status"] == DONE:
            groups[row["data"] or row["folder"], *(row[name] for name in shared)].append(row)
    for group in groups.values():
        summary = _over_seeds(group)
        for row in group:
            row.update(summary)
    columns = ("folder", "status", *_SETTINGS, *_MEASURES, *_OVER_SEEDS)
    every = _table("comparison", "Fits", rows, columns, _NOTE)
    tables = [every._replace(shown=[c for c in every.shown or () if c not in _OVER_SEEDS])]
    if any(len(group) > 1 for group in groups.values()):
        firsts = [group[0] for group in groups.values()]
        tables.append(_table("seeds", "Over seeds", firsts, (*shared, *_OVER_SEEDS), _SEEDS_NOTE))
    digests = {name: latest for name, latest in remembered.digests.items() if name in inputs}
    swept = _swept(rows, [name for name in every.shown or () if name in shared])
    return Results("Fits compared", tables, sweep={"swept": swept, "fits": fits}), digests


def of_every_image(fit: ConceptFit) -> ResultTable:
    """Tabulates the measures of a streamed fit, which used every image and not a sample."""
    text = "This fit streams every image. The rivals hold theirs in memory, so they get a sample."
    measures = {name: v for name, v in _measures(fit.metrics).items() if name != "seconds"}
    return ResultTable("streamed", "coe-jax on every image", [measures], text)
