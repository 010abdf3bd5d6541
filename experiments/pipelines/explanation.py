"""Defines `Explanation`: one photo's answer, its cause, its concepts and its circuit."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from coe_jax.bottleneck import EXCLUSIVE

from ..language.facts import Belief, Focus
from .audit.what_if import WhatIf
from .chain.chain import Chain
from .concepts.reasons import Reasons
from .concepts.terms import Decomposition
from .display import Displayed, Table

FORMAT_VERSION = 4


class FocusTrial(NamedTuple):
    """The photo as it is, without its focus, and after the control edit, each with its answer."""

    answers: list[str]
    probabilities: Sequence[float | None]  # `None` where the answers are numbers themselves
    pictures: list[Image.Image]


class ShownLookAlike(NamedTuple):
    """A region of another photo that the model takes to be like the focus."""

    image: str  # that photo's name
    outline: str  # an SVG path, in hundredths of the picture
    similarity: float
    picture: Image.Image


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
    account: str
    focus: Focus
    trial: FocusTrial
    look_alikes: list[ShownLookAlike]  # in photos of the predicted class, the nearest first
    built_on: list[str]  # which of the work folder's "fit", "atlas" and "audit" it used
    beliefs: list[Belief]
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
    # For other than rival classes, `prediction` names the output, and `logit` is its value.
    outputs: str = EXCLUSIVE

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
            return self.reasons.text if self.reasons else None
        if not self.has_reasons:
            return (
                f'"{self.prediction}" is not among the fitted classes, so no concept explains it. '
                "Fit again with that class among them (--classes)."
            )
        return f"{self.reasons.text} {self.contrast.text.removesuffix(self.reasons.caveat)}"

    @property
    def text(self) -> str:
        """Tells in one paragraph what the answer rests on, and what the model took that for."""
        return self.account

    def to_json(self) -> dict[str, Any]:
        """Returns everything but the pictures, as plain values."""
        plain = ("image", "prediction", "logit", "probability", "found", "label", "correct", "text")
        return {
            "format_version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in plain},
            "outputs": self.outputs,
            "made_from": self.made_from,
            "built_on": self.built_on,
            "focus": self.focus.to_json(),
            "trial": {"answers": self.trial.answers, "probabilities": self.trial.probabilities},
            "look_alikes": [
                {"image": alike.image, "outline": alike.outline, "similarity": alike.similarity}
                for alike in self.look_alikes
            ],
            "beliefs": [belief._asdict() for belief in self.beliefs],
            "reasons": self.reasons and self.reasons.to_json(),
            "contrast": self.contrast and self.contrast.to_json(),
            "what_ifs": [what_if.to_json() for what_if in self.what_ifs],
            "chain": self.chain and self.chain.to_json(),
            "decomposition": self.decomposition and self.decomposition.to_json(),
        }
