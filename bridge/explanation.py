"""One image's prediction, explained by the chain, by concepts, or by both."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from bridge.bottleneck.named import ConceptFit, Decomposition
from bridge.chain.circuits import find_circuit
from bridge.chain.descriptions import Descriptions
from bridge.chain.narration import Chain, narrate
from bridge.chain.views import Views
from bridge.inputs.classes import Classes
from bridge.inputs.folders import Photo
from bridge.progress import progress
from coe_jax.bottleneck.model import per_class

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

    @property
    def correct(self) -> bool | None:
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
        plain = ("image", "prediction", "logit", "label", "correct", "text")
        return {
            "format_version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in plain},
            "chain": self.chain and self.chain.to_json(),
            "decomposition": self.decomposition and self.decomposition.to_json(),
        }


def explain_photos(
    views: Views,
    classes: Classes,
    photos: Sequence[Photo],
    labels: Sequence[int],
    fit: ConceptFit | None,
    atlas: Descriptions | None,
    judge: bool,
) -> list[Explanation]:
    """Explains the readable photos. Channels that several share are described once."""
    keys = views.extractor.identify(photos)
    features = views.extractor.features(views.classifier, keys)
    readable = [item for item in zip(keys, photos, labels, strict=True) if item[0] in features]
    circuits = {}
    if atlas is not None:
        with progress("Circuits", len(readable)) as bar:
            for key, _, _ in readable:
                circuits[key] = find_circuit(atlas.survey, key)
                bar.update()
        atlas.describe([n for circuit in circuits.values() for n in circuit.numbers], len(circuits))
    weight, bias = views.classifier.head
    explanations = []
    with progress("Explaining", len(readable)) as bar:
        for key, photo, output in readable:
            row = features.read([key], "rows")[0]
            logits = np.asarray(per_class(weight @ row + bias))
            predicted = circuits[key].prediction if atlas else int(logits.argmax())
            prediction = classes.names[predicted]
            label = classes.names[output] if output >= 0 else None
            decomposition = None
            if fit is not None:
                best = int(logits[fit.outputs].argmax())
                name = classes.names[fit.outputs[best]]
                decomposition = dataclasses.replace(fit.decompose(row, best), class_name=name)
            chain = narrate(atlas, key, circuits[key], prediction, label, judge) if atlas else None
            logit = float(logits[predicted])
            explanations.append(
                Explanation(
                    photo.name, key, prediction, logit, label, chain, decomposition, views[key]
                )
            )
            bar.update()
    return explanations
