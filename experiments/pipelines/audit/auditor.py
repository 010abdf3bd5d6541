"""Turns candidates into findings, by trying each and showing its flips to the witness."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from ...cues.cue import MARK, SUBJECT, SURROUNDINGS, Candidate
from ...cues.trial import ROUND, Tried
from .audited import AuditedSet
from .describing import FindingWriter
from .findings import Case, Finding
from .searching import one_among
from .witness import Witness

# The most photos of a trial.
_RECIPIENTS, _MORE_RECIPIENTS, _REMOVALS = 6 * ROUND, 12 * ROUND, 2 * ROUND
_FEWEST_FOR_SCENERY = 2 * ROUND  # its effect varies much from photo to photo
_FEWEST_FOR_AN_ANSWER = 4 * ROUND  # without a flip, these rule out that an eighth of photos flip


def _rank(case: Case) -> tuple:
    """Gives a sort key that orders findings by how likely each is to be a shortcut.

    Suspects go by the answers that they change, and surroundings last, since those may be fair.
    What nobody has judged goes by how peculiar it is to its class, as an artificial cue is.
    """
    finding, added = case.finding, case.finding.added
    flips = added.net_flips / added.photos if added else 0
    if finding.suspect:
        return 0, finding.kind == SURROUNDINGS, -flips * finding.prevalence
    if finding.unsettled and not finding.undecided:
        return 1, False, -flips * finding.prevalence
    if finding.undecided:
        return 2, False, -(finding.peculiarity or 0)
    return 3 if finding.followed else 4, finding.kind == SUBJECT, -finding.harm


def ranked(cases: Sequence[Case]) -> list[Case]:
    """Puts the likeliest shortcut first."""
    return sorted(cases, key=_rank)


def _may_hide_a_cue(finding: Finding) -> bool:
    """Says whether a finding's parts are worth trials of their own.

    They are if it holds the subject, or if it is unproved and so large that its control flips most
    photos.
    """
    if finding.kind == SUBJECT:
        return True
    if finding.followed or finding.unsettled or finding.added is None:
        return False
    return finding.added.is_saturated


def _without_pieces(cases: list[Case]) -> list[Case]:
    """Drops each unproved mark that lies within a suspect or undecided finding."""
    shown = [case.cue for case in cases if case.finding.suspect or case.finding.undecided]
    return [
        case
        for case in cases
        if case.finding.followed
        or case.finding.kind != MARK
        or not any(whole.includes(case.cue) for whole in shown)
    ]


def _told_apart(cases: list[Case]) -> Iterator[Case]:
    """Numbers the titles that two findings of a class would share."""
    seen = Counter[str]()
    for case in cases:
        title = case.finding.title
        seen[title] += 1
        if seen[title] > 1:
            title = f"{title} ({seen[title]})"
        yield case._replace(finding=dataclasses.replace(case.finding, title=title))


class Auditor:
    """Tries the candidates of every class, and makes findings of them.

    `witness` is `None` where the encoder does not know the classes.
    """

    def __init__(self, audited: AuditedSet, describer: FindingWriter, witness: Witness | None):
        self._audited, self._describer, self._witness = audited, describer, witness

    def _recipients(self, index: int, candidate: Candidate) -> list[str]:
        """Lists photos of other classes; if there are enough, none that the cue was found on."""
        outsiders = self._audited.outsiders(index)
        fresh = [key for key in outsiders if key not in candidate.found_on]
        most = _MORE_RECIPIENTS if candidate.evidence or candidate.stands_out else _RECIPIENTS
        return (fresh if len(fresh) >= 2 * ROUND else outsiders)[:most]

    def _with_cue(self, index: int, candidate: Candidate) -> list[str]:
        """Lists photos of the class that have the cue, and that it was not found on.

        Removing a class's subject changes answers too, so only a cue with evidence is tried so,
        or one that the user has asked about.
        """
        audited = self._audited
        if not (candidate.evidence or candidate.question):
            return []
        fresh = audited.shuffled(index)[len(audited.samples[index]) :][: 2 * _REMOVALS]
        with_cue = (key for key in fresh if candidate.cue.is_in(audited.photos, key))
        return list(itertools.islice(with_cue, _REMOVALS))

    def _tried(self, index: int, candidate: Candidate, among: int) -> Tried:
        """Runs a candidate's trial, with the audit's chance of a false alarm divided by `among`."""
        recipients = self._recipients(index, candidate)
        trial = self._audited.trial(index, candidate.cue, recipients)
        fewest = _FEWEST_FOR_SCENERY if candidate.kind == SURROUNDINGS else 0
        fewest = _FEWEST_FOR_AN_ANSWER if candidate.question else fewest
        return trial.run(candidate.cue, recipients, self._with_cue(index, candidate), among, fewest)

    def _finding(self, index: int, candidate: Candidate, among: int) -> Finding:
        """Tries a candidate and makes its finding. The witness judges one that changes answers.

        A cue that may be natural loses its evidence unless the witness has read its photos.
        """
        tried = self._tried(index, candidate, among)
        finding = self._describer.finding(index, candidate, tried)
        if not (finding.followed or finding.unsettled):
            return finding
        if self._witness:
            finding = self._witness.judge(finding, candidate, tried.inserted, index)
        if candidate.may_be_natural and finding.witness is None:
            return dataclasses.replace(finding, unfair=None, suspect=False)
        return finding

    def _cases_of(
        self, index: int, candidate: Candidate, followed: list[Candidate], tried: list[Candidate]
    ) -> list[Case]:
        """Tries a candidate beyond the `followed` ones and, if it may hide a cue, its parts too.

        Args:
            followed: The class's earlier candidates that the model was shown to rely on.
            tried: All that the audit may try, which share its chance of a false alarm.
        """
        if (cue := candidate.cue.beyond(followed)) is None:
            return []
        finding = self._finding(index, candidate._replace(cue=cue), one_among(candidate, tried))
        cases = [Case(index, cue, finding)]
        for part in candidate.parts if _may_hide_a_cue(finding) else ():
            of_part = self._cases_of(index, part, followed, tried)
            cases += [case for case in of_part if case.finding.suspect or case.finding.undecided]
        return cases

    def asked(self, candidates: Sequence[tuple[int, Candidate]], among: int) -> list[Case]:
        """Tries a question's candidates, which have a chance of a false alarm of their own."""
        cases = []
        with self._audited.photos.working("Asking", len(candidates)) as bar:
            for index, candidate in candidates:
                cases.append(Case(index, candidate.cue, self._finding(index, candidate, among)))
                bar.update()
        return cases

    def cases(self, by_class: list[list[Candidate]]) -> list[Case]:
        """Tries each class's candidates in turn, each beyond those that the model relies on."""
        wholes, cases = list(itertools.chain(*by_class)), list[Case]()
        tried = wholes + [part for whole in wholes for part in whole.parts]
        with self._audited.photos.working("Auditing", len(wholes)) as bar:
            for index, candidates in enumerate(by_class):
                followed, of_class = list[Candidate](), list[Case]()
                for candidate in candidates:
                    new_cases = self._cases_of(index, candidate, followed, tried)
                    if new_cases and new_cases[0].finding.followed:
                        followed.append(candidate._replace(evidence=new_cases[0].finding.unfair))
                    of_class += new_cases
                    bar.update()
                cases += _told_apart(_without_pieces(of_class))
        return cases
