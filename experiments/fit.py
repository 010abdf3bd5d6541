"""Rewrites a classifier's last layer, exactly, as a sum over named concepts (CBM-zero).

coe fit --model=timm:resnet18.a1_in1k --images=photos/ --concepts=bank.txt --workdir=run/
coe fit --arrays=arrays.npz --workdir=run/

Flags that are left out are those of the last fit in the work folder. --validity= clears one.

With lists, as in --penalty=0.01,0.1 --concepts=a.txt,b.txt --checkpoint=old.pt,new.pt, it fits
every combination, keeps each in WORKDIR/fits, and compares them. Run again, it resumes.
"""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from absl import flags

from bridge.assumptions import note, noting

from .evaluation.comparison import compared, comparison
from .inputs.folders import list_splits, paths_of
from .launch import launch
from .options import annotations, bank, classes, hosts, model, preset, scoring
from .pipelines.concepts.batch import Job, fit_all, wait_for_hosts
from .pipelines.concepts.fitting import fit_into, fit_key
from .pipelines.concepts.named import ConceptFit
from .pipelines.folder import WorkFolder
from .pipelines.requests import array_job, photo_job
from .reports.evaluation import write_results
from .reports.fit import summary, write_report
from .workdir.names import MODEL_FILE
from .workdir.settings import load_settings

for group in (model, bank, classes, annotations, scoring, hosts, preset):
    flags.adopt_module_key_flags(group)

_POWER = flags.DEFINE_list("power", None, "Takes the paper's targets, with this power t.")
_PENALTY = flags.DEFINE_list("penalty", None, "λ, in place of the preset's.")
_L1_RATIO = flags.DEFINE_list("l1_ratio", None, "α, the penalty's share of ℓ1; at first 0.99.")
_SHRINKAGE = flags.DEFINE_list("shrinkage", None, "Ridge, in place of the preset's.")
_PER_CLASS = flags.DEFINE_list(
    "concepts_per_class", None, "Makes the exact sum this short, at a cost in R². 0 clears it."
)
_PLACES = flags.DEFINE_bool(
    "places", None, "Learns from regions of photos; by default up to 10,000 photos."
)
_SWEPT = (_POWER, _PENALTY, _L1_RATIO, _SHRINKAGE, _PER_CLASS)
_STAGES = {"Features": 1, "Regions": 4, "Embeddings": 4, "Texts": 1, "Moments": 1, "Fits": 2}


def _files(value: str | None) -> list[str | None]:
    """A file whose own name has a comma is no list."""
    return [value] if not value or os.path.exists(value) else [*dict.fromkeys(value.split(","))]


def _settings() -> list[dict[str, Any]]:
    """Every combination of the lists."""
    axes: dict[str, list[Any]] = {
        flag.name: [flag.value] for flag in (preset.PRESET, _PLACES) if flag.value is not None
    }
    for flag in (flag for flag in _SWEPT if flag.value):
        try:
            axes[flag.name] = [
                *dict.fromkeys(map(int if flag is _PER_CLASS else float, flag.value or ()))
            ]
        except ValueError as error:
            raise ValueError(
                f"--{flag.name} takes numbers, with commas between: {error}."
            ) from error
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _arrays(workdir: Path) -> str | None:
    """The given file; or the last fit's, unless a flag asks for photos."""
    of_photos = model.MODEL, model.IMAGES, scoring.TEST_IMAGES, annotations.ANNOTATIONS
    given = [flag.name for flag in of_photos if flag.value]
    if scoring.ARRAYS.value and given:
        raise ValueError(f"--arrays takes the place of --{given[0]}; give only one.")
    if scoring.ARRAYS.value or given or model.CHECKPOINT.value:
        return scoring.ARRAYS.value
    last = load_settings(workdir).settings.fit_inputs.arrays
    return last if last and Path(last).is_absolute() else None


def _extract_own_share(folder: WorkFolder, options: dict[str, Any]) -> None:
    train, test = list_splits(folder.images(model.IMAGES.value))
    own = paths_of(train + test)[jax.process_index() :: jax.process_count()]
    grid = folder.fitter.grid(len(train + test), folder.settings.fit_options.updated(**options))
    folder.fitter.extract(folder.extractor.identify(own), grid)
    wait_for_hosts("extraction")


def _job(folder: WorkFolder, concepts: str | None, options: dict[str, Any], alone: bool) -> Job:
    """Only a fit on its own becomes the work folder's."""
    shared: dict[str, Any] = {
        "classes": classes.chosen(),
        "validity": scoring.VALIDITY.value,
        "validity_threshold": scoring.THRESHOLD.value,
        "remember": alone,
    }
    if arrays := _arrays(folder.path):
        names = model.CLASS_NAMES.value
        return array_job(folder, arrays, concepts, options, class_names=names, **shared)
    if jax.process_count() > 1 and not annotations.ANNOTATIONS.value:
        _extract_own_share(folder, options)
    shared |= {
        "annotations": annotations.ANNOTATIONS.value,
        "test_images": scoring.TEST_IMAGES.value,
    }
    return photo_job(folder, model.IMAGES.value, concepts, options, **shared)


def _jobs(
    folder: WorkFolder, settings: list[dict[str, Any]]
) -> Iterator[tuple[dict[str, Any], Job]]:
    """Of one checkpoint, each with what sets it apart."""
    for concepts in _files(bank.CONCEPTS.value):
        firsts: dict[bool, Job] = {}  # by whether they have a power, which decides their data
        for options in settings:
            wanted = folder.settings.fit_options.updated(**options)
            powered = wanted.fixed_power is not None
            if powered not in firsts:
                firsts[powered] = _job(folder, concepts, options, alone=False)
            job = firsts[powered]._replace(options=wanted)
            place = folder.path / "fits" / fit_key(job.data, job.options)[:8]
            yield {"concepts": concepts, **options}, job._replace(folder=place)


def _fit_many(checkpoints: list[str | None], settings: list[dict[str, Any]]) -> None:
    given, rows = {}, {}
    for checkpoint in checkpoints:
        with noting():  # what was assumed of one checkpoint is not true of the next
            described = list(_jobs(model.open_folder(checkpoint=checkpoint), settings))
            fit_all([job for _, job in described])
        for values, job in described:
            given[job.folder.name] = {"checkpoint": checkpoint, **values}
            fit = ConceptFit.load(job.folder / MODEL_FILE)
            rows[job.folder.name] = compared(fit)
            note(fit.settings.get("assumptions", ()))
    if jax.process_index() == 0:
        first = next(iter(given.values()))
        varied = [key for key in first if any(own[key] != first[key] for own in given.values())]
        rows = {name: {key: str(given[name][key]) for key in varied} | rows[name] for name in rows}
        made_from = {
            k: v for k, v in job.data.provenance.items() if k in ("model", "images", "arrays")
        }
        text, page = write_results(comparison(rows), job.folder.parents[1], "fits", made_from)
        print(f"{text}\nPage: {page}")


def main() -> None:
    hosts.join()
    checkpoints, banks = _files(model.CHECKPOINT.value), _files(bank.CONCEPTS.value)
    for path in filter(None, [*checkpoints[1:], *banks[1:]]):  # a typo should not wait its turn
        os.stat(os.path.expanduser(path))
    settings = _settings()
    if len(checkpoints) * len(banks) * len(settings) > 1:
        return _fit_many(checkpoints, settings)
    folder = model.open_folder()
    job = _job(folder, bank.CONCEPTS.value, settings[0], alone=True)
    if jax.process_count() > 1:
        fit_all([job])
    if jax.process_index() == 0:
        fit = fit_into(*job)
        print(summary(fit))
        print(f"Report: {write_report(fit, folder.path)}")


if __name__ == "__main__":
    launch(main, stages=_STAGES)
