"""Audits and repairs in one work folder."""

import dataclasses
from pathlib import Path
from typing import Any

from bridge.assumptions import assume, assumptions
from bridge.progress import logger
from coe_jax.files import PathLike, absolute

from ...language.local.mosaics import Mosaics
from ...language.vocabulary.lexicon import open_vocabulary
from ...workdir.cache import Cache
from ...workdir.extraction import Extractor
from ...workdir.models import LazyClassifier, LazyEncoder
from ...workdir.names import AUDIT_FILE, REPAIR_FILE
from ...workdir.owner import check_new
from ...workdir.places import Places
from ...workdir.views import Views
from ..concepts.from_photos import Plan
from ..concepts.named import ConceptFit
from . import influences, repair
from .auditor import Auditor
from .edits import read_cue
from .findings import Audit, Finding
from .material import Material, gather
from .naming import Namer


class Audits:
    def __init__(
        self,
        workdir: Path,
        *,
        cache: Cache,
        extractor: Extractor,
        classifier: LazyClassifier,
        encoder: LazyEncoder,
        views: Views,
        places: Places,
    ):
        self._workdir, self._cache, self._extractor = workdir, cache, extractor
        self._classifier, self._encoder = classifier, encoder
        self._views, self._places = views, places

    def _material(self, plan: Plan) -> Material:
        return gather(
            plan,
            extractor=self._extractor,
            classifier=self._classifier,
            views=self._views,
            places=self._places,
        )

    def _made_from(self, plan: Plan) -> dict[str, Any]:
        return {**self._classifier.origin, "images": plan.sources.images}

    def audit(self, plan: Plan, fit: ConceptFit | None) -> Audit:
        material = self._material(plan)
        logger.info("Auditing %d classes on %d photos", len(plan.classes), len(material.keys))
        vocabulary = open_vocabulary(self._extractor, self._encoder, material.class_names)
        namer = Namer(material, Mosaics(self._cache, self._extractor, self._encoder), vocabulary)
        made_from = self._made_from(plan) | self._encoder.origin | {"workdir": str(self._workdir)}
        audit = Auditor(self._workdir, material, namer, fit).audit(made_from)
        audit = dataclasses.replace(audit, made_from=made_from | {"assumptions": assumptions()})
        self._cache.owner.update_json(AUDIT_FILE, audit.to_json())
        return audit

    def stored(self) -> Audit | None:
        """The work folder's audit, if it is of this model."""
        path = self._workdir / AUDIT_FILE
        audit = Audit.load(path) if path.exists() else None
        current = audit and audit.made_from["fingerprint"] == self._classifier.fingerprint
        return audit if current else None

    def finding(self, number: int) -> Finding:
        audit = self.stored()
        if audit is None:
            raise ValueError(f"{self._workdir} holds no audit of this model; run coe audit first.")
        if not 0 <= number < len(audit.findings):
            raise ValueError(
                f"The audit has {len(audit.findings)} findings, numbered from 0; not {number}."
            )
        finding = audit.findings[number]
        if not finding.suspect:
            assume(f"Finding {number}, {finding.label}, is no suspect.")
        return finding

    def repair(
        self, plan: Plan, target: Finding | tuple[ConceptFit, str] | str, output: PathLike
    ) -> repair.Repair:
        """`target` is a finding, a fit and one of its concepts, or a channel."""
        path = absolute(output)
        check_new(path)
        model = self._classifier.loaded
        from .rewriting import state_with_head, write_weights

        weight, bias = self._classifier.head
        state_with_head(model, 0.5 * weight, bias)  # refuses before the long work
        material, index = self._material(plan), None
        rows = repair.split_rows(material)
        influence: influences.Influence
        if isinstance(target, Finding):
            index, removed = plan.classes.index(target.class_name), target.label
            cue = read_cue(target.edit, material.names, material.view)
            influence = repair.of_cue(material, cue, rows)
        elif isinstance(target, str):
            removed = f"channel {target}"
            influence = influences.of_channel(material, rows.taught, target)
        else:
            removed = f'the concept "{target[1]}"'
            influence = influences.of_concept(material, rows.taught, *target)
        head, index = repair.repaired_head(material, influence, rows, index)
        measured = repair.measure(material, influence, rows, head, index)
        write_weights(path, state_with_head(model, *repair.whole_head(material, head)))
        made_from = self._made_from(plan) | {"assumptions": assumptions()}
        result = repair.Repair(removed, output=path, made_from=made_from, **measured)
        self._cache.owner.write_json(REPAIR_FILE, result.to_json())
        return result
