"""Rewrites a classifier's last layer, exactly, as a sum over named concepts (CBM-zero).

coe fit --model=timm:resnet18.a1_in1k --images=photos/ --concepts=bank.txt --workdir=run/
coe fit --arrays=arrays.npz --workdir=run/

Flags that are left out are those of the last fit in the work folder. --validity= clears one.

With lists, as in --arrays=a.npz,b.npz --seed=0,1 --penalty=0.01,0.1, it fits every combination,
keeps each in WORKDIR/fits, and compares them. Run again, it does what is missing.
"""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from absl import flags

from .launching import hosts
from .launching.app import launch
from .options import shared, values
from .pipelines.arguments import FitArguments
from .pipelines.concepts.job_records import DONE
from .pipelines.hosts import turn_in
from .reports.experiments import write_comparison
from .reports.fit import PAGE, summary
from .running.run import Run

shared.takes(
    *shared.OF_THE_MODEL, *shared.OF_A_FIT, shared.CLASSES, shared.PRESET, *shared.OF_SHARDS
)
flags.adopt_module_key_flags(hosts)

_POWER = flags.DEFINE_list("power", None, "Takes the paper's targets, with this power t.")
_PENALTY = flags.DEFINE_list("penalty", None, "λ, in place of the preset's.")
_L1_RATIO = flags.DEFINE_list("l1_ratio", None, "α, the penalty's share of ℓ1; at first 0.99.")
_SHRINKAGE = flags.DEFINE_list("shrinkage", None, "Ridge, in place of the preset's.")
_PER_CLASS = flags.DEFINE_list(
    "concepts_per_class", None, "Makes the exact sum this short, at a cost in R². 0 clears it."
)
_SOLVER = flags.DEFINE_list(
    "solver", None, "whitened, at first; or adam, the paper's own loop, with --preset=paper."
)
_STEPS = flags.DEFINE_list("steps", None, "Of the solver; at first 12, or up to 1,000 for adam.")
_SEED = flags.DEFINE_list("seed", None, "For the held-out split, solver and resamples; at first 0.")
_PLACES = flags.DEFINE_bool(
    "places", None, "Learns from regions of photos; by default up to 10,000 photos."
)
_RESAMPLES = flags.DEFINE_integer(
    "resamples", None, "Refits for error bars, such as 64; 0 for none."
)
_DRY_RUN = flags.DEFINE_bool("dry_run", False, "Lists the jobs, and does nothing.")
_SWEPT = (
    *((flag, float) for flag in (_POWER, _PENALTY, _L1_RATIO, _SHRINKAGE)),
    (_SOLVER, str),
    *((flag, int) for flag in (_PER_CLASS, _STEPS, _SEED)),
)
_STAGES = {"Features": 1, "Regions": 4, "Embeddings": 4, "Texts": 1, "Moments": 1, "Fits": 2}


def _files(value: str | None) -> list[str | None]:
    """Splits a flag's value at commas into distinct files, unless it names an existing file."""
    if not value or os.path.exists(value):
        return [value]
    return [*dict.fromkeys(filter(None, value.split(",")))] or [value]


def _arrays(run: Run) -> str | None:
    """Returns --arrays, or else the last fit's arrays unless a flag asks for photos."""
    of_photos = shared.MODEL, shared.IMAGES, shared.TEST_IMAGES, shared.ANNOTATIONS
    given = [flag.name for flag in (*of_photos, shared.CHECKPOINT) if flag.value]
    if shared.ARRAYS.value and given:
        raise ValueError(f"--arrays takes the place of --{given[0]}; give only one.")
    if shared.ARRAYS.value or given:
        return shared.ARRAYS.value
    last = run.folder.remembered().fit_inputs.arrays
    return last if last and Path(last).is_absolute() else None


def _axes(run: Run) -> dict[str, list[Any]]:
    """Returns the list of values that the flags give for each argument of a fit.

    Those that decide the data come first, and so vary slowest.
    """
    single: list[flags.FlagHolder] = [shared.VALIDITY, shared.VALIDITY_THRESHOLD]
    if arrays := _arrays(run):
        of_photos = [flag for flag in shared.OF_PHOTOS if flag is not shared.MULTI_LABEL]
        shared.refuse(of_photos, "with --arrays")
        axes: dict[str, list[Any]] = {"arrays": _files(arrays)}
    else:
        axes = {"checkpoint": _files(shared.CHECKPOINT.value)}
        single += shared.IMAGES, shared.ANNOTATIONS, shared.TEST_IMAGES
    axes |= {"concepts": _files(shared.CONCEPTS.value), "classes": [values.chosen_classes()]}
    axes |= {flag.name: [flag.value] for flag in (*single, _PLACES, _RESAMPLES)}
    presets = (shared.PRESET.value or "").split(",")
    axes["preset"] = [preset or None for preset in dict.fromkeys(presets)]
    for flag, kind in _SWEPT:
        try:
            axes[flag.name] = [*dict.fromkeys(map(kind, flag.value or ()))] or [None]
        except ValueError as error:
            raise ValueError(
                f"--{flag.name} takes numbers, with commas between: {error}."
            ) from error
    return {name: settings for name, settings in axes.items() if settings != [None]}


def _named(job: Mapping[str, Any], axes: dict[str, list[Any]]) -> str:
    """Names a job by the flags that tell it from the others."""
    varied = [name for name, settings in axes.items() if len(settings) > 1] or axes
    return " ".join(f"--{name}={job[name]}" for name in varied)


def _jobs(axes: dict[str, list[Any]]) -> list[FitArguments]:
    """Makes a job of every combination of the arguments' values."""
    combinations = itertools.product(*axes.values())
    return [FitArguments(**dict(zip(axes, settings, strict=True))) for settings in combinations]


def _fit_all(run: Run, axes: dict[str, list[Any]]) -> None:
    """Fits every combination, prints their comparison, and raises if any job is not done."""
    done = run.fit_each(_jobs(axes), shard=values.shard())
    if jax.process_index() == 0:
        text, page = write_comparison(run.workdir)
        print(f"{text}\nPage: {page}")
    if failed := [job for job in done if job["status"] != DONE]:
        raise ValueError(
            f"{len(failed)} of {len(done)} jobs are not done. The first, "
            f"{_named(failed[0], axes)}, {failed[0]['status']}"
        )


def _fit_one(run: Run, job: FitArguments) -> None:
    """Fits one job as the work folder's own fit, and prints its summary."""
    fit = run.fit_job(job)
    if jax.process_index() == 0:
        print(f"{summary(fit)}\nReport: {run.workdir / PAGE}")


def main() -> None:
    """Runs one fit or a sweep of fits; with --dry_run, only lists the jobs."""
    if _DRY_RUN.value:
        run = values.open_run(checkpoint=None)
        axes = _axes(run)
        for job in run.list_jobs(_jobs(axes), shard=values.shard()):
            print(f"{_named(job, axes)}: {job['status']}")
        return
    hosts.join()
    with turn_in(values.workdir(), values.shard()):
        run = values.open_run(checkpoint=None)  # each job has its own
        jobs = _jobs(axes := _axes(run))
        if len(jobs) > 1 or values.shard() != (0, 1):
            _fit_all(run, axes)
        else:
            _fit_one(run, jobs[0])


if __name__ == "__main__":
    launch(main, stages=_STAGES)
