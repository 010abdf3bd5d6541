"""Carries out a request for an audit, a question or a repair, and stores its result."""

import dataclasses
from pathlib import Path

from bridge.assumptions import assume

from ..cues.cue import SURROUNDINGS
from ..pipelines import upgrade
from ..pipelines.audit import influences, repairing
from ..pipelines.audit.audited import AuditedSet
from ..pipelines.audit.auditing import AuditRun, audited_set, plan_audit
from ..pipelines.audit.findings import Answer, Audit
from ..pipelines.audit.new_photos import read_new_photos
from ..pipelines.audit.repair import Repair
from ..pipelines.concepts.class_choice import with_chosen_classes
from ..pipelines.concepts.fitting import is_fit_of
from ..pipelines.folder import WorkFolder
from ..pipelines.intake.intake import Intake, take_in
from ..pipelines.requests import AuditRequest, RepairRequest
from ..workdir.owner import check_new
from ..workdir.staleness import CLASS_NAMES, EXAMPLES, LEVELS, MODEL
from .fits import fit_of, required, table_digests


def _prepared(folder: WorkFolder, request: AuditRequest) -> AuditRun:
    """Reads and checks all that an audit is given, and only then remembers its request."""
    model = folder.open_model(request.model)
    model.check_rivals("An audit")
    intake, inputs = take_in(model, request), request.inputs
    models = intake.model.cached
    plan = plan_audit(with_chosen_classes(intake.dataset, inputs.classes, models), models, inputs)
    files = {"subject": inputs.subject, "metadata": inputs.metadata, "decisions": inputs.decisions}
    tables = table_digests(folder, files)
    for question in inputs.questions:
        files = {EXAMPLES: question.examples, f"{EXAMPLES}' masks": question.example_masks}
        tables |= table_digests(folder, files)
    folder.accept(request, intake, tables)
    fit = folder.stored_fit()
    if fit is not None and not is_fit_of(fit, models.classifier):
        fit = None
    return AuditRun(plan, fit, intake.provenance(request, tables))


def audit(folder: WorkFolder, request: AuditRequest) -> Audit:
    """Audits the model, and stores the audit as the work folder's."""
    result = _prepared(folder, request).whole()
    folder.store_audit(result)
    return result


def ask(folder: WorkFolder, request: AuditRequest) -> Answer:
    """Answers the request's last question, and stores the audit with its findings."""
    title, run = request.inputs.questions[-1].title, _prepared(folder, request)
    stored = folder.current_audit(run.fingerprint)
    result = run.extending(stored, title) if stored and run.can_extend(stored) else run.whole()
    folder.store_audit(result)
    (answer,) = (answer for answer in result.answers if answer.question == title)
    return dataclasses.replace(answer, workdir=str(folder.path))


def _audit_to_repair(folder: WorkFolder, number: int | None) -> Audit:
    """Reads the audit whose finding is to be repaired, and checks the model and the number.

    Its photos are compared later, by `check_matches`.
    """
    stored = folder.stored_audit()
    if stored is None or {MODEL, CLASS_NAMES, LEVELS} & {*folder.changed_inputs(stored.made_from)}:
        raise ValueError(
            f"{folder.path} holds no audit of this model and its classes as they are now; "
            "run coe audit first."
        )
    if number is None and not stored.suspects:
        raise ValueError(
            "The audit has no suspect. Name a finding, concept or channel, or give examples."
        )
    if number is not None and not 0 <= number < len(stored.findings):
        raise ValueError(
            f"The audit has {len(stored.findings)} findings, numbered from 0; not {number}."
        )
    if not ((finding := stored.findings[number or 0]).suspect or finding.undecided):
        assume(f"Finding {number}, {finding.label}, is no suspect.")
    return stored


def _finding_target(
    folder: WorkFolder, request: RepairRequest, intake: Intake
) -> tuple[AuditedSet, repairing.Target]:
    """Sets up the repair of a finding, among the classes of its audit."""
    stored, models = _audit_to_repair(folder, request.finding), intake.model.cached
    classes = [row["name"] for row in stored.classes]
    if not set(classes) <= set(intake.dataset.classes.names):
        raise ValueError("The classes have changed since the audit; run coe audit again.")
    dataset = with_chosen_classes(intake.dataset, classes, models)
    audited = audited_set(dataset, models, request.subject)
    repairing.check_matches(stored, audited)
    finding = stored.findings[request.finding or 0]
    index, cue = audited.class_names.index(finding.class_name), upgrade.cue_of(finding, audited)
    influence, rows = influences.of_cue(audited, index, cue, influences.split_rows(audited))
    name = finding.title if finding.question else finding.label
    return audited, repairing.Target(name, influence, rows, index, finding.kind == SURROUNDINGS)


def _other_target(
    folder: WorkFolder, request: RepairRequest, intake: Intake
) -> tuple[AuditedSet, repairing.Target]:
    """Sets up the repair of one of the fit's concepts, of a channel, or from examples alone."""
    models = intake.model.cached
    fit = None if request.concept is None else required(folder, fit_of(folder, intake.model))
    audited = audited_set(
        with_chosen_classes(intake.dataset, request.classes, models), models, None
    )
    rows = influences.split_rows(audited)
    if fit is not None:
        concept = influences.of_concept(audited, rows.taught, fit, str(request.concept))
        return audited, repairing.Target(f'the concept "{request.concept}"', concept, rows)
    if request.channel is None:
        return audited, repairing.Target(None, None, rows)
    channel = influences.of_channel(audited, rows.taught, str(request.channel))
    return audited, repairing.Target(f"channel {request.channel}", channel, rows)


def _default_output(folder: WorkFolder, intake: Intake) -> str:
    """Returns the path of the repaired checkpoint, where the user has named none.

    It is a safetensors file, unless the original holds other things around its state dict, for
    which safetensors has no room.
    """
    classifier = intake.model.classifier
    is_nested = classifier.account.is_nested
    suffix = Path(classifier.checkpoint or "").suffix if is_nested else ".safetensors"
    return str(folder.path / f"repaired{suffix}")


def repair(folder: WorkFolder, request: RepairRequest) -> Repair:
    """Writes a checkpoint whose last layer ignores something, or has learnt from examples."""
    model = folder.open_model(request.model)
    model.check_rivals("A repair")
    intake = take_in(model, request)
    folder.accept(request, intake)
    output, classifier = request.output or _default_output(folder, intake), intake.model.classifier
    # An existing output, or a model that cannot be saved, should raise before the long work.
    check_new(output)
    weight, bias = classifier.head
    classifier.loaded.checkpoint((0.5 * weight, bias), "")
    others = request.concept, request.channel, request.examples
    is_of_a_finding = request.finding is not None or all(other is None for other in others)
    set_up = _finding_target if is_of_a_finding else _other_target
    audited, target = set_up(folder, request, intake)
    if request.examples:
        target = target._replace(new_photos=read_new_photos(request.examples, audited))
    provenance = intake.provenance(request, table_digests(folder, {EXAMPLES: request.examples}))
    return repairing.repair(audited, target, output, provenance)
