"""Defines the result of an audit, and reads and writes it as `audit.json`."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...cues.cue import MARK, SUBJECT, WHOLE_PHOTO, Cue
from ...cues.trial import THRESHOLDS, Outcome
from ...language.boxes import Box
from ...workdir import upgrades
from ...workdir.formats import DamagedFileError, read_stored, save_json
from ..display import Displayed, Table
from .examples import TrialExample

FORMAT_VERSION = 3
SUSPECT, REVIEW, CLEAR, NO_VERDICT = "suspect", "review", "clear", "no verdict"


class Place(NamedTuple):
    """One example of a finding."""

    image: str  # the photo's path under the audited folder
    box: Box  # as shares of the whole photo
    view: str  # the photo as the model saw it, within the work folder
    view_box: Box  # as shares of that
    key: str | None = None  # the digest of the photo's file
    outline: str | None = None  # an SVG path, in hundredths of the view


class Removal(NamedTuple):
    """The effect on a class's own photos of removing a cue from them."""

    photos: int
    fall: float  # of the class's score, as a share of it
    control_fall: float
    lost: int  # photos that are no longer given to the class
    control_lost: int


class WitnessReading(NamedTuple):
    """The encoder's answers on photos of other classes, after a cue was inserted into them."""

    photos: int
    kept: int  # those in which it still sees their own class
    followed: int  # those in which it sees the cue's class, as the model does
    pull: float  # the share of the way to the class's usual photo that the cue takes it


@dataclasses.dataclass(frozen=True)
class Finding:
    """A cue of one class, with the result of its trial and what is known of whether it is fair."""

    class_name: str
    name: str
    kind: str  # "mark", "whole photo", "surroundings", "subject"; or "pattern" if that is unknown
    suspect: bool
    harm: float  # the evidence of its trial, scaled so that 1 proves reliance on the cue
    share: float | None  # of the class's evidence; None for a cue without a place
    prevalence: float  # the share of the class's photos that show it
    where: str | None
    covered: Removal | None  # what its removal did
    added: Outcome | None  # what its insertion did
    concepts: list[str]  # of the work folder's fit, that respond to it
    channels: list[int]  # of the last layer's inputs, that respond to it
    places: list[Place] = dataclasses.field(repr=False)
    edit: dict[str, Any] = dataclasses.field(repr=False)  # how to put it into a photo
    # Format version 1 has none of these.
    followed: bool | None = None  # whether it changes the model's answers; None if it was not tried
    unfair: str | None = None  # the evidence that it is spurious
    fair: bool | None = None  # what the user has decided
    examples: list[TrialExample] = dataclasses.field(default_factory=list, repr=False)
    move: list[float] | None = dataclasses.field(default=None, repr=False)  # of the features
    # Format version 2 has none of these.
    title: str = ""  # what was measured, in words that no other finding of its class has
    peculiarity: float | None = None  # to its class's photos; zero is none
    witness: WitnessReading | None = None
    question: str | None = None  # the user's question that it answers

    @property
    def unsettled(self) -> bool:
        """Says whether the cue changed answers, but the photos ran out before that was proved."""
        added = self.added
        if self.followed or self.fair or self.kind == SUBJECT:
            return False
        if not (added and added.flips_interval):
            return False
        # A swap also wipes the recipient's own look out, and the photo has to fall into some class.
        is_faint = (self.peculiarity or 0) <= 0 or added.pull < THRESHOLDS.slight_effect
        is_a_swap = self.kind == WHOLE_PHOTO and not (self.unfair or self.question)
        if added.may_matter and not (is_a_swap and is_faint):
            return True
        # With evidence that it is spurious, fewer flips will do. A mark counts, however slight.
        if not self.unfair or added.net_flips <= 0:
            return False
        if self.kind == MARK:
            return added.least_pull > 0
        may_flip_more = added.flips_interval[1] > THRESHOLDS.flips_that_matter
        return may_flip_more and added.least_pull > THRESHOLDS.slight_effect

    @property
    def undecided(self) -> bool:
        """Says whether a person must judge it: it changes answers, and may or may not be fair."""
        is_judged = self.unfair or self.fair is not None or self.kind == SUBJECT
        return bool((self.followed or self.unsettled) and not is_judged)

    @property
    def is_whole_photo(self) -> bool:
        """Says whether the cue has no place. One taken for the subject may have none either."""
        return self.kind == WHOLE_PHOTO or (self.kind == SUBJECT and self.title == self.name)

    @property
    def described(self) -> str:
        """Gives the title, worded as the object of a sentence."""
        is_of_its_photos = self.is_whole_photo and self.question is None
        return f"its photos' {self.title}" if is_of_its_photos else self.title

    @property
    def is_named(self) -> bool:
        """Says whether its title is the word that located it."""
        return self.title.startswith('"')

    @property
    def label(self) -> str:
        """Gives the name in quotation marks, followed by where the cue lies if that is known."""
        return " ".join(filter(None, [f'"{self.name}"', self.where]))

    def to_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {
            "class": fields.pop("class_name"),
            **fields,
            "undecided": self.undecided,
            "covered": self.covered and self.covered._asdict(),
            "added": self.added and self.added._asdict(),
            "witness": self.witness and self.witness._asdict(),
            "places": [place._asdict() for place in self.places],
            "examples": [example._asdict() for example in self.examples],
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Finding":
        fields = dict(stored)
        fields["class_name"] = fields.pop("class")
        fields.pop("undecided", None)  # it follows from the others
        fields["covered"] = stored["covered"] and Removal(**stored["covered"])
        fields["added"] = stored["added"] and Outcome(**stored["added"])
        fields["places"] = [Place(**place) for place in stored["places"]]
        fields["examples"] = [TrialExample(**example) for example in stored["examples"]]
        fields["witness"] = stored["witness"] and WitnessReading(**stored["witness"])
        return cls(**fields)


def most_followed_first(findings: Iterable[Finding]) -> list[Finding]:
    """Sorts findings by whether the model relies on them, and then by the answers they change."""

    def reliance(finding: Finding) -> tuple[bool, float]:
        added = finding.added
        return bool(finding.followed), added.net_flips / added.photos if added else 0

    return sorted(findings, key=reliance, reverse=True)


@dataclasses.dataclass(frozen=True, repr=False)
class Answer(Displayed):
    """The result of `Run.ask`: where a thing was found, and whether the model relies on it."""

    question: str  # as the titles of its findings word it
    text: str
    classes: list[dict[str, Any]]  # each `class`, its `photos`, and in how many it was `found`
    places: list[Place]  # some of those, and of the examples
    findings: list[Finding]  # one for each class that it was tried for, the most followed first
    numbers: Sequence[int] = ()  # their positions among the audit's findings, for a repair
    workdir: str = ""  # which holds its pictures; `audit.json` does not repeat it

    def among(self, findings: Sequence[Finding]) -> "Answer":
        # Takes its findings from the audit's, which have their order and the user's decisions.
        own = most_followed_first(one for one in findings if one.question == self.question)
        return dataclasses.replace(self, findings=own, numbers=[*map(findings.index, own)])

    def table(self) -> Table:
        """Returns a row for each class: its photos searched, and how many have the thing."""
        return Table(self.classes)

    def __repr__(self) -> str:
        return self.text

    def to_json(self) -> dict[str, Any]:
        """Returns what `audit.json` holds of it. Its findings are among the audit's."""
        places = [place._asdict() for place in self.places]
        texts = {"question": self.question, "text": self.text}
        return texts | {"classes": self.classes, "places": places}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Answer":
        places = [Place(**place) for place in stored["places"]]
        return cls(stored["question"], stored["text"], stored["classes"], places, [])


class Case(NamedTuple):
    """A finding together with its cue and its class's index, while the audit is being made."""

    of_class: int
    cue: Cue
    finding: Finding


@dataclasses.dataclass(frozen=True, repr=False)
class Audit(Displayed):
    """The result of `Run.audit`: a verdict and its findings. docs/audit.md describes the fields."""

    verdict: str
    next_step: str
    untested: list[str]
    findings: list[Finding]  # most suspect first
    classes: list[dict[str, Any]]  # each with its `name`, `verdict`, `recall` and `photos`
    confusion: dict[str, Any] | None  # None without labels
    errors: list[dict[str, Any]]  # groups of wrong photos
    doubtful_labels: list[dict[str, Any]]
    shared_photos: list[dict[str, Any]]
    made_from: dict[str, Any]
    outcome: str  # "suspect", "review", "clear" or "no verdict"
    # Format version 1 has none of these.
    details: list[str] = dataclasses.field(default_factory=list)  # what the verdict leaves out
    leaks: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    slices: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    photos: list[list[Any]] | None = None  # each one's name, digest and label
    # Format version 2 has none of these.
    answers: list[Answer] = dataclasses.field(default_factory=list)  # to the user's questions
    counter_examples: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    # The user's decisions that fit no finding, for the page to keep.
    other_decisions: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @property
    def suspects(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.suspect]

    @property
    def undecided(self) -> list[Finding]:
        """Lists the findings that wait for a person's decision, the likeliest shortcut first."""
        return [finding for finding in self.findings if finding.undecided]

    @property
    def text(self) -> str:
        """Gives the verdict, its details, the next step, and what was not tested."""
        untested = "Not tested: " + " ".join(self.untested)
        return "\n\n".join(
            filter(None, [self.verdict, " ".join(self.details), self.next_step, untested])
        )

    def table(self) -> Table:
        """Returns a table with a row for each finding."""
        columns = (
            "name",
            "where",
            "kind",
            "followed",
            "suspect",
            "harm",
            "share",
            "prevalence",
            "title",
            "undecided",
        )
        return Table(
            {"class": finding.class_name, **{key: getattr(finding, key) for key in columns}}
            for finding in self.findings
        )

    def __repr__(self) -> str:
        return f"<Audit of {len(self.classes)} classes: {self.verdict}>"

    def save(self, path: Path) -> None:
        """Writes the audit as JSON.

        Args:
            path: The file to write.
        """
        save_json(path, self.to_json())

    def to_json(self) -> dict[str, Any]:
        """Returns what `audit.json` holds."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields["findings"] = [finding.to_json() for finding in self.findings]
        fields["answers"] = [answer.to_json() for answer in self.answers]
        return {"format_version": FORMAT_VERSION, **fields}

    @classmethod
    def load(cls, path: Path) -> "Audit":
        """Reads an audit that `save` wrote.

        Args:
            path: The file to read, such as a work folder's `audit.json`.
        """
        stored = read_stored(path, FORMAT_VERSION)
        try:
            stored = upgrades.audit(stored)
            names = [field.name for field in dataclasses.fields(cls)]
            fields = {name: stored[name] for name in names if name in stored}
            fields["findings"] = [Finding.from_json(finding) for finding in stored["findings"]]
            answers = map(Answer.from_json, stored.get("answers", ()))
            fields["answers"] = [answer.among(fields["findings"]) for answer in answers]
            audit = cls(**fields)
            if audit.outcome == CLEAR and audit.undecided:  # as format version 2 has it
                return dataclasses.replace(audit, outcome=REVIEW)
            return audit
        except (KeyError, TypeError) as error:
            raise DamagedFileError(f"{path} is damaged ({error}). Audit again.") from error
