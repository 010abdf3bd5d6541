"""Fits the jobs of a sweep, and stores each fit."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from bridge.assumptions import assumptions, note
from coe_jax.files import absolute

from ..inputs.folders import shard_of
from ..pipelines.arguments import FitArguments
from ..pipelines.concepts.batch import Batch, BatchJob
from ..pipelines.concepts.fitting import FitJob
from ..pipelines.concepts.job_records import JobRecord, JobRecords
from ..pipelines.folder import WorkFolder
from ..pipelines.resolving import Resolver
from ..workdir.hashing import digest
from ..workdir.settings import FitOptions
from .fits import check_effect, extract_hosts_share, open_job

_OPTIONS = {field.name for field in dataclasses.fields(FitOptions)}
_FILES = {"arrays", "checkpoint", "images", "test_images", "concepts", "annotations", "validity"}
_FILES |= {"class_names"}


def share_of(jobs: Sequence[FitArguments], index: int, count: int) -> list[FitArguments]:
    """Returns the jobs of one of `count` shards.

    A shard takes neighbouring jobs, since those are the likeliest to share a pass over the data.
    """
    shard_of((), index, count)
    return list(jobs[len(jobs) * index // count : len(jobs) * (index + 1) // count])


def _recorded(name: str, value: Any) -> Any:
    """Converts an argument to JSON that is the same from any current folder."""
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        if name in _OPTIONS:
            return text or None
        return absolute(text) if text and name in _FILES else text
    if isinstance(value, list | tuple):
        return [_recorded("", item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float):
        raise ValueError(f"A batch takes {name} from a file, and not as a {type(value).__name__}.")
    return value if math.isfinite(value) else str(value)


class Sweep:
    """The runner of several fits in a work folder, which leaves its own fit and settings alone."""

    def __init__(self, folder: WorkFolder):
        self._folder, self._resolver = folder, Resolver(folder)
        # Jobs that differ only in the solver's options share their data, with its assumptions.
        self._source = ""
        self._opened: dict[str, tuple[FitJob, list[str]]] = {}

    def _settings(self, job: FitArguments) -> dict[str, Any]:
        """Gives the settings under which a job is recorded. They need not be valid."""
        given = {name: _recorded(name, value) for name, value in job.given().items()}
        remembered, of_run = self._resolver.settings, self._folder.given.class_names
        if job.arrays is None:
            given |= {"model": remembered.model, "encoder": remembered.encoder}
        elif of_run and job.class_names is None:
            given["class_names"] = of_run.file or list(of_run.names)
        of_head = {
            "outputs": self._folder.given.outputs,
            "multi_label": self._folder.given.multi_label,
        }
        given = {name: value for name, value in of_head.items() if value is not None} | given
        return vars(FitOptions() if job.preset else remembered.fit_options) | given

    def _extract_share(self, job: FitArguments) -> None:
        """Caches this host's share of the photos that a job needs."""
        extract_hosts_share(self._folder, Resolver(self._folder, job).fit(job))

    def _open(self, job: FitArguments, source: str) -> FitJob:
        """Reads a job's data, or reuses that of an earlier job with the same source and targets."""
        request = Resolver(self._folder, job).fit(job)
        if source != self._source:
            self._source, self._opened = source, {}
        options = request.options
        key = digest(
            self._settings(job).get("concepts"),
            options.fixed_power is None,
            options.places,
            options.seed,
        )
        if key not in self._opened:
            opened = open_job(self._folder, request, is_own=False)
            self._folder.record(opened.provenance["digests"])
            self._opened[key] = opened, assumptions()
        shared, assumed = self._opened[key]
        note(assumed)
        check_effect(request, shared.data)
        provenance = shared.provenance | {"request": request.to_json()}
        return shared._replace(options=options, provenance=provenance)

    def _batch_job(self, job: FitArguments) -> BatchJob:
        """Wraps a job for `Batch`, with a digest of its source and the steps that read its data."""
        settings = self._settings(job)
        source = digest({n: v for n, v in settings.items() if n not in {*_OPTIONS, "concepts"}})
        extract = functools.partial(self._extract_share, job)
        return BatchJob(settings, source, extract, functools.partial(self._open, job, source))

    def run(self, jobs: Sequence[FitArguments]) -> None:
        """Fits the jobs that are not done. With several hosts, all must call this."""
        Batch(self._folder.owner).run([*map(self._batch_job, jobs)])

    def records(self, jobs: Sequence[FitArguments]) -> list[JobRecord]:
        """Looks up what has become of each job."""
        records, remembered = JobRecords(self._folder.owner), self._folder.remembered()
        return [records.checked(records.of(self._settings(job)), remembered) for job in jobs]
