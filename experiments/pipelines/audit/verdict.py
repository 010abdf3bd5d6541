"""An audit's conclusions in plain sentences."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...language.template import listed
from .discovery import FEWEST_PHOTOS
from .errors import can_find_near_copies
from .findings import Finding
from .material import Material
from .naming import UNNAMED

_FEW_PHOTOS = 10
_LOW_RECALL = 0.7
_NAMED_SUSPECTS = 3


def evidence(finding: Finding) -> str:
    """What the tests on pixels showed."""
    added, covered, parts = finding.added, finding.covered, []
    if added is not None:
        parts.append(
            f"Added to {added.photos} other photos, it takes them {max(added.pull, 0):.0%} of the "
            f'way to "{finding.class_name}" on average, and {added.flipped} all the way (a control '
            f"edit: {added.control_flipped})."
        )
    if covered is not None:
        parts.append(
            f"Taken out of {covered.photos} of the class's photos, the class's score falls "
            f"{max(covered.fall, 0):.0%} (control: {max(covered.control_fall, 0):.0%}) and "
            f"{covered.lost} change class (control: {covered.control_lost})."
        )
    return " ".join(parts)


def _reliance(suspects: Sequence[Finding]) -> str:
    """A pattern that was not recognised at all may yet be the subject."""
    known = [finding.label for finding in suspects if finding.name != UNNAMED]
    unknown = [finding.label for finding in suspects if finding.name == UNNAMED]
    clauses = [f"on {listed(known)}, which is not its subject"] if known else []
    if unknown:
        clauses.append(f"on {listed(unknown)}, which may or may not be its subject")
    return ", and ".join(clauses)


def _class_verdict(findings: Sequence[Finding], photos: int, recall: float | None) -> str:
    suspects = [finding for finding in findings if finding.suspect]
    own = [finding for finding in findings if finding.kind == "subject"]
    if suspects:
        verdict = f"Relies {_reliance(suspects)}."
    elif photos < FEWEST_PHOTOS or not findings:
        verdict = "Not audited: the model gets too few photos of it right."
    elif own:
        verdict = "Rests on its subject, as far as was tested."
    else:
        verdict = "No suspect was proved, but no pattern was recognised as its subject either."
    if findings and FEWEST_PHOTOS <= photos < _FEW_PHOTOS:
        verdict += f" This rests on only {photos} photos."
    if recall is not None and recall < _LOW_RECALL:
        verdict += f" Only {recall:.0%} of its photos are recognised."
    return verdict


def class_verdicts(
    material: Material, findings: Sequence[Finding], confusion: dict[str, Any] | None
) -> list[dict[str, Any]]:
    rows = []
    for index, name in enumerate(material.class_names):
        counts = confusion["counts"][index] if confusion else []
        recall = counts[index] / sum(counts) if sum(counts) else None
        own = [finding for finding in findings if finding.class_name == name]
        photos = len(material.members(index))
        verdict = _class_verdict(own, photos, recall)
        rows.append({"name": name, "verdict": verdict, "recall": recall, "photos": photos})
    return rows


def model_verdict(
    findings: Sequence[Finding], confusion: dict[str, Any] | None, shared: int
) -> tuple[str, str]:
    """The verdict and the next step."""
    suspects = [finding for finding in findings if finding.suspect]
    if suspects:
        first, others = suspects[0], suspects[1:]
        opening = "Check before shipping" if first.kind == "surroundings" else "Do not ship it yet"
        sentences = [
            f'{opening}: "{first.class_name}" relies {_reliance([first])}. {evidence(first)}'
        ]
        if others:
            named = [f'{f.label} for "{f.class_name}"' for f in others[:_NAMED_SUSPECTS]]
            more = [f"{len(others) - len(named)} more"] if len(others) > len(named) else []
            sentences.append(f"Also suspect: {listed(named + more)}.")
        step = (
            "Look at the suspect's pictures. If it should not count, take it out of the training "
            "photos and retrain, or run coe repair --finding=0 --output=fixed.safetensors."
        )
    elif findings:
        sentences = ["No shortcut was found: nothing that is not a subject passed the pixel tests."]
        step = "Look through each class's patterns and the errors, then test on photos from use."
    else:
        sentences = ["No verdict: no recurring pattern was found to test."]
        step = f"Give at least {_FEW_PHOTOS} photos of each class."
    if marks := [f for f in findings if f.kind == "mark" and not f.suspect][:_NAMED_SUSPECTS]:
        named = [f'{f.label} in {f.prevalence:.0%} of "{f.class_name}"' for f in marks]
        sentences.append(f"Some photos share pixels, with no proved effect: {listed(named)}.")
    if confusion is not None:
        counts = np.array(confusion["counts"])
        split = "test photos" if confusion["split"] == "test" else "photos"
        sentences.append(f"It is right on {np.trace(counts)} of {counts.sum()} {split}.")
    if shared:
        sentences.append(f"Test photos that copy training photos flatter that figure: {shared}.")
    return " ".join(sentences), step


def untested(
    material: Material, classes: Sequence[dict[str, Any]], confusion: dict[str, Any] | None
) -> list[str]:
    gaps = [
        "Cues that are not in these photos, or are in few of a class's.",
        "Cues that lie on the subject itself, such as its pose or colour.",
    ]
    if confusion is None:
        gaps.append("Accuracy, errors and labels: the photos are in no folders that name classes.")
    elif confusion["split"] != "test":
        gaps.append("Unseen photos: there is no test folder, so these may be training photos.")
    if material.is_test.any() and not can_find_near_copies(material):
        gaps.append("Near-copies between the splits: among so many photos, only exact ones count.")
    if material.places.cells is None:
        gaps.append("Cues with a place: the model has no spatial layer.")
    if thin := [row["name"] for row in classes if row["photos"] < FEWEST_PHOTOS]:
        more = [f"{len(thin) - 5} more"] if len(thin) > 5 else []
        gaps.append(f"Classes with too few photos: {listed(thin[:5] + more)}.")
    if left := len(material.classifier.aliases) - len(classes):
        gaps.append(f"The model's {left} other classes; predictions here are among the audited.")
    return gaps
