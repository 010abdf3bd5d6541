"""Carries out a request for a fit: the work folder's own, or one of a sweep's."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax

from bridge.progress import logger
from coe_jax.files import ReadOnlyError

from ..inputs.folders import shard_of
from ..pipelines.concepts.assessment import check_exact, concerns
from ..pipelines.concepts.data import FitData
from ..pipelines.concepts.fitting import FitJob, is_fit_of, store_fit, with_provenance
from ..pipelines.concepts.from_arrays import array_data
from ..pipelines.concepts.from_photos import PhotoFitter
from ..pipelines.concepts.named import ConceptFit
from ..pipelines.concepts.naming import KnownCue
from ..pipelines.concepts.targets import Targets
from ..pipelines.folder import WorkFolder
from ..pipelines.hosts import holds_on_all_hosts, hosts_together
from ..pipelines.intake.intake import Intake, take_in, take_in_share
from ..pipelines.model import OpenModel
from ..pipelines.requests import ArrayFitRequest, FitRequest, PhotoFitRequest, PhotosRequest
from ..workdir.files import path_key
from ..workdir.formats import DamagedFileError
from ..workdir.hashing import digest
from ..workdir.names import MODEL_FILE
from ..workdir.settings import FitOptions
from ..workdir.staleness import CLASS_NAMES, LEVELS, MODEL, OUTPUTS, Digests, file_input


def check_effect(request: FitRequest, data: FitData) -> None:
    """Raises if a power was given for arrays that hold their targets, where it does nothing."""
    if isinstance(request, ArrayFitRequest) and request.needs_embeddings and data.texts is None:
        raise ValueError("power does nothing here, since the targets are given as they are.")


def extract_share(
    model: OpenModel, request: PhotosRequest, shard: tuple[int, int], options: FitOptions
) -> tuple[Intake, int]:
    """Caches what a fit needs of every nth photo. Also returns how many could be read."""
    shard_of((), *shard)  # a wrong index should not wait for the model
    intake = take_in(model, request) if shard[1] == 1 else take_in_share(model, request)
    fitter, dataset = PhotoFitter(intake.model.cached), intake.dataset
    keys = intake.model.extractor.identify(dataset.shard(*shard).paths)
    features, _ = fitter.extract(keys, fitter.grid(len(dataset), options))
    return intake, sum(key in features for key in keys)


def extract_hosts_share(folder: WorkFolder, request: FitRequest) -> None:
    """Caches this host's share of the photos that a fit needs."""
    if isinstance(request, PhotoFitRequest) and not request.inputs.annotations:
        shard = jax.process_index(), jax.process_count()
        extract_share(folder.open_model(request.model), request, shard, request.options)


def table_digests(folder: WorkFolder, files: Mapping[str, Any]) -> Digests:
    """Digests the user's lists and tables, by role. A value that is no existing path is skipped."""
    return {
        file_input(role, path, folder.path): digest(path_key(folder.cache, path))
        for role, path in files.items()
        if isinstance(path, str) and os.path.exists(path)
    }


def _input_table_digests(folder: WorkFolder, request: FitRequest) -> Digests:
    """Digests the files of concepts, classes, annotations and validity that a fit reads."""
    inputs = request.inputs
    bank = request.bank if isinstance(request, PhotoFitRequest) else None
    files = {
        "concepts": bank.file if bank else inputs.array_concepts,
        "classes": inputs.array_classes,
        "annotations": inputs.annotations,
        "validity table": inputs.validity,
    }
    return table_digests(folder, files)


def _open_arrays(folder: WorkFolder, request: ArrayFitRequest, is_own: bool) -> FitJob:
    """Reads the data of a fit from arrays, and remembers the request if `is_own`."""
    for line in request.memory.lines:
        logger.info("%s", line)
    data, digests = (
        array_data(request.array_data, request.inputs, request.options.seed),
        _input_table_digests(folder, request),
    )
    check_effect(request, data)
    if isinstance(request.array_data, str):
        digests[file_input("arrays", request.array_data, folder.path)] = str(data.arrays_digest)
    if is_own:
        folder.remember(request.memory.after, digests=digests)
    return FitJob(data, request.options, None, {"request": request.to_json(), "digests": digests})


def _open_photos(folder: WorkFolder, request: PhotoFitRequest, is_own: bool) -> FitJob:
    """Extracts the data of a fit from photos, and remembers the request if `is_own`."""
    intake = take_in(folder.open_model(request.model), request)
    fitter, tables = PhotoFitter(intake.model.cached), _input_table_digests(folder, request)
    plan = fitter.plan(intake.dataset, request.bank, request.inputs)
    provenance = intake.provenance(request, tables)
    fingerprint = intake.model.classifier.fingerprint
    if is_own:
        folder.accept(request, intake, tables)
    else:  # its model need not be the work folder's, so its checkpoint's digest identifies it
        digests = provenance["digests"]
        for name in (MODEL, CLASS_NAMES, LEVELS, OUTPUTS):
            digests.pop(name, None)
        digests |= table_digests(folder, {"checkpoint": request.model.checkpoint})
    suspects = folder.suspects(fingerprint)
    cues = [KnownCue(cue.name, cue.class_name, cue.move) for cue in suspects if cue.move]
    data = fitter.data(plan, request.options, cues)
    return FitJob(data, request.options, fitter.pictures(plan, data.grid), provenance)


def open_job(folder: WorkFolder, request: FitRequest, is_own: bool) -> FitJob:
    """Reads a fit's data, and extracts what is missing.

    Args:
        is_own: Whether it is to be the work folder's own fit, whose request is remembered.
    """
    if isinstance(request, ArrayFitRequest):
        return _open_arrays(folder, request, is_own)
    return _open_photos(folder, request, is_own)


def _reusable(folder: WorkFolder, job: FitJob) -> ConceptFit | None:
    """Returns the stored fit if every host finds it to be this job's, and otherwise `None`.

    A damaged one is set aside.
    """
    try:
        fit = folder.stored_fit()
    except DamagedFileError as error:
        if jax.process_index() == 0:
            folder.owner.set_aside(MODEL_FILE, error.__cause__ or error)
        fit = None
    (is_done,) = holds_on_all_hosts([fit is not None and fit.settings["key"] == job.key])
    return fit if is_done else None


def _solve_and_store(folder: WorkFolder, job: FitJob) -> ConceptFit:
    """Solves a fit, and stores it as the work folder's own.

    Several hosts share the pass over the images, and the first of them solves.
    """
    logger.info("Fitting %d concepts on %d images", len(job.data.concepts), len(job.data.train))
    targets = None
    if jax.process_count() > 1:
        targets = Targets(job.data, job.options.fixed_power)
        Targets.share_a_pass([targets])
    fit = None
    with hosts_together(folder.owner):
        if jax.process_index() == 0:
            fit = job.fit(targets)
            folder.replacing_fit(job.key)
            store_fit(folder.path, fit)
    return fit or ConceptFit.load(folder.path / MODEL_FILE)


def fit_own(folder: WorkFolder, request: FitRequest) -> ConceptFit:
    """Makes the work folder's own fit, unless it is stored already. All hosts must call this."""
    if jax.process_count() > 1:
        with hosts_together(folder.owner):
            extract_hosts_share(folder, request)
    job = open_job(folder, request, is_own=True)
    if (fit := _reusable(folder, job)) is None:
        fit = _solve_and_store(folder, job)
    else:
        check_exact(fit)
        fit = with_provenance(fit, job.provenance)
        with contextlib.suppress(ReadOnlyError):
            store_fit(folder.path, fit)
    folder.changed()
    for concern in concerns(fit.metrics):
        logger.warning("%s", concern)
    return fit


def fit_of(folder: WorkFolder, model: OpenModel, quietly: bool = False) -> ConceptFit | None:
    """Reads the work folder's fit, if it has one, and raises if that is of another model.

    Unless `quietly` is set, it warns if the fit is out of date.
    """
    fit = folder.stored_fit()
    if fit is None:
        return None
    if fit.cbm.outputs != model.output_kind:
        raise ValueError(
            f"The fit in {folder.path} is of {fit.cbm.outputs} outputs, and the model's are taken "
            f"as {model.output_kind}. Fit again, or give --outputs={fit.cbm.outputs}."
        )
    if not is_fit_of(fit, model.classifier):
        raise ValueError(f"The fit in {folder.path} belongs to another model; fit again.")
    check_exact(fit)
    return fit if quietly else with_notice(folder, fit)


def required(folder: WorkFolder, fit: ConceptFit | None) -> ConceptFit:
    """Returns the fit that it is given, and raises `FileNotFoundError` if that is `None`."""
    if fit is None:
        raise FileNotFoundError(f"There is no fit at {folder.path / MODEL_FILE}.")
    return fit


def with_notice(folder: WorkFolder, fit: ConceptFit) -> ConceptFit:
    """Returns a fit, and if it is out of date, warns and adds that to its assumptions."""
    if not (changed := folder.changed_inputs(fit.settings)):
        return fit
    text = f"The fit is from before its {' and '.join(changed)} changed; fit again."
    logger.warning("%s", text)
    assumed = [text, *fit.settings.get("assumptions", ())]
    return dataclasses.replace(fit, settings=fit.settings | {"assumptions": assumed})
