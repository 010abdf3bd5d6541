"""Changing the last layer so that it ignores one thing, and measuring what that did."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bridge.progress import spread
from coe_jax.audit.unlearning import Lesson, unlearn
from coe_jax.bottleneck.splits import fifths, fifths_with_copies, find_originals

from ...inputs.classes import UNLABELLED
from ...workdir.formats import save_json
from ..display import Displayed, Table
from .edits import Cue
from .errors import can_find_near_copies
from .influences import Influence, OfCue
from .material import Head, Material, class_scores
from .trials import margins

FORMAT_VERSION = 1
_PER_CLASS, _MOST_TAUGHT = 60, 2000
_MOST_TRIED = 60
_FEWEST_DONORS = 3


class Rows(NamedTuple):
    taught: list[int]
    unused: list[int]  # by the repair, so that they can judge it


def split_rows(material: Material) -> Rows:
    """The test photos judge a repair; without any, a fifth of the others is kept back."""
    count = len(material.keys)
    originals = np.arange(count)
    if can_find_near_copies(material):
        originals = find_originals(material.features(range(count)))
    unused = material.is_test & material.is_test[originals]
    usable = ~material.is_test
    if not unused.any():
        unused = usable & (fifths_with_copies(originals) == 0)
        usable &= ~unused
    limit = max(min(_PER_CLASS, _MOST_TAUGHT // len(material.class_names)), 2)
    taught = []
    for index in range(len(material.class_names)):
        taught += spread(np.flatnonzero(usable & (material.assumed == index)).tolist(), limit)
    return Rows(taught, np.flatnonzero(unused).tolist())


def of_cue(material: Material, cue: Cue, rows: Rows) -> OfCue:
    others = sorted(set(cue.rows) - set(rows.unused))
    if not others:
        raise ValueError("None of the finding's photos is among the training photos; audit again.")
    tested = cue.among(rows.unused)
    if len(tested.rows) < _FEWEST_DONORS:
        tested = cue.among(np.array(cue.rows)[fifths(len(cue.rows)) == 0].tolist())
    return OfCue(material, cue.among(others), tested)


@dataclasses.dataclass(frozen=True, repr=False)
class Repair(Displayed):
    """What `Run.repair` returns. Every figure is from photos that the repair did not use."""

    removed: str
    class_name: str  # the class that it lifted most
    output: str
    labelled: bool  # if not, "accuracy" is agreement with the model as it was
    classes: list[dict[str, Any]]  # each with its `name`, its `photos`, and `before` and `after`
    tried: int  # photos of other classes that it was put into
    flipped_before: int
    flipped_after: int
    effect_remaining: float | None  # its lift of the class after, as a share of that before
    made_from: dict[str, Any]

    def accuracy(self, when: str) -> float:
        """Over all the classes' photos.

        Args:
            when: "before" or "after".
        """
        return sum(row[when] for row in self.classes) / sum(row["photos"] for row in self.classes)

    @property
    def text(self) -> str:
        measure = "Accuracy" if self.labelled else "Agreement with the old predictions (no labels)"
        photos = sum(row["photos"] for row in self.classes)
        lines = [
            f"Wrote {self.output}, with a last layer that was taught to ignore {self.removed}.",
            f"{measure} on {photos} photos that the repair did not use: "
            f"{self.accuracy('before'):.1%} before, {self.accuracy('after'):.1%} after.",
            *(
                f"  {row['name']}: {row['before']} of {row['photos']} before, {row['after']} after"
                for row in self.classes
                if row["photos"]
            ),
        ]
        if self.effect_remaining is None:
            lines.append("It had no measurable effect on those photos, so none could be removed.")
        else:
            lines.append(
                f"Put into {self.tried} photos of other classes, it turned {self.flipped_before} "
                f'into "{self.class_name}" before, and turns {self.flipped_after} now. '
                f"{max(self.effect_remaining, 0):.0%} of its lift of that class remains."
            )
        return "\n".join(lines)

    def table(self) -> Table:
        """A row per class: its photos, and how many were right before and after."""
        return Table(self.classes)

    def __repr__(self) -> str:
        return self.text

    def save(self, path: Path) -> None:
        """Writes it as JSON.

        Args:
            path: Where to.
        """
        save_json(path, self.to_json())

    def to_json(self) -> dict[str, Any]:
        """What `repair.json` holds."""
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}


def repaired_head(
    material: Material, influence: Influence, rows: Rows, index: int | None
) -> tuple[Head, int]:
    """The new head, and the class that was lifted; by default the one that was lifted most."""
    cued, covered, had_cue = influence.versions(rows.taught)
    if index is None:
        lifts = class_scores(cued, material.head) - class_scores(covered, material.head)
        index = int(lifts.mean(axis=0).argmax())
    plain, labels = material.features(rows.taught), material.assumed[rows.taught]
    lesson = Lesson(plain, cued.astype(np.float32), covered.astype(np.float32), labels, had_cue)
    has_bias = any(len(source.names) > 1 for source in material.classifier.loaded.head.sources)
    weight, bias = unlearn(*material.head, lesson, index, has_bias)
    return (np.asarray(weight), np.asarray(bias)), index


def measure(
    material: Material, influence: Influence, rows: Rows, head: Head, index: int
) -> dict[str, Any]:
    """The fields of a `Repair` that are measured."""
    unused = np.array(rows.unused)
    known = material.labels[unused] != UNLABELLED
    scored = unused[known] if known.any() else unused
    truth = material.assumed[scored]
    before = material.predicted[scored] == truth
    after = class_scores(material.features(scored), head).argmax(axis=1) == truth
    classes = []
    for position, name in enumerate(material.class_names):
        own = truth == position
        counts = {"photos": own.sum(), "before": before[own].sum(), "after": after[own].sum()}
        classes.append({"name": name, **{key: int(value) for key, value in counts.items()}})

    others = spread(np.intersect1d(unused, material.outsiders(index)).tolist(), _MOST_TRIED)
    flips, lifts = [0, 0], [0.0, 0.0]
    if len(others) >= 2:
        cued, control = influence.trial(others)
        for when, own_head in enumerate((material.head, head)):
            flips[when] = int(np.sum(margins(cued, own_head, index) > 0))
            moved = class_scores(cued, own_head) - class_scores(control, own_head)
            lifts[when] = float(moved[:, index].mean())
    return {
        "class_name": material.class_names[index],
        "labelled": bool(known.any()),
        "classes": classes,
        "tried": len(others),
        "flipped_before": flips[0],
        "flipped_after": flips[1],
        "effect_remaining": lifts[1] / lifts[0] if lifts[0] > 1e-6 else None,
    }


def whole_head(material: Material, head: Head) -> Head:
    """The model's own head, with the audited classes' rows replaced."""
    weight, bias = (part.copy() for part in material.classifier.head)
    rows = material.outputs if len(weight) > 1 else [0]
    weight[rows], bias[rows] = head
    return weight, bias
