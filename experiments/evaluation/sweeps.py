"""CBM-zero under other settings. One streamed pass over the images serves every fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bridge.progress import progress
from coe_jax.bottleneck.assessment import concept_r2
from coe_jax.bottleneck.fitting import solve_checked
from coe_jax.bottleneck.model import per_class

from ..pipelines.concepts.data import FitData
from ..pipelines.concepts.targets import Targets
from ..workdir.settings import FitOptions
from .factuality import against_k, scored
from .results import Results, ResultTable

_NOTE = "Scored on the validity table: a setting picked from here has been tuned on it."


def _fitted(targets: Targets, data: FitData, options: FitOptions) -> tuple[Any, float | None]:
    """The classes' weights on the concepts, and the median R² on the test images."""
    moments = targets.moments()
    parts = moments.fitted, moments.held_out
    cbm = solve_checked(*parts, *data.head, **options.solver_arguments).model
    r2 = None
    if moments.test_photos is not None:
        r2 = float(np.nanmedian(concept_r2(cbm.weight, cbm.bias, moments.test_photos)))
    return per_class(cbm.global_importance()), r2


def _settings(data: FitData) -> dict[str, dict[str, FitOptions]]:
    """By sweep, and then by label."""
    width = data.head[0].shape[1]
    return {
        "power": {
            f"{preset}, t = {power}": FitOptions(preset, power)
            for preset in ("default", "paper")
            for power in (1, 3, 5)
            if data.texts is not None
        },
        "penalty": {
            f"paper, λ = {factor:g}/d": FitOptions("paper", penalty=factor / width)
            for factor in (0.125, 0.5, 2, 8, 32)
        },
    }


def sweep_settings(data: FitData, encoders: Mapping[str, FitData]) -> Results:
    """Figures A.2 to A.4: the power t, the penalty λ and the encoder."""
    settings = _settings(data)
    powers = sorted({o.fixed_power or 0 for own in settings.values() for o in own.values()})
    by_power = {power: Targets(data, power) for power in powers}
    Targets.share_a_pass(list(by_power.values()))
    sweeps = {
        name: {label: (by_power[o.fixed_power or 0], data, o) for label, o in own.items()}
        for name, own in settings.items()
    }
    sweeps["encoder"] = {
        name: (Targets(other, None), other, FitOptions()) for name, other in encoders.items()
    }
    tables, plots, validity = [], [], data.validity
    assert validity is not None
    with progress("Fits", sum(map(len, sweeps.values()))) as bar:
        for name, jobs in sweeps.items():
            importances, rows = {}, []
            for label, job in jobs.items():
                importances[label], r2 = _fitted(*job)
                factuality = scored(importances[label], validity).mean
                rows.append({"Setting": label, "X-Factuality@10": factuality, "Median test R²": r2})
                bar.update()
            if rows:
                tables.append(ResultTable(name, f"Sweep over the {name}", rows, _NOTE))
                plots.append(against_k(name, importances, validity))
    return Results("CBM-zero's sensitivity", tables, plots)
