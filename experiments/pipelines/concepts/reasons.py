"""Holds the short explanation of a class or a decision, and puts it into words."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from coe_jax.bottleneck import EXCLUSIVE, VALUES

from ...language.template import listed
from .plots import bar_chart

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NAMED = 3  # the most concepts that one sentence names
_SLIGHT = 0.05  # a term below this share of the margin is not worth a word


class Reason(NamedTuple):
    """One of the few reliable concepts that sum up a class."""

    concept: str
    value: float  # for a class, its weight; for a decision, its contribution
    absent: bool = False  # it counts by being absent, as the rival class's concept
    seen: bool | None = None  # whether the encoder finds it in the photo, if that was asked

    @property
    def label(self) -> str:
        """The concept's name, after "not" if it counts by being absent."""
        return f"not {self.concept}" if self.absent else self.concept

    @property
    def poor(self) -> bool:
        """Whether the encoder disagrees with the model about the concept being in the photo."""
        return self.seen is not None and self.seen == self.absent


def percent(share: float) -> str:
    """Formats a share as a percentage, which is never rounded to 0% or 100%."""
    return "over 99%" if share > 0.99 else "under 1%" if share < 0.01 else f"{share:.0%}"


def number(value: float) -> str:
    """Formats a value in its own units: to three digits, or whole if it has more."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclasses.dataclass(frozen=True)
class Reasons:
    """The short explanation of one decision.

    Its `terms`, `rest`, `offset` and `remainder` add up to `margin`. For an independent label that
    is its logit, and for a value the value itself, which has no `probability`.
    """

    class_name: str
    probability: float | None
    against: str | None  # the other class, or None for the mean class
    against_probability: float | None
    margin: float  # by how much the class's logit exceeds the other's
    terms: list[Reason]  # by size
    rest: float  # the summary's other concepts, which are not in the photo
    offset: float
    remainder: float  # all that the summary leaves out
    outputs: str = EXCLUSIVE

    @property
    def leading(self) -> list[Reason]:
        """The terms that add more than a slight share of the margin."""
        if self.outputs != EXCLUSIVE:
            least = _SLIGHT * abs(self.margin - self.offset)
            return [term for term in self.terms if abs(term.value) > least]
        return [term for term in self.terms if term.value > _SLIGHT * abs(self.margin)]

    @property
    def named_share(self) -> float:
        """The share of the margin that comes from leading reasons which the photo bears out."""
        borne_out = sum(term.value for term in self.leading if not term.poor)
        return min(borne_out / self.margin, 1) if self.margin > 0 else 0

    @property
    def effects(self) -> str:
        """The sentences that say how far the leading reasons move a label's logit or a value."""
        clauses = []
        for term in [term for term in self.leading if not term.poor][:_NAMED]:
            subject = f'the lack of "{term.concept}"' if term.absent else f'"{term.concept}"'
            clauses.append(
                f"{subject} {'adds' if term.value > 0 else 'takes off'} {number(abs(term.value))}"
            )
        start = "value" if self.outputs == VALUES else "logit"
        sentence = f"From a {start} of {number(self.offset)}, {listed(clauses)}."
        return (sentence if clauses else "No reliable concept names a reason.") + self.caveat

    @property
    def text(self) -> str:
        """The explanation in one or two sentences."""
        if self.probability is None:
            return f'It puts "{self.class_name}" at {number(self.margin)}. {self.effects}'
        if self.outputs != EXCLUSIVE:
            return f'It gives "{self.class_name}" {percent(self.probability)}. {self.effects}'
        opening = f'It says "{self.class_name}" ({percent(self.probability)})'
        if self.against is not None:
            other = f'"{self.against}" ({percent(self.against_probability or 0)})'
            opening = f'It prefers "{self.class_name}" to {other}'
            if self.margin < 0:
                return f'It puts "{self.class_name}" below {other}.'
        elif self.margin < 0:
            return (
                f'It puts "{self.class_name}" ({percent(self.probability)}) below the mean class.'
            )
        backed = [term for term in self.leading if not term.poor][:_NAMED]
        present = [f'"{term.concept}"' for term in backed if not term.absent]
        absent = [f'"{term.concept}"' for term in backed if term.absent]
        clauses = [f"for {listed(present)}"] if present else []
        if absent:
            clauses.append(f"because it finds no {listed(absent, 'or')}")
        if not clauses:
            sentence = f"{opening}, for no reason that a reliable concept names."
        elif self.named_share >= 0.5:
            sentence = f"{opening} mainly {', and '.join(clauses)}."
        else:
            sentence = f"{opening} partly {', and '.join(clauses)}; most of the reason is unnamed."
        return sentence + self.caveat

    @property
    def caveat(self) -> str:
        """The sentence of `text` that names leading reasons not seen in the photo, or else ""."""
        unseen = [f'"{t.concept}"' for t in self.leading[:_NAMED] if t.poor and not t.absent]
        if not unseen:
            return ""
        return f" It responds as if to {listed(unseen)}, not confirmed in this photo."

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "terms": [term._asdict() for term in self.terms]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Reasons":
        return cls(**{**stored, "terms": [Reason(**term) for term in stored["terms"]]})

    def plot(self) -> "Figure":
        """Draws the terms as a bar chart."""
        title = f"Why {self.class_name}" + (f", not {self.against}" if self.against else "")
        return bar_chart(
            self.terms,
            title,
            f"contribution to the {'value' if self.outputs == VALUES else 'logit'}",
        )


def decision_terms(
    concepts: Sequence[str],
    weight: np.ndarray,
    scores: np.ndarray,
    rivals_own: np.ndarray | None,
    seen: np.ndarray | None,
) -> list[Reason]:
    """Lists the summary's concepts that count in one decision, the largest contribution first.

    They are those that score above zero, and those of the rival class (marked in `rivals_own`) that
    count by being absent. Where there is no rival, all count.
    """
    values, shown = weight * scores, weight != 0
    if rivals_own is not None:
        shown &= (scores > 0) | (rivals_own & (values > 0))
    order = sorted(np.flatnonzero(shown).tolist(), key=lambda m: -abs(values[m]))
    return [
        Reason(
            concepts[m],
            float(values[m]),
            bool(scores[m] < 0),
            None if seen is None else bool(seen[m]),
        )
        for m in order
    ]
