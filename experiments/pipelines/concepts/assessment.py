"""Checks a fit against the data: exactness, accuracy, concept quality and examples."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

import coe_jax
from bridge.progress import spread
from coe_jax.bottleneck import (
    EXACT,
    EXCLUSIVE,
    VALUES,
    Decisions,
    compare_decisions,
    factuality,
    remainder_shares,
    row_batches,
)

from ...inputs.annotations import Validity
from ...inputs.classes import UNLABELLED
from .data import FitData, Split
from .named import ConceptFit
from .presence import WordPresence, peak_presence
from .terms import POOR_R2

METRICS_VERSION = 2
_MAX_CHECKED = 50_000  # images per split
_EXAMPLES = 12


class _Checked(NamedTuple):
    """The checked rows of a split, with their decisions by the model and through concepts."""

    split: Split
    rows: np.ndarray
    decisions: Decisions

    @property
    def labels(self) -> np.ndarray:
        return self.split.labels[self.rows]


def _joined(parts: list[Decisions]) -> Decisions:
    """Concatenates the decisions of several batches or splits."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _check(fit: ConceptFit, split: Split) -> _Checked:
    """Compares the model's decisions with those through concepts, on a sample of a split."""
    rows = np.array(spread(range(len(split)), _MAX_CHECKED))
    (chunks,) = row_batches([rows])
    parts = [compare_decisions(fit.cbm, split.features(chunk), fit.poor) for chunk in chunks]
    return _Checked(split, rows, _joined(parts))


def _accuracy(checked: _Checked, classes: int) -> dict[str, Any] | None:
    """Returns the accuracy of the model and through concepts, or None without labels."""
    known = checked.labels != UNLABELLED
    if not known.any():
        return None
    labels, decisions = checked.labels[known], checked.decisions
    return {
        "images": len(labels),
        "model": float(np.mean(decisions.own[known] == labels)),
        "through_concepts": float(np.mean(decisions.through_concepts[known] == labels)),
        "chance": 1 / classes,
    }


def _against_truths(checked: _Checked, kind: str) -> dict[str, Any] | None:
    """Compares independent labels or values with the true ones, if any are known.

    Labels get the share of decisions that are right, and values their mean absolute error.
    """
    if checked.split.truths is None or np.isnan(truths := checked.split.truths[checked.rows]).all():
        return None
    known, own = ~np.isnan(truths), checked.decisions.own
    measure = "mean_absolute_error" if kind == VALUES else "labels_right"
    outcomes = abs(own - truths) if kind == VALUES else own == truths
    return {"images": int(known.any(axis=1).sum()), measure: float(outcomes[known].mean())}


def _output_metrics(data: FitData, checks: dict[str, _Checked]) -> dict[str, Any] | None:
    """Describes outputs that are not exclusive: their usual level, and how true they are."""
    if data.output_kind == EXCLUSIVE:
        return None
    mean, deviation = data.usual_outputs
    compared = {name: _against_truths(one, data.output_kind) for name, one in checks.items()}
    return {"mean": mean.tolist(), "spread": deviation.tolist(), **compared}


def _exactness(cbm: coe_jax.ConceptBottleneck, decisions: Decisions) -> dict[str, Any]:
    """Measures how far logits and predictions through concepts differ from the model's."""
    relative = float(decisions.difference.max() / (decisions.largest.max() or 1))
    changed = int(decisions.changed.sum())
    return {
        "exact": relative <= EXACT and changed == 0,
        "residual": float(cbm.residual),  # type: ignore[arg-type]
        "images": len(decisions.own),
        "changed_predictions": changed,
        "max_difference": float(decisions.difference.max()),
        "relative_difference": relative,
    }


def _examples(
    fit: ConceptFit, checked: _Checked, present: WordPresence | None
) -> list[dict[str, Any]]:
    """Explains a few decisions: right or unlabelled ones from all over the split, then errors."""
    split = checked.split
    wrong = np.zeros(len(checked.rows), bool)
    if fit.cbm.outputs == EXCLUSIVE:
        wrong = (checked.labels != UNLABELLED) & (checked.labels != checked.decisions.own)
    mistakes = spread(checked.rows[wrong].tolist(), _EXAMPLES // 4)
    rows = spread(checked.rows[~wrong].tolist(), _EXAMPLES - len(mistakes)) + mistakes
    examples: list[dict[str, Any]] = []
    for row, features in zip(rows, split.features(np.array(rows)), strict=True):
        label, seen = int(split.labels[row]), None
        if present is not None:
            peaks = peak_presence(split.regions(np.array([row]))[0], present.vocabulary)
            concept_peaks = peaks[present.vocabulary.positions(fit.words)]
            seen = (concept_peaks >= present.thresholds.in_photo) | fit.renamed
        # Several values take turns; otherwise the leading class or label is explained.
        name = len(examples) % len(fit.class_names) if fit.cbm.outputs == VALUES else None
        reasons = fit.why(features, name, against=label if row in mistakes else None, seen=seen)
        example = {
            "name": split.photos[row].name if split.photos else f"row {row}",
            "path": str(split.photos[row].path) if split.photos else None,
            "label": None if label == UNLABELLED else fit.class_names[label],
            "reasons": reasons.to_json(),
            "decomposition": fit.decompose(features, name, k=8).to_json(),
        }
        examples.append(example)
    return examples


def summary_validity(weight: np.ndarray, validity: Validity) -> dict[str, float] | None:
    """Scores a summary against a validity table, over the classes that the table covers.

    Returns the mean number of concepts that speak for a class, and the share of them that is valid;
    or None if no concept speaks for any.
    """
    positive = weight[validity.scored] > 0
    if not positive.any():
        return None
    valid = positive & validity.valid[validity.scored]
    return {
        "concepts_for": float(positive.sum(axis=1).mean()),
        "valid_share": float(valid.sum() / positive.sum()),
    }


def _summary_metrics(fit: ConceptFit, data: FitData, shown: _Checked) -> dict[str, Any]:
    """Computes the summary's metrics: its remainder, its numbers of concepts, its validity."""
    weight, shares = np.asarray(fit.summary.weight), list[Any]()
    for rows in row_batches([shown.rows])[0]:
        features = shown.split.features(rows)
        scores = fit.cbm.concepts(features)
        outputs = data.deviations(features)
        if data.output_kind == EXCLUSIVE:
            shares.append(remainder_shares(fit.summary, scores, outputs))
        else:  # as a share of each output's distance from its mean
            remainders = abs(outputs - np.asarray(scores) @ weight.T - fit.summary.offset)
            shares.append((remainders / abs(outputs - data.usual_outputs[0]).clip(1e-30)).ravel())
    return {
        "median_remainder": float(np.median(np.concatenate(shares))),
        "concepts_for": float((weight > 0).sum(axis=1).mean()),
        "concepts_against": float((weight < 0).sum(axis=1).mean()),
        "classes_without_reasons": int(np.sum(weight.max(axis=1) <= 0)),
        "reliable_concepts": int(fit.reliable.sum()),
        "validity": data.validity and summary_validity(weight, data.validity),
    }


def _sparsity_cost(cbm: coe_jax.ConceptBottleneck) -> dict[str, float] | None:
    """Returns the held-out R² of the fit beside that of a dense fit, if both are known.

    Each is a mean over the concepts, weighted by how much the classes use them.
    """
    if cbm.dense_r2 is None or cbm.diagnostics is None:
        return None
    use = np.abs(np.asarray(cbm.class_weight)).sum(axis=0)
    return {
        "r2": float(np.average(np.nan_to_num(cbm.diagnostics.r2), weights=use)),
        "dense_r2": float(np.average(np.nan_to_num(cbm.dense_r2), weights=use)),
    }


def assess(
    fit: ConceptFit, data: FitData, r2_split: str, present: WordPresence | None
) -> ConceptFit:
    """Returns the fit with its metrics (the contents of `metrics.json`) and example decisions."""
    checks = {"train": _check(fit, data.train)}
    if data.test is not None:
        checks["test"] = _check(fit, data.test)
    shown = checks.get("test", checks["train"])
    known = [r2 for r2 in fit.r2 if r2 is not None]
    diagnostics = fit.cbm.diagnostics
    assert diagnostics is not None
    agreement = data.validity and factuality(fit.importance, *data.validity)
    metrics = {
        "format_version": METRICS_VERSION,
        "images": {name: len(checked.split) for name, checked in checks.items()},
        "classes": len(fit.class_names),
        "concepts": len(fit.concept_names),
        "features": fit.cbm.weight.shape[1],
        "exactness": _exactness(
            fit.cbm, _joined([checked.decisions for checked in checks.values()])
        ),
        "accuracy": {
            name: _accuracy(checked, len(fit.class_names)) for name, checked in checks.items()
        },
        "outputs": _output_metrics(data, checks),
        "r2": {
            "measured_on": r2_split,
            "median": float(np.median(known)) if known else None,
            "poor_below": POOR_R2,
            "poor_concepts": int(fit.poor.sum()),
            "poor_share_of_decisions": float(shown.decisions.poor_share.mean()),
            "per_concept": dict(zip(fit.concept_names, fit.r2, strict=True)),
        },
        "summary": _summary_metrics(fit, data, shown),
        "sparsity_cost": _sparsity_cost(fit.cbm),
        "x_factuality": agreement._asdict() if agreement else None,
        "fit": {k: v.item() for k, v in diagnostics._asdict().items() if k != "r2"},
        "settings": fit.settings,
    }
    return dataclasses.replace(fit, metrics=metrics, examples=_examples(fit, shown, present))


def check_exact(fit: ConceptFit) -> None:
    """Raises a `ValueError` if the logits through concepts differ from the model's.

    It goes by the difference on the images themselves, where large features can magnify a small
    residual.
    """
    difference = fit.metrics.get("exactness", {}).get("relative_difference", 0)
    if not difference <= EXACT:
        raise ValueError(
            f"Logits through this fit's concepts differ from the model's by {difference:.1e} of "
            "the largest, so it would explain another model. Fit with --preset=default, or a "
            "higher --penalty."
        )


def concerns(metrics: dict[str, Any]) -> list[str]:
    """Lists warnings that a reader should see before trusting a fit with these metrics."""
    warnings = []
    exactness = metrics["exactness"]
    if not exactness["exact"]:
        warnings.append(
            f"Logits through concepts differ by up to {exactness['relative_difference']:.1e} of "
            f"the largest, and {exactness['changed_predictions']} predictions change."
        )
    for name, accuracy in metrics["accuracy"].items():
        if accuracy and accuracy["model"] < accuracy["chance"] + 0.15 * (1 - accuracy["chance"]):
            warnings.append(
                f"The model is right on only {accuracy['model']:.0%} of the {name} images "
                f"(chance: {accuracy['chance']:.0%}). Check the order of its classes "
                "(class_names) and its preprocessing."
            )
    if (share := metrics["r2"]["poor_share_of_decisions"]) > 0.5:
        warnings.append(
            f"{share:.0%} of a typical decision rests on concepts that the features cannot "
            "predict. Add images, or use concepts that are visible in them."
        )
    if nameless := metrics.get("summary", {}).get("classes_without_reasons"):
        warnings.append(
            f"No reliable concept is to be seen in the photos of {nameless} of the "
            f"{metrics['classes']} classes, so those have no short explanation. Add photos of "
            "them, or words for what they show."
        )
    return warnings
