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
from .new_photos import NewPhotos, refitted
from .repair import Repair, RepairFailedError


class Target(NamedTuple):
    """What a repair is to remove or to learn from, and the photos that train and test it."""

    name: str | None  # as in 'the concept "logo"'; None if there are only new photos
    influence: influences.Influence | None
    rows: influences.RepairRows
    of_class: int | None = None  # by default the class that it lifts most
    is_scenery: bool = False
    new_photos: NewPhotos | None = None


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


class _HeadTrainer:
    """Trains a target's new last layer: first on the new photos, and then against its influence.

    Swapped scenery teaches nothing that real photos do not, so with those it is only measured.
    """

    def __init__(self, audited: AuditedSet, target: Target):
        self._audited, self._new, self._rows = audited, target.new_photos, target.rows.taught
        self.of_class, self._edited = target.of_class, None
        if target.influence is None or (target.is_scenery and self._new is not None):
            return
        cued, covered, had_cue = target.influence.versions(self._rows)
        if self.of_class is None:
            lifts = class_scores(cued, audited.head) - class_scores(covered, audited.head)
            self.of_class = int(lifts.mean(axis=0).argmax())
        plain, labels = audited.features(self._rows), audited.assumed[self._rows]
        self._edited = EditedFeatures(
            plain, cued.astype(np.float32), covered.astype(np.float32), labels, had_cue
        )

    def head(self, without: int = -1) -> Head:
        """Trains the head, on all the new photos or `without` one of their folds."""
        audited, head = self._audited, self._audited.head
        if self._new is not None:
            head = refitted(audited, self._rows, self._new, without)
        if self._edited is None:
            return head
        training, has_bias = self._edited, audited.models.classifier.loaded.has_bias
        if (new := self._new) is not None:  # unedited, so that they are not forgotten again
            kept = new.folds != without
            rows = *[new.features[kept]] * 3, new.labels[kept], np.zeros(kept.sum(), bool)
            training = EditedFeatures(*map(np.concatenate, zip(training, rows, strict=True)))
        weight, bias = unlearn(*head, training, self.of_class, has_bias)
        return np.asarray(weight), np.asarray(bias)

    def cross_validated(self) -> dict[str, int] | None:
        """Counts the new photos that the old head gets right, and one that has not seen them."""
        if (new := self._new) is None:
            return None

        def right(head: Head) -> np.ndarray:
            return checks.right(self._audited, new.features, new.labels, head)

        after = sum(right(self.head(fold))[new.folds == fold].sum() for fold in set(new.folds))
        before = right(self._audited.head).sum()
        return {"photos": len(new.labels), "before": int(before), "after": int(after)}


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
    """Trains a new last layer, checks it, and writes it.

    Raises:
        RepairFailedError: If it fails its check. For a cue, counter-examples are written instead.
    """
    classifier, owner = audited.models.classifier, audited.models.cache.owner
    influence, rows, trainer = target.influence, target.rows, _HeadTrainer(audited, target)
    head, copied = trainer.head(), target.new_photos.copied if target.new_photos else ()
    unused = [row for row in rows.unused if row not in copied]
    measured = checks.measure(audited, influence, unused, head, trainer.of_class)
    made_from = classifier.origin | {"images": audited.dataset.source, **provenance}
    whole = checks.whole_head(audited, head)
    cue = influence if isinstance(influence, influences.OfCue) else None
    result = Repair(
        target.name,
        output=output,
        made_from=made_from | {"assumptions": assumptions()},
        imitated=bool(cue and cue.whole.is_imitation),
        is_scenery=target.is_scenery,
        examples=trainer.cross_validated(),
        head=whole,
        **measured,
    )
    if result.failure:
        table = None
        if cue and not target.is_scenery:
            table = _write_counter_examples(owner, cue, rows.taught)
        result = result.withheld(table)
        owner.write_json(REPAIR_FILE, result.to_json())
        raise RepairFailedError(result)
    with new_file(output) as file:
        file.write(classifier.loaded.checkpoint(whole, Path(output).suffix))
    owner.write_json(REPAIR_FILE, result.to_json())
    return result
