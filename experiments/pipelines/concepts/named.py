"""Defines `ConceptFit`: a fitted bottleneck with the names of its concepts and classes."""

import dataclasses
import difflib
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

import coe_jax
from bridge.errors import require_bridge
from coe_jax.arrays import ArrayLike, as_float
from coe_jax.bottleneck import (
    EXCLUSIVE,
    MOST_FOR,
    STEPS,
    VALUES,
    Method,
    Reliability,
    Summary,
    per_class,
    probabilities,
    to_bytes,
)
from coe_jax.files import PathLike, check_version

from ...inputs.classes import Classes
from ...workdir import upgrades
from ..display import Displayed, Table
from .evidence import Evidence, Gallery
from .plots import bar_chart
from .reasons import Reason, Reasons, decision_terms
from .terms import POOR_R2, Decomposition, Term

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 4


def reliable_concepts(
    reliability: Reliability, r2: Sequence[float | None], renamed: np.ndarray
) -> np.ndarray:
    """Marks the concepts that pass their tests.

    One that was tested as a word must also predict that word better than its mean does. One that
    is `renamed` after a cue no longer claims its word, so its AUC is enough.
    """
    if reliability.look_alikes is None:
        return reliability.passed
    as_word = reliability.passed & np.array([value is not None and value > 0 for value in r2])
    return np.where(renamed, reliability._replace(look_alikes=None).passed, as_word)


@dataclasses.dataclass(frozen=True, repr=False)
class ConceptFit(Displayed):
    """A fitted concept bottleneck with names, as `Run.fit` and `Run.fit_arrays` return it.

    Its methods take a class by name or by position.
    """

    cbm: coe_jax.ConceptBottleneck
    concept_names: list[str]
    class_aliases: list[list[str]]
    outputs: list[int]  # each class's output in the whole model
    r2: list[float | None]  # on test images if there were enough, else on held-out ones
    settings: dict[str, Any]
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    examples: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    # These are kept as they are stored. A fit of format version 1 has none of them.
    stored_summary: dict[str, Any] = dataclasses.field(default_factory=dict)
    reliability: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    gallery: dict[str, Any] = dataclasses.field(default_factory=dict)
    stored_intervals: list[list[float]] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        return (
            f"<ConceptFit of {len(self.class_names)} classes over {len(self.concept_names)} "
            f"concepts, of which {self.reliable.sum()} are reliable>"
        )

    def table(self) -> Table:
        """Returns a table with a row for each class and each of its `reasons`."""
        return Table(
            {"class": name, "concept": reason.concept, "weight": reason.value}
            for index, name in enumerate(self.class_names)
            for reason in self.reasons(index)
        )

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        """Each concept's position by its name. A repeated name gets its first position."""
        return {name: m for m, name in reversed(list(enumerate(self.concept_names)))}

    @property
    def words(self) -> list[str]:
        """The word that each concept was fitted to.

        It differs from the concept's name where the concept was renamed after a cue of the audit.
        """
        return self.settings.get("words", self.concept_names)

    @property
    def renamed(self) -> np.ndarray:
        """Marks the concepts whose names are not their `words`."""
        return np.array(self.words) != np.array(self.concept_names)

    @functools.cached_property
    def _classes(self) -> Classes:
        return Classes(self.class_aliases)

    @property
    def class_names(self) -> list[str]:
        """The fitted classes, in the order of the rows of `importance`."""
        return self._classes.names

    def _by_class(self, rows: ArrayLike) -> np.ndarray:
        """Returns one row for each of `class_names`, from one for each row of the head."""
        return np.asarray(per_class(rows, self.cbm.outputs))

    @functools.cached_property
    def importance(self) -> np.ndarray:
        """The importance Γ of each concept for each class, as (classes, concepts).

        There is one row per class name, so a single logit of two rival classes has two.
        """
        return self._by_class(self.cbm.global_importance())

    @functools.cached_property
    def poor(self) -> np.ndarray:
        """Marks the concepts that the features cannot predict."""
        return np.array([r2 is None or r2 < POOR_R2 for r2 in self.r2])

    @functools.cached_property
    def reliable(self) -> np.ndarray:
        """Marks the concepts whose scores track their names. Only these are offered as reasons."""
        if not self.reliability:
            return ~self.poor
        measured = Reliability(**{name: np.array(v) for name, v in self.reliability.items()})
        return reliable_concepts(measured, self.r2, self.renamed)

    @functools.cached_property
    def summary(self) -> Summary:
        """The summary of each class by at most ten concepts.

        It has a `weight` (classes, concepts) and an `offset` (classes,), such that logit − mean
        logit = cbm.concepts(f) @ weight.T + offset + remainder; for outputs that are not exclusive,
        that sum is the output itself. A fit that was edited, or made by
        the first release, has the largest reliable weights of its full sum.
        """
        weight = np.zeros(self.importance.shape, np.float32)
        if not self.stored_summary:
            candidates = np.maximum(self.importance, 0) * self.reliable
            leading = np.argsort(-candidates, axis=1, kind="stable")[:, :MOST_FOR]
            np.put_along_axis(weight, leading, np.take_along_axis(candidates, leading, 1), 1)
            return Summary(weight, self._by_class(self.cbm.offsets()))
        for index, concept, value in self.stored_summary["weight"]:
            weight[index, concept] = value
        return Summary(weight, np.array(self.stored_summary["offset"], np.float32))

    def with_summary(self, summary: Summary) -> "ConceptFit":
        """Returns a copy of this fit with another summary.

        Args:
            summary: The new one, with the shapes of `summary`.
        """
        weight = np.asarray(summary.weight)
        entries = [[k, m, float(weight[k, m])] for k, m in np.argwhere(weight).tolist()]
        stored = {"weight": entries, "offset": summary.offset.tolist()}
        return dataclasses.replace(self, stored_summary=stored)

    def reasons(self, name: str | int) -> list[Reason]:
        """Lists a class's concepts in the `summary`: those for it, then those against it.

        Within each of the two groups, the strongest comes first.

        Args:
            name: A class, by name or position.
        """
        weight = np.asarray(self.summary.weight[self._classes.index(name)])
        order = sorted(np.flatnonzero(weight), key=lambda m: (weight[m] < 0, -abs(weight[m])))
        return [Reason(self.concept_names[m], float(weight[m])) for m in order]

    def intervals(self, name: str | int) -> Table:
        """Returns error bars for a class's twelve largest weights, if the fit had `resamples`.

        Each `concept` has its `weight` in `importance`, the `low` and `high` ends of a 90%
        interval, and likewise its `best_rank` and `worst_rank` in the class.

        Args:
            name: A class, by name or position.
        """
        index, ends = self._classes.index(name), ("low", "high", "best_rank", "worst_rank")
        rows: list[dict[str, Any]] = [
            {"concept": self.concept_names[int(m)], "weight": float(self.importance[index, int(m)])}
            | dict(zip(ends, values, strict=True))
            for class_index, m, *values in self.stored_intervals
            if class_index == index
        ]
        return Table(sorted(rows, key=lambda row: -row["weight"]))

    def evidence(self, concept: str) -> Evidence:
        """Returns a concept's reliability, and its highest- and lowest-scoring training photos.

        Args:
            concept: Its name.
        """
        m, gallery, measured = self.concept_index(concept), Gallery(self.gallery), self.reliability
        return Evidence(
            concept,
            reliable=bool(self.reliable[m]),
            look_alikes=measured["look_alikes"][m] if "look_alikes" in measured else None,
            reliability=measured["value"][m] if measured else None,
            interval=(measured["low"][m], measured["high"][m]) if measured else None,
            highest=gallery.extreme(m, "highest"),
            lowest=gallery.extreme(m, "lowest"),
        )

    def why(
        self,
        features: ArrayLike,
        name: str | int | None = None,
        against: str | int | None = None,
        seen: ArrayLike | None = None,
    ) -> Reasons:
        """Explains one image's decision by the concepts of the `summary`.

        Probabilities are among the fitted classes.

        Args:
            features: (features,), as from `Run.features`.
            name: A class, by name or position; by default the predicted one.
            against: A class to set it against, such as the label; by default the mean class.
            seen: Marks the concepts that are known to be in the photo.
        """
        scores = np.asarray(self.cbm.concepts(features))
        if scores.ndim != 1:
            raise ValueError("why takes the features of one image, as a vector.")
        head_logits = np.asarray(self.cbm.classify(scores), np.float64)
        if self.cbm.outputs != EXCLUSIVE:
            if against is not None:
                raise ValueError(f"{self.cbm.outputs} outputs have no rivals to be set against.")
            return self._why_output(scores, head_logits, self._explained(name, head_logits), seen)
        logits, chances = np.asarray(per_class(head_logits), np.float64), probabilities(head_logits)
        ranking = np.argsort(-logits, kind="stable").tolist()
        index = ranking[0] if name is None else self._classes.index(name)
        ranking.remove(index)
        rival = ranking[0] if against is None else self._classes.index(against)
        weights, offsets = map(np.asarray, self.summary)
        weight, offset, margin = weights[index], offsets[index], logits[index] - logits.mean()
        if against is not None:
            # A single logit already is the one class's margin over the other.
            halved = 0.5 if len(head_logits) == 1 else 1
            weight, offset = halved * (weight - weights[rival]), halved * (offset - offsets[rival])
            margin = halved * (logits[index] - logits[rival])
        terms = decision_terms(self.concept_names, weight, scores, weights[rival] > 0, seen)
        explained = float(weight @ scores)
        return Reasons(
            self.class_names[index],
            probability=float(chances[index]),
            against=None if against is None else self.class_names[rival],
            against_probability=None if against is None else float(chances[rival]),
            margin=float(margin),
            terms=terms,
            rest=explained - sum(term.value for term in terms),
            offset=float(offset),
            remainder=float(margin - explained - offset),
        )

    def _explained(self, name: str | int | None, logits: np.ndarray) -> int:
        """Returns the named class's position, or by default the leading one's."""
        if name is None and self.cbm.outputs == VALUES and len(logits) > 1:
            raise ValueError(f"Name the value to explain: {', '.join(self.class_names)}.")
        return int(logits.argmax()) if name is None else self._classes.index(name)

    def _why_output(
        self, scores: np.ndarray, outputs: np.ndarray, index: int, seen: ArrayLike | None
    ) -> Reasons:
        """Explains an independent label's logit, or a value, by the concepts of the `summary`."""
        weight, offset = (np.asarray(part)[index] for part in self.summary)
        return Reasons(
            self.class_names[index],
            probability=None
            if self.cbm.outputs == VALUES
            else float(special.expit(outputs[index])),
            against=None,
            against_probability=None,
            margin=float(outputs[index]),
            terms=decision_terms(self.concept_names, weight, scores, None, seen),
            rest=0,
            offset=float(offset),
            remainder=float(outputs[index] - weight @ scores - offset),
            outputs=self.cbm.outputs,
        )

    def top_concepts(self, name: str | int, k: int = 10) -> list[Term]:
        """Lists the concepts that speak most for a class in the full sum. See also `reasons`.

        Args:
            name: A class, by name or position.
            k: How many.
        """
        values = self.importance[self._classes.index(name)]
        return terms_of(self, values, np.argsort(-values, kind="stable")[:k])

    def contrast(self, first: str | int, second: str | int, k: int = 10) -> list[Term]:
        """Lists the concepts that best tell two classes apart. Positive ones speak for `first`.

        Args:
            first: A class, by name or position.
            second: Another.
            k: How many, half for each.
        """
        values = np.asarray(self.cbm.contrast(*map(self._classes.index, (first, second))))
        order = np.argsort(-values, kind="stable")
        if k < len(order):
            order = np.concatenate([order[: k - k // 2], order[len(order) - k // 2 :]])
        return terms_of(self, values, order)

    def similar_classes(self, count: int) -> list[tuple[int, int]]:
        """Finds the pairs of classes whose importances are most alike.

        Pairs of classes that are not yet in a pair are preferred.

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
        """Splits one image's logit for a class into the contributions of all concepts.

        Args:
            features: (features,), as from `Run.features`.
            name: A class, by name or position; by default the predicted one.
            k: How many concepts to list.
        """
        scores = np.asarray(self.cbm.concepts(features))
        if scores.ndim != 1:
            raise ValueError("decompose takes the features of one image, as a vector.")
        logits, offsets = map(self._by_class, (self.cbm.classify(scores), self.cbm.offsets()))
        index = self._explained(name, logits)
        mean = logits.mean() if self.cbm.outputs == EXCLUSIVE else 0
        values = self.importance[index] * scores
        sizes = np.abs(values)
        order = np.argsort(-sizes, kind="stable")
        return Decomposition(
            self.class_names[index],
            logit=float(logits[index]),
            deviation=float(logits[index] - mean),
            terms=terms_of(self, values, order[:k], scores < 0),
            rest=float(values[order[k:]].sum()),
            offset=float(offsets[index]),
            poor_share=float(sizes[~self.reliable].sum() / (sizes.sum() or 1)),
            outputs=self.cbm.outputs,
        )

    def intervene(self, features: ArrayLike, values: Mapping[str, float]) -> dict[str, float]:
        """Returns one image's logits after setting some concept scores. Zero removes a concept.

        Args:
            features: (features,), as from `Run.features`.
            values: The new scores, by concept.
        """
        scores = np.array(self.cbm.concepts(features))
        if scores.ndim != 1:
            raise ValueError("intervene takes the features of one image, as a vector.")
        scores[[self.concept_index(name) for name in values]] = list(values.values())
        logits = self._by_class(self.cbm.classify(scores))
        return dict(zip(self.class_names, logits.tolist(), strict=True))

    def flip(self, features: ArrayLike) -> dict[str, float] | None:
        """Finds the fewest concept scores to set for the prediction to change.

        Returns the new scores by concept, the most effective first. Scores may move as far as two
        standard deviations from the mean, or to 0 and 1 if they were annotated. Returns `None` if
        that is not enough.

        Args:
            features: (features,), as from `Run.features`.
        """
        bounds = (-2.0, 2.0) if self.settings["z_scored"] else (0.0, 1.0)
        flip = coe_jax.fewest_changes(self.cbm, as_float(features), *bounds)
        order = np.argsort(-flip.gains)[: int(flip.changed.sum())]
        return {self.concept_names[m]: float(flip.scores[m]) for m in order} or None

    def without(self, *concepts: str) -> "ConceptFit":
        """Returns a fit in which these concepts always score zero.

        Unlike this fit, which has the classifier's own logits, the result is a new model.

        Args:
            *concepts: Their names.
        """
        removed = np.isin(np.arange(len(self.concept_names)), [*map(self.concept_index, concepts)])
        cbm = coe_jax.remove_concepts(self.cbm, removed)
        settings = {
            **self.settings,
            "key": None,
            "removed": [*self.settings.get("removed", []), *concepts],
        }
        # What was measured on this fit does not hold for the new one.
        return dataclasses.replace(
            self,
            cbm=cbm,
            settings=settings,
            metrics={},
            examples=[],
            stored_summary={},
            stored_intervals=[],
        )

    def torch_head(self) -> Any:
        """Returns a `torch.nn.Linear` for the fitted classes, to replace the model's last layer."""
        require_bridge("torch")
        from bridge.models.rewriting import linear_layer

        return linear_layer(np.array(self.cbm.head_weight), np.array(self.cbm.head_bias))

    def concept_index(self, name: str) -> int:
        """Returns a concept's position in `concept_names`.

        Args:
            name: Its name.
        """
        if name not in self._positions:
            close = difflib.get_close_matches(name, self.concept_names, 3, cutoff=0)
            raise ValueError(f"The bank has no concept {name!r}; the closest are {close}.")
        return self._positions[name]

    def plot_class(self, name: str | int, k: int = 10) -> "Figure":
        """Draws `top_concepts` as a bar chart.

        Args:
            name: A class, by name or position.
            k: How many concepts.
        """
        title = self.class_names[self._classes.index(name)]
        return bar_chart(self.top_concepts(name, k), title, "importance")

    def plot_contrast(self, first: str | int, second: str | int, k: int = 10) -> "Figure":
        """Draws `contrast` as a bar chart.

        Args:
            first: A class, by name or position.
            second: Another.
            k: How many concepts.
        """
        names = [self.class_names[self._classes.index(name)] for name in (first, second)]
        axis = f"← {names[1]}    |    {names[0]} →"
        return bar_chart(self.contrast(first, second, k), " against ".join(names), axis)

    def save(self, path: PathLike) -> None:
        """Writes the fit to one file, which `coe_jax.load` reads too.

        Args:
            path: The file to write.
        """
        coe_jax.save(path, self.cbm, _metadata(self))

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
        fields["settings"] = upgrades.made_from(fields["settings"])
        return cls(_with_method(cbm, fields["settings"]), **fields)


def _with_method(
    cbm: coe_jax.ConceptBottleneck, settings: Mapping[str, Any]
) -> coe_jax.ConceptBottleneck:
    """Gives a bottleneck that an earlier release stored the method that its settings record."""
    if cbm.method is not None:
        return cbm
    preset, solver = settings.get("preset", "default"), settings.get("solver", "whitened")
    method = Method(
        preset, solver, settings.get("concepts_per_class"), coupled=bool(settings.get("places"))
    )
    return dataclasses.replace(cbm, method=method, steps=settings.get("steps") or STEPS[solver])


def terms_of(
    fit: ConceptFit, values: np.ndarray, order: np.ndarray, absent: np.ndarray | None = None
) -> list[Term]:
    """Returns a `Term` with its value for each concept whose position is in `order`."""
    return [
        Term(
            fit.concept_names[m],
            float(values[m]),
            fit.r2[m],
            absent is not None and bool(absent[m]),
            bool(fit.reliable[m]),
        )
        for m in order
    ]


def _metadata(fit: ConceptFit) -> dict[str, Any]:
    """Returns what is stored beside the bottleneck: the other fields and the format's version."""
    names = (field.name for field in dataclasses.fields(fit) if field.name != "cbm")
    return {"format_version": FORMAT_VERSION, **{name: getattr(fit, name) for name in names}}


def file_content(fit: ConceptFit) -> bytes:
    """Returns the bytes that `ConceptFit.save` would write."""
    return to_bytes(fit.cbm, _metadata(fit))
