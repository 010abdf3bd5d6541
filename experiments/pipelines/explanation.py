"""Explains an image's prediction by the chain, by concepts, or by both."""

import dataclasses
from typing import Any

import numpy as np
from PIL import Image
from scipy import special

from bridge.assumptions import assumptions, note
from bridge.progress import progress
from coe_jax.bottleneck import class_directions, probabilities

from ..inputs.classes import UNLABELLED
from ..inputs.dataset import PhotoSet
from ..language.boxes import WHOLE, share_inside
from ..language.facts import Focus
from ..language.local import marks
from ..language.template import listed
from ..workdir.cached import CachedModels
from .audit.what_if import WhatIf, WhatIfs
from .chain.chain import Chain
from .chain.explainer import ChainExplainer, PhotoToExplain
from .concepts.explainer import ByConcepts, ConceptExplainer
from .concepts.reasons import Reasons
from .concepts.terms import Decomposition
from .display import Displayed, Table

FORMAT_VERSION = 3


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Displayed):
    """The explanation of one photo's prediction, which `Run.explain` returns."""

    image: str  # the photo's name
    key: str  # of its content
    prediction: str  # the model's own, among all its classes
    logit: float
    label: str | None
    chain: Chain | None
    decomposition: Decomposition | None  # of the leading class among those that were fitted
    picture: Image.Image  # as the model saw it
    made_from: dict[str, Any] = dataclasses.field(default_factory=dict)
    probability: float | None = None
    reasons: Reasons | None = None  # the decomposition in short
    contrast: Reasons | None = None  # against the label if it is wrong, else the runner-up
    concept_maps: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    found: list[str] | None = None  # if the outputs are independent labels, those above 50%
    # Over the picture, from −1 to 1: what speaks for the prediction rather than for its label if
    # it is wrong, or else for the other classes.
    heatmap: np.ndarray | None = None
    what_ifs: list[WhatIf] = dataclasses.field(default_factory=list)  # one for each suspect

    def __repr__(self) -> str:
        return f"<Explanation of {self.image}: {self.text}>"

    def table(self) -> Table:
        """Returns a row for each reason and each node, with its `kind`, `name` and `weight`."""
        terms = self.reasons.terms if self.reasons and self.has_reasons else []
        rows = [("concept", term.label, term.value) for term in terms]
        for node in self.chain.nodes if self.chain else ():
            rows.append((f"{node.layer}:{node.channel}", node.here or "unnamed", node.weight))
        return Table(dict(zip(("kind", "name", "weight"), row, strict=True)) for row in rows)

    @property
    def correct(self) -> bool | None:
        """Says whether the prediction is the label; `None` without a label."""
        return None if self.label is None else self.label == self.prediction

    @property
    def has_reasons(self) -> bool:
        """Says whether `reasons` explain the predicted class.

        If that class was not fitted, they explain the leading class among those that were.
        """
        return self.reasons is not None and self.reasons.class_name == self.prediction

    @property
    def conclusion(self) -> str | None:
        """Puts the concepts' reasons and contrast into words; `None` if there are none."""
        if self.reasons is None or self.contrast is None:
            return None
        if not self.has_reasons:
            return (
                f'"{self.prediction}" is not among the fitted classes, so no concept explains it. '
                "Fit again with that class among them (--classes)."
            )
        return f"{self.reasons.text} {self.contrast.text.removesuffix(self.reasons.caveat)}"

    @property
    def text(self) -> str:
        """Joins the chain's narrative, the concepts' reasons and what the audit found about it."""
        narrative = self.chain.narrative if self.chain else None
        if self.found == []:
            return (
                f'It finds none of its labels. The likeliest is "{self.prediction}", at '
                f"{self.probability:.1%}. To explain one label, name it as multi_label."
            )
        labels = listed([f'"{name}"' for name in self.found or ()])
        preface = labels and f"It finds {labels}. What follows is why the first leads."
        audited = " ".join(what_if.text for what_if in self.what_ifs)
        return "\n\n".join(filter(None, (preface, narrative, self.conclusion, audited)))

    def to_json(self) -> dict[str, Any]:
        """Returns everything but the pictures, as plain values."""
        plain = ("image", "prediction", "logit", "probability", "found", "label", "correct", "text")
        return {
            "format_version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in plain},
            "made_from": self.made_from,
            "reasons": self.reasons and self.reasons.to_json(),
            "contrast": self.contrast and self.contrast.to_json(),
            "what_ifs": [what_if.to_json() for what_if in self.what_ifs],
            "chain": self.chain and self.chain.to_json(),
            "decomposition": self.decomposition and self.decomposition.to_json(),
        }


def _direction(weight: np.ndarray, predicted: int, label: int) -> np.ndarray:
    """Returns the direction in feature space that favours the predicted class over the label.

    If the prediction is right or there is no label, it is set against the mean class.
    """
    rows = class_directions(weight)
    return rows[predicted] - (0 if label in (UNLABELLED, predicted) else rows[label])


def _misread(maps: dict[str, np.ndarray], focus: Focus) -> list[str]:
    """Lists the concepts that act mostly on a decisive mark, but are not names of marks.

    These are doubtful, since an encoder reads the letters of a logo.
    """
    if not focus.decisive or focus.name not in marks.NAMES or focus.box == WHOLE:
        return []
    on_mark = [
        name
        for name, concept_map in maps.items()
        if concept_map.max() > 0 and share_inside(concept_map, focus.box) > 0.5
    ]
    return [name for name in on_mark if name not in marks.NAMES]


def explain_photos(
    dataset: PhotoSet,
    models: CachedModels,
    *,
    concepts: ConceptExplainer | None,
    against: int | None,
    chains: ChainExplainer | None,
    what_ifs: WhatIfs,
    judge: bool,
    provenance: dict[str, Any],
) -> list[Explanation]:
    """Explains the readable photos. Each explanation records the `provenance`."""
    rows, keys = models.extract(dataset.paths)
    classifier, classes, dataset = models.classifier, dataset.classes, dataset.take(rows)
    names = [photo.name for photo in dataset.photos]
    explained = [*map(PhotoToExplain, keys, names, dataset.labels.tolist())]
    narrations = chains.begin(explained) if chains else []
    made_from = classifier.origin | provenance
    if concepts is not None:
        made_from |= {key: concepts.fit.settings.get(key) for key in ("bank", "encoder")}
        note(concepts.fit.settings.get("assumptions", ()))
    seen = concepts.seen(keys) if concepts else []
    weight, bias = classifier.head
    explanations = []
    with progress("Explaining", len(explained)) as bar:
        for position, (key, name, output) in enumerate(explained):
            row = models.features([key])[0]
            outputs = weight @ row + bias
            logits = classifier.logits(row)
            narration = narrations[position] if narrations else None
            predicted = narration.circuit.decision.prediction if narration else int(logits.argmax())
            prediction = classes.names[predicted]
            label = None if output == UNLABELLED else classes.names[output]
            chain, by_concepts, maps = None, ByConcepts(), {}
            if narration is not None:
                chain = narration.chain(classes.names, output, judge)
            if concepts is not None:
                rival = output if against is None else against
                by_concepts = concepts.explain(row, outputs, classes.names, rival, seen[position])
                assert by_concepts.reasons is not None
                maps = concepts.maps(models.extractor.require(key), by_concepts.reasons)
                if chains and chain and by_concepts.reasons.class_name == prediction:
                    chain = chains.with_concepts(
                        chain, key, concepts.directions(by_concepts.reasons)
                    )
                if chain is not None:
                    by_concepts = by_concepts.doubting(_misread(maps, chain.focus))
            chances, found = probabilities(outputs), None
            if classifier.multi_label:
                chances = special.expit(outputs)
                found = [classes.names[i] for i in np.argsort(-outputs) if outputs[i] > 0]
            explanation = Explanation(
                image=name,
                key=key,
                prediction=prediction,
                logit=float(logits[predicted]),
                label=label,
                chain=chain,
                picture=models.views.open(key),
                made_from=made_from,
                probability=float(chances[predicted]),
                found=found,
                heatmap=models.cells.decision_map(key, _direction(weight, predicted, output)),
                concept_maps=maps,
                what_ifs=what_ifs.of(key, prediction),
                **by_concepts._asdict(),
            )
            explanations.append(explanation)
            bar.update()
    made_from["assumptions"] = assumptions()
    return explanations
