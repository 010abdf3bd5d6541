"""Draws an audit's conclusions, and puts them in plain sentences."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from ...cues.checks.region import UNNAMED
from ...cues.cue import MARK, SUBJECT, SURROUNDINGS, WHOLE_PHOTO
from ...cues.processes import PROCESSES
from ...cues.search import FEWEST_PHOTOS
from ...cues.trial import ROUND
from ...language.template import listed
from .audited import AuditedSet
from .errors import can_find_near_copies
from .findings import CLEAR, NO_VERDICT, REVIEW, SUSPECT, Finding, most_followed_first

_NAMED = 3  # in a list
_NAMED_IN_A_REVIEW = 6  # classes
_BY_LUCK = 0.05  # the chance that a model which ignores the photos passes for a skilled one
_TESTED_PHOTOS = 0.85  # the share of all photos that must lie in tested classes, for a verdict


def _counted(count: int, noun: str) -> str:
    """Writes a count with its noun, as in "1 thing" or "2 things"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _some(texts: Sequence[str]) -> str:
    """Lists the first few texts in a phrase, and says how many more there are."""
    more = [f"{len(texts) - _NAMED} more"] if len(texts) > _NAMED else []
    return listed([*texts[:_NAMED], *more])


def guessed_name(finding: Finding) -> str | None:
    """Gives the finding's name, unless that says only what was measured."""
    measured = UNNAMED, "part of the subject", "surroundings", "overlay", "border"
    is_in_the_title = finding.is_whole_photo or finding.is_named or finding.question
    return None if is_in_the_title or finding.name in measured else finding.name


def _witness_says(finding: Finding) -> str | None:
    """Says why the witness has not made a finding a suspect."""
    if finding.kind == SURROUNDINGS and finding.undecided:
        return "The encoder takes it for scenery. Whether that may count is for you to say."
    if finding.witness is None or finding.suspect:
        return None
    if finding.kind == SUBJECT:
        return "It is taken for a part of the subject."
    if finding.undecided:
        return "The encoder, which knows these classes, has not settled whether it should count."
    return None


def summary(finding: Finding) -> str:
    """Says whether the model relies on a finding, and what is known of whether it should."""
    if finding.followed is None:
        earlier = "An earlier release judged this, without needing a changed answer. Audit again."
        return earlier if finding.added or finding.covered else "It was not tried."
    reliance = "It changes the model's answers, more than a control edit does."
    if finding.unsettled:
        reliance = "It changed some of the model's answers, but too few to rule chance out."
    elif not finding.followed:
        reliance = "It was not shown to change the model's answers."
    return " ".join(filter(None, [reliance, finding.unfair, _witness_says(finding)]))


def _class_verdict(findings: Sequence[Finding], gap: str | None) -> str:
    """Sums up one class's findings in a few sentences.

    `gap` says why the class counts as untested, if it does.
    """
    tried = [finding for finding in findings if finding.followed is not None]
    if not tried:
        return f"Not audited: {gap or 'there was nothing to try'}."
    sentences = []
    if suspects := [finding.described for finding in tried if finding.suspect and finding.followed]:
        sentences.append(f"Relies on {listed(suspects)}.")
    unproved = [
        finding
        for finding in tried
        if not finding.followed and (finding.suspect or finding.unsettled)
    ]
    if doubts := [finding.described for finding in unproved if not finding.undecided]:
        sentences.append(f"May rely on {listed(doubts)}.")
    if undecided := [finding.described for finding in tried if finding.undecided]:
        sentences.append(f"Yours to judge: {listed(undecided)}.")
    if fair := sum(bool(finding.followed and finding.fair) for finding in tried):
        sentences.append(f"Relies on {_counted(fair, 'thing')} that you called fair.")
    if not sentences and any(finding.followed for finding in tried):
        sentences.append("Of what was tried, it relies only on what was taken for its subject.")
    if not sentences:
        sentences.append(f"Was not shown to rely on the {_counted(len(tried), 'thing')} tried.")
    if gap:
        sentences.append(f"Nothing is ruled out: {gap}.")
    return " ".join(sentences)


def _gap(audited: AuditedSet, index: int) -> str | None:
    """Says why a class counts as untested, if it does."""
    unreadable, readable = audited.unreadable[index], np.count_nonzero(audited.labels == index)
    is_thin = len(audited.shuffled(index)) < ROUND
    if unreadable > readable or (unreadable and is_thin):
        return f"{unreadable} of its {unreadable + readable} photos could not be read"
    if is_thin or len(audited.outsiders(index)) < 2 * ROUND:
        return "the model gets too few photos of it, or of the other classes, right"
    return None


def class_verdicts(
    audited: AuditedSet, findings: Sequence[Finding], confusion: dict[str, Any] | None
) -> list[dict[str, Any]]:
    """Returns a row for each class: its verdict, its recall, and whether it could be tested."""
    rows = []
    for index, name in enumerate(audited.class_names):
        counts = confusion["counts"][index] if confusion else []
        class_findings = [finding for finding in findings if finding.class_name == name]
        gap = _gap(audited, index)
        rows.append(
            {
                "name": name,
                "verdict": _class_verdict(class_findings, gap),
                "recall": counts[index] / sum(counts) if sum(counts) else None,
                "photos": len(audited.shuffled(index)),
                "unreadable": audited.unreadable[index],
                "tested": gap is None,
            }
        )
    return rows


class ModelVerdict(NamedTuple):
    """The conclusion about the whole model: an outcome, a sentence, and what to do next."""

    outcome: str
    verdict: str
    next_step: str


def _at_chance(confusion: dict[str, Any]) -> bool:
    """Says whether the model's accuracy could be luck.

    It is compared with answers that ignore the photos, but name each class as often.
    """
    counts = np.array(confusion["counts"])
    luck = counts.sum(axis=0) @ counts.sum(axis=1) / counts.sum() ** 2
    several = np.count_nonzero(counts.sum(axis=1)) > 1
    return bool(several and special.bdtrc(np.trace(counts) - 1, counts.sum(), luck) > _BY_LUCK)


def _without_a_verdict(
    audited: AuditedSet,
    findings: Sequence[Finding],
    classes: Sequence[dict[str, Any]],
    confusion: dict[str, Any] | None,
) -> ModelVerdict | None:
    """Finds a reason why no decision of the user's could clear the model."""
    if unread := [f'"{row["name"]}"' for row in classes if row["unreadable"] and not row["tested"]]:
        return ModelVerdict(
            NO_VERDICT,
            f"No verdict: too many photos of {_some(unread)} could not be read.",
            "The warnings say why. Save them as JPEG or PNG, and audit again.",
        )
    if confusion is not None and _at_chance(confusion):
        return ModelVerdict(
            NO_VERDICT,
            "No verdict: on these photos the model is not shown to do better than chance.",
            "Check the order of its classes (`--class_names`), its checkpoint and its "
            "preprocessing. If the test photos are few, give more.",
        )
    unproved = (finding for finding in findings if finding.unsettled and not finding.undecided)
    if first := next(unproved, None):
        return ModelVerdict(
            NO_VERDICT,
            f'No verdict: "{first.class_name}" may rely on {first.described}.',
            "It changed too few answers to be sure. Look at its pictures, and give more test "
            "photos of the other classes.",
        )
    tested = sum(classes[index]["tested"] for index in audited.assumed)
    if tested < _TESTED_PHOTOS * (len(audited.keys) + audited.unreadable.total()):
        thin = [f'"{row["name"]}"' for row in classes if not row["tested"]]
        if not thin:
            return ModelVerdict(
                NO_VERDICT,
                f"No verdict: {audited.unreadable.total()} of the photos could not be read.",
                "The warnings say why. Save them as JPEG or PNG, and audit again.",
            )
        return ModelVerdict(
            NO_VERDICT,
            f"No verdict: there are too few photos to test {_some(thin)}.",
            f"Give at least {2 * ROUND} photos of each class that the model gets right.",
        )
    return None


def _relies(finding: Finding) -> str:
    """Chooses the verb for a finding: "relies" if that was proved, and else "may rely"."""
    return "relies" if finding.followed else "may rely"


def _photos_to_collect(findings: Sequence[Finding]) -> str:
    """Advises a repair from real photos, since pasted scenery teaches a model little."""
    by_class: dict[str, str] = {}
    for finding in most_followed_first(findings):
        is_scenery = finding.kind == SURROUNDINGS and not finding.fair
        if is_scenery and finding.is_named and (finding.suspect or finding.undecided):
            by_class.setdefault(finding.class_name, finding.title)
    lacking = [f'"{name}" with no {title}' for name, title in by_class.items()]
    wanted = (
        listed(lacking[:_NAMED_IN_A_REVIEW])
        if lacking
        else "each class away from its usual surroundings"
    )
    return (
        f"collect about five photos a class from other places, such as {wanted}. "
        "Then run `coe repair --examples=folder/`."
    )


def _told_in_a_review(undecided: Sequence[Finding]) -> list[Finding]:
    """Picks the first undecided finding, and of each other class the most followed named one."""
    told = {undecided[0].class_name: undecided[0]}
    for finding in most_followed_first(undecided):
        if finding.is_named and len(told) < _NAMED_IN_A_REVIEW:
            told.setdefault(finding.class_name, finding)
    return list(told.values())


def _review(undecided: Sequence[Finding]) -> ModelVerdict:
    """Words the verdict that asks for a review."""
    told = _told_in_a_review(undecided)
    claims = [f'"{one.class_name}" {_relies(one)} on {one.described}' for one in told]
    more = len(undecided) - len(told)
    waiting = f"{_counted(more, 'more thing')} {'is' if more == 1 else 'are'} yours to judge too."
    next_step = (
        "Mark each as fair or not on the audit's page, save the marks, and audit again with "
        "`--decisions=decisions.json`."
    )
    if any(finding.kind == SURROUNDINGS for finding in undecided):
        next_step += f" If scenery should not count, {_photos_to_collect(undecided)}"
    return ModelVerdict(
        REVIEW,
        f"Review before shipping: {listed(claims)}, which nobody has judged. "
        f"{waiting if more else ''}".rstrip(),
        next_step,
    )


def model_verdict(
    audited: AuditedSet,
    findings: Sequence[Finding],
    classes: Sequence[dict[str, Any]],
    confusion: dict[str, Any] | None,
) -> ModelVerdict:
    """Draws the verdict on the whole model from its ranked findings.

    The outcome is the first that applies of: suspect, no verdict, review and clear.
    """
    if first := next((finding for finding in findings if finding.suspect), None):
        may_be_fair = first.fair is None and first.kind == SURROUNDINGS
        opening = "Check before shipping" if may_be_fair else "Do not ship it yet"
        remedy = (
            "take it out of the training photos and retrain, or run "
            "`coe repair --finding=0 --output=fixed.safetensors`."
        )
        if first.kind == SURROUNDINGS:
            remedy = _photos_to_collect(findings)
        return ModelVerdict(
            SUSPECT,
            f'{opening}: "{first.class_name}" {_relies(first)} on {first.described}.',
            f"Look at its pictures. If it should not count, {remedy}",
        )
    if withheld := _without_a_verdict(audited, findings, classes, confusion):
        return withheld
    if undecided := [finding for finding in findings if finding.undecided]:
        return _review(undecided)
    tried = sum(finding.followed is not None for finding in findings)
    fair = sum(finding.fair is True for finding in findings)
    return ModelVerdict(
        CLEAR,
        f"No shortcut was found among the {_counted(tried, 'thing')} tried"
        + (f", of which you called {fair} fair." if fair else "."),
        "Look through each class's findings and the errors, then test on photos from real use.",
    )


def trial_figures(finding: Finding) -> list[str]:
    """Says how many answers the finding's insertion and removal changed."""
    sentences = []
    if added := finding.added:
        sentences.append(
            f"Put into {added.photos} photos of other classes, it turned {added.flipped} into "
            f'"{finding.class_name}"; a control edit turned {added.control_flipped}.'
        )
    if covered := finding.covered:
        sentences.append(
            f"Taken out of {covered.photos} of the class's photos, it changed the answer for "
            f"{covered.lost}; a control edit did for {covered.control_lost}."
        )
    return sentences


def details(
    findings: Sequence[Finding],
    leaks: Sequence[dict[str, Any]],
    confusion: dict[str, Any] | None,
    shared: int,
) -> list[str]:
    """Lists the sentences that follow the verdict: figures, other findings, leaks and accuracy.

    `shared` counts the test photos that copy photos of another split.
    """

    def named(some: Sequence[Finding]) -> str:
        """Lists some findings in a phrase, each with its class."""
        return _some(list(dict.fromkeys(f'{f.described} for "{f.class_name}"' for f in some)))

    sentences, suspects = [], [finding for finding in findings if finding.suspect]
    undecided = [finding for finding in findings if finding.undecided]
    told = _told_in_a_review(undecided) if undecided and not suspects else []
    if first := next(iter(suspects or told), None):
        sentences += trial_figures(first)
    if suspects[1:]:
        sentences.append(f"Also suspect: {named(suspects[1:])}.")
    if waiting := [finding for finding in undecided if not any(finding is one for one in told)]:
        sentences.append(f"{'Yours' if suspects else 'Also yours'} to judge: {named(waiting)}.")
    spurious = [
        finding for finding in findings if finding.kind in (MARK, WHOLE_PHOTO) and finding.unfair
    ]
    if idle := [finding for finding in spurious if not (finding.followed or finding.unsettled)]:
        sentences.append(f"In the photos, but not shown to change an answer: {named(idle)}.")
    if leaks:
        names = list(dict.fromkeys(f'"{leak["class"]}"' for leak in leaks))
        views = list(dict.fromkeys(leak["through"] for leak in leaks))
        sentences.append(
            f"Without any model, the photos give {_some(names)} away by {_some(views)}."
        )
    if confusion is not None:
        counts = np.array(confusion["counts"])
        split = "test photos" if confusion["split"] == "test" else "photos"
        sentences.append(f"The model is right on {np.trace(counts)} of {counts.sum()} {split}.")
    if shared:
        sentences.append(
            f"Test photos that copy photos of another split flatter that figure: {shared}."
        )
    return sentences


def untested(
    audited: AuditedSet,
    findings: Sequence[Finding],
    classes: Sequence[dict[str, Any]],
    confusion: dict[str, Any] | None,
) -> list[str]:
    """Lists, in sentences, what this audit could not test."""
    gaps = [
        f"Cues that are not in these photos, or are in few of a class's (under {FEWEST_PHOTOS}, or "
        "a small share).",
        f"Traces of any processing but {listed(list(PROCESSES))}. Others show as fine detail.",
    ]
    if any(finding.kind == SUBJECT for finding in findings):
        gaps.append("A cue that lies on a class's subject, and is no more peculiar than that.")
    if not any(finding.edit.get("aspect") == "surroundings" for finding in findings):
        has_scenery = any(finding.edit.get("aspect") == "phrase" for finding in findings)
        background = "Scenery that no word fits" if has_scenery else "The background as a whole"
        gaps.append(f"{background}. To test it, mark the subjects with --subject.")
    if confusion is None:
        gaps.append("Accuracy, errors and labels: the photos are in no folders that name classes.")
    elif confusion["split"] != "test":
        gaps.append("Unseen photos: there is no test folder, so these may be training photos.")
    if audited.is_test.any() and not can_find_near_copies(audited):
        gaps.append("Near-copies between the splits: among so many photos, only exact ones count.")
    if audited.models.cells.shape is None:
        gaps.append("Regions: the model has no spatial layer.")
    if thin := [row["name"] for row in classes if not row["tested"]]:
        gaps.append(f"Classes with too few usable photos: {_some(thin)}.")
    if left := len(audited.models.classifier.aliases) - len(classes):
        gaps.append(f"The model's {left} other classes; predictions here are among the audited.")
    return gaps
