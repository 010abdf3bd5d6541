"""CBM-zero behind the rivals' interface, with its paper preset and its control."""

import functools
from typing import Any

import numpy as np
from jax import Array

from coe_jax.arrays import ArrayLike
from coe_jax.bottleneck.fitting import fit
from coe_jax.bottleneck.model import per_class
from coe_jax.bottleneck.targets import concept_targets
from coe_jax.rivals.methods import Explainer, Images, Task, Trainer
from coe_jax.rivals.registry import Rival, register


def zero_targets(task: Task, images: Images, reference: Images, power: float) -> ArrayLike:
    """The images' annotations, or else their concept targets, z-scored as on `reference`."""
    if images.annotations is not None:
        return images.annotations
    return concept_targets(task.cosines(images), power, reference=task.cosines(reference))


def search(task: Task, power: float = 5, shuffled: bool = False, **options: Any) -> Trainer:
    """Leaves the search to `fit`, which gets the `options`.

    With `shuffled`, every image gets another image's concepts: the control.
    """

    def fit_on(images: Images) -> Explainer:
        targets = zero_targets(task, images, images, power)
        if shuffled:
            order = np.random.default_rng(0).permutation(len(targets))
            targets = targets[order]
        cbm = fit(images.features, targets, *task.head, **options)

        def scores(other: Images) -> Array:
            return cbm.concepts(other.features)

        return Explainer(scores, per_class(cbm.class_weight), per_class(cbm.class_bias))

    return Trainer(fit_on, {"power": power})


_as_printed = functools.partial(search, preset="paper")
_shuffled = functools.partial(search, shuffled=True)

register(Rival("CBM-zero", search, display_order=50))
register(Rival("CBM-zero, paper preset", _as_printed, display_order=60))
register(Rival("CBM-zero, shuffled concepts", _shuffled, is_control=True))
