"""Defines the result of a repair, and writes it as `repair.json`."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bridge.protocols import Head

from ...workdir.formats import save_json
from ..display import Displayed, Table

FORMAT_VERSION = 3
_MAY_REMAIN, _MAY_COST = 0.2, 0.05  # of the flips, and of accuracy


@dataclasses.dataclass(frozen=True, repr=False)
class Repair(Displayed):
    """The result of `Run.repair`. Every figure is from photos that the repair did not use."""

    removed: str | None  # None if it only learnt from examples; so are `class_name` and `evenly`
    class_name: str | None  # the class that it lifted most
    output: str | None  # None if it failed its check
    labelled: bool  # if not, "accuracy" is agreement with the model as it was
    classes: list[dict[str, Any]]  # each with its `name`, its `photos`, and `before` and `after`
    tried: int  # photos of other classes that it was put into
    flipped_before: int  # those that it turned into the class, and a control edit did not
    flipped_after: int
    effect_remaining: float | None  # its lift of the class after, as a share of that before
    evenly: dict[str, int] | None  # `photos`, `before` and `after`, with the cue in every class
    made_from: dict[str, Any]
    counter_examples: str | None = None  # their table, if it failed
    imitated: bool = False  # the edit only imitates the cue, whose true cause is unknown
    is_scenery: bool = False  # what was removed is a class's surroundings
    examples: dict[str, int] | None = None  # their `photos`, `before` and `after`, cross-validated
    # The new last layer's weight and bias; None without `output`. `repair.json` does not hold them.
    head: Head | None = dataclasses.field(default=None, compare=False)

    @property
    def _more_wrong(self) -> int:
        """Counts how many more of the held-out photos it gets wrong than the old model did."""
        return sum(row["before"] - row["after"] for row in self.classes)

    def _failure_to_learn(self, examples: dict[str, int]) -> str | None:
        """Says where learning from the examples has cost too much: on them, or elsewhere."""
        lost = (examples["before"] - examples["after"]) / examples["photos"]
        if lost >= _MAY_COST:
            return f"It does harm: on the examples, it costs {100 * lost:.0f} points."
        lost = self._more_wrong / sum(row["photos"] for row in self.classes)
        if lost >= _MAY_COST and (self.removed is None or self.is_scenery):
            return f"It does harm: in the usual places, it costs {100 * lost:.0f} points."
        return None

    def _failure_to_remove(self, evenly: dict[str, int]) -> str | None:
        """Says why the cue still counts, or why its removal has cost too much."""
        before, after = self.flipped_before, self.flipped_after
        lost = (evenly["before"] - evenly["after"]) / max(evenly["photos"], 1)
        if not self.tried:
            return "No photos of other classes were left to check it on."
        if after > _MAY_REMAIN * before:
            return f"Of {before} flipped photos, it leaves {after}: more than a fifth."
        if not before and (self.effect_remaining or 0) > _MAY_REMAIN:
            return f"{self.effect_remaining:.0%} of its lift remains: more than a fifth."
        if lost >= _MAY_COST:
            return f"It does harm: with the cue spread evenly, it costs {100 * lost:.0f} points."
        return None

    @property
    def failure(self) -> str | None:
        """Says why the repair is not good enough, or is `None` if it passed its check."""
        if self.examples and (failure := self._failure_to_learn(self.examples)):
            return failure
        # Real photos are a better test of scenery than pasted ones.
        if self.evenly is None or (self.examples and self.is_scenery):
            return None
        return self._failure_to_remove(self.evenly)

    def withheld(self, counter_examples: str | None) -> "Repair":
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
    def _opening(self) -> str:
        """Says in one line what was written, and whether that has a price."""
        if self.output is None:
            what = f"of {self.removed}" if self.removed else "from the examples"
            return f"The repair {what} failed, so no checkpoint was written. {self.failure}"
        lessons = ["has learnt from the examples"] if self.examples else []
        if self.removed and not (self.examples and self.is_scenery):
            lessons.append(f"was taught to ignore {self.removed}")
        opening = f"Wrote {self.output}, with a last layer that {' and '.join(lessons)}."
        if self.examples and self.examples["after"] <= self.examples["before"]:
            opening += " It was not shown to get more of the examples right."
        if self._more_wrong <= 0:
            return opening
        photos = sum(row["photos"] for row in self.classes)
        if not self.labelled:
            return f"{opening} It changes the answer for {self._more_wrong} of {photos} photos."
        return f"{opening} It gets {self._more_wrong} more of {photos} held-out photos wrong."

    def _on_the_cue(self, evenly: dict[str, int]) -> Iterator[str]:
        """Yields the lines on what the cue did before, and does now."""
        if count := evenly["photos"]:
            yield (
                f"With the cue spread evenly over the classes: {evenly['before'] / count:.1%} "
                f"before, {evenly['after'] / count:.1%} after."
            )
        if self.effect_remaining is None:
            yield "It had no measurable effect on those photos, so none could be removed."
        else:
            yield (
                f"Put into {self.tried} photos of other classes, it turned {self.flipped_before} "
                f'into "{self.class_name}" before, and turns {self.flipped_after} now, beyond a '
                "control edit."
            )
        if self.imitated and self.output:
            yield (
                "These edits only imitate whatever made that detail, and the real thing may "
                "still change answers. Find its cause, and test with that before you ship."
            )
        if self.is_scenery and not self.examples:
            yield (
                "Swapped scenery seldom helps in real places, whatever these figures say. Repair "
                "with a few photos a class from other places: --examples=folder/."
            )

    @property
    def text(self) -> str:
        """Says what was written, and how accuracy and the flips changed."""
        measure = "Accuracy" if self.labelled else "Agreement with the old predictions (no labels)"
        photos, lines = sum(row["photos"] for row in self.classes), [self._opening]
        if examples := self.examples:
            count = examples["photos"]
            lines.append(
                f"Accuracy on the {count} examples, by cross-validation: "
                f"{examples['before'] / count:.1%} before, {examples['after'] / count:.1%} after."
            )
        lines.append(
            f"{measure} on {photos} {'usual ' if examples else ''}photos that the repair did not "
            f"use: {self.accuracy('before'):.1%} before, {self.accuracy('after'):.1%} after."
        )
        lines += [
            f"  {row['name']}: {row['before']} of {row['photos']} before, {row['after']} after"
            for row in self.classes
            if row["photos"]
        ]
        if self.evenly is not None:
            lines += self._on_the_cue(self.evenly)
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
