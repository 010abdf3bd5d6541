"""Records the status of each job of a batch.

Each job has a file of its own, so shards need no lock.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...workdir.formats import DamagedFileError, read_stored
from ...workdir.hashing import digest
from ...workdir.names import FITS, JOBS, METRICS_FILE, MODEL_FILE
from ...workdir.owner import Owner
from ...workdir.settings import Remembered
from ...workdir.staleness import changed_inputs
from .assessment import METRICS_VERSION

FORMAT_VERSION = 1
DONE, UNFINISHED, NOT_STARTED = "done", "not finished", "not started"
OUT_OF_DATE = "out of date"


class JobRecord(NamedTuple):
    """A job's settings, its status, and the folder of its fit."""

    settings: dict[str, Any]
    status: str  # one of those above, or why it failed
    folder: str | None = None  # within `fits`, once it is done


def _name(settings: Mapping[str, Any]) -> str:
    """Returns the path, within the work folder, of the record of the job with these settings."""
    return f"{JOBS}/{digest(settings)[:16]}.json"


class JobRecords:
    """Reads and writes the job records of one work folder. A job is known by its settings."""

    def __init__(self, owner: Owner):
        self._owner = owner

    def _put(self, record: JobRecord) -> None:
        """Writes a record to its job's file."""
        stored = {"format_version": FORMAT_VERSION, **record._asdict()}
        self._owner.write_json(_name(record.settings), stored)

    def _get(self, name: str) -> JobRecord | None:
        """Reads a record's file, or returns None if it is missing or damaged."""
        with contextlib.suppress(FileNotFoundError, DamagedFileError):
            stored = read_stored(self._owner.root / name, FORMAT_VERSION)
            return JobRecord(*(stored[field] for field in JobRecord._fields))
        return None

    def begin(self, settings: dict[str, Any]) -> None:
        """Records that a job has begun and is not finished."""
        self._put(JobRecord(settings, UNFINISHED))

    def fail(self, settings: dict[str, Any], reason: str) -> None:
        """Records that a job has failed, and why."""
        self._put(JobRecord(settings, f"failed: {reason}"))

    def finish(self, settings: dict[str, Any], folder: Path) -> None:
        """Records that a job is done, and which folder holds its fit."""
        self._put(JobRecord(settings, DONE, folder.name))

    def has(self, settings: dict[str, Any]) -> bool:
        """Says whether a job has been started."""
        return self.of(settings).status != NOT_STARTED

    def of(self, settings: dict[str, Any]) -> JobRecord:
        """Returns a job's record, whose status is "not started" if none is stored."""
        return self._get(_name(settings)) or JobRecord(settings, NOT_STARTED)

    def all(self) -> list[JobRecord]:
        """Lists every record that can be read."""
        return [*filter(None, map(self._get, self._owner.files(f"{JOBS}/*.json")))]

    def metrics(self, record: JobRecord) -> dict[str, Any] | None:
        """Reads the metrics of a job's fit, or returns None if the fit is missing or damaged."""
        folder = self._owner.root / FITS / (record.folder or "")
        if record.folder and (folder / MODEL_FILE).exists():
            with contextlib.suppress(FileNotFoundError, DamagedFileError):
                return read_stored(folder / METRICS_FILE, METRICS_VERSION)
        return None

    def checked(self, record: JobRecord, remembered: Remembered) -> JobRecord:
        """Corrects the status of a finished job whose fit is gone, or whose inputs have changed."""
        if record.status != DONE:
            return record
        if (metrics := self.metrics(record)) is None:
            return record._replace(status=UNFINISHED)
        if changed := changed_inputs(metrics["settings"], remembered, "sweep"):
            return record._replace(status=f"{OUT_OF_DATE}: {' and '.join(changed)} changed")
        return record
