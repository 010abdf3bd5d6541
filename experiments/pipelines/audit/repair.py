"""Defines the result of a repair, and writes it as `repair.json`."""

import dataclasses
from pathlib import Path
from typing import Any

from bridge.protocols import Head

from ...workdir.formats import save_json
from ..display import Displayed, Table

FORMAT_VERSION = 2
_MAY_REMAIN, _MAY_COST = 0.2, 0.05  # of the flips, and of accuracy


@dataclasses.dataclass(frozen=True, repr=False)
class Repair(Displayed):
    """The result of `Run.repair`. Every figure is from photos that the repair did not use."""

    removed: str
    class_name: str  # the class that it lifted most
    output: str | None  # None if a cue's repair failed its check
    labelled: bool  # if not, "accuracy" is agreement with the model as it was
    classes: list[dict[str, Any]]  # each with its `name`, its `photos`, and `before` and `after`
    tried: int  # photos of other classes that it was put into
    flipped_before: int  # those that it turned into the class, and a control edit did not
    flipped_after: int
    effect_remaining: float | None  # its lift of the class after, as a share of that before
    evenly: dict[str, int]  # `photos`, `before` and `after`, with the cue in every class alike
    made_from: dict[str, Any]
    counter_examples: str | None = None  # their table, if it failed
    imitated: bool = False  # the edit only imitates the cue, whose true cause is unknown
    # The new last layer's weight and bias; None without `output`. `repair.json` does not hold them.
    head: Head | None = dataclasses.field(default=None, compare=False)

    @property
    def failure(self) -> str | None:
        """Says why the repair is not good enough, or is `None` if it passed its check."""
        before, after = self.flipped_before, self.flipped_after
        lost = (self.evenly["before"] - self.evenly["after"]) / max(self.evenly["photos"], 1)
        if not self.tried:
            return "No photos of other classes were left to check it on."
        if after > _MAY_REMAIN * before:
            return f"Of {before} flipped photos, it leaves {after}: more than a fifth."
        if not before and (self.effect_remaining or 0) > _MAY_REMAIN:
            return f"{self.effect_remaining:.0%} of its lift remains: more than a fifth."
        if lost >= _MAY_COST:
            return f"It does harm: with the cue spread evenly, it costs {100 * lost:.0f} points."
        return None

    def withheld(self, counter_examples: str) -> "Repair":
        # The result of a failed repair names its counter-examples, and has no checkpoint or head.
        return dataclasses.replace(self, output=None, head=None, counter_examples=counter_examples)

    def accuracy(self, when: str) -> float:
        """Returns the accuracy over all the classes' photos.

        Each answer is chosen among all of the model's classes, not only the audited ones.

        Args:
            when: "before" or "after".
        """
        return sum(row[when] for row in self.classes) / sum(row["photos"] for row in self.classes)

    @property
    def text(self) -> str:
        """Says what was written, and how accuracy and the flips changed."""
        measure = "Accuracy" if self.labelled else "Agreement with the old predictions (no labels)"
        photos = sum(row["photos"] for row in self.classes)
        opening = (
            f"Wrote {self.output}, with a last layer that was taught to ignore {self.removed}."
        )
        if self.output is None:
            opening = f"The repair of {self.removed} failed, so no checkpoint was written."
        elif self.failure:
            opening += " Do not rely on it."
        lines = [
            " ".join(filter(None, [opening, self.failure])),
            f"{measure} on {photos} photos that the repair did not use: "
            f"{self.accuracy('before'):.1%} before, {self.accuracy('after'):.1%} after.",
            *(
                f"  {row['name']}: {row['before']} of {row['photos']} before, {row['after']} after"
                for row in self.classes
                if row["photos"]
            ),
        ]
        if count := self.evenly["photos"]:
            lines.append(
                f"With the cue spread evenly over the classes: {self.evenly['before'] / count:.1%} "
                f"before, {self.evenly['after'] / count:.1%} after."
            )
        if self.effect_remaining is None:
            lines.append("It had no measurable effect on those photos, so none could be removed.")
        else:
            lines.append(
                f"Put into {self.tried} photos of other classes, it turned {self.flipped_before} "
                f'into "{self.class_name}" before, and turns {self.flipped_after} now, beyond a '
                "control edit."
            )
        if self.imitated and self.output:
            lines.append(
                "These edits only imitate whatever made that detail, and the real thing may "
                "still change answers. Find its cause, and test with that before you ship."
            )
        if self.counter_examples:
            lines.append(
                "The last layer alone cannot do it. Add the counter-examples that "
                f"{self.counter_examples} lists to your training photos, and train again."
            )
        return "\n".join(lines)

    def table(self) -> Table:
        """Returns a row for each class: its photos, and how many were right before and after."""
        return Table(self.classes)

    def __repr__(self) -> str:
        return self.text

    def save(self, path: Path) -> None:
        """Writes the repair's figures as JSON.

        Args:
            path: The file to write.
        """
        save_json(path, self.to_json())

    def to_json(self) -> dict[str, Any]:
        """Returns what `repair.json` holds."""
        return {
            "format_version": FORMAT_VERSION,
            **{name: value for name, value in dataclasses.asdict(self).items() if name != "head"},
            "failure": self.failure,
        }


class RepairFailedError(ValueError):
    """A repair failed its own check, so no checkpoint was written. `repair` has the figures."""

    def __init__(self, repair: Repair):
        super().__init__(repair.text)
        self.repair = repair
