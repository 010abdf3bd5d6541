"""The report of a CBM-zero fit."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bridge.photos.decoding import UnreadableImageError, open_photo
from coe_jax.files import PathLike

from ..pipelines.concepts.assessment import concerns
from ..pipelines.concepts.evidence import Example, Gallery
from ..pipelines.concepts.named import ConceptFit
from ..pipelines.concepts.reasons import Reason, Reasons
from ..pipelines.concepts.terms import Decomposition
from .pages import thumbnail, write_page
from .pictures import spotlight

_CONTRASTS = 6
_MAX_PICTURED = 200


def summary(fit: ConceptFit) -> str:
    metrics = fit.metrics
    exactness, r2 = metrics["exactness"], metrics["r2"]
    lines = [
        f"{metrics['classes']} classes over {metrics['concepts']} concepts: "
        f"{exactness['changed_predictions']} of {exactness['images']} predictions changed, "
        f"logits agree to {exactness['relative_difference']:.1e} of the largest."
    ]
    if r2["median"] is not None:
        lines.append(
            f"Median {r2['measured_on'].replace('_', '-')} R² {r2['median']:.3f}; "
            f"{r2['poor_concepts']} concepts are below {r2['poor_below']}."
        )
    if short := metrics.get("summary"):
        lines.append(
            f"{short['concepts_for']:.1f} concepts speak for a class on average, and leave "
            f"{short['median_remainder']:.0%} of a typical decision unexplained."
        )
    if cost := metrics.get("sparsity_cost"):
        lines.append(
            f"Keeping to {fit.settings['concepts_per_class']} concepts a class took their R² "
            f"from {cost['dense_r2']:.2f} to {cost['r2']:.2f}."
        )
    if score := metrics["x_factuality"]:
        lines.append(
            f"X-Factuality@{score['k']} {score['mean']:.3f} over {score['classes_scored']} "
            f"classes (chance {score['chance']:.3f})."
        )
    return "\n".join(lines)


def _example(example: dict[str, Any]) -> dict[str, Any]:
    try:
        picture = example["path"] and thumbnail(open_photo(example["path"]), 260)
    except UnreadableImageError:  # the photo has moved since the fit
        picture = None
    parts = Decomposition.from_json(example["decomposition"])
    reasons = example.get("reasons") and Reasons.from_json(example["reasons"])
    return {**example, "picture": picture, "decomposition": parts, "reasons": reasons}


def _pictures(examples: Sequence[Example], folder: Path) -> list[dict[str, Any]]:
    """Those that can still be read. The maps share one scale, so that a low score looks dark."""
    peak = max((float(e.map.max()) for e in examples if e.map is not None), default=None)
    pictures = []
    for example in examples:
        viewed = example.view is not None and (folder / example.view).exists()
        path = folder / example.view if example.view and viewed else example.path
        with contextlib.suppress(UnreadableImageError):
            if path is not None:
                picture = open_photo(path)
                if viewed and example.map is not None:
                    own = float(example.map.max())
                    picture = spotlight(picture, example.map, own if example.score > 0 else peak)
                pictures.append({**example._asdict(), "url": thumbnail(picture, 128)})
    return pictures


def _class(fit: ConceptFit, index: int, folder: Path) -> dict[str, Any]:
    reasons, pictured = fit.reasons(index), []
    for reason in reasons if index < _MAX_PICTURED else ():
        examples = Gallery(fit.gallery).in_class(index, fit.concept_index(reason.concept))
        if not (pictures := _pictures(examples, folder)):
            break
        pictured.append((reason, pictures))
    name, full = fit.class_names[index], fit.top_concepts(index)
    return {"name": name, "reasons": reasons, "pictured": pictured, "full": full}


def _quality(fit: ConceptFit, folder: Path) -> list[dict[str, Any]]:
    """The reasons first."""
    items = []
    for rank, m in enumerate(np.argsort(-np.abs(fit.summary.weight).max(axis=0), kind="stable")):
        evidence = fit.evidence(fit.concept_names[m])
        examples = evidence.highest + evidence.lowest if rank < _MAX_PICTURED else []
        items.append(
            {"evidence": evidence, "r2": fit.r2[m], "pictures": _pictures(examples, folder)}
        )
    return items


def _contrast(fit: ConceptFit, first: int, second: int) -> tuple[str, str, list[Reason]]:
    difference = np.asarray(fit.summary.weight[first] - fit.summary.weight[second])
    order = sorted(np.flatnonzero(difference), key=lambda m: -difference[m])
    terms = [Reason(fit.concept_names[m], float(difference[m])) for m in order]
    return fit.class_names[first], fit.class_names[second], terms


def write_report(fit: ConceptFit, folder: PathLike) -> Path:
    """Writes `report.html` into `folder` and returns its path.

    Args:
        fit: What `Run.fit` returned.
        folder: Usually the work folder.
    """
    if not fit.metrics:
        raise ValueError("This fit has been edited since it was measured, so it has no report.")
    return write_page(
        Path(folder) / "report.html",
        "fit.html",
        made_from=fit.settings,
        metrics=fit.metrics,
        settings=fit.settings,
        concerns=concerns(fit.metrics),
        classes=[_class(fit, index, Path(folder)) for index in range(len(fit.class_names))],
        contrasts=[_contrast(fit, *pair) for pair in fit.similar_classes(_CONTRASTS)],
        examples=[_example(example) for example in fit.examples],
        quality=_quality(fit, Path(folder)),
    )
