"""What an experiment returns."""

from typing import Any, NamedTuple


class ResultTable(NamedTuple):
    name: str  # for files
    title: str
    rows: list[dict[str, Any]]  # by column heading; None where a value does not apply
    note: str = ""


class Plot(NamedTuple):
    name: str
    x_label: str
    y_label: str
    series: dict[str, tuple[list[Any], list[float]]]  # by legend entry: x and y


class Results(NamedTuple):
    title: str
    tables: list[ResultTable]
    plots: list[Plot]
