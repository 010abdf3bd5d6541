"""Computes error bars for a fit's largest weights, from refits on resampled photos."""

import numpy as np

from bridge.progress import progress
from coe_jax.bottleneck import (
    ConceptBottleneck,
    chosen_settings,
    intervals,
    per_class,
    refitted_importance,
)

from ...workdir.settings import FitOptions
from .data import FitData
from .targets import Targets

_KEPT = 12  # how many of each class's largest weights get error bars


def _resample(originals: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Draws a bootstrap sample of as many rows as there are, each photo with its copies."""
    order = np.argsort(originals, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(originals[order])) + 1)
    drawn = random.integers(len(groups), size=len(originals))
    return np.sort(np.concatenate([groups[group] for group in drawn])[: len(originals)])


def weight_intervals(
    data: FitData, targets: Targets, cbm: ConceptBottleneck, options: FitOptions
) -> list[list[float]]:
    """Bootstraps intervals for each class's largest weights, if `options.resamples` is set.

    Each row holds a class, a concept, its weight's low and high end, and its best and worst rank.
    """
    if not options.resamples:
        return []
    random, refits = np.random.default_rng(options.seed), []
    settings, method = chosen_settings(cbm, options.seed)
    with progress("Resamples", options.resamples) as bar:
        for _ in range(options.resamples):
            moments = targets.moments_of(_resample(data.rows.originals, random))
            refits.append(
                per_class(
                    refitted_importance(moments, cbm.head_weight, settings, method), cbm.outputs
                )
            )
            bar.update()
    importance = per_class(cbm.global_importance(), cbm.outputs)
    _, low, high, best_rank, worst_rank = intervals(importance, np.array(refits))
    ends = [np.asarray(end) for end in (low, high, best_rank, worst_rank)]
    largest = np.argsort(-np.abs(importance), axis=1)[:, :_KEPT]
    return [
        [index, concept, *(end[index, concept].item() for end in ends)]
        for index, concepts in enumerate(largest.tolist())
        for concept in concepts
    ]
