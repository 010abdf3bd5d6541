"""Takes a fit from its data to an assessed and stored result."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bridge.assumptions import assumptions
from coe_jax.bottleneck import (
    Method,
    Solution,
    SolverInputs,
    SolverSettings,
    checked_inputs,
    concept_r2,
    curve_stride,
    per_class,
    resolve_settings,
    solve_checked,
)
from coe_jax.files import FormatVersionError

from ...workdir.formats import DamagedFileError
from ...workdir.hashing import digest
from ...workdir.models import LazyClassifier
from ...workdir.names import METRICS_FILE, MODEL_FILE
from ...workdir.owner import Owner
from ...workdir.settings import FitOptions
from .assessment import assess, check_exact
from .data import FitData, check_enough_images
from .evidence import Mapper, gather_gallery
from .intervals import weight_intervals
from .named import ConceptFit, file_content, reliable_concepts
from .naming import after_cues, numbered
from .presence import WordPresence
from .summaries import held_out_reliability, sample_scores, summarize_outputs
from .targets import FitMoments, Targets

# Part of a fit's key: raise it when the same data and options would give another fit.
FIT_VERSION = 7
_LEADING = 5  # concepts of each class, on a sweep's page
_ENOUGH_TEST_IMAGES = 50


class Pictures(NamedTuple):
    """The sources of evidence that only a fit on photos has: presence, maps and views."""

    present: Callable[[FitData], WordPresence | None] = lambda _: None
    mapper: Mapper | None = None
    view_path: Callable[[str], str] | None = None


class FitJob(NamedTuple):
    """A fit that is ready to be solved: its data has been read, and its options are known."""

    data: FitData
    options: FitOptions
    pictures: Pictures | None
    provenance: dict[str, Any]  # the request and the digests, for the fit to record

    @property
    def key(self) -> str:
        """The digest that identifies the fit by its data and options."""
        return fit_key(self.data, self.options)

    def fit(self, targets: Targets | None = None, solution: Solution | None = None) -> ConceptFit:
        """Solves and assesses the fit. A batch passes in its own `targets` and `solution`."""
        fit = fit_data(self.data, self.options, self.pictures, targets, solution)
        return with_provenance(fit, self.provenance)

    def is_stored_in(self, folder: Path) -> bool:
        """Says whether a folder holds an undamaged fit with this job's key."""
        try:
            fit = stored_fit(folder)
        except DamagedFileError:
            return False
        return fit is not None and fit.settings["key"] == self.key


def _finite(values: Any) -> list[float | None]:
    """Converts an array to a list, with None for each value that is not finite."""
    return [value if math.isfinite(value) else None for value in np.asarray(values).tolist()]


def _leading(fit: ConceptFit) -> list[list[Any]]:
    """Lists each class with the concepts of its summary that speak most for it."""
    return [
        [name, [reason.concept for reason in fit.reasons(index) if reason.value > 0][:_LEADING]]
        for index, name in enumerate(fit.class_names)
    ]


def _loss_curve(solution: Solution) -> list[list[float]] | None:
    """Lists the adam solver's steps and losses. The other solver has no curve."""
    if solution.losses is None or solution.model.steps is None:
        return None
    stride = int(curve_stride(solution.model.steps))
    return [
        [i * stride, loss] for i, loss in enumerate(_finite(solution.losses)) if loss is not None
    ]


def solver_inputs(
    data: FitData, options: FitOptions, moments: FitMoments
) -> tuple[SolverInputs, SolverSettings, Method]:
    """Returns the solver's checked inputs, its settings and its method for these moments."""
    # Decoupling would mix the concepts into each other's maps.
    method = options.method._replace(coupled=data.train.cells is not None, outputs=data.output_kind)
    settings = resolve_settings(method, data.head[0].shape[1], *options.numbers)
    return checked_inputs(moments.fitted, moments.held_out, *data.head, method), settings, method


def fit_data(
    data: FitData,
    options: FitOptions,
    pictures: Pictures | None = None,
    targets: Targets | None = None,
    solution: Solution | None = None,
) -> ConceptFit:
    """Fits a bottleneck to the data, then summarises, names and assesses it.

    A batch of fits passes in the `targets` and the `solution` that it has computed already.
    """
    check_enough_images(len(data.train))
    pictures = pictures or Pictures()
    targets = targets or Targets(data, options.fixed_power)
    moments = targets.moments()

    def solve(parts: FitMoments) -> Solution:
        return solve_checked(*solver_inputs(data, options, parts))

    solution = solution or solve(moments)
    cbm, present = solution.model, pictures.present(data)
    reliability = held_out_reliability(data, targets, solution, solve)
    sample = sample_scores(data, solution)
    importance = np.asarray(per_class(cbm.global_importance(), cbm.outputs))

    # R² on a handful of test images would be noise.
    enough = min(_ENOUGH_TEST_IMAGES, len(data.rows.held_out))
    on_test = moments.test_photos is not None and len(data.rows.test) >= enough
    if on_test:
        r2 = concept_r2(cbm.weight, cbm.bias, moments.test_photos)
    else:
        trial = solution.trial_weight, solution.trial_bias
        r2 = concept_r2(*trial, moments.held_out_photos)
    names = data.concepts if data.doubt is None else numbered(len(data.concepts))
    scored = np.asarray(cbm.weight), sample.scores, sample.predicted
    names = after_cues(names, data.cues, data.classes.names, *scored)
    reliable = reliable_concepts(reliability, _finite(r2), np.array(names) != data.concepts)
    summary = summarize_outputs(data, targets, sample, importance, reliable, present)
    settings = {
        **data.provenance,
        **dataclasses.asdict(options),
        **targets.description,
        "places": data.train.cells is not None,
        "grid": data.grid and list(data.grid),
        "presence": present and ("built-in" if present.built_in else "own"),
        "outputs": data.output_kind,
        "z_scored": data.texts is not None or not data.train.is_binary(),
        "data": data.key,
        "key": fit_key(data, options),
        "assumptions": assumptions(),
    }
    weight = np.asarray(summary.weight)
    if data.doubt is not None:
        settings["presence"] = None
    elif names != data.concepts:
        settings["words"] = data.concepts
    fit = ConceptFit(
        cbm,
        names,
        [list(names) for names in data.classes.aliases],
        data.outputs,
        _finite(r2),
        settings,
        reliability={
            name: v.tolist() for name, v in reliability._asdict().items() if v is not None
        },
        stored_intervals=weight_intervals(data, targets, cbm, options),
        gallery=gather_gallery(data, cbm, sample, weight, pictures.mapper, pictures.view_path),
    )
    seen_by = None if data.doubt else present
    fit = assess(fit.with_summary(summary), data, "test" if on_test else "held_out", seen_by)
    check_exact(fit)
    for_sweeps = {"loss_curve": _loss_curve(solution), "leading": _leading(fit)}
    return dataclasses.replace(fit, metrics=fit.metrics | for_sweeps)


def store_fit(folder: Path, fit: ConceptFit) -> None:
    """Writes a fit's metrics, and then its model, which says that the fit is done."""
    owner = Owner(folder)
    owner.write_json(METRICS_FILE, fit.metrics)
    owner.write(MODEL_FILE, file_content(fit))


def fit_key(data: FitData, options: FitOptions) -> str:
    """Returns the digest that identifies a fit by its data and options."""
    return digest(FIT_VERSION, data.key, data.provenance, dataclasses.astuple(options))


def stored_fit(workdir: Path) -> ConceptFit | None:
    """Loads a folder's fit, or returns None if it has none. A damaged one raises an error."""
    Owner(workdir).check(MODEL_FILE)
    try:
        return ConceptFit.load(workdir / MODEL_FILE)
    except FileNotFoundError:
        return None
    except FormatVersionError:
        raise
    except ValueError as error:
        raise DamagedFileError(f"{error} Fit again to replace it.") from error


def with_provenance(fit: ConceptFit, provenance: dict[str, Any]) -> ConceptFit:
    """Records a request, its digests and its assumptions in a fit, which may be a reused one."""
    assumed = sorted({*fit.settings.get("assumptions", ()), *assumptions()})
    settings = fit.settings | provenance | {"assumptions": assumed}
    return dataclasses.replace(fit, settings=settings, metrics=fit.metrics | {"settings": settings})


def is_fit_of(fit: ConceptFit, classifier: LazyClassifier) -> bool:
    """Says whether a fit was made for this classifier, or from arrays with its head."""
    weight = classifier.head[0]
    rows = [output for output in fit.outputs if output < len(weight)]
    same_model = fit.settings.get("fingerprint") in (None, classifier.fingerprint)
    return same_model and np.array_equal(weight[rows], fit.cbm.head_weight)
