"""Runs one audit, from its photos to its verdict."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bridge.assumptions import assumptions
from bridge.progress import logger

from ...inputs.dataset import PhotoSet
from ...inputs.metadata import read_metadata
from ...inputs.subjects import read_subjects
from ...language.backend import Context
from ...language.local.competence import Competence
from ...language.local.scoring import WordScorer
from ...workdir.cached import CachedModels
from ...workdir.settings import AuditInputs
from ..concepts.named import ConceptFit
from . import errors, verdict
from .audited import AuditedSet
from .auditor import Auditor, ranked
from .decisions import UserDecision, read_decisions, with_decisions
from .describing import FindingWriter
from .findings import Audit
from .leaks import Leaks, slices
from .searching import find_candidates
from .witness import Witness


class AuditPlan(NamedTuple):
    """The photos, decisions and metadata of an audit, after the user's files have been checked."""

    audited: AuditedSet
    decisions: list[UserDecision]
    metadata: Mapping[str, Sequence[str | None]]  # by column, each readable photo's value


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
    return AuditPlan(audited, decisions, metadata)


def _witness(audited: AuditedSet) -> Witness | None:
    """Sets the encoder up as a witness, if it knows the classes by their names."""
    competence = Competence(audited.models, audited.class_names, lambda: audited.class_of)
    if not (competence.knows and competence.has_names):
        return None
    scorer = WordScorer(Context(audited.models, (), competence), classes=audited.class_names)
    return Witness(audited, competence, scorer)


def run_audit(plan: AuditPlan, fit: ConceptFit | None, provenance: dict[str, Any]) -> Audit:
    """Searches every class for cues, tries them, and draws the verdict.

    Args:
        fit: Its concepts are listed with the findings that they respond to.
        provenance: The request and the digests, for the audit to record.
    """
    audited, models = plan.audited, plan.audited.models
    logger.info("Auditing %d classes on %d photos", len(audited.class_names), len(audited.keys))
    witness, leaks = _witness(audited), Leaks(audited, plan.metadata)
    candidates = find_candidates(audited, leaks, witness.namer if witness else None)
    cases = Auditor(audited, FindingWriter(audited, fit), witness).cases(candidates)
    cases, unused = with_decisions(cases, plan.decisions, audited.photos, audited.name_of)
    cases = ranked(cases)
    findings = [case.finding for case in cases]
    confusion, shared = errors.confusion(audited), errors.shared_photos(audited)
    classes = verdict.class_verdicts(audited, findings, confusion)
    made_from = {**models.classifier.origin, "images": audited.dataset.source}
    made_from |= {**models.encoder.origin, "workdir": str(models.workdir), **provenance}
    return Audit(
        **verdict.model_verdict(audited, findings, classes, confusion)._asdict(),
        details=verdict.details(findings, leaks.found(), confusion, len(shared)),
        untested=verdict.untested(audited, findings, classes, confusion),
        findings=findings,
        classes=classes,
        confusion=confusion,
        errors=errors.group_errors(audited, cases),
        doubtful_labels=errors.doubtful_labels(audited),
        shared_photos=shared,
        leaks=leaks.found(),
        slices=slices(audited, plan.metadata),
        photos=audited.record(),
        other_decisions=[decision.to_json() for decision in unused],
        made_from=made_from | {"assumptions": assumptions()},
    )
