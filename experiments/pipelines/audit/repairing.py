"""Runs a repair: trains a new last layer, checks it, and only then writes it."""

import io
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bridge.assumptions import assumptions
from bridge.progress import progress
from bridge.protocols import Head
from coe_jax.audit import EditedFeatures, unlearn
from coe_jax.bottleneck import class_scores

from ...inputs.tables import csv_bytes
from ...workdir.hashing import digest
from ...workdir.names import COUNTER_EXAMPLES, REPAIR_FILE
from ...workdir.owner import Owner, new_file
from . import checks, influences
from .audited import AuditedSet
from .findings import Audit
from .repair import Repair, RepairFailedError


class Target(NamedTuple):
    """The thing that a repair is to remove, and the photos that train and test the repair."""

    name: str  # as in 'the concept "logo"'
    influence: influences.Influence
    rows: influences.RepairRows
    of_class: int | None = None  # by default the class that it lifts most


def check_matches(audit: Audit, audited: AuditedSet) -> None:
    """Raises unless an audit is of these classes and photos, which may have been renamed."""
    if [row["name"] for row in audit.classes] != audited.class_names:
        raise ValueError("The classes have changed since the audit; run coe audit again.")
    if audit.photos is None:
        return
    then, now = audit.photos, audited.record()
    for these, those in ((now, then), (then, now)):
        changed = Counter(tuple(row[1:]) for row in these) - Counter(tuple(r[1:]) for r in those)
        if names := [name for name, *rest in these if tuple(rest) in changed]:
            raise ValueError(
                f"The photos or their labels have changed since the audit, such as {names[0]}; "
                "run coe audit again."
            )


def _repaired_head(
    audited: AuditedSet, influence: influences.Influence, rows: list[int], index: int | None
) -> tuple[Head, int]:
    """Trains a head to ignore an influence, and returns it with the class that was lifted.

    The class is `index` or, if that is `None`, the one that the influence lifts most.
    """
    cued, covered, had_cue = influence.versions(rows)
    if index is None:
        lifts = class_scores(cued, audited.head) - class_scores(covered, audited.head)
        index = int(lifts.mean(axis=0).argmax())
    plain, labels = audited.features(rows), audited.assumed[rows]
    training = EditedFeatures(
        plain, cued.astype(np.float32), covered.astype(np.float32), labels, had_cue
    )
    has_bias = audited.models.classifier.loaded.has_bias
    weight, bias = unlearn(*audited.head, training, index, has_bias)
    return (np.asarray(weight), np.asarray(bias)), index


def _write_counter_examples(owner: Owner, cue: influences.OfCue, rows: list[int]) -> str:
    """Writes the edited photos that the repair was trained on, and returns their table's path.

    `--images` can read that table. The counter-examples of earlier repairs are deleted.
    """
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


def repair(audited: AuditedSet, target: Target, output: str, provenance: dict[str, Any]) -> Repair:
    """Trains a new last layer to ignore something, checks it, and writes it.

    The repair of a concept or a channel is written even if it fails its check.

    Raises:
        RepairFailedError: If a cue's repair fails its check. Counter-examples are written instead.
    """
    classifier, owner = audited.models.classifier, audited.models.cache.owner
    influence, rows = target.influence, target.rows
    head, index = _repaired_head(audited, influence, rows.taught, target.of_class)
    measured = checks.measure(audited, influence, rows.unused, head, index)
    made_from = classifier.origin | {"images": audited.dataset.source, **provenance}
    made_from["assumptions"] = assumptions()
    imitated = isinstance(influence, influences.OfCue) and influence.whole.is_imitation
    whole = checks.whole_head(audited, head)
    result = Repair(
        target.name, output=output, made_from=made_from, imitated=imitated, head=whole, **measured
    )
    if result.failure and isinstance(influence, influences.OfCue):
        result = result.withheld(_write_counter_examples(owner, influence, rows.taught))
        owner.write_json(REPAIR_FILE, result.to_json())
        raise RepairFailedError(result)
    with new_file(output) as file:
        file.write(classifier.loaded.checkpoint(whole, Path(output).suffix))
    owner.write_json(REPAIR_FILE, result.to_json())
    return result
