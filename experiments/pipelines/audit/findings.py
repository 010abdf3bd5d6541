"""What an audit returns, and `audit.json`."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from ...language.boxes import Box
from ...workdir.formats import DamagedFileError, read_stored, save_json
from ..display import Displayed, Table
from .trials import Adding, Covering

FORMAT_VERSION = 1


class Place(NamedTuple):
    """One example of a finding."""

    image: str  # the photo's path under the audited folder
    box: Box  # as shares of the whole photo
    view: str  # the photo as the model saw it, within the work folder
    view_box: Box  # as shares of that


@dataclasses.dataclass(frozen=True)
class Finding:
    """Something that a class rests on."""

    class_name: str
    name: str
    kind: str  # "subject"; or, if it is not the subject, "mark", "surroundings" or "whole photo"
    suspect: bool
    harm: float  # the evidence on pixels, as a multiple of what makes a suspect
    share: float | None  # of the class's evidence; None for a cue without a place
    prevalence: float  # the share of the class's photos that show it
    where: str | None
    covered: Covering | None
    added: Adding | None
    concepts: list[str]  # of the work folder's fit, that respond to it
    channels: list[int]  # of the last layer's inputs, that respond to it
    places: list[Place] = dataclasses.field(repr=False)
    edit: dict[str, Any] = dataclasses.field(repr=False)  # how to put it into a photo

    @property
    def label(self) -> str:
        return " ".join(filter(None, [f'"{self.name}"', self.where]))

    def to_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {
            "class": fields.pop("class_name"),
            **fields,
            "covered": self.covered and self.covered._asdict(),
            "added": self.added and self.added._asdict(),
            "places": [place._asdict() for place in self.places],
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Finding":
        fields = dict(stored)
        fields["class_name"] = fields.pop("class")
        fields["covered"] = stored["covered"] and Covering(**stored["covered"])
        fields["added"] = stored["added"] and Adding(**stored["added"])
        fields["places"] = [Place(**place) for place in stored["places"]]
        return cls(**fields)


@dataclasses.dataclass(frozen=True, repr=False)
class Audit(Displayed):
    """What `Run.audit` returns. docs/audit.md describes the fields."""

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

    @property
    def suspects(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.suspect]

    @property
    def text(self) -> str:
        """The verdict, the next step, and what was not tested."""
        return "\n\n".join([self.verdict, self.next_step, "Not tested: " + " ".join(self.untested)])

    def table(self) -> Table:
        """A row per finding."""
        plain = ("name", "where", "kind", "suspect", "harm", "share", "prevalence")
        return Table(
            {"class": finding.class_name, **{key: getattr(finding, key) for key in plain}}
            for finding in self.findings
        )

    def __repr__(self) -> str:
        return f"<Audit of {len(self.classes)} classes: {self.verdict}>"

    def save(self, path: Path) -> None:
        """Writes it as JSON.

        Args:
            path: Where to.
        """
        save_json(path, self.to_json())

    def to_json(self) -> dict[str, Any]:
        """What `audit.json` holds."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields["findings"] = [finding.to_json() for finding in self.findings]
        return {"format_version": FORMAT_VERSION, **fields}

    @classmethod
    def load(cls, path: Path) -> "Audit":
        """Reads what `save` wrote.

        Args:
            path: Such as a work folder's `audit.json`.
        """
        stored = read_stored(path, FORMAT_VERSION)
        try:
            fields = {field.name: stored[field.name] for field in dataclasses.fields(cls)}
            fields["findings"] = [Finding.from_json(finding) for finding in stored["findings"]]
            return cls(**fields)
        except (KeyError, TypeError) as error:
            raise DamagedFileError(f"{path} is damaged ({error}). Audit again.") from error
