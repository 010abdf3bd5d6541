"""From a fit's arguments, over what the work folder remembers, to the job that they ask for."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from bridge.photos.sources import Images
from bridge.progress import logger
from coe_jax.files import PathLike, absolute

from ..inputs.lists import Names
from ..workdir.settings import FitInputs, FitOptions
from .concepts.batch import Job
from .concepts.from_arrays import array_data, array_source
from .concepts.from_photos import read_sources
from .folder import WorkFolder, bank_settings

ClassChoice = Sequence[str | int] | str


def located(path: PathLike | None) -> str | None:
    """`None` and the empty text, which keep and clear a setting, stay as they are."""
    return None if path is None else os.fspath(path) and absolute(path)


def storable(classes: ClassChoice | None) -> tuple[str | int, ...] | str | None:
    if classes is None or isinstance(classes, str):
        return classes
    return tuple(name if isinstance(name, str) else int(name) for name in classes)


def _storable_names(names: Names | None) -> tuple[str, ...] | str | None:
    if names is None or isinstance(names, str | os.PathLike):
        return located(names)
    return tuple(names)


def _differences(record: FitInputs | FitOptions, other: FitInputs | FitOptions) -> list[str]:
    ours, theirs = dataclasses.asdict(record), dataclasses.asdict(other)
    return [f"{name}={value!s:.60}" for name, value in ours.items() if value != theirs[name]]


def located_tests(folder: WorkFolder, given: Images | None) -> str | None:
    keeps_or_clears = given is None or (isinstance(given, str) and not given)
    return given if keeps_or_clears else folder.located(given)


def _settings(
    folder: WorkFolder, arrays: str | None, options: dict[str, Any], **given: Any
) -> tuple[FitInputs, FitOptions]:
    """What was given, over the last fit's. Its inputs count only for the same source."""
    settings = folder.settings
    last = settings.fit_inputs if settings.fit_inputs.arrays == arrays else FitInputs(arrays)
    inputs, fit_options = last.updated(**given), settings.fit_options.updated(**options)
    inherited = _differences(inputs, FitInputs(arrays).updated(**given))
    inherited += _differences(fit_options, FitOptions(**options))
    if inherited:
        logger.info("As in the last fit here: %s.", ", ".join(inherited))
    return inputs, fit_options


def photo_job(
    folder: WorkFolder,
    images: Images | None,
    concepts: Names | None,
    options: dict[str, Any],
    *,
    annotations: PathLike | None = None,
    classes: ClassChoice | None = None,
    test_images: Images | None = None,
    validity: PathLike | None = None,
    validity_threshold: float | None = None,
    remember: bool = True,
) -> Job:
    """Extracts what is missing. The arguments are those of `Run.fit`."""
    if concepts is not None:
        if annotations and not (isinstance(concepts, str) and not concepts):
            raise ValueError("Give concepts or annotations, not both: a table names its concepts.")
        annotations = annotations or ""
    inputs, fit_options = _settings(
        folder,
        None,
        options,
        annotations=located(annotations),
        classes=storable(classes),
        test_images=located_tests(folder, test_images),
        validity=located(validity),
        validity_threshold=validity_threshold,
    )
    images = folder.images(images)
    bank = None if inputs.annotations else folder.bank(concepts)
    sources = read_sources(images, bank, inputs)
    plan = folder.fitter.plan(sources, folder.classes(sources.train))
    if remember:
        banked = {} if inputs.annotations else bank_settings(bank)
        folder.remember(images=images, fit_inputs=inputs, fit_options=fit_options, **banked)
    data = folder.fitter.data(plan, fit_options, folder.audits.known_cues())
    return Job(folder.path, data, fit_options, folder.fitter.pictures(plan, data.grid))


def array_job(
    folder: WorkFolder,
    arrays: PathLike | Mapping[str, Any],
    concepts: Names | None,
    options: dict[str, Any],
    *,
    class_names: Names | None = None,
    classes: ClassChoice | None = None,
    validity: PathLike | None = None,
    validity_threshold: float | None = None,
    remember: bool = True,
) -> Job:
    """The arguments are those of `Run.fit_arrays`."""
    inputs, fit_options = _settings(
        folder,
        array_source(arrays),
        options,
        array_concepts=_storable_names(concepts),
        array_classes=_storable_names(class_names),
        classes=storable(classes),
        validity=located(validity),
        validity_threshold=validity_threshold,
    )
    data = array_data(arrays, inputs)
    if remember:
        folder.remember_arrays(inputs, fit_options)
    return Job(folder.path, data, fit_options)
