"""Fits and scores CBM-zero under other settings.

One streamed pass over the images serves every fit.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bridge.progress import progress
from coe_jax.bottleneck import PAPER_POWER, concept_r2, per_class, solve_checked
from coe_jax.rivals import DEPARTURE, paper_solver

from ..pipelines.concepts.data import FitData
from ..pipelines.concepts.fitting import FIT_VERSION, solver_inputs
from ..pipelines.concepts.targets import Targets
from ..workdir.cache import Cache
from ..workdir.settings import FitOptions
from .factuality import Curve, against_k, curve, scored
from .results import Results, ResultTable

POWERS = 1, 3, 5
PENALTIES = 0.125, 0.5, 2, 8, 32  # times 1/d
_NOTE = (
    f"Scored on the validity table: a setting picked from here has been tuned on it. {DEPARTURE}"
)

Sweep = Mapping[str, tuple[FitData, FitOptions]]  # by each setting's label


class SweepScore(NamedTuple):
    """The scores of one fit in a sweep."""

    factuality: float  # X-Factuality@10
    r2: float | None  # the median on the test images
    curve: Curve


def _paper_options(data: FitData, power: float = PAPER_POWER, penalty: float = 2) -> FitOptions:
    """Returns the options of the paper's own fit, with λ = `penalty`/d for d features."""
    width = data.head[0].shape[1]
    solver = paper_solver(len(data.concepts), width)
    return FitOptions("paper", power, penalty / width, solver=solver)


def over_powers(data: FitData, label: str = "t = {}") -> Sweep:
    """Sets up the sweep over the power t (Figure A.2).

    It is empty for annotated targets, which have no power.
    """
    powers = POWERS if data.texts is not None else ()
    return {label.format(power): (data, _paper_options(data, power)) for power in powers}


def over_penalties(data: FitData) -> Sweep:
    """Sets up the sweep over the penalty λ (Figure A.3)."""
    return {f"λ = {times:g}/d": (data, _paper_options(data, penalty=times)) for times in PENALTIES}


def over_encoders(by_encoder: Mapping[str, FitData]) -> Sweep:
    """Sets up the sweep over the encoder that scores the concepts (Figure A.4)."""
    return {name: (data, _paper_options(data)) for name, data in by_encoder.items()}


def swept(targets: Targets, data: FitData, options: FitOptions) -> SweepScore:
    """Makes one fit, and scores it."""
    assert data.validity is not None
    moments, r2 = targets.moments(), None
    cbm = solve_checked(*solver_inputs(data, options, moments)).model
    if moments.test_photos is not None:
        r2 = float(np.nanmedian(concept_r2(cbm.weight, cbm.bias, moments.test_photos)))
    importance = per_class(cbm.global_importance())
    return SweepScore(scored(importance, data.validity).mean, r2, curve(importance, data.validity))


def run_sweeps(cache: Cache, sweeps: Mapping[str, Sweep]) -> Results:
    """Gives a table and a plot for each named sweep. Only the scores that are new are computed."""
    settings = [setting for sweep in sweeps.values() for setting in sweep.values()]
    data_of = {data.key: data for data, _ in settings}

    @functools.cache
    def targets_by_power(key: str) -> dict[float | None, Targets]:
        """Makes one data set's targets for every power, which share one pass over the images."""
        powers = {options.power for data, options in settings if data.key == key}
        targets = {power: Targets(data_of[key], power) for power in powers}
        Targets.share_a_pass(list(targets.values()))
        return targets

    def score(key: str, options: FitOptions) -> SweepScore:
        """Fits and scores the data set with this key under these options."""
        return swept(targets_by_power(key)[options.power], data_of[key], options)

    results, cached_score = Results(), cache.memoised(score, "sweeps", FIT_VERSION)
    with progress("Fits", len(settings)) as bar:
        for name, sweep in sweeps.items():
            rows, curves = [], {}
            for label, (data, options) in sweep.items():
                factuality, r2, curves[label] = cached_score(data.key, options)
                rows.append({"Setting": label, "X-Factuality@10": factuality, "Median test R²": r2})
                bar.update()
            if rows:
                results.tables.append(ResultTable(name, f"Sweep over the {name}", rows, _NOTE))
                results.plots.append(against_k(name, curves))
    return results


def sweep_settings(cache: Cache, data: FitData, encoders: Mapping[str, FitData]) -> Results:
    """Runs Figures A.2 to A.4 on one data set, with our default fit beside the paper's powers."""
    ours = {
        label: (data, FitOptions(power=options.power))
        for label, (_, options) in over_powers(data, "coe-jax, t = {}").items()
    }
    sweeps = {
        "power": {**over_powers(data, "CBM-zero, t = {}"), **ours},
        "penalty": over_penalties(data),
        "encoder": over_encoders(encoders),
    }
    results = run_sweeps(cache, sweeps)
    results.title = "CBM-zero's sensitivity"
    return results
