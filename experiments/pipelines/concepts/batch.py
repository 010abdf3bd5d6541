"""Runs many fits as a batch.

Fits on the same images share a pass, and those of one shape run as one program. A job that fails is
recorded with its reason, and the others go on. With several hosts, all take the same steps: a step
that may fail on one host alone is followed by a vote.
"""

import contextlib
import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from bridge.assumptions import assumptions, note, noting
from bridge.progress import batched, logger, progress
from coe_jax.bottleneck import Method, SolverInputs, SolverSettings, check_exact, solve_many

from ...workdir.names import FITS
from ...workdir.owner import Owner
from ..hosts import holds_on_all_hosts, hosts_together
from .data import check_enough_images
from .fitting import FitJob, solver_inputs, store_fit
from .job_records import JobRecords
from .targets import Targets, mesh_of

_PER_DEVICE = 16  # fits solved at a time, so that a killed run loses no more than these

Item = TypeVar("Item")


@dataclasses.dataclass(eq=False)
class BatchJob:
    """One job on its way through a batch. Each step fills in more of it."""

    settings: dict[str, Any]  # under which it is recorded
    source: Hashable  # the same for all jobs on the same images and classifier
    extract_share: Callable[[], None]  # does this host's part of the work on its photos
    open: Callable[[], FitJob]
    has_failed: bool = False
    # Once it is open:
    fit: FitJob = dataclasses.field(init=False)
    assumed: list[str] = dataclasses.field(init=False)
    # Once its images have been read:
    targets: Targets = dataclasses.field(init=False)
    problem: tuple[SolverInputs, SolverSettings, Method] = dataclasses.field(init=False)
    reading_seconds: float = 0  # its share of that pass

    @property
    def targets_key(self) -> Hashable:
        """A key that is the same for jobs that learn the same targets."""
        return self.fit.data.key, self.fit.options.fixed_power

    @property
    def pass_key(self) -> Hashable:
        """A key that is the same for jobs on one source whose images can be read in one pass."""
        return self.fit.data.grid, self.fit.data.seed

    @property
    def program(self) -> Hashable:
        """A key that is the same for jobs that differ only in numbers, and so compile alike."""
        inputs, settings, method = self.problem
        return method, tuple(map(np.shape, jax.tree.leaves(inputs))), jax.tree.structure(settings)


def _grouped(items: Sequence[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Groups the items that have equal keys, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _surviving(jobs: Sequence[BatchJob]) -> list[BatchJob]:
    """Lists the jobs that have failed on no host. Every host must call this alike."""
    is_sound = holds_on_all_hosts([not job.has_failed for job in jobs])
    return [job for job, sound in zip(jobs, is_sound, strict=True) if sound]


class Batch:
    """Runs the jobs of a sweep, and keeps each fit in a folder of its own under `fits`."""

    def __init__(self, owner: Owner):
        self._owner, self._records = owner, JobRecords(owner)

    def _folder(self, job: BatchJob) -> Path:
        """Returns the folder that holds, or will hold, a job's fit."""
        return self._owner.root / FITS / job.fit.key[:8]

    @contextlib.contextmanager
    def _attempt(self, *jobs: BatchJob, is_collective: bool = False) -> Iterator[None]:
        """Records a failure against some jobs, and goes on.

        A host cannot leave a step that all take together, so a failure there ends the run.
        """
        try:
            yield
        except Exception as error:
            reason = " ".join(str(error).split())
            if not isinstance(error, ValueError | OSError):
                reason = f"{type(error).__name__}: {reason}"
            logger.warning("A job failed: %s", reason)
            for job in jobs:
                job.has_failed = True
                self._records.fail(job.settings, reason)
            if is_collective and jax.process_count() > 1:
                raise

    def _extract_together(self, jobs: Sequence[BatchJob]) -> None:
        """Has each host do its share of the jobs' photos, and waits for all."""
        with hosts_together(self._owner):
            for job in jobs:
                with self._attempt(job), noting():
                    job.extract_share()

    def _still_to_do(self, jobs: Sequence[BatchJob]) -> list[BatchJob]:
        """Opens some jobs, and lists those whose fit is not stored yet."""
        if jax.process_count() > 1:
            self._extract_together(jobs)
        stored = set()
        for job in jobs:
            with self._attempt(job), noting():
                job.fit, job.assumed = job.open(), assumptions()
                Owner(self._folder(job)).check()
                check_enough_images(len(job.fit.data.train))
                if job.fit.is_stored_in(self._folder(job)):
                    stored.add(job)
        jobs, missing = _surviving(jobs), []
        is_done = holds_on_all_hosts([job in stored for job in jobs])
        for job, done in zip(jobs, is_done, strict=True):
            if done:
                self._records.finish(job.settings, self._folder(job))
            else:
                self._records.begin(job.settings)
                missing.append(job)
        return missing

    def _read(self, jobs: Sequence[BatchJob]) -> list[BatchJob]:
        """Reads the images of jobs that share a `pass_key`, and sets up their problems."""
        fits, start = {job.targets_key: job.fit for job in jobs}, time.monotonic()
        with self._attempt(*jobs, is_collective=True):
            targets = {key: Targets(fit.data, fit.options.fixed_power) for key, fit in fits.items()}
            Targets.share_a_pass(list(targets.values()))
            moments = {key: targets[key].moments() for key in targets}
            shared: dict[Hashable, SolverInputs] = {}
            for job in jobs:
                with self._attempt(job):
                    key, fit = job.targets_key, job.fit
                    inputs, settings, method = solver_inputs(fit.data, fit.options, moments[key])
                    job.targets = targets[key]
                    job.reading_seconds = (time.monotonic() - start) / len(jobs)
                    job.problem = shared.setdefault(key, inputs), settings, method
        return _surviving(jobs)

    def _solve(self, jobs: Sequence[BatchJob]) -> None:
        """Solves jobs that share a compiled program, and stores each result."""
        with self._attempt(*jobs):
            problems, method = [job.problem[:2] for job in jobs], jobs[0].problem[2]
            start = time.monotonic()
            solutions = solve_many(problems, method, mesh_of(jax.local_devices()))
            solving = (time.monotonic() - start) / len(jobs)
            for job, solution in zip(jobs, solutions, strict=True):
                with self._attempt(job), noting():
                    start = time.monotonic()
                    note(job.assumed)
                    check_exact(solution.model)
                    fit = job.fit.fit(job.targets, jax.device_put(solution))
                    seconds = job.reading_seconds + solving + time.monotonic() - start
                    timed = dataclasses.replace(fit, metrics=fit.metrics | {"seconds": seconds})
                    store_fit(self._folder(job), timed)
                    self._records.finish(job.settings, self._folder(job))

    def _finish(self, ready: Sequence[BatchJob]) -> None:
        """Solves this host's share of some jobs, and waits for the other hosts."""
        share = ready[jax.process_index() :: jax.process_count()]
        with hosts_together(self._owner), progress("Fits", len(share)) as bar:
            for alike in _grouped(share, lambda job: job.program):
                for jobs in batched(alike, _PER_DEVICE * jax.local_device_count()):
                    self._solve(jobs)
                    bar.update(len(jobs))

    def run(self, jobs: Sequence[BatchJob]) -> None:
        """Does the jobs that are not done. With several hosts, all must call it alike."""
        for job in jobs:
            if not self._records.has(job.settings):
                self._records.begin(job.settings)
        ready: list[BatchJob] = []
        for on_one_source in _grouped(jobs, lambda job: job.source):
            # Only these copies hold the data, so that it is freed together with them.
            copies = [dataclasses.replace(job) for job in on_one_source]
            for alike in _grouped(self._still_to_do(copies), lambda job: job.pass_key):
                ready += self._read(alike)
            # A job on photos keeps its model in memory, so it is solved before the next source.
            holds_a_model = any(job.fit.pictures for job in ready)
            if holds_a_model or len(ready) >= _PER_DEVICE * jax.device_count():
                self._finish(ready)
                ready = []
        self._finish(ready)
