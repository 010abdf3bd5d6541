"""The audit of one work folder."""

from collections.abc import Callable
from typing import Any

from bridge.assumptions import assume, assumptions
from bridge.progress import logger

from ...cues.photos import Photos
from ...inputs.dataset import PhotoSet
from ...inputs.metadata import read_metadata
from ...inputs.subjects import read_subjects
from ...language.local.competence import Competence
from ...language.local.crop_namer import CropNamer
from ...language.local.mosaics import Mosaics
from ...language.vocabulary.lexicon import open_vocabulary
from ...workdir.cached import CachedModels
from ...workdir.formats import DamagedFileError, read_stored
from ...workdir.names import AUDIT_FILE
from ...workdir.settings import AuditInputs
from ...workdir.staleness import Change, mark_stale
from ..concepts.named import ConceptFit
from ..concepts.naming import KnownCue
from . import errors, verdict
from .audited import AuditedSet
from .auditor import Auditor, ranked
from .decisions import read_decisions, with_decisions
from .describing import Describer
from .examples import Examples
from .findings import FORMAT_VERSION, Audit, Finding
from .leaks import Leaks, slices
from .searching import find_candidates
from .what_if import WhatIfs
from .witness import Witness


class Audits:
    def __init__(self, models: CachedModels):
        self._models, self._cache, self._workdir = models, models.cache, models.workdir
        self._classifier, self._encoder = models.classifier, models.encoder

    def audited(self, dataset: PhotoSet, subject: str | None) -> AuditedSet:
        outlines = read_subjects(subject, dataset.photos) if subject else ()
        return AuditedSet(dataset, self._models, outlines)

    def _witness(self, audited: AuditedSet) -> Witness | None:
        """Sets the encoder up as a witness, if it knows the classes by their names."""
        competence = Competence(self._models, audited.class_names, lambda: audited.class_of)
        if not (competence.knows and competence.has_names):
            return None
        vocabulary = open_vocabulary(self._models.extractor, self._encoder, audited.class_names)
        return Witness(audited, competence, CropNamer(Mosaics(self._models), vocabulary))

    def audit(
        self,
        dataset: PhotoSet,
        fit: ConceptFit | None,
        inputs: AuditInputs,
        accept: Callable[[], None],
    ) -> Audit:
        """Calls `accept` once the user's files have proved usable."""
        decisions = read_decisions(inputs.decisions) if inputs.decisions else []
        metadata = read_metadata(inputs.metadata, dataset.photos) if inputs.metadata else {}
        audited = self.audited(dataset, inputs.subject)
        accept()
        logger.info("Auditing %d classes on %d photos", len(dataset.classes), len(audited.keys))
        columns = {name: [own[row] for row in audited.listed] for name, own in metadata.items()}
        witness, leaks = self._witness(audited), Leaks(audited, columns)
        candidates = find_candidates(audited, leaks, witness.namer if witness else None)
        cases = Auditor(audited, Describer(audited, fit), witness).cases(candidates)
        cases, unused = with_decisions(cases, decisions, audited.photos, audited.name_of)
        cases = ranked(cases)
        findings = [case.finding for case in cases]
        confusion, shared = errors.confusion(audited), errors.shared_photos(audited)
        classes = verdict.class_verdicts(audited, findings, confusion)
        made_from: dict[str, Any] = {**self._classifier.origin, "images": dataset.source}
        made_from |= {**self._encoder.origin, "workdir": str(self._workdir)}
        audit = Audit(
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
            slices=slices(audited, columns),
            photos=audited.record(),
            other_decisions=[decision.to_json() for decision in unused],
            made_from=made_from | {"assumptions": assumptions()},
        )
        self._store(audit)
        return audit

    def _store(self, audit: Audit) -> None:
        def claims(suspects: list[Finding]) -> set[tuple[str, str]]:
            return {(one.class_name, one.described) for one in suspects}

        if claims(self._suspects(warn=False)) - claims(audit.suspects):
            mark_stale(self._workdir, Change.AUDIT)
        self._cache.owner.update_json(AUDIT_FILE, audit.to_json())

    def current(self) -> Audit | None:
        """The work folder's audit, if it is of this model and is not marked as out of date."""
        path = self._workdir / AUDIT_FILE
        if not path.exists() or "stale" in read_stored(path, FORMAT_VERSION):
            return None
        audit = Audit.load(path)
        return audit if audit.made_from["fingerprint"] == self._classifier.fingerprint else None

    def _suspects(self, warn: bool = True) -> list[Finding]:
        """Those of format version 1 needed no changed answer, so nothing is built on them."""
        try:
            audit = self.current()
        except DamagedFileError as error:
            if warn:
                assume(f"{AUDIT_FILE} is damaged, so its findings are left out.", error)
            return []
        return [one for one in audit.suspects if one.followed] if audit else []

    def known_cues(self) -> list[KnownCue]:
        return [KnownCue(f.name, f.class_name, f.move) for f in self._suspects() if f.move]

    def what_ifs(self, class_names: list[str]) -> WhatIfs:
        photos = Photos(self._models)
        examples = Examples(self._cache, self._classifier.head, class_names)
        return WhatIfs(self._suspects(), photos, examples, self._classifier.fingerprint)
