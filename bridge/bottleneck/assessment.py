"""Checking a fit against the data: exactness, accuracy, concept quality and examples."""

from typing import Any, NamedTuple

import jax
import numpy as np

import coe_jax
from bridge.bottleneck.data import BATCH_ROWS, UNLABELLED, FitData, Split
from bridge.bottleneck.named import POOR_R2, ConceptFit
from bridge.inputs.annotations import Validity
from bridge.progress import spread
from coe_jax.bottleneck.model import EXACT, decide

METRICS_VERSION = 1
_MAX_CHECKED = 50_000  # images per split
_EXAMPLES = 12


class _Checked(NamedTuple):
    rows: np.ndarray
    own: np.ndarray  # the head's predictions
    ours: np.ndarray  # those through concepts
    difference: np.ndarray
    largest: np.ndarray
    poor_share: np.ndarray


@jax.jit
def _check_batch(cbm: coe_jax.ConceptBottleneck, features: Any, poor: Any) -> tuple[Any, ...]:
    own, ours = cbm.head_logits(features), cbm.logits(features)
    sizes = abs(cbm.local_contributions(features))
    share = (sizes * poor).sum(axis=1) / sizes.sum(axis=1).clip(min=1e-30)
    return decide(own), decide(ours), abs(own - ours).max(axis=1), abs(own).max(axis=1), share


def _check(fit: ConceptFit, split: Split) -> _Checked:
    rows = np.array(spread(range(len(split)), _MAX_CHECKED))
    results = [
        jax.device_get(_check_batch(fit.cbm, split.features(chunk), fit.poor))
        for chunk in np.array_split(rows, -(-len(rows) // BATCH_ROWS))
    ]
    return _Checked(rows, *map(np.concatenate, zip(*results, strict=True)))


def _accuracy(split: Split, checked: _Checked, classes: int) -> dict[str, Any] | None:
    labels = split.labels[checked.rows]
    known = labels != UNLABELLED
    if not known.any():
        return None
    accuracy = float(np.mean(checked.own[known] == labels[known]))
    return {
        "images": int(known.sum()),
        "model": accuracy,
        "through_concepts": float(np.mean(checked.ours[known] == labels[known])),
        "chance": 1 / classes,
    }


def factuality(importance: Any, validity: Validity, k: int = 10) -> dict[str, Any] | None:
    """X-Factuality@k over the scored classes, with what a random ranking would get."""
    if not validity.scored.any():
        return None
    k = min(k, validity.valid.shape[1])
    scores = np.asarray(coe_jax.x_factuality(importance, validity.valid, k))[validity.scored]
    return {
        "k": k,
        "mean": float(scores.mean()),
        "std": float(scores.std()),
        "chance": float(validity.valid[validity.scored].mean()),
        "classes_scored": int(validity.scored.sum()),
    }


def _examples(fit: ConceptFit, split: Split, checked: _Checked) -> list[dict[str, Any]]:
    """Right predictions spread over the split, then some wrong ones."""
    labels = split.labels[checked.rows]
    wrong = (labels != UNLABELLED) & (labels != checked.own)

    mistakes = spread(checked.rows[wrong].tolist(), _EXAMPLES // 4)
    rows = spread(checked.rows[~wrong].tolist(), _EXAMPLES - len(mistakes)) + mistakes
    return [
        {
            "name": split.photos[row].name if split.photos else f"row {row}",
            "path": str(split.photos[row].path) if split.photos else None,
            "label": None if split.labels[row] < 0 else fit.class_names[split.labels[row]],
            "decomposition": fit.decompose(features, k=8).to_json(),
        }
        for row, features in zip(rows, split.features(np.array(rows)), strict=True)
    ]


def assess(
    fit: ConceptFit, data: FitData, r2_split: str
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The contents of `metrics.json`, and example decisions."""
    splits = {"train": data.train} | ({} if data.test is None else {"test": data.test})
    checks = {name: _check(fit, split) for name, split in splits.items()}
    joined = _Checked(*map(np.concatenate, zip(*checks.values(), strict=True)))
    shown = list(splits)[-1]
    known = [r2 for r2 in fit.r2 if r2 is not None]
    diagnostics = fit.cbm.diagnostics
    assert diagnostics is not None
    relative = float(joined.difference.max() / (joined.largest.max() or 1))
    changed = int(np.sum(joined.own != joined.ours))
    metrics = {
        "format_version": METRICS_VERSION,
        "images": {name: len(split) for name, split in splits.items()},
        "classes": len(fit.class_names),
        "concepts": len(fit.concept_names),
        "features": fit.cbm.weight.shape[1],
        "exactness": {
            "exact": relative <= EXACT and changed == 0,
            "images": len(joined.rows),
            "changed_predictions": changed,
            "max_difference": float(joined.difference.max()),
            "relative_difference": relative,
        },
        "accuracy": {
            name: _accuracy(split, checks[name], len(fit.class_names))
            for name, split in splits.items()
        },
        "r2": {
            "measured_on": r2_split,
            "median": float(np.median(known)) if known else None,
            "poor_below": POOR_R2,
            "poor_concepts": int(fit.poor.sum()),
            "poor_share_of_decisions": float(checks[shown].poor_share.mean()),
            "per_concept": dict(zip(fit.concept_names, fit.r2, strict=True)),
        },
        "x_factuality": data.validity and factuality(fit.importance, data.validity),
        "fit": {k: v.item() for k, v in diagnostics._asdict().items() if k != "r2"},
        "settings": fit.settings,
    }
    return metrics, _examples(fit, splits[shown], checks[shown])


def concerns(metrics: dict[str, Any]) -> list[str]:
    """What a reader should know before trusting the fit."""
    found = []
    exactness = metrics["exactness"]
    if not exactness["exact"]:
        found.append(
            f"Logits through concepts differ by up to {exactness['relative_difference']:.1e} of "
            f"the largest, and {exactness['changed_predictions']} predictions change."
        )
    for name, accuracy in metrics["accuracy"].items():
        if accuracy and accuracy["model"] < accuracy["chance"] + 0.15 * (1 - accuracy["chance"]):
            found.append(
                f"The model is right on only {accuracy['model']:.0%} of the {name} images "
                f"(chance: {accuracy['chance']:.0%}). Check the order of its classes "
                "(class_names) and its preprocessing."
            )
    if (share := metrics["r2"]["poor_share_of_decisions"]) > 0.5:
        found.append(
            f"{share:.0%} of a typical decision rests on concepts that the features cannot "
            "predict. Add images, or use concepts that are visible in them."
        )
    return found
