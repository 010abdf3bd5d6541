"""Reads a work folder's results for its site, each with a notice if it is out of date."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from ..pipelines.audit.findings import Audit
from ..pipelines.chain.stored import AtlasPatches, StoredAtlas
from ..pipelines.concepts.named import ConceptFit
from ..pipelines.explanation import FORMAT_VERSION as EXPLANATION_VERSION
from ..pipelines.intake.receipt import FORMAT_VERSION as RECEIPT_VERSION
from ..workdir import upgrades
from ..workdir.formats import DamagedFileError, read_stored
from ..workdir.names import ATLAS_FILE, AUDIT_FILE, FITS, MODEL_FILE, RECEIPT_FILE, RESULT_FOLDERS
from ..workdir.owner import Owner
from ..workdir.remembering import load_remembered
from ..workdir.settings import Remembered
from ..workdir.staleness import changed_inputs, notice
from . import earlier_pages

EXPERIMENT_VERSION = 1

Json = dict[str, Any]
Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True)
class Stored(Generic[Value]):
    """One result of a work folder."""

    name: str  # of its file
    value: Value
    made_from: Mapping[str, Any]
    notice: str | None  # if it is out of date
    content: str  # a digest that changes whenever the result does

    @property
    def key(self) -> tuple[str, str, str | None]:
        """Returns all that the result's own pages depend on."""
        return self.name, self.content, self.notice


def current(result: Stored[Value] | None) -> Stored[Value] | None:
    """Returns the result, or `None` if it is missing or out of date."""
    return None if result is None or result.notice else result


@dataclasses.dataclass(frozen=True)
class StoredResults:
    """All that a site shows. What is missing or damaged is left out."""

    remembered: Remembered
    audit: Stored[Audit] | None
    fit: Stored[ConceptFit] | None
    atlas: Stored[StoredAtlas] | None
    patches: AtlasPatches | None
    receipt: Stored[Json] | None
    explanations: list[Stored[Json]]
    experiments: list[Stored[Json]]

    @property
    def with_pages(self) -> list[Stored[Any]]:
        """Lists the results that have a page of their own."""
        singles: list[Any] = [self.audit, self.fit, self.atlas]
        return [*filter(None, singles), *self.explanations, *self.experiments]


def judged(
    name: str, value: Any, content: bytes, remembered: Remembered, kind: str = "result"
) -> Stored[Any]:
    """Wraps a result as `Stored`, with a notice if its inputs are no longer the work folder's."""
    if isinstance(value, dict):
        made_from = value["made_from"]
    else:
        made_from = value.settings if isinstance(value, ConceptFit) else value.made_from
    changed = changed_inputs(made_from, remembered, kind)
    return Stored(name, value, made_from, notice(changed), hashlib.sha256(content).hexdigest())


def _json_reader(latest: int, upgrade: Callable[[Json], Json]) -> Callable[[Path], Json]:
    """Returns a function that reads a JSON file of a version up to `latest`, and upgrades it."""
    return lambda path: upgrade(read_stored(path, latest))


def _with_earlier_mark(result: Stored[Any] | None, owner: Owner) -> Stored[Any] | None:
    """Gives a fit or an atlas any out-of-date notice that an earlier release left for it."""
    if result is None or result.notice or "digests" in result.made_from:
        return result
    return dataclasses.replace(result, notice=earlier_pages.stale_mark(owner.root, result.name))


def read_results(owner: Owner) -> StoredResults:
    """Reads every result that a folder holds."""
    try:
        remembered, _ = load_remembered(owner.root)
    except DamagedFileError:  # the next command makes it afresh
        remembered = Remembered()

    def read(name: str, load: Callable[[Path], Any], kind: str = "result") -> Stored[Any] | None:
        """Loads one result, or returns `None` if it is missing, damaged or not ours."""
        if owner.wrote(name):
            with contextlib.suppress(OSError, ValueError, KeyError):
                path = owner.root / name
                return judged(name, load(path), path.read_bytes(), remembered, kind)
        return None

    explanation = _json_reader(EXPLANATION_VERSION, upgrades.explanation)
    experiment = _json_reader(EXPERIMENT_VERSION, upgrades.experiment)
    explanations = [
        read(name, explanation, "explanation") for name in owner.files("explanations/*.json")
    ]
    experiments = [
        read(f"{folder}/results.json", experiment, "sweep" if folder == FITS else "experiment")
        for folder in RESULT_FOLDERS
    ]
    fit = _with_earlier_mark(read(MODEL_FILE, ConceptFit.load), owner)
    atlas = _with_earlier_mark(read(ATLAS_FILE, StoredAtlas.load), owner)
    return StoredResults(
        remembered,
        audit=read(AUDIT_FILE, Audit.load),
        fit=fit if fit and fit.value.metrics else None,  # an edited fit has no report
        atlas=atlas,
        patches=_patches_of(atlas.value, owner.root) if atlas else None,
        receipt=read(RECEIPT_FILE, _json_reader(RECEIPT_VERSION, upgrades.receipt)),
        explanations=[*filter(None, explanations)],
        experiments=[*filter(None, experiments)],
    )


def _patches_of(atlas: StoredAtlas, workdir: Path) -> AtlasPatches | None:
    """Loads the stored patches, or recovers an earlier page's, if they are this atlas's."""
    patches = AtlasPatches.load(workdir) or earlier_pages.atlas_patches(workdir, atlas)
    return patches if patches and patches.of_index == atlas.index.content else None
