"""Repairs in one work folder: teach a new last layer, check it, and only then write it."""

import io
from pathlib import Path

import numpy as np

from bridge.assumptions import assume, assumptions
from bridge.progress import progress
from bridge.protocols import Head
from coe_jax.audit.unlearning import Lesson, unlearn
from coe_jax.bottleneck.model import class_scores
from coe_jax.files import PathLike, absolute

from ...inputs.dataset import PhotoSet
from ...inputs.tables import csv_bytes
from ...workdir.hashing import digest
from ...workdir.names import COUNTER_EXAMPLES, REPAIR_FILE
from ...workdir.owner import Owner, check_new, new_file
from ..concepts.named import ConceptFit
from . import checks, influences
from .audited import AuditedSet
from .findings import Audit
from .repair import Repair, RepairFailedError
from .service import Audits
from .stored_audits import check_matches, cue_of

# A position in the audit, or None for its first suspect; a fit and one of its concepts; a channel.
Target = int | None | tuple[ConceptFit, str] | str


def _repaired_head(
    audited: AuditedSet, influence: influences.Influence, rows: list[int], index: int | None
) -> tuple[Head, int]:
    """The new head, and the class that was lifted; by default the one that was lifted most."""
    cued, covered, had_cue = influence.versions(rows)
    if index is None:
        lifts = class_scores(cued, audited.head) - class_scores(covered, audited.head)
        index = int(lifts.mean(axis=0).argmax())
    plain, labels = audited.features(rows), audited.assumed[rows]
    lesson = Lesson(plain, cued.astype(np.float32), covered.astype(np.float32), labels, had_cue)
    has_bias = audited.models.classifier.loaded.has_bias
    weight, bias = unlearn(*audited.head, lesson, index, has_bias)
    return (np.asarray(weight), np.asarray(bias)), index


def _write_counter_examples(owner: Owner, cue: influences.OfCue, rows: list[int]) -> str:
    """The photos that the repair was taught with, as a table that `--images` reads too."""
    audited, table = cue.audited, [["path", "label", "cue", "made from"]]
    with progress("Writing counter-examples", len(rows)) as bar:
        for turn, row in enumerate(rows):
            label = audited.class_names[audited.assumed[row]]
            inserted, removed = cue.edits([audited.keys[row]], turn)
            for edit, questions in {"given": inserted, "removed": removed}.items():
                for question in questions:
                    file = io.BytesIO()
                    question.edit.picture.save(file, "PNG", compress_level=1)
                    name = f"{digest(file.getvalue())[:16]}.png"
                    owner.write(f"{COUNTER_EXAMPLES}/{name}", file.getvalue())
                    table.append([name, label, edit, audited.names[row]])
            bar.update()
    path = owner.write(f"{COUNTER_EXAMPLES}/counter-examples.csv", csv_bytes(table))
    listed = {f"{COUNTER_EXAMPLES}/{row[0]}" for row in table}
    for earlier in set(owner.files(f"{COUNTER_EXAMPLES}/*.png")) - listed:
        owner.remove(earlier)
    return str(path)


class Repairs:
    def __init__(self, owner: Owner, audits: Audits):
        self._owner, self._audits = owner, audits

    def _audit_with(self, number: int | None) -> Audit:
        audit = self._audits.current()
        if audit is None:
            raise ValueError(
                f"{self._owner.root} holds no audit of this model and its classes as they are now; "
                "run coe audit first."
            )
        if number is None and not audit.suspects:
            raise ValueError("The audit has no suspect. Name a finding, concept or channel.")
        if number is not None and not 0 <= number < len(audit.findings):
            raise ValueError(
                f"The audit has {len(audit.findings)} findings, numbered from 0; not {number}."
            )
        if not (finding := audit.findings[number or 0]).suspect:
            assume(f"Finding {number}, {finding.label}, is no suspect.")
        return audit

    def repair(
        self, dataset: PhotoSet, subject: str | None, target: Target, output: PathLike
    ) -> Repair:
        path = absolute(output)
        check_new(path)
        audit = None if isinstance(target, tuple | str) else self._audit_with(target)
        audited = self._audits.audited(dataset, subject if audit else None)
        model, (weight, bias) = audited.models.classifier.loaded, audited.models.classifier.head
        model.checkpoint((0.5 * weight, bias), "")  # refuses before the long work
        rows, index = influences.split_rows(audited), None
        influence: influences.Influence
        if isinstance(target, tuple):
            removed = f'the concept "{target[1]}"'
            influence = influences.of_concept(audited, rows.taught, *target)
        elif isinstance(target, str):
            removed = f"channel {target}"
            influence = influences.of_channel(audited, rows.taught, target)
        else:
            assert audit is not None
            check_matches(audit, audited)
            finding = audit.findings[target or 0]
            index, removed = audited.class_names.index(finding.class_name), finding.label
            influence, rows = influences.of_cue(audited, index, cue_of(finding, audited), rows)

        head, index = _repaired_head(audited, influence, rows.taught, index)
        measured = checks.measure(audited, influence, rows.unused, head, index)
        made_from = audited.models.classifier.origin | {"images": dataset.source}
        made_from["assumptions"] = assumptions()
        imitated = isinstance(influence, influences.OfCue) and influence.whole.is_imitation
        whole = checks.whole_head(audited, head)
        result = Repair(
            removed, output=path, made_from=made_from, imitated=imitated, head=whole, **measured
        )
        if result.failure and isinstance(influence, influences.OfCue):
            result = result.withheld(_write_counter_examples(self._owner, influence, rows.taught))
            self._owner.write_json(REPAIR_FILE, result.to_json())
            raise RepairFailedError(result)
        with new_file(path) as file:
            file.write(model.checkpoint(whole, Path(path).suffix))
        self._owner.write_json(REPAIR_FILE, result.to_json())
        return result
