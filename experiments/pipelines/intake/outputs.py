"""Recognises from the photos a head that kept more outputs than it was trained on."""

from collections.abc import Sequence

import numpy as np

from bridge.progress import spread
from coe_jax.bottleneck import EXCLUSIVE

from ...inputs.classes import UNLABELLED, Classes
from ...inputs.folders import Photo, paths_of
from ...inputs.labels import PhotoLabel, distinct_labels
from ..model import OpenModel
from .sample import SIGNIFICANCE, beats_chance, right_if_reordered

_TRIED = 64  # photos
_LEAST_SHARE = 0.9  # of the answers


def _classes_trained(model: OpenModel, photos: Sequence[Photo]) -> int | None:
    """Returns how many classes the user's names or labels suggest, if the head has more outputs."""
    own, names = Classes(model.classifier.aliases), model.settings.class_names
    if model.settings.multi_label is not None or model.settings.settled.used_outputs:
        return None
    if model.output_kind != EXCLUSIVE:
        return None
    labels = distinct_labels(photos)
    count = len(names or labels)
    if not 1 < count < len(own):
        return None
    # A fine-tuned head of a thousand outputs is given ImageNet's names only for want of others.
    has_own_names = any(own.aliases) and not (
        model.classifier.account.may_be_renamed and len(own) == 1000
    )
    are_matched = all(own.by_name(str(label)) for label in labels)
    return None if not names and (has_own_names or are_matched) else count


def with_used_outputs(model: OpenModel, photos: Sequence[Photo]) -> OpenModel:
    """Returns the model with only its first outputs as classes, if the photos show that to be so.

    Its answers must keep to those outputs. They must also follow the labels, or else be too varied
    to have kept there by chance.
    """
    if (count := _classes_trained(model, photos)) is None:
        return model
    tried, outputs = spread(photos, _TRIED), len(model.classifier.aliases)
    rows, keys = model.cached.extract(paths_of(tried))
    answers = model.cached.logits(keys).argmax(axis=1) if keys else np.zeros(0, int)
    if not keys or np.mean(answers < count) < _LEAST_SHARE:
        return model
    numbers = {label: number for number, label in enumerate(distinct_labels(tried))}
    given = [PhotoLabel.of(tried[row]) for row in rows]
    labels = np.array([UNLABELLED if label is None else numbers[label] for label in given])
    known = labels != UNLABELLED
    is_shown = (count / outputs) ** len(set(answers[answers < count])) <= SIGNIFICANCE
    if not is_shown and 1 < len(numbers) <= outputs:
        right = right_if_reordered(labels[known], answers[known], outputs)
        is_shown = beats_chance(right, labels[known])
    text = (
        f"The model has {outputs} outputs, and gives one of the first {count} for "
        f"{np.sum(answers < count)} of {len(answers)} photos. The others are taken to be unused."
    )
    return model.settling({"used_outputs": count}, text) if is_shown else model
