"""Computes X-Factuality for the experiments' tables, and plots it."""

from collections.abc import Mapping
from typing import Any

from coe_jax.arrays import ArrayLike
from coe_jax.bottleneck import Factuality, factuality

from ..inputs.annotations import Validity
from .results import Plot

TOP = 10
_KS = (1, 2, 3, 5, 10, 15, 20, 30)

Curve = dict[str, list[Any]]  # each "k", with the "mean" and "std" over the classes


def scored(importance: ArrayLike, validity: Validity, k: int = TOP) -> Factuality:
    """Returns X-Factuality@k of the classes' concept importances, or raises if none is scored."""
    scores = factuality(importance, *validity, k)
    if scores is None:
        raise ValueError("No class has the five listed concepts that X-Factuality needs.")
    return scores


def curve(importance: ArrayLike, validity: Validity) -> Curve:
    """Returns X-Factuality's mean and standard deviation over the classes, for k from 1 to 30."""
    points = [scored(importance, validity, k) for k in _KS if k <= validity.valid.shape[1]]
    return {name: [getattr(point, name) for point in points] for name in ("k", "mean", "std")}


def against_k(name: str, curves: Mapping[str, Curve], spread: bool = False) -> Plot:
    """Plots X-Factuality against k for each curve, with its standard deviation if `spread`."""
    series = {label: (points["k"], points["mean"]) for label, points in curves.items()}
    spreads = {label: points["std"] for label, points in curves.items()} if spread else None
    return Plot(name, "k", "X-Factuality@k", series, spreads)


def accuracy_plot(name: str, scores: Mapping[str, tuple[float, float, float]]) -> Plot:
    """Plots each method as a point of accuracy against X-Factuality.

    `scores` gives each method's accuracy, and the mean and the spread of its X-Factuality.
    """
    points = {label: ([mean], [accuracy]) for label, (accuracy, mean, _) in scores.items()}
    spreads = {label: [spread] for label, (_, _, spread) in scores.items()}
    return Plot(name, "X-Factuality@10", "Accuracy", points, spreads, joined=False)
