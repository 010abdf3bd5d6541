"""X-Factuality, as the experiments' tables and plots show it."""

from collections.abc import Mapping

from coe_jax.arrays import ArrayLike
from coe_jax.bottleneck.assessment import Factuality, factuality

from ..inputs.annotations import Validity
from .results import Plot

TOP = 10
_KS = (1, 2, 3, 5, 10, 15, 20, 30)


def scored(importance: ArrayLike, validity: Validity, k: int = TOP) -> Factuality:
    scores = factuality(importance, *validity, k)
    if scores is None:
        raise ValueError("No class has the five listed concepts that X-Factuality needs.")
    return scores


def against_k(name: str, importances: Mapping[str, ArrayLike], validity: Validity) -> Plot:
    ks = [k for k in _KS if k <= validity.valid.shape[1]]
    curves = {
        label: (ks, [scored(importance, validity, k).mean for k in ks])
        for label, importance in importances.items()
    }
    return Plot(name, "k", "X-Factuality@k", curves)
