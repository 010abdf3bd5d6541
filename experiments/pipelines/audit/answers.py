"""Puts the answer to a user's question in plain sentences."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from scipy import special

from ...cues.cue import SUBJECT
from ...cues.search import FEWEST_PHOTOS
from ...language.template import listed
from .audited import AuditedSet
from .describing import FindingWriter
from .findings import Answer, Finding
from .questions import Inquiry, OpenQuestion
from .verdict import trial_figures

_PLACES, _CLASSES_NAMED = 12, 6
_UNKNOWN_PHOTOS = (
    "The encoder does not know these photos, so it may have missed or mistaken the thing. Go by "
    "the pictures, or ask with examples."
)


def _upper_bound(count: int, total: int) -> float:
    """Gives the upper end of Clopper and Pearson's 95% interval for a share."""
    return 1.0 if count == total else float(special.betaincinv(count + 1, total - count, 0.975))


def _by_class(audited: AuditedSet, inquiry: Inquiry) -> list[dict[str, Any]]:
    """Counts each class's searched photos, and those of them in which the thing was found."""
    if inquiry.found is None:
        return []
    searched = Counter(audited.class_of[key] for key in audited.surveyed)
    found = Counter(audited.class_of[key] for key in inquiry.found)
    return [
        {"class": name, "photos": searched[index], "found": found[index]}
        for index, name in enumerate(audited.class_names)
    ]


def _how_common(rows: Sequence[dict[str, Any]], is_tried: bool) -> str:
    """Says where the thing was found. If it is too rare to try, that bounds its effect."""
    found, photos = (sum(row[column] for row in rows) for column in ("found", "photos"))
    having = [row for row in rows if row["found"]]
    having.sort(key=lambda row: -row["found"] / row["photos"])
    counts = [f'{row["found"]} of {row["photos"]} of "{row["class"]}"' for row in having]
    if len(counts) > _CLASSES_NAMED:
        counts[_CLASSES_NAMED:] = [f"fewer of {len(counts) - _CLASSES_NAMED} more classes"]
    text = f"It was found in {found or 'none'} of the {photos} photos searched"
    text += f": {listed(counts)}." if found else "."
    if is_tried:
        return text
    return (
        f"{text} A trial needs {FEWEST_PHOTOS} of one class. On photos like these, what the search "
        f"can see of it bears on at most {_upper_bound(found, photos):.1%} of the answers."
    )


def _may_matter(finding: Finding) -> bool:
    """Says whether a cue changed too many answers to pass over, even if it is the subject."""
    return finding.unsettled or bool(finding.added and finding.added.may_matter)


def _of_finding(finding: Finding) -> str:
    """Says what one class's trial showed, and for a cue that did not matter, what it ruled out."""
    name, added = f'"{finding.class_name}"', finding.added
    if added is None:
        return f"For {name}, there were no photos of other classes to put it into."
    figures = " ".join(trial_figures(finding))
    if finding.kind == SUBJECT and (finding.followed or _may_matter(finding)):
        return f"For {name}, it lies on the subject that you outlined. {figures}"
    if finding.followed or _may_matter(finding):
        return f"{name} {'relies' if finding.followed else 'may rely'} on it. {figures}"
    most = _upper_bound(added.flipped, added.photos)
    ruled_out = f"It turns at most {most:.0%} of such photos."
    return f"{name} was not shown to rely on it. {figures} {ruled_out}"


def _opening(title: str, findings: Sequence[Finding], inquiry: Inquiry) -> str:
    """Answers the question in one sentence."""
    if relying := [f'"{finding.class_name}"' for finding in findings if finding.followed]:
        return f"The model relies on {title} for {listed(relying)}."
    if doubts := [f'"{finding.class_name}"' for finding in findings if _may_matter(finding)]:
        return f"The model may rely on {title} for {listed(doubts)}."
    if any(finding.added for finding in findings):
        return f"No class was shown to rely on {title}."
    if inquiry.found is None or findings:
        return f"There is no answer about {title}."
    if inquiry.found:
        return f"Too few of your photos were found to show {title} for a trial."
    return f"None of your photos was found to show {title}."


def answer(
    opened: OpenQuestion,
    inquiry: Inquiry,
    findings: Sequence[Finding],
    audited: AuditedSet,
    writer: FindingWriter,
    is_known: bool,
) -> Answer:
    """Writes the answer to a question from where its thing was found, and from its trials.

    Args:
        findings: Those of the question, the most followed first.
        is_known: Whether the encoder knows the photos.
    """
    question, rows = opened.question, _by_class(audited, inquiry)
    lines = [_opening(question.title, findings, inquiry)]
    if question.phrase and not is_known:
        lines.append(_UNKNOWN_PHOTOS)
    if rows:
        lines.append(_how_common(rows, is_tried=bool(findings)))
    elif question.examples:
        lines.append("The examples have nothing in common that other photos lack. Give masks.")
    if question.phrase and is_known and not findings:
        lines.append("Words miss small and faint things. If it is there, ask with examples.")
    if probe := inquiry.probe:
        control = f"; a control edit changed {probe.control_changed}" if question.examples else ""
        lines.append(
            f"Put into {probe.photos} photos of all classes, it changed {probe.changed} of the "
            f"answers{control}. It was then tried for the classes that it lifted most."
        )
    lines += map(_of_finding, findings)

    # The photos come in their own order, and not the best first, so that mistakes show too.
    found = inquiry.found or {}
    shown = [*inquiry.in_examples.items()][: _PLACES // 2 if found else _PLACES]
    shown += [(key, found[key]) for key in sorted(found)[: _PLACES - len(shown)]]
    places = [writer.place(key, mask) for key, mask in shown]
    return Answer(question.title, "\n".join(lines), rows, places, list(findings))
