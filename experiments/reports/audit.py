"""Draws the page of an audit, and its parts of the overview and the class pages."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

from ..pipelines.audit import decisions
from ..pipelines.audit.examples import TrialExample
from ..pipelines.audit.findings import Answer, Audit, Finding, Place
from ..pipelines.audit.verdict import guessed_name, summary, trial_figures
from ..pipelines.display import page_of
from ..workdir.hashing import digest
from ..workdir.paths import without_folders
from .canvas import Canvas
from .pages import ClassPart, slug
from .pictures import Shot, trial_shots
from .stored import Stored

PAGE = "audit.html"
_MAX_MATRIX = 30  # classes
# These limits keep the page small enough to mail as one file. Photos beyond them are only named,
# or are shown on the class pages.
_MAX_CLASSES, _MAX_SUSPECTS, _MAX_PHOTOS = 30, 30, 300
_ON_OVERVIEW = 2  # findings
_IN_HEADLINE = 4  # wrong photos


class _FindingCard(NamedTuple):
    """What a page shows of one finding: its texts, example pictures and trials."""

    number: int
    finding: Finding
    summary: str
    figures: list[str]
    guess: str | None
    shots: list[Shot]
    trials: list[list[tuple]]
    decision: dict[str, Any] | None
    mark_id: str  # under which the browser keeps its mark


class _Confusion(NamedTuple):
    """The photos of one label that the model takes for one other class: a count and examples."""

    label: str
    predicted: str
    wrong: int
    photos: int  # of the label
    address: str
    shots: list[Shot]


class _Headline(NamedTuple):
    """What the first screen shows beside the verdict."""

    card: _FindingCard | None  # of the finding that the verdict is about
    accuracy: str | None
    confusion: _Confusion | None  # that takes the largest share of a class's photos


def _clearest_first(example: TrialExample) -> tuple[bool, bool]:
    """Returns a key that sorts the clearest examples of a trial first.

    Those are the ones where the edit gave an answer that neither the original nor the control has,
    and among them, those whose answer the control left unchanged.
    """
    before, after, control = example.answers
    return after in (before, control), control != before


def _address(label: str, predicted: str) -> str:
    """Returns the page anchor of the errors with this label and this prediction."""
    return f"errors-{slug(label, predicted)}"


class _PicturedAudit:
    """Prepares an audit's findings and errors for the templates, with their pictures.

    `source` gives the path or data URL of a cached view's picture, or `None` if it is gone.
    """

    def __init__(self, audit: Audit, source: Callable[[str], str | None]):
        self._audit, self._source = audit, source
        self.by_class = defaultdict(list)
        for number, finding in enumerate(audit.findings):
            self.by_class[finding.class_name].append(number)

    def _trial(self, example: TrialExample) -> list[tuple]:
        """Returns the captioned before, after and control pictures of one example of a trial."""
        sources = [self._source(picture) for picture in example.pictures]
        said = example.given, example.answers, example.probabilities, example.cropped
        return trial_shots(without_folders(example.image), sources, *said)

    def shot(self, place: Place, title: str) -> Shot:
        """Returns the picture of a place, with its outline."""
        name = without_folders(place.image)
        alt = f"{title}, in {name}"
        return Shot(self._source(place.view), alt, name, None, place.view_box, place.outline)

    def answer(self, answer: Answer) -> tuple[Answer, list[Shot]]:
        """Pairs an answer with the pictures of where its thing was found."""
        return answer, [self.shot(place, answer.question) for place in answer.places]

    def card(self, number: int, count: int, trials: int = 0) -> _FindingCard:
        """Makes a finding's card, with up to `count` example photos and `trials` trial examples."""
        finding = self._audit.findings[number]
        shots = [self.shot(place, finding.title) for place in finding.places[:count]]
        examples = sorted(finding.examples, key=_clearest_first)[:trials]
        decision = decisions.about(finding)
        return _FindingCard(
            number,
            finding,
            summary(finding),
            trial_figures(finding),
            guessed_name(finding),
            shots,
            [self._trial(example) for example in examples],
            decision,
            digest(self._audit.made_from.get("fingerprint"), decision, finding.fair),
        )

    def _worst_confusion(self, counts: np.ndarray, split: str) -> _Confusion | None:
        """Finds the wrong prediction that takes the largest share of a class's photos, if any."""
        shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
        np.fill_diagonal(shares, 0)
        if not shares.any():
            return None
        row, column = np.unravel_index(shares.argmax(), shares.shape)
        label, predicted = (self._audit.classes[index]["name"] for index in (row, column))
        photos = [
            photo
            for group in self._audit.errors
            for photo in group["photos"]
            if (photo["label"], group["predicted"], photo["split"]) == (label, predicted, split)
        ]
        shots = [self.photo(photo) for photo in photos[:_IN_HEADLINE]]
        figures = int(counts[row, column]), int(counts[row].sum())
        return _Confusion(label, predicted, *figures, _address(label, predicted), shots)

    def headline(self) -> _Headline:
        """Gathers the first suspect or open finding, the accuracy and the worst confusion."""
        findings, confusion = self._audit.findings, self._audit.confusion
        waiting = [
            n
            for n, finding in enumerate(findings)
            if finding.suspect or finding.undecided or finding.unsettled
        ]
        card = self.card(waiting[0], 1, 1) if waiting else None
        if confusion is None:
            return _Headline(card, None, None)
        counts, split = np.array(confusion["counts"]), confusion["split"]
        photos = "test photos" if split == "test" else "photos, which it may have been trained on"
        accuracy = f"The model is right on {np.trace(counts)} of {counts.sum()} {photos}."
        return _Headline(card, accuracy, self._worst_confusion(counts, split))

    def photo(self, entry: dict[str, Any], shown: bool = True) -> Shot:
        """Returns the `Shot` of one of the audit's photos, with only its name if not `shown`."""
        name = without_folders(entry["image"])
        return Shot(self._source(entry["view"]) if shown else None, name, name)

    def mistakes(self, room: float) -> list[dict[str, Any]]:
        """Groups the errors by label and prediction, and within that by cause.

        At most `room` of the photos get a picture. The others are only named.
        """
        pairs: dict[tuple[str, str], dict[int | None, list]] = defaultdict(
            lambda: defaultdict(list)
        )
        for group in self._audit.errors:
            for photo in group["photos"]:
                pairs[photo["label"], group["predicted"]][group["finding"]].append(photo)
        rows, each = [], min(max(room / max(len(pairs), 1), 12), _MAX_PHOTOS)
        for (label, predicted), causes in pairs.items():
            groups, shown = [], 0
            for number, photos in causes.items():
                count = int(min(len(photos), each - shown, room - shown))
                shots = [(self.photo(p, i < count), p["split"]) for i, p in enumerate(photos)]
                cause = None if number is None else self._audit.findings[number].title
                groups.append((number, cause, shots))
                shown += count
            room -= shown
            row = {"label": label, "predicted": predicted, "groups": groups}
            rows.append(row | {"address": _address(label, predicted)})
        return sorted(rows, key=lambda row: row["label"])  # so that a class's errors are together


def _page_values(canvas: Canvas, audit: Audit) -> dict[str, Any]:
    """Gives the audit's own page all that it shows, with the pictures embedded."""
    made_in = audit.made_from.get("workdir")
    source = functools.cache(lambda view: canvas.embedded_view(view, made_in, 224))
    pictured = _PicturedAudit(audit, source)
    suspects = range(len(audit.suspects))
    judged = [
        number
        for number, finding in enumerate(audit.findings)
        if not finding.suspect
        and (finding.undecided or finding.unsettled or finding.fair is not None)
    ]

    def cards(numbers: Sequence[int], trials: int) -> list[_FindingCard]:
        shown = numbers[:_MAX_SUSPECTS]
        return [pictured.card(n, *((6, trials) if n in shown else (0, 0))) for n in numbers]

    def looking_alike(photos: Sequence[dict[str, Any]]) -> list[tuple[Shot, str]]:
        return [
            (
                pictured.photo(photo, position < _MAX_PHOTOS),
                f"{without_folders(photo['image'])} looks like {photo['looks_like']}",
            )
            for position, photo in enumerate(photos)
        ]

    errors, above, classes = pictured.mistakes(_MAX_PHOTOS), {*suspects, *judged}, []
    for position, row in enumerate(audit.classes):
        name, count = row["name"], 3 if position < _MAX_CLASSES else 0
        numbers = pictured.by_class[name]
        classes.append(
            {
                "row": row,
                "address": f"class-{slug(name)}",
                "errors": next((pair["address"] for pair in errors if pair["label"] == name), None),
                "above": [number for number in numbers if number in above],
                "cards": [
                    pictured.card(number, count) for number in numbers if number not in above
                ],
            }
        )
    copies = [pair[split] for pair in audit.shared_photos for split in ("test", "training")]
    return {
        "audit": audit,
        "headline": pictured.headline(),
        "is_markable": any(map(decisions.about, audit.findings)),
        "suspects": cards(suspects, 4),
        "judged": cards(judged, 2),
        "decisions_version": decisions.FORMAT_VERSION,
        "address": _address,
        "classes": classes,
        "show_matrix": len(audit.classes) <= _MAX_MATRIX,
        "errors": errors,
        "answers": [*map(pictured.answer, audit.answers)],
        "doubtful": looking_alike(audit.doubtful_labels),
        "counter_examples": looking_alike(audit.counter_examples),
        "shared": [
            (pictured.photo(p, i < _MAX_PHOTOS), without_folders(p["image"]))
            for i, p in enumerate(copies)
        ],
    }


def draw(canvas: Canvas, stored: Stored[Audit]) -> None:
    """Draws `audit.html`, one file that holds its pictures."""
    canvas.page(PAGE, "audit.html", stored, **_page_values(canvas, stored.value))


@page_of.register
def _in_notebook(audit: Audit) -> str:
    """Renders an audit's page as HTML, for display in a notebook."""
    canvas = Canvas(Path(audit.made_from.get("workdir", "")))
    stored = Stored("", audit, audit.made_from, None, "")
    return canvas.markup("audit.html", "", stored, **_page_values(canvas, audit))


@page_of.register
def _answer_in_notebook(answer: Answer) -> str:
    """Renders an answer, with its pictures and its trials, for display in a notebook."""
    canvas = Canvas(Path(answer.workdir))
    alone = Audit("", "", [], answer.findings, [], None, [], [], [], {}, "")
    pictured = _PicturedAudit(alone, lambda view: canvas.embedded_view(view, answer.workdir, 224))
    cards = [pictured.card(number, 6, 2) for number in range(len(answer.findings))]
    return canvas.markup("answer.html", "", asked=pictured.answer(answer), cards=cards)


def _in_the_site(canvas: Canvas, audit: Audit) -> _PicturedAudit:
    """Returns a `_PicturedAudit` whose pictures are files of the site, and not embedded."""
    return _PicturedAudit(audit, lambda view: canvas.view(view, audit.made_from.get("workdir")))


def class_parts(canvas: Canvas, audit: Audit) -> dict[str, ClassPart]:
    """Renders each class's findings and errors."""
    pictured, missed, taken = _in_the_site(canvas, audit), defaultdict(list), defaultdict(list)
    for pair in pictured.mistakes(math.inf):
        missed[pair["label"]].append(pair)
        taken[pair["predicted"]].append(pair)
    parts, split = {}, audit.confusion and audit.confusion["split"]
    for row in audit.classes:
        name = row["name"]
        cards = [pictured.card(number, 6, 4) for number in pictured.by_class[name]]
        values = {"class": row, "cards": cards, "missed": missed[name], "taken": taken[name]}
        body = canvas.markup("audit_class.html", "../", split=split, **values)
        parts[name] = ClassPart(body, has_suspect=any(card.finding.suspect for card in cards))
    return parts


def overview(canvas: Canvas, audit: Audit) -> Markup:
    """Renders the verdict and the first findings, for `index.html`."""
    pictured = _in_the_site(canvas, audit)
    waiting = [
        n for n, finding in enumerate(audit.findings) if finding.suspect or finding.undecided
    ]
    left_out = [audit.findings[number] for number in waiting[_ON_OVERVIEW:]]
    return canvas.markup(
        "audit_overview.html",
        "",
        audit=audit,
        headline=pictured.headline(),
        cards=[pictured.card(number, 6, 2) for number in waiting[:_ON_OVERVIEW]],
        more_suspects=sum(finding.suspect for finding in left_out),
        more_undecided=sum(finding.undecided for finding in left_out),
    )
