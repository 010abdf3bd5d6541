"""Explains photos by their causes, and by whatever fit, circuits and audit are at hand."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from bridge.assumptions import assumptions, note
from bridge.photos.decoding import open_photo
from bridge.progress import progress
from coe_jax.bottleneck import probabilities
from coe_jax.chain import Decision

from ..inputs.classes import UNLABELLED
from ..inputs.dataset import PhotoSet
from ..language.facts import MOST_WORDS
from ..language.template import compose, listed
from ..workdir.cached import CachedModels
from .audit.what_if import WhatIf, WhatIfs
from .cause.beliefs import judged
from .cause.examining import Cause, Examiner
from .chain.explainer import ChainExplainer, PhotoToExplain
from .chain.narration import Narration
from .concepts.explainer import ConceptExplainer
from .explanation import Explanation, FocusTrial, ShownLookAlike

_LISTED_LABELS = 4


def _labels_found(found: Sequence[str] | None) -> str:
    """Writes the opening for a model of independent labels, if it has found some."""
    if not found:
        return ""
    labels = [f'"{name}"' for name in found[:_LISTED_LABELS]]
    if len(found) > _LISTED_LABELS:
        labels.append(f"{len(found) - _LISTED_LABELS} more")
    return f"It finds {listed(labels)}. What follows is why the first leads."


def _of_the_audit(what_ifs: Sequence[WhatIf], cause: Cause) -> str:
    """Writes one sentence on the audit's suspects, if the photo has any of them."""
    if cause.finding is not None:
        return "The audit found that cause to be a shortcut."
    for what_if in what_ifs:
        if what_if.present:
            untested = "" if what_if.answers else ", which cannot be removed to check"
            return f'The photo seems to have the audit\'s suspect "{what_if.name}"{untested}.'
    return ""


@dataclasses.dataclass(frozen=True)
class PhotoExplainer:
    """Explains one model's answers.

    Attributes:
        against: The class that concepts set a prediction against, in place of the label.
        judge: Whether each narrative is also scored.
        built_on: Names the work folder's results that are used.
    """

    models: CachedModels
    class_names: list[str]
    examiner: Examiner
    concepts: ConceptExplainer | None
    chains: ChainExplainer | None
    what_ifs: WhatIfs
    against: int | None
    judge: bool
    built_on: list[str]

    def _chances(self, outputs: np.ndarray) -> tuple[np.ndarray, list[str] | None]:
        """Gives each class's probability and, for independent labels, those above 50%."""
        if not self.models.classifier.multi_label:
            return probabilities(outputs), None
        found = [self.class_names[i] for i in np.argsort(-outputs) if outputs[i] > 0]
        return special.expit(outputs), found

    def _explain(
        self, photo: PhotoToExplain, narration: Narration | None, made_from: dict[str, Any]
    ) -> Explanation:
        """Explains one photo. Its `narration`, if it has one, holds its circuit."""
        models, names, key = self.models, self.class_names, photo.key
        (features,), (weight, bias) = models.features([key]), models.classifier.head
        outputs, logits = weight @ features + bias, models.classifier.logits(features)
        predicted = narration.circuit.decision.prediction if narration else int(logits.argmax())
        rival = None if photo.label in (UNLABELLED, predicted) else photo.label
        examined = self.examiner.examine(key, Decision(predicted, rival), photo.label)
        facts, what_ifs = examined.facts, self.what_ifs.of(key, names[predicted])
        chances, found = self._chances(outputs)
        preface, remarks = _labels_found(found), [_of_the_audit(what_ifs, examined.cause)]

        by_concepts, maps, leading = None, {}, []
        if self.concepts is not None:
            against = photo.label if self.against is None else self.against
            by_concepts = self.concepts.explain(features, outputs, names, against)
            maps = self.concepts.maps(key, by_concepts.present)
            by_concepts, facts = judged(by_concepts, self.concepts.fit, maps, examined)
            if by_concepts.reasons.class_name == facts.prediction:
                leading = by_concepts.leading
            else:
                remarks.append("Its answer is not among the fitted classes.")

        facts = facts._replace(most_words=MOST_WORDS - len(" ".join([preface, *remarks]).split()))
        chain = narration.chain(examined._replace(facts=facts), self.judge) if narration else None
        if chain and self.chains and self.concepts:
            chain = self.chains.with_concepts(chain, key, self.concepts.directions(leading))
        account = chain.narrative if chain else compose(facts)
        text = " ".join(filter(None, [preface, account, *remarks]))
        if found == []:
            text = (
                f'It finds none of its labels. The likeliest is "{facts.prediction}", at '
                f"{chances[predicted]:.1%}. To explain one label, name it as multi_label."
            )

        trial = examined.cause.trial
        edited = [open_photo(models.workdir / name) for name in trial.pictures]
        return Explanation(
            image=photo.name,
            key=key,
            prediction=facts.prediction,
            logit=float(logits[predicted]),
            label=facts.label,
            chain=chain,
            picture=models.views.open(key),
            account=text,
            focus=facts.focus,
            trial=FocusTrial(trial.answers, trial.probabilities, edited),
            look_alikes=[
                ShownLookAlike(image, outline, similarity, models.views.open(other))
                for other, image, outline, similarity in examined.look_alikes
            ],
            built_on=self.built_on,
            beliefs=list(facts.beliefs),
            made_from=made_from,
            probability=float(chances[predicted]),
            found=found,
            heatmap=examined.heatmap,
            concept_maps={concept: maps[concept] for concept in leading if concept in maps},
            what_ifs=what_ifs,
            decomposition=by_concepts.decomposition if by_concepts else None,
            reasons=by_concepts.reasons if by_concepts else None,
            contrast=by_concepts.contrast if by_concepts else None,
        )

    def explain(self, dataset: PhotoSet, provenance: dict[str, Any]) -> list[Explanation]:
        """Explains the readable photos. Each explanation records the `provenance`."""
        rows, keys = self.models.extract(dataset.paths)
        dataset = dataset.take(rows)
        names = [photo.name for photo in dataset.photos]
        photos = [*map(PhotoToExplain, keys, names, dataset.labels.tolist())]
        narrations = self.chains.begin(photos) if self.chains else [None] * len(photos)
        made_from = self.models.classifier.origin | provenance
        if self.concepts is not None:
            settings = self.concepts.fit.settings
            made_from |= {name: settings.get(name) for name in ("bank", "encoder")}
            note(settings.get("assumptions", ()))
        explanations = []
        with progress("Explaining", len(photos)) as bar:
            for photo, narration in zip(photos, narrations, strict=True):
                explanations.append(self._explain(photo, narration, made_from))
                bar.update()
        made_from["assumptions"] = assumptions()
        return explanations
