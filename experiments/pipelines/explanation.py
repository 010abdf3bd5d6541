"""One image's prediction, explained by the chain, by concepts, or by both."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from bridge.progress import progress
from coe_jax.bottleneck.model import per_class

from ..inputs.classes import UNLABELLED, Classes
from ..inputs.folders import Photo, paths_of
from ..workdir.extraction import Extractor
from ..workdir.models import LazyClassifier
from ..workdir.views import Views
from .chain.narration import Chain, Storyteller
from .concepts.named import ConceptFit, Decomposition

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `Run.explain` returns."""

    image: str  # the photo's name
    key: str  # of its content
    prediction: str  # the model's own, among all its classes
    logit: float
    label: str | None
    chain: Chain | None
    decomposition: Decomposition | None  # of the leading class among those that were fitted
    picture: Image.Image = dataclasses.field(repr=False)  # as the model saw it
    made_from: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def correct(self) -> bool | None:
        """Whether the prediction is the label; `None` without one."""
        return None if self.label is None else self.label == self.prediction

    @property
    def conclusion(self) -> str | None:
        """The decomposition in words."""
        if (parts := self.decomposition) is None:
            return None
        opening = f'"{parts.class_name}"'
        if parts.class_name != self.prediction:
            opening = (
                f'"{self.prediction}" is not among the fitted classes. The best of them, {opening},'
            )
        terms = [f'{t.value:+.2f} from "{t.label}"' for t in parts.terms[:4]]
        rest = parts.rest + sum(term.value for term in parts.terms[4:])
        return (
            f"{opening} stands {parts.deviation:.2f} above the mean logit, which is exactly "
            f"{', '.join(terms)}, {rest:+.2f} from all other concepts and {parts.offset:+.2f} from "
            f"the class's constant. Concepts that the model predicts poorly carry "
            f"{parts.poor_share:.0%} of the contributions."
        )

    @property
    def text(self) -> str:
        """The narrative, ending in the decomposition."""
        opening = self.chain.narrative if self.chain else f'The model predicts "{self.prediction}".'
        return "\n\n".join(filter(None, (opening, self.conclusion)))

    def to_json(self) -> dict[str, Any]:
        """Everything but the pictures, as plain values."""
        plain = ("image", "prediction", "logit", "label", "correct", "text", "made_from")
        return {
            "format_version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in plain},
            "chain": self.chain and self.chain.to_json(),
            "decomposition": self.decomposition and self.decomposition.to_json(),
        }


def explain_photos(
    photos: Sequence[Photo],
    labels: Sequence[int],
    *,
    extractor: Extractor,
    classifier: LazyClassifier,
    views: Views,
    classes: Classes,
    fit: ConceptFit | None,
    storyteller: Storyteller | None,
    judge: bool,
) -> list[Explanation]:
    """Explains the readable photos."""
    keys = extractor.identify(paths_of(photos))
    features = extractor.features(classifier, keys)
    readable = [item for item in zip(keys, photos, labels, strict=True) if item[0] in features]
    named = [(key, photo.name) for key, photo, _ in readable]
    narrations = storyteller.begin(named) if storyteller else []
    made_from = classifier.origin | ({"bank": fit.settings.get("bank")} if fit else {})
    weight, bias = classifier.head
    explanations = []
    with progress("Explaining", len(readable)) as bar:
        for position, (key, photo, output) in enumerate(readable):
            row = features.read([key], "rows")[0]
            logits = np.asarray(per_class(weight @ row + bias))
            narration = narrations[position] if narrations else None
            predicted = narration.circuit.prediction if narration else int(logits.argmax())
            prediction = classes.names[predicted]
            label = None if output == UNLABELLED else classes.names[output]
            chain = decomposition = None
            if narration is not None:
                chain = narration.chain(prediction, label, judge)
            if fit is not None:
                best = int(logits[fit.outputs].argmax())
                name = classes.names[fit.outputs[best]]
                decomposition = dataclasses.replace(fit.decompose(row, best), class_name=name)
            explanation = Explanation(
                image=photo.name,
                key=key,
                prediction=prediction,
                logit=float(logits[predicted]),
                label=label,
                chain=chain,
                decomposition=decomposition,
                picture=views.open(key),
                made_from=made_from,
            )
            explanations.append(explanation)
            bar.update()
    return explanations
