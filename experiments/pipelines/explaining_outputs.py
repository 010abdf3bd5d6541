"""Explains one output of a model whose outputs are independent labels or values.

The cause is sought as for two classes: above that output's baseline, and below it. The baseline of
a label is even odds. That of a value is its mean over a fit's photos, or else what a blank gets.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy import special

from bridge.assumptions import assumptions, note
from bridge.photos.decoding import open_photo
from bridge.progress import progress
from coe_jax.bottleneck import VALUES
from coe_jax.chain import Decision

from ..inputs.classes import UNLABELLED
from ..inputs.folders import Photo, paths_of
from ..language.facts import Focus
from ..language.local.scoring import WordScorer
from ..language.template import focus_phrase, listed
from ..workdir.cached import CachedModels
from .cause.beliefs import judged
from .cause.examining import Examiner
from .concepts.explainer import ByConcepts, ConceptExplainer
from .concepts.reasons import number, percent
from .explanation import Explanation, FocusTrial

_SIDES = ["below", "above"]
_LOGITS_PER_SPREAD = 2  # which puts a value on the scale at which causes are judged
_LISTED_LABELS = 4


class _Baseline(NamedTuple):
    """What each output is set against, and how far it usually lies from that."""

    levels: np.ndarray
    spreads: np.ndarray
    described: str


def _cause(focus: Focus, then: str) -> str:
    """Writes what an output rests on, and what it becomes without that."""
    those = "that" if len(focus.parts) == 1 else "those"
    without = f"With {those} occluded" if focus.outline else "In grey"
    claim = "That is mainly because of" if focus.decisive else "It leans most on"
    return f"{claim} {focus_phrase(focus)}. {without}, it says {then}."


@dataclasses.dataclass(frozen=True)
class OutputExplainer:
    """Explains the outputs of one model, each in its own units.

    Attributes:
        kind: "independent" or "values".
        chosen: The output to explain. By default it is the likeliest label, or the most unusual
            value.
    """

    models: CachedModels
    names: list[str]
    kind: str
    scorer: WordScorer | None
    concepts: ConceptExplainer | None
    chosen: int | None

    def _shown(self, output: float) -> str:
        """Formats an output: a value as it is, and a label's logit as its probability."""
        return number(output) if self.kind == VALUES else percent(special.expit(output))

    def _baseline(self, key: str, outputs: np.ndarray) -> _Baseline:
        """Returns the baseline of each output, for a photo that has these outputs."""
        if self.kind != VALUES:
            return _Baseline(0 * outputs, np.full_like(outputs, _LOGITS_PER_SPREAD), "")
        fit = self.concepts.fit if self.concepts else None
        if fit and len(fit.outputs) == len(outputs):
            order, usual = np.argsort(fit.outputs), fit.metrics["outputs"]
            means, spreads = (np.array(usual[name])[order] for name in ("mean", "spread"))
            return _Baseline(means, spreads, "its mean on the training photos")
        view, (weight, bias) = self.models.views.open(key), self.models.classifier.head
        blank = view.resize((1, 1), Image.Resampling.BOX).resize(view.size)
        levels = weight @ self.models.features_of_views([blank])[0] + bias
        return _Baseline(levels, abs(outputs - levels) / 2, "what it says of a blank picture")

    def _opening(self, outputs: np.ndarray, row: int, baseline: _Baseline) -> str:
        """Writes the model's answer, and ends with the output that is explained."""
        name, answer = f'"{self.names[row]}"', self._shown(outputs[row])
        if self.kind == VALUES:
            gap = outputs[row] - baseline.levels[row]
            side = _SIDES[int(gap > 0)]
            return f"It puts {name} at {answer}, {number(abs(gap))} {side} {baseline.described}."
        others = [f'"{other}"' for other in self._found(outputs) if other != self.names[row]]
        if len(others) > _LISTED_LABELS:
            others[_LISTED_LABELS:] = [f"{len(others) - _LISTED_LABELS} more"]
        preface = f"It finds {listed(others)}. " if others else ""
        verb = "does not find" if outputs[row] <= 0 else "also finds" if others else "finds"
        return f"{preface}It {verb} {name} ({answer})."

    def _found(self, outputs: np.ndarray) -> list[str]:
        """Names the labels above even odds, the likeliest first."""
        return [self.names[row] for row in np.argsort(-outputs) if outputs[row] > 0]

    def _by_concepts(self, features: np.ndarray, row: int) -> ByConcepts | None:
        """Explains an output by the fit's concepts, if it was fitted."""
        if self.concepts is None or row not in (fit := self.concepts.fit).outputs:
            return None
        reasons = fit.why(features, fit.outputs.index(row))
        return ByConcepts(fit.decompose(features, fit.outputs.index(row)), reasons, reasons)

    def _explain(self, key: str, image: str, made_from: dict[str, Any]) -> Explanation:
        """Explains one output for one photo."""
        (features,), (weight, bias) = self.models.features([key]), self.models.classifier.head
        outputs = weight @ features + bias
        baseline = self._baseline(key, outputs)
        scales = _LOGITS_PER_SPREAD / np.where(baseline.spreads > 0, baseline.spreads, 1)
        leads = (outputs - baseline.levels) * scales
        row = int(np.argmax(abs(leads) if self.kind == VALUES else leads))
        row = row if self.chosen is None else self.chosen
        one = self.models.of_output(row, float(baseline.levels[row]), float(scales[row]))
        one.extractor.features(one.classifier, [key])
        examiner = Examiner(one, _SIDES, self.scorer)
        examined = examiner.examine(key, Decision(int(leads[row] > 0), None), UNLABELLED)
        tried = np.array(examined.cause.last_logits) / scales[row] + baseline.levels[row]
        answers = [self._shown(output) for output in (outputs[row], *tried[1:])]
        focus = examined.facts.focus._replace(then=answers[1])
        sentences = [self._opening(outputs, row, baseline), _cause(focus, answers[1])]

        maps = {}
        if (by_concepts := self._by_concepts(features, row)) and self.concepts:
            maps = self.concepts.maps(key, by_concepts.present)
            by_concepts, _ = judged(by_concepts, self.concepts.fit, maps, examined)
            sentences.append(by_concepts.reasons.effects)
        pictures = [open_photo(one.workdir / name) for name in examined.cause.trial.pictures]
        heatmap, is_value = examined.heatmap, self.kind == VALUES
        return Explanation(
            image=image,
            key=key,
            prediction=self.names[row],
            logit=float(outputs[row]),
            label=None,
            chain=None,
            picture=self.models.views.open(key),
            account=" ".join(filter(None, sentences)),
            focus=focus,
            trial=FocusTrial(answers, [None] * len(answers), pictures),
            look_alikes=[],
            built_on=["fit"] if self.concepts else [],
            beliefs=[],
            made_from=made_from,
            probability=None if is_value else float(special.expit(outputs[row])),
            found=None if is_value else self._found(outputs),
            heatmap=heatmap if heatmap is None or leads[row] > 0 else -heatmap,
            concept_maps=maps,
            decomposition=by_concepts.decomposition if by_concepts else None,
            reasons=by_concepts.reasons if by_concepts else None,
            outputs=self.kind,
        )

    def explain(self, photos: list[Photo], provenance: dict[str, Any]) -> list[Explanation]:
        """Explains the readable photos. Each explanation records the `provenance`."""
        rows, keys = self.models.extract(paths_of(photos))
        made_from = self.models.classifier.origin | provenance
        if self.concepts is not None:
            note(self.concepts.fit.settings.get("assumptions", ()))
        explanations = []
        with progress("Explaining", len(keys)) as bar:
            for row, key in zip(rows, keys, strict=True):
                explanations.append(self._explain(key, photos[row].name, made_from))
                bar.update()
        made_from["assumptions"] = assumptions()
        return explanations
