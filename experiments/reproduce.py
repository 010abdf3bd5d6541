"""Runs all of a paper's tables and figures that the data allows, and sets them beside the paper's.

coe reproduce --paper=cbm-zero --data=data/ --list
coe reproduce --paper=cbm-zero --data=data/ --workdir=out/
coe reproduce --paper=coe --data=data/ --workdir=out/ --only=S2,S3

Run again, it does what is missing. docs/reproducing.md says what goes where in --data.
"""

import functools
from pathlib import Path

from absl import flags

from bridge.errors import require_bridge
from coe_jax.files import absolute

from .evaluation.papers import cbm_zero, coe, coe_setup
from .evaluation.papers.items import PaperItem, chosen
from .launching.app import launch
from .options import shared, values
from .pipelines.hosts import turn_in
from .reports.experiments import write_item, write_study

shared.takes(*shared.OF_EXPERIMENTS, *shared.OF_THE_BACKEND)

_TITLES = {"cbm-zero": cbm_zero.TITLE, "coe": coe.TITLE}
_PAPER = flags.DEFINE_enum("paper", None, list(_TITLES), "Whose results to reproduce.")
_DATA = flags.DEFINE_string("data", None, "The folder that holds the data sets.")
_LIST = flags.DEFINE_bool("list", False, "Names every item and what it needs, and runs nothing.")
_ONLY = flags.DEFINE_list("only", None, 'Some of the items, as in "Table 1,Figure A.2".')
_FULL = flags.DEFINE_bool("full", False, "coe: the paper's sizes and masks, which want a GPU.")
_PROBES = flags.DEFINE_integer("probes", None, "coe: probe photos; at first 300.", 15)
_CLIP = flags.DEFINE_string("clip_model", coe_setup.CLIP, "coe: the image tower of Figure S5.")
_SIZES = _PROBES, shared.CHANNELS, shared.SAMPLES, shared.RATED, shared.PAIRS
_PRESENT = {True: "present", False: "missing", None: "downloaded when needed"}


def _items(data: Path, folder: Path) -> list[PaperItem]:
    """Lists the chosen paper's tables and figures, and refuses flags that do not apply to it."""
    where = f"with --paper={_PAPER.value}"
    if _PAPER.value == "cbm-zero":
        shared.refuse(
            [_FULL, _CLIP, *_SIZES, shared.MODELS, shared.RATINGS, *shared.OF_THE_BACKEND], where
        )
        return cbm_zero.items(data, folder, shared.ENCODERS.value)
    shared.refuse([shared.ENCODERS], where)
    if shared.BACKEND.value == "local":
        shared.refuse([shared.SAMPLES], "without a hosted judge")
    sizes = coe_setup.FULL if _FULL.value else coe_setup.Sizes()
    sizes = sizes._replace(**{flag.name: flag.value for flag in _SIZES if flag.value})  # type: ignore[arg-type]
    models = shared.MODELS.value or coe_setup.RESNETS
    setup = coe_setup.CoeSetup(data, folder, models, sizes, values.backend())
    write = functools.partial(write_study, workdir=folder)
    return coe.items(setup, _CLIP.value, shared.RATINGS.value or (), write)


def _list(items: list[PaperItem]) -> None:
    """Prints each item's title, and whether what it needs is present."""
    for item in items:
        print(f"{item.number}: {item.title}")
        for need in item.needs:
            advice = need.how if need.present is False else ""
            print(f"    {need.what}: {_PRESENT[need.present]}.", advice)
        if not item.needs:
            print("    Needs nothing." if item.fill_in else f"    Nothing to run. {item.claim}")


def _run(items: list[PaperItem], folder: Path) -> None:
    """Runs the items that --only selects and writes their page. Raises at the end if any failed."""
    require_bridge("matplotlib")
    paper, wanted, failures = str(_PAPER.value), chosen(items, _ONLY.value), []
    for item in wanted:
        results = item.run()
        page = write_item(item, results, items, _TITLES[paper], folder, f"evaluation/{paper}")
        print(f"{item.number}: {item.status(results)}", flush=True)
        failures += results.failures
    print(f"Page: {page}")
    if failures:
        raise ValueError(f"Some items failed. The first reason: {failures[0]}")


def main() -> None:
    """Checks the flags, and then lists or runs the paper's items."""
    if not _PAPER.value:
        raise ValueError("Name the paper: --paper=cbm-zero or --paper=coe")
    if not (_DATA.value or _LIST.value):
        raise ValueError("Give the folder that holds the data sets: --data=data/")
    data = Path(absolute(_DATA.value or "."))
    if not data.is_dir():
        raise FileNotFoundError(f"There is no folder at {_DATA.value} (--data).")
    if _LIST.value:
        return _list(chosen(_items(data, Path()), _ONLY.value))
    folder = Path(absolute(values.workdir()))
    with turn_in(folder):
        _run(_items(data, folder), folder)


if __name__ == "__main__":
    launch(main)
