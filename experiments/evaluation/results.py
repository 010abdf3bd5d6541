"""Defines what an experiment returns: its tables, plots, examples and needs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from PIL import Image

from bridge.progress import logger


class ResultTable(NamedTuple):
    """One table of an experiment's results, with its title and a note."""

    name: str  # for files
    title: str
    rows: list[dict[str, Any]]  # by column heading; None where a value does not apply
    note: str = ""
    shown: list[str] | None = None  # the columns for people to read, if not all


class Plot(NamedTuple):
    """The data and axis labels of one line plot, or of a scatter plot if it is not `joined`."""

    name: str
    x_label: str
    y_label: str
    series: dict[str, tuple[list[Any], list[float]]]  # by legend entry: x and y
    spreads: dict[str, list[float]] | None = None  # of y along a line, and of x at a lone point
    joined: bool = True


class Illustration(NamedTuple):
    """One example on a results page: any of some pictures, a text and a bar chart."""

    title: str
    pictures: Sequence[Image.Image] = ()
    text: str = ""
    bars: Sequence[tuple[str, float]] = ()


class Need(NamedTuple):
    """Something without which an experiment cannot run, or runs only in part."""

    what: str
    present: bool | None  # None for a model, which is downloaded when it is first used
    how: str  # to supply it


@dataclasses.dataclass
class Results:
    """All that an experiment has to show. A paper's item fills it in step by step."""

    title: str = ""
    tables: list[ResultTable] = dataclasses.field(default_factory=list)
    plots: list[Plot] = dataclasses.field(default_factory=list)
    examples: list[Illustration] = dataclasses.field(default_factory=list)
    departures: list[str] = dataclasses.field(default_factory=list)  # from the paper
    needs: list[Need] = dataclasses.field(default_factory=list)  # once models have been tried
    failures: list[str] = dataclasses.field(default_factory=list)
    sweep: dict[str, Any] | None = None  # the swept flags, and each fit's words and losses

    def attempt(self, subject: str, step: Callable[[], None]) -> None:
        """Runs a step. If it fails, that is noted, and the others can go on."""
        try:
            step()
        except Exception as error:
            self.failures.append(f"{subject}: {' '.join(str(error).split()) or repr(error)}")
            logger.warning("%s", self.failures[-1])
