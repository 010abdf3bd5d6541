"""A fitted bottleneck together with the names of its concepts and classes."""

import dataclasses
import difflib
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import coe_jax
from bridge.errors import require_bridge
from coe_jax.arrays import ArrayLike, as_float
from coe_jax.bottleneck.model import per_class
from coe_jax.files import PathLike, check_version

from ...inputs.classes import Classes

if TYPE_CHECKING:
    import torch
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
# Below this held-out R², a score says little about the concept that it is named after.
POOR_R2 = 0.1


class Term(NamedTuple):
    """One concept's part in a class, a contrast or a decision."""

    concept: str
    value: float
    r2: float | None  # held out; None for a concept that was constant
    absent: bool = False  # in a decision: the score is below zero

    @property
    def poor(self) -> bool:
        return self.r2 is None or self.r2 < POOR_R2

    @property
    def label(self) -> str:
        return f"not {self.concept}" if self.absent else self.concept


@dataclasses.dataclass(frozen=True)
class Decomposition:
    """One decision as a sum: `terms`, `rest` and `offset` add up to `deviation` (Eq. 6)."""

    class_name: str
    logit: float
    deviation: float  # the logit minus the mean logit of the fitted classes
    terms: list[Term]  # the largest contributions, by size
    rest: float  # all other concepts
    offset: float
    poor_share: float  # of all contributions' sizes, the part of poorly predicted concepts

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "terms": [term._asdict() for term in self.terms]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Decomposition":
        return cls(**{**stored, "terms": [Term(**term) for term in stored["terms"]]})

    def plot(self) -> "Figure":
        return _plot(self.terms, f"Why {self.class_name}", "contribution to the logit")


@dataclasses.dataclass(frozen=True)
class ConceptFit:
    """What `Run.fit` and `Run.fit_arrays` return. Classes go by name or by position."""

    cbm: coe_jax.ConceptBottleneck = dataclasses.field(repr=False)
    concept_names: list[str] = dataclasses.field(repr=False)
    class_aliases: list[list[str]] = dataclasses.field(repr=False)
    outputs: list[int] = dataclasses.field(repr=False)  # each class's output in the whole model
    r2: list[float | None] = dataclasses.field(repr=False)  # on test images, if there were any
    settings: dict[str, Any]
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    examples: list[dict[str, Any]] = dataclasses.field(default_factory=list, repr=False)

    @functools.cached_property
    def _classes(self) -> Classes:
        return Classes(self.class_aliases)

    @property
    def class_names(self) -> list[str]:
        """The fitted classes, in the order of the rows of `importance`."""
        return self._classes.names

    @functools.cached_property
    def importance(self) -> np.ndarray:
        """Γ with one row per class name, so two for a single-logit head."""
        return np.asarray(per_class(self.cbm.global_importance()))

    @functools.cached_property
    def poor(self) -> np.ndarray:
        """Marks the concepts that the features cannot predict."""
        return np.array([r2 is None or r2 < POOR_R2 for r2 in self.r2])

    def top_concepts(self, name: str | int, k: int = 10) -> list[Term]:
        """The concepts that speak most for a class.

        Args:
            name: A class, by name or position.
            k: How many.
        """
        values = self.importance[self._classes.index(name)]
        return self._terms(values, np.argsort(-values, kind="stable")[:k])

    def contrast(self, first: str | int, second: str | int, k: int = 10) -> list[Term]:
        """The concepts that best tell two classes apart; positive ones speak for `first`.

        Args:
            first: A class, by name or position.
            second: Another.
            k: How many, half for each.
        """
        values = np.asarray(self.cbm.contrast(*map(self._classes.index, (first, second))))
        order = np.argsort(-values, kind="stable")
        if k < len(order):
            order = np.concatenate([order[: k - k // 2], order[len(order) - k // 2 :]])
        return self._terms(values, order)

    def similar_classes(self, count: int) -> list[tuple[int, int]]:
        """Pairs of classes with the most alike importances; a class repeats only if it must.

        Args:
            count: How many pairs of positions to return.
        """
        cosines = np.asarray(coe_jax.cosine_similarity(self.importance, self.importance))
        alike = np.triu(cosines + 2, k=1)  # shifted, so that zero can mean "taken"
        pairs: list[tuple[int, int]] = []
        while alike.any() and len(pairs) < count:
            first, second = map(int, np.unravel_index(alike.argmax(), alike.shape))
            pairs.append((first, second))
            alike[first, second] = 0
            alike[[first, second]] /= 4
            alike[:, [first, second]] /= 4
        return pairs

    def decompose(
        self, features: ArrayLike, name: str | int | None = None, k: int = 12
    ) -> Decomposition:
        """One image's decision from its features, for the predicted class or a given one.

        Args:
            features: (features,), as from `Run.features`.
            name: A class, by name or position; by default the predicted one.
            k: How many concepts to list.
        """
        scores = np.asarray(self.cbm.concepts(features))
        if scores.ndim != 1:
            raise ValueError("decompose takes the features of one image, as a vector.")
        logits, offsets = per_class(self.cbm.classify(scores)), per_class(self.cbm.offsets())
        index = int(logits.argmax()) if name is None else self._classes.index(name)
        values = self.importance[index] * scores
        sizes = np.abs(values)
        order = np.argsort(-sizes, kind="stable")
        return Decomposition(
            self.class_names[index],
            logit=float(logits[index]),
            deviation=float(logits[index] - logits.mean()),
            terms=self._terms(values, order[:k], scores < 0),
            rest=float(values[order[k:]].sum()),
            offset=float(offsets[index]),
            poor_share=float(sizes[self.poor].sum() / (sizes.sum() or 1)),
        )

    def intervene(self, features: ArrayLike, values: Mapping[str, float]) -> dict[str, float]:
        """One image's logits with some concept scores set. Zero removes a concept.

        Args:
            features: (features,), as from `Run.features`.
            values: The new scores, by concept.
        """
        scores = np.array(self.cbm.concepts(features))
        if scores.ndim != 1:
            raise ValueError("intervene takes the features of one image, as a vector.")
        scores[[self._concept(name) for name in values]] = list(values.values())
        logits = per_class(self.cbm.classify(scores))
        return dict(zip(self.class_names, logits.tolist(), strict=True))

    def flip(self, features: ArrayLike) -> dict[str, float] | None:
        """The fewest concept scores to set for the prediction to change, most telling first.

        Scores may move as far as two standard deviations from the mean, or to 0 and 1 if they
        were annotated. `None` if that is not enough.

        Args:
            features: (features,), as from `Run.features`.
        """
        bounds = (-2.0, 2.0) if self.settings["z_scored"] else (0.0, 1.0)
        flip = coe_jax.fewest_changes(self.cbm, as_float(features), *bounds)
        order = np.argsort(-flip.gains)[: int(flip.changed.sum())]
        return {self.concept_names[m]: float(flip.scores[m]) for m in order} or None

    def without(self, *concepts: str) -> "ConceptFit":
        """The fit in which these concepts always score zero. Unlike this one, it is a new model.

        Args:
            *concepts: Their names.
        """
        removed = np.isin(np.arange(len(self.concept_names)), [*map(self._concept, concepts)])
        cbm = coe_jax.remove_concepts(self.cbm, removed)
        settings = {
            **self.settings,
            "key": None,
            "removed": [*self.settings.get("removed", []), *concepts],
        }
        return dataclasses.replace(self, cbm=cbm, settings=settings, metrics={}, examples=[])

    def torch_head(self) -> "torch.nn.Linear":
        """The last layer for the fitted classes, to put in place of the model's own."""
        require_bridge("torch")
        import torch

        classes, features = self.cbm.head_weight.shape
        head = torch.nn.Linear(features, classes)
        arrays = {"weight": self.cbm.head_weight, "bias": self.cbm.head_bias}
        head.load_state_dict(
            {name: torch.tensor(np.array(value)) for name, value in arrays.items()}
        )
        return head

    def _concept(self, name: str) -> int:
        if name not in self.concept_names:
            close = difflib.get_close_matches(name, self.concept_names, 3, cutoff=0)
            raise ValueError(f"The bank has no concept {name!r}; the closest are {close}.")
        return self.concept_names.index(name)

    def plot_class(self, name: str | int, k: int = 10) -> "Figure":
        """`top_concepts` as a bar chart.

        Args:
            name: A class, by name or position.
            k: How many concepts.
        """
        title = self.class_names[self._classes.index(name)]
        return _plot(self.top_concepts(name, k), title, "importance")

    def plot_contrast(self, first: str | int, second: str | int, k: int = 10) -> "Figure":
        """`contrast` as a bar chart.

        Args:
            first: A class, by name or position.
            second: Another.
            k: How many concepts.
        """
        names = [self.class_names[self._classes.index(name)] for name in (first, second)]
        axis = f"← {names[1]}    |    {names[0]} →"
        return _plot(self.contrast(first, second, k), " against ".join(names), axis)

    def save(self, path: PathLike) -> None:
        """Writes one file, which `coe_jax.load` reads too.

        Args:
            path: Where to.
        """
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        coe_jax.save(path, fields.pop("cbm"), {"format_version": FORMAT_VERSION, **fields})

    @classmethod
    def load(cls, path: PathLike) -> "ConceptFit":
        """Reads what `save` wrote.

        Args:
            path: The file, such as a work folder's `model.npz`.
        """
        cbm, fields = coe_jax.load_with_metadata(path)
        if "concept_names" not in fields:
            raise ValueError(f"{path} holds a bottleneck without names; use coe_jax.load.")
        check_version(path, fields.pop("format_version", None), FORMAT_VERSION)
        return cls(cbm, **fields)

    def _terms(
        self, values: np.ndarray, order: np.ndarray, absent: np.ndarray | None = None
    ) -> list[Term]:
        return [
            Term(
                self.concept_names[m],
                float(values[m]),
                self.r2[m],
                absent is not None and bool(absent[m]),
            )
            for m in order
        ]


def _plot(terms: Sequence[Term], title: str, axis: str) -> "Figure":
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6, 1.1 + 0.28 * len(terms)), layout="constrained")
    pyplot.close(figure)  # or a notebook would show it twice
    axes.barh(
        range(len(terms)),
        [term.value for term in terms],
        color=["#2a6fb0" if term.value >= 0 else "#c8611f" for term in terms],
        hatch=["///" if term.poor else "" for term in terms],
        edgecolor="white",
    )
    # Names are the user's text: a dollar sign must not start a formula.
    axes.set_yticks(range(len(terms)), [term.label for term in terms], parse_math=False)
    axes.set_title(title, parse_math=False)
    note = "\nhatched: poorly predicted" if any(term.poor for term in terms) else ""
    axes.set_xlabel(axis + note, parse_math=False)
    axes.axvline(0, color="0.4", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    return figure
