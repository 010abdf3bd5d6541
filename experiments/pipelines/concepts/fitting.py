"""From data to a stored, assessed fit."""

import dataclasses
import math
from pathlib import Path

import numpy as np

import coe_jax
from bridge.hashing import digest
from bridge.progress import logger
from coe_jax.bottleneck.assessment import concept_r2
from coe_jax.files import FormatVersionError

from ...workdir.formats import METRICS_FILE, MODEL_FILE, DamagedFileError, set_aside, update_json
from ...workdir.models import LazyClassifier
from ...workdir.settings import FitOptions
from ...workdir.staleness import Change, mark_stale
from .assessment import assess, concerns
from .data import FitData, check_enough_images
from .named import ConceptFit

# Part of a fit's key: raise it when the same data and options would give another fit.
FIT_VERSION = 2
_ENOUGH_TEST_IMAGES = 50


def fit_data(data: FitData, options: FitOptions) -> ConceptFit:
    check_enough_images(len(data.train))
    arguments = dataclasses.asdict(options)
    settings = {**data.provenance, **arguments, "key": _key(data, options)}
    settings["z_scored"] = data.texts is not None or not data.train.is_binary()
    train, held_out, *test = data.moments(arguments.pop("power"))
    cbm = coe_jax.fit_moments(train, held_out, *data.head, **arguments)
    assert cbm.diagnostics is not None
    # R² on a handful of test images would be noise.
    on_test = bool(test) and int(test[0].count) >= min(_ENOUGH_TEST_IMAGES, int(held_out.count))
    r2 = np.asarray(concept_r2(cbm, test[0]) if on_test else cbm.diagnostics.r2).tolist()
    fit = ConceptFit(
        cbm,
        data.concepts,
        [list(names) for names in data.classes.aliases],
        data.outputs,
        [value if math.isfinite(value) else None for value in r2],
        settings,
    )
    return assess(fit, data, "test" if on_test else "held_out")


def _key(data: FitData, options: FitOptions) -> str:
    return digest(FIT_VERSION, data.key, data.provenance, dataclasses.astuple(options))


def stored_fit(workdir: Path) -> ConceptFit | None:
    try:
        return ConceptFit.load(workdir / MODEL_FILE)
    except FileNotFoundError:
        return None
    except FormatVersionError:
        raise
    except ValueError as error:
        raise DamagedFileError(f"{error} Fit again to replace it.") from error


def fit_into(workdir: Path, data: FitData, options: FitOptions) -> ConceptFit:
    """Writes the model and its metrics, unless the stored model is this very fit."""
    try:
        fit = stored_fit(workdir)
    except DamagedFileError as error:
        set_aside(workdir / MODEL_FILE, error.__cause__ or error)
        fit = None
    if fit is None or fit.settings["key"] != _key(data, options):
        logger.info("Fitting %d concepts on %d images", len(data.concepts), len(data.train))
        fit = fit_data(data, options)
        mark_stale(workdir, Change.FIT)
        fit.save(workdir / MODEL_FILE)
    update_json(workdir / METRICS_FILE, fit.metrics)
    for concern in concerns(fit.metrics):
        logger.warning("%s", concern)
    return fit


def is_fit_of(fit: ConceptFit, classifier: LazyClassifier) -> bool:
    """Whether it was fitted to this classifier, or to arrays with its head."""
    weight = classifier.head[0]
    rows = [output for output in fit.outputs if output < len(weight)]
    same_model = fit.settings.get("fingerprint") in (None, classifier.fingerprint)
    return same_model and np.array_equal(weight[rows], fit.cbm.head_weight)
