"""From data to a stored, assessed fit."""

import dataclasses
import logging
import math
from pathlib import Path

import jax
import numpy as np

import coe_jax
from bridge.bottleneck.assessment import assess, concerns
from bridge.bottleneck.data import FitData, check_enough_images
from bridge.bottleneck.named import ConceptFit
from bridge.cache.store import digest, write_json
from bridge.models.lazy import LazyClassifier
from coe_jax.bottleneck.fitting import resolve_settings
from coe_jax.bottleneck.targets import check_power

logger = logging.getLogger(__name__)

MODEL_FILE = "model.npz"


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """The arguments of `coe_jax.fit`, and the power of the targets."""

    preset: str = "default"
    power: float = 5
    penalty: float | None = None
    l1_ratio: float = 0.99
    shrinkage: float | None = None

    def __post_init__(self) -> None:
        resolve_settings(self.preset, 1, self.penalty, self.l1_ratio, self.shrinkage)
        check_power(self.power)


@jax.jit
def r2_on(moments: coe_jax.Moments, cbm: coe_jax.ConceptBottleneck) -> jax.Array:
    return moments.r2(moments.squared_error(cbm.weight, cbm.bias))


def fit_data(data: FitData, options: FitOptions) -> ConceptFit:
    check_enough_images(len(data.train))
    arguments = dataclasses.asdict(options)
    settings = {**data.provenance, **arguments, "key": _key(data, options)}
    settings["z_scored"] = data.texts is not None or not data.train.is_binary()
    train, held_out, *test = data.moments([arguments.pop("power")])[0]
    cbm = coe_jax.fit_moments(train, held_out, *data.head, **arguments)
    assert cbm.diagnostics is not None
    # R² on a handful of test images would be noise.
    on_test = data.test is not None and len(data.test) >= min(50, int(held_out.count))
    r2 = np.asarray(r2_on(test[0], cbm) if on_test else cbm.diagnostics.r2).tolist()
    fit = ConceptFit(
        cbm,
        data.concepts,
        [list(names) for names in data.classes.aliases],
        data.outputs,
        [value if math.isfinite(value) else None for value in r2],
        settings,
    )
    metrics, examples = assess(fit, data, "test" if on_test else "held_out")
    return dataclasses.replace(fit, metrics=metrics, examples=examples)


def _key(data: FitData, options: FitOptions) -> str:
    values = dataclasses.asdict(options).values()
    return digest(data.key, [float(v) if isinstance(v, int | float) else v for v in values])


def _stored(path: Path) -> ConceptFit | None:
    try:
        return ConceptFit.load(path)
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ValueError(f"{error} Move it away, or use another work folder.") from error


def fit_into(workdir: Path, data: FitData, options: FitOptions) -> ConceptFit:
    """Writes the model and its metrics, unless the stored model is this very fit."""
    fit = _stored(workdir / MODEL_FILE)
    if fit is None or fit.settings["key"] != _key(data, options):
        logger.info("Fitting %d concepts on %d images", len(data.concepts), len(data.train))
        fit = fit_data(data, options)
        fit.save(workdir / MODEL_FILE)
    write_json(workdir / "metrics.json", fit.metrics)
    for concern in concerns(fit.metrics):
        logger.warning("%s", concern)
    return fit


def fit_of(workdir: Path, classifier: LazyClassifier) -> ConceptFit | None:
    """The folder's fit, if any. It must be of this classifier, or of arrays with its head."""
    if (fit := _stored(workdir / MODEL_FILE)) is None:
        return None
    weight = classifier.head[0]
    rows = [output for output in fit.outputs if output < len(weight)]
    same_model = fit.settings.get("fingerprint") in (None, classifier.fingerprint)
    if not same_model or not np.array_equal(weight[rows], fit.cbm.head_weight):
        raise ValueError(f"The fit in {workdir} belongs to another model; fit again.")
    return fit
