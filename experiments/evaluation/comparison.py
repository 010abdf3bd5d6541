"""One table of the fits in a batch."""

from collections.abc import Mapping
from typing import Any

from ..pipelines.concepts.named import ConceptFit
from .results import Results, ResultTable

_NOTE = (
    "Each fit is kept in the folder that its row names. The remainder is the share of a typical "
    "decision that its short explanation leaves out. A setting that is picked by X-Factuality or "
    "by test images has been tuned on them."
)


def compared(fit: ConceptFit) -> dict[str, Any]:
    metrics = fit.metrics
    accuracy = metrics["accuracy"].get("test") or metrics["accuracy"]["train"]
    return {
        "λ": f"{metrics['fit']['penalty']:.3g}",
        "Ridge": f"{metrics['fit']['shrinkage']:.3g}",
        "Predictions changed": metrics["exactness"]["changed_predictions"],
        "Accuracy": accuracy and accuracy["model"],
        "Median R²": metrics["r2"]["median"],
        "Reliable concepts": metrics["summary"]["reliable_concepts"],
        "Remainder": metrics["summary"]["median_remainder"],
        "X-Factuality@10": metrics["x_factuality"] and metrics["x_factuality"]["mean"],
    }


def comparison(rows: Mapping[str, dict[str, Any]]) -> Results:
    table = [{"Folder": name, **row} for name, row in rows.items()]
    return Results("Fits compared", [ResultTable("comparison", "Fits", table, _NOTE)], [])


def of_every_image(fit: ConceptFit) -> ResultTable:
    note = "Streamed, with no sample. The rivals train on all their images at once, and cannot be."
    return ResultTable("streamed", "CBM-zero on every image", [compared(fit)], note)
