"""Repairs in one work folder: teach a new last layer, check it, and only then write it."""

import io

import numpy as np

from bridge.assumptions import assume, assumptions
from bridge.progress import progress
from coe_jax.audit.unlearning import Lesson, unlearn
from coe_jax.files import PathLike, absolute

from ...cues.trial import Head, class_scores
from ...inputs.tables import csv_bytes
from ...workdir.hashing import digest
from ...workdir.names import COUNTER_EXAMPLES, REPAIR_FILE
from ...workdir.owner import Owner, check_new
from ..concepts.from_photos import Plan
from ..concepts.named import ConceptFit
from . import checks, influences
from .earlier import check_matches, cue_of
from .findings import Audit
from .material import Material
from .repair import Repair, RepairFailedError
from .service import Audits

# A position in the audit, or None for its first suspect; a fit and one of its concepts; a channel.
Target = int | None | tuple[ConceptFit, str] | str


def _repaired_head(
    material: Material, influence: influences.Influence, rows: list[int], index: int | None
) -> tuple[Head, int]:
    """The new head, and the class that was lifted; by default the one that was lifted most."""
    cued, covered, had_cue = influence.versions(rows)
    if index is None:
        lifts = class_scores(cued, material.head) - class_scores(covered, material.head)
        index = int(lifts.mean(axis=0).argmax())
    plain, labels = material.features(rows), material.assumed[rows]
    lesson = Lesson(plain, cued.astype(np.float32), covered.astype(np.float32), labels, had_cue)
    has_bias = any(len(source.names) > 1 for source in material.classifier.loaded.head.sources)
    weight, bias = unlearn(*material.head, lesson, index, has_bias)
    return (np.asarray(weight), np.asarray(bias)), index


def _write_counter_examples(owner: Owner, cue: influences.OfCue, rows: list[int]) -> str:
    """The photos that the repair was taught with, as a table that `--images` reads too."""
    material, table = cue.material, [["path", "label", "cue", "made from"]]
    with progress("Writing counter-examples", len(rows)) as bar:
        for turn, row in enumerate(rows):
            label = material.class_names[material.assumed[row]]
            for edit, picture in zip(("given", "removed"), cue.pictures(row, turn), strict=True):
                if picture is not None:
                    file = io.BytesIO()
                    picture.save(file, "PNG", compress_level=1)
                    name = f"{digest(file.getvalue())[:16]}.png"
                    owner.write(f"{COUNTER_EXAMPLES}/{name}", file.getvalue())
                    table.append([name, label, edit, material.names[row]])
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

    def repair(self, plan: Plan, subject: str | None, target: Target, output: PathLike) -> Repair:
        path = absolute(output)
        check_new(path)
        audit = None if isinstance(target, tuple | str) else self._audit_with(target)
        material = self._audits.material(plan, subject if audit else None)
        from .rewriting import state_with_head, write_weights

        model, (weight, bias) = material.classifier.loaded, material.classifier.head
        state_with_head(model, 0.5 * weight, bias)  # refuses before the long work
        rows, index = influences.split_rows(material), None
        influence: influences.Influence
        if isinstance(target, tuple):
            removed = f'the concept "{target[1]}"'
            influence = influences.of_concept(material, rows.taught, *target)
        elif isinstance(target, str):
            removed = f"channel {target}"
            influence = influences.of_channel(material, rows.taught, target)
        else:
            assert audit is not None
            check_matches(audit, material)
            finding = audit.findings[target or 0]
            index, removed = material.class_names.index(finding.class_name), finding.label
            influence, rows = influences.of_cue(material, cue_of(finding, material), rows)

        head, index = _repaired_head(material, influence, rows.taught, index)
        measured = checks.measure(material, influence, rows.unused, head, index)
        made_from = material.classifier.origin | {"images": plan.sources.images}
        made_from["assumptions"] = assumptions()
        result = Repair(removed, output=path, made_from=made_from, **measured)
        if result.failure and isinstance(influence, influences.OfCue):
            result = result.withheld(_write_counter_examples(self._owner, influence, rows.taught))
            self._owner.write_json(REPAIR_FILE, result.to_json())
            raise RepairFailedError(result)
        write_weights(path, state_with_head(model, *checks.whole_head(material, head)))
        self._owner.write_json(REPAIR_FILE, result.to_json())
        return result
