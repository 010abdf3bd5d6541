"""Holds the full sum: every concept's part in a class or a decision."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

from coe_jax.bottleneck import EXCLUSIVE

from .plots import bar_chart

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Below this held-out R², a score says little about the concept that it is named after.
POOR_R2 = 0.1


class Term(NamedTuple):
    """One concept's part in a class, a contrast or a decision."""

    concept: str
    value: float
    r2: float | None  # held out; None for a concept that was constant
    absent: bool = False  # in a decision: the score is below zero
    reliable: bool | None = None  # as the fit's `reliable`; None in what earlier releases stored

    @property
    def poor(self) -> bool:
        """Whether the concept's score has not been shown to track its word."""
        if self.reliable is not None:
            return not self.reliable
        return self.r2 is None or self.r2 < POOR_R2

    @property
    def label(self) -> str:
        """The concept's name, after "not" if its score is below zero."""
        return f"not {self.concept}" if self.absent else self.concept


@dataclasses.dataclass(frozen=True)
class Decomposition:
    """One decision as a sum: `terms`, `rest` and `offset` add up to `deviation` (Eq. 6)."""

    class_name: str
    logit: float
    deviation: float  # the logit minus the mean logit of the fitted classes, if they are rivals
    terms: list[Term]  # the largest contributions, by size
    rest: float  # all other concepts
    offset: float
    poor_share: float  # of all contributions' sizes, the part of concepts that are not reliable
    outputs: str = EXCLUSIVE

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "terms": [term._asdict() for term in self.terms]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Decomposition":
        return cls(**{**stored, "terms": [Term(**term) for term in stored["terms"]]})

    def plot(self) -> "Figure":
        """Draws the terms as a bar chart."""
        return bar_chart(self.terms, f"Why {self.class_name}", "contribution to the logit")
