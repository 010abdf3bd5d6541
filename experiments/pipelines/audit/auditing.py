"""Runs one audit, from its photos to its verdict."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bridge.assumptions import assumptions, note
from bridge.progress import logger

from ...cues.checks import read_cue
from ...inputs.dataset import PhotoSet
from ...inputs.metadata import read_metadata
from ...inputs.subjects import read_subjects
from ...language.backend import Context
from ...language.local.competence import Competence
from ...language.local.regions import Regions
from ...language.local.scoring import WordScorer
from ...workdir.cached import CachedModels
from ...workdir.settings import AuditInputs
from ...workdir.staleness import EXAMPLES
from ..concepts.named import ConceptFit
from . import answers, errors, questions, verdict
from .audited import AuditedSet
from .auditor import Auditor, ranked
from .decisions import UserDecision, read_decisions, with_decisions
from .describing import FindingWriter
from .findings import Answer, Audit, Case, most_followed_first
from .leaks import Leaks, slices
from .searching import find_candidates
from .witness import Witness


class AuditPlan(NamedTuple):
    """The photos and the user's other inputs to an audit, after their files have been checked."""

    audited: AuditedSet
    decisions: list[UserDecision]
    metadata: Mapping[str, Sequence[str | None]]  # by column, each readable photo's value
    questions: list[questions.OpenQuestion]


def audited_set(dataset: PhotoSet, models: CachedModels, subject: str | None) -> AuditedSet:
    """Runs the model over some photos, and reads their subjects' outlines if there are any."""
    outlines = read_subjects(subject, dataset.photos) if subject else ()
    return AuditedSet(dataset, models, outlines)


def plan_audit(dataset: PhotoSet, models: CachedModels, inputs: AuditInputs) -> AuditPlan:
    """Reads the user's files for an audit, the quick ones first."""
    decisions = read_decisions(inputs.decisions) if inputs.decisions else []
    columns = read_metadata(inputs.metadata, dataset.photos) if inputs.metadata else {}
    audited = audited_set(dataset, models, inputs.subject)
    metadata = {name: [values[row] for row in audited.listed] for name, values in columns.items()}
    opened = [questions.opened(question, audited) for question in inputs.questions]
    return AuditPlan(audited, decisions, metadata, [one for one in opened if one is not None])


def _repeats(case: Case, asked: Sequence[Case]) -> bool:
    """Says whether a question has shown one of the audit's own findings at least as well."""
    own = case.finding
    return own.question is None and any(
        (other.finding.class_name, other.finding.title) == (own.class_name, own.title)
        and (other.finding.followed or not (own.followed or own.unsettled))
        for other in asked
    )


def _inputs(made_from: Mapping[str, Any]) -> tuple:
    """Gives what an audit records of its inputs, other than those of its questions."""
    digests, model = made_from.get("digests", {}), made_from.get("request", {}).get("model", {})
    files = {name: value for name, value in digests.items() if not name.startswith(EXAMPLES)}
    return files, model.get("encoder"), model.get("trust_encoder")


class AuditRun:
    """One audit in the making.

    Args:
        fit: Its concepts are listed with the findings that they respond to.
        provenance: The request and the digests, for the audit to record.
    """

    def __init__(self, plan: AuditPlan, fit: ConceptFit | None, provenance: dict[str, Any]):
        self._plan, self._audited, self._provenance = plan, plan.audited, provenance
        audited = plan.audited
        self.fingerprint = audited.models.classifier.fingerprint
        examples = {key: name for one in plan.questions for key, name in one.examples.items()}
        self._writer = FindingWriter(audited, fit, examples)
        self._competence = Competence(audited.models, audited.class_names, lambda: audited.class_of)

    @functools.cached_property
    def _witness(self) -> Witness | None:
        """Sets the encoder up as a witness, if it knows the classes by their names."""
        audited, competence = self._audited, self._competence
        if not (competence.knows and competence.has_names):
            return None
        scorer = WordScorer(Context(audited.models, (), competence), classes=audited.class_names)
        return Witness(audited, competence, scorer)

    @functools.cached_property
    def _auditor(self) -> Auditor:
        return Auditor(self._audited, self._writer, self._witness)

    def whole(self) -> Audit:
        """Searches every class for cues, tries them and the user's questions, and concludes."""
        audited, witness = self._audited, self._witness
        logger.info("Auditing %d classes on %d photos", len(audited.class_names), len(audited.keys))
        leaks = Leaks(audited, self._plan.metadata)
        has_phrases = self._competence.knows and audited.models.encoder.pools
        if has_phrases:
            Regions(audited.models).prepare(audited.surveyed)  # for the questions and fits to come
            audited.photos.phrases.prepare([key for keys in audited.samples for key in keys])
        candidates = find_candidates(
            audited, leaks, witness.namer if witness else None, has_phrases
        )
        return self._concluded(self._auditor.cases(candidates), [], leaks.found())

    @property
    def _made_from(self) -> dict[str, Any]:
        models = self._audited.models
        made_from = {**models.classifier.origin, "images": self._audited.dataset.source}
        return made_from | {
            **models.encoder.origin,
            "workdir": str(models.workdir),
            **self._provenance,
        }

    def can_extend(self, earlier: Audit) -> bool:
        """Says whether the `whole` audit would differ from an earlier one only by new answers."""
        titles = {one.question.title for one in self._plan.questions}
        return (
            _inputs(earlier.made_from) == _inputs(self._made_from)
            and earlier.photos == self._audited.record()
            and [row["name"] for row in earlier.classes] == self._audited.class_names
            and all(answer.question in titles for answer in earlier.answers)
        )

    def extending(self, earlier: Audit, again: str) -> Audit:
        """Adds the unanswered questions to an audit of the same inputs, and concludes anew.

        Args:
            again: The title of a question that is asked even if it has an answer.
        """
        note(earlier.made_from["assumptions"])
        index_of = self._audited.class_names.index
        cases = [
            Case(index_of(finding.class_name), read_cue(finding.edit), finding)
            for finding in earlier.findings
            if finding.question != again
        ]
        kept = [answer for answer in earlier.answers if answer.question != again]
        return self._concluded(cases, kept, earlier.leaks)

    def asked(self, question: questions.OpenQuestion, cases: list[Case]) -> tuple[list, Answer]:
        """Tries a question's thing, beside the audit's other `cases`, and writes the answer."""
        inquiry = questions.Inquirer(self._audited, cases).inquiry(question)
        asked = self._auditor.asked(inquiry.candidates, inquiry.among)
        findings = most_followed_first(case.finding for case in asked)
        audited, is_known = self._audited, self._competence.knows
        return asked, answers.answer(question, inquiry, findings, audited, self._writer, is_known)

    def _concluded(
        self, cases: list[Case], answered: list[Answer], leaks: list[dict[str, Any]]
    ) -> Audit:
        """Asks the unanswered questions, applies the decisions, and draws a verdict."""
        audited = self._audited
        for question in self._plan.questions:
            if all(answer.question != question.question.title for answer in answered):
                asked, answer = self.asked(question, cases)
                cases = [case for case in cases if not _repeats(case, asked)] + asked
                answered = [*answered, answer]
        cases, unused = with_decisions(cases, self._plan.decisions, audited.photos, audited.name_of)
        cases = ranked(cases)
        findings = [case.finding for case in cases]
        confusion, shared = errors.confusion(audited), errors.shared_photos(audited)
        classes = verdict.class_verdicts(audited, findings, confusion)
        causes = errors.Causes(audited, cases)
        doubtful, unusual = errors.outvoted_photos(audited, causes, self._witness)
        return Audit(
            **verdict.model_verdict(audited, findings, classes, confusion)._asdict(),
            details=verdict.details(findings, leaks, confusion, len(shared)),
            untested=verdict.untested(audited, findings, classes, confusion),
            findings=findings,
            answers=[answer.among(findings) for answer in answered],
            classes=classes,
            confusion=confusion,
            errors=errors.group_errors(audited, causes),
            doubtful_labels=doubtful,
            counter_examples=unusual,
            shared_photos=shared,
            leaks=leaks,
            slices=slices(audited, self._plan.metadata),
            photos=audited.record(),
            other_decisions=[decision.to_json() for decision in unused],
            made_from=self._made_from | {"assumptions": assumptions()},
        )
