"""The report of a CBM-zero fit."""

from pathlib import Path
from typing import Any

from bridge.photos.decoding import UnreadableImageError, open_photo
from coe_jax.files import PathLike

from ..pipelines.concepts.assessment import concerns
from ..pipelines.concepts.named import ConceptFit, Decomposition, Term
from .pages import thumbnail, write_page

_CONTRASTS = 6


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
    return {**example, "picture": picture, "decomposition": parts}


def write_report(fit: ConceptFit, folder: PathLike) -> Path:
    """Writes `report.html` into `folder` and returns its path.

    Args:
        fit: What `Run.fit` returned.
        folder: Usually the work folder.
    """
    if not fit.metrics:
        raise ValueError("This fit has been edited since it was measured, so it has no report.")
    names = fit.class_names
    quality = [Term(name, 0, r2) for name, r2 in zip(fit.concept_names, fit.r2, strict=True)]
    quality.sort(key=lambda term: float("-inf") if term.r2 is None else term.r2)
    return write_page(
        Path(folder) / "report.html",
        "fit.html",
        made_from=fit.settings,
        metrics=fit.metrics,
        settings=fit.settings,
        concerns=concerns(fit.metrics),
        classes=[(name, fit.top_concepts(index)) for index, name in enumerate(names)],
        contrasts=[
            (names[i], names[j], fit.contrast(i, j)) for i, j in fit.similar_classes(_CONTRASTS)
        ],
        examples=[_example(example) for example in fit.examples],
        quality=quality,
    )
