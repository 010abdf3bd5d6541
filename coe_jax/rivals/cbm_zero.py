"""Registers CBM-zero as printed, and our default fit and its variants, as rivals."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from coe_jax.arrays import ArrayLike, inner, z_scores
from coe_jax.bottleneck.fitting import fit
from coe_jax.bottleneck.model import ConceptBottleneck
from coe_jax.bottleneck.outputs import deviation, per_class
from coe_jax.bottleneck.summary import MOST_AGAINST, MOST_FOR, Summary, model_affinity, summarize
from coe_jax.bottleneck.targets import (
    PAPER_POWER,
    concept_targets,
    exponential_targets,
    suits_a_power,
)
from coe_jax.rivals.methods import Explainer, Images, Task, Trainer
from coe_jax.rivals.registry import Rival, register

_TIE_BREAK = 1e-4
DEPARTURE = (
    "CBM-zero takes each Adam step on all training images, where the paper draws 10,000, and "
    "starts again if Adam freezes. With fewer concepts than features, which the paper rules "
    "out, our whitened solver takes its place."
)


def zero_targets(task: Task, images: Images, reference: Images, power: float | None) -> ArrayLike:
    """Returns the images' annotations, or else their concept targets, z-scored as on `reference`.

    Without a `power`, they are those that suit the encoder.
    """
    if images.annotations is not None:
        return images.annotations
    cosines, usual = task.cosines(images), task.cosines(reference)
    if power is None and not suits_a_power(usual):
        return exponential_targets(cosines, reference=usual)
    return concept_targets(cosines, power or PAPER_POWER, reference=usual)


def _summary(cbm: ConceptBottleneck, features: ArrayLike, targets: ArrayLike) -> Summary:
    """Summarises a bottleneck as a fit from arrays does.

    A held-out R² above zero stands for reliability.
    """
    deviations = per_class(deviation(cbm.head_logits(features).T)).T
    members = jnp.eye(deviations.shape[1])[deviations.argmax(axis=1)]
    means = inner(members, z_scores(targets)) / jnp.maximum(members.sum(axis=0), 1)[:, None]
    assert cbm.diagnostics is not None
    eligible = cbm.diagnostics.r2 > 0
    affinity = model_affinity(means, per_class(cbm.global_importance()))
    return summarize(cbm.concepts(features), deviations, affinity, eligible)


def search(
    task: Task,
    power: float | None = None,
    shuffled: bool = False,
    short: bool = False,
    **options: Any,
) -> Trainer:
    """Returns a trainer that calls `fit` with the `options`, and leaves any search to it.

    With `shuffled`, every image gets another image's concepts: the control. With `short`, the
    summary without its remainder is the classifier.
    """
    if options.get("preset") == "paper":
        power = power or PAPER_POWER

    def targets_of(images: Images) -> ArrayLike:
        return zero_targets(task, images, task.train, power)

    def fit_on(images: Images) -> Explainer:
        targets = zero_targets(task, images, images, power)
        if shuffled:
            order = np.random.default_rng(0).permutation(len(targets))
            targets = targets[order]
        cbm = fit(images.features, targets, *task.head, **options)

        def scores(other: Images) -> Array:
            return cbm.concepts(other.features)

        if not short:
            head = per_class(cbm.class_weight), per_class(cbm.class_bias)
            return Explainer(scores, *head, bottleneck=cbm)
        weight, offset = _summary(cbm, images.features, targets)
        # A reader who wants more concepts than the summary has goes on to the full sum's.
        ranking = weight + _TIE_BREAK * per_class(cbm.global_importance())
        return Explainer(scores, weight, offset, ranking=ranking)

    return Trainer(fit_on, {} if power is None else {"power": power}, targets_of)


def _exact_and_sparse(task: Task) -> Trainer | None:
    """Returns a trainer of exact fits with ten concepts a class, or `None` if concepts are few.

    It needs as many concepts as the head has rows.
    """
    if len(task.texts) < len(task.head[0]):
        return None
    return search(task, concepts_per_class=MOST_FOR + MOST_AGAINST)


def paper_solver(concepts: int, features: int) -> str:
    """Names the paper's solver, or the whitened one if concepts are fewer than features."""
    return "adam" if concepts >= features else "whitened"


def _as_printed(task: Task) -> Trainer:
    """Returns a trainer of CBM-zero with the paper's own settings."""
    solver = paper_solver(len(task.texts), task.head[0].shape[1])
    return search(task, preset="paper", solver=solver)


_short = functools.partial(search, short=True)
_shuffled = functools.partial(search, shuffled=True)

register(Rival("CBM-zero", _as_printed, display_order=50, departure=DEPARTURE))
register(Rival("coe-jax", search, display_order=60))
register(Rival("coe-jax, summary", _short, display_order=62))
register(Rival("coe-jax, ten concepts a class", _exact_and_sparse, display_order=64))
register(Rival("coe-jax, shuffled concepts", _shuffled, is_control=True))
