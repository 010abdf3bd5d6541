"""Explains single photos by the concepts of a fit."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bridge.errors import UnsupportedArchitectureError
from coe_jax.bottleneck import per_class, probabilities

from ...workdir.cached import CachedModels
from .named import ConceptFit
from .reasons import Reasons
from .terms import Decomposition

_MAPPED = 4


class ByConcepts(NamedTuple):
    """One photo's explanation by concepts: the full sum, the summary, and a contrast.

    All three are about the leading class among those that were fitted.
    """

    decomposition: Decomposition
    reasons: Reasons
    contrast: Reasons

    @property
    def present(self) -> list[str]:
        """Names the concepts that the model finds in the photo, in the summary or the contrast."""
        terms = *self.reasons.terms, *self.contrast.terms
        return list(dict.fromkeys(term.concept for term in terms if not term.absent))

    @property
    def leading(self) -> list[str]:
        """Names the first few concepts that speak for the decision by being present."""
        terms = self.reasons.terms
        return [term.concept for term in terms if term.value > 0 and not term.absent][:_MAPPED]

    def with_seen(self, seen: Mapping[str, bool]) -> "ByConcepts":
        """Returns a copy whose terms say whether their concepts are in the photo."""

        def marked(reasons: Reasons) -> Reasons:
            terms = [term._replace(seen=seen.get(term.concept)) for term in reasons.terms]
            return dataclasses.replace(reasons, terms=terms)

        return self._replace(reasons=marked(self.reasons), contrast=marked(self.contrast))


class ConceptExplainer:
    """Explains photos' predictions by a fit's concepts, and maps where those act."""

    def __init__(self, fit: ConceptFit, models: CachedModels):
        self.fit, self._models = fit, models
        fingerprint = models.classifier.fingerprint
        self._maps = models.cache.memoised(self._compute_maps, "decisions", fingerprint, "concepts")

    def explain(
        self, features: np.ndarray, logits: np.ndarray, names: Sequence[str], rival: int | None
    ) -> ByConcepts:
        """Explains the leading fitted class for one photo, and contrasts it with another.

        The other is `rival` if that is a different fitted class, and else the runner-up. `logits`,
        `names` and `rival` go by the whole model's outputs, and so do the result's probabilities.
        """
        fit, chances = self.fit, probabilities(logits)
        ranking = np.argsort(-np.asarray(per_class(logits))[fit.outputs], kind="stable").tolist()
        best, other = ranking[:2]
        if rival in fit.outputs and rival != fit.outputs[best]:
            other = fit.outputs.index(rival)
        output, other_output = fit.outputs[best], fit.outputs[other]
        of_best = {"class_name": names[output], "probability": float(chances[output])}
        of_other = {
            "against": names[other_output],
            "against_probability": float(chances[other_output]),
        }
        return ByConcepts(
            dataclasses.replace(fit.decompose(features, best), class_name=names[output]),
            dataclasses.replace(fit.why(features, best), **of_best),
            dataclasses.replace(fit.why(features, best, other), **of_best, **of_other),
        )

    def directions(self, concepts: Sequence[str]) -> dict[str, np.ndarray]:
        """Returns each concept's direction among the features: its row of W."""
        weight = np.asarray(self.fit.cbm.weight)
        return {name: weight[self.fit.concept_index(name)] for name in concepts}

    def _compute_maps(self, key: str, weight: np.ndarray, bias: np.ndarray) -> list[np.ndarray]:
        """Maps some scores over a photo. Returns no maps for a model that gives none."""
        try:
            return list(self._models.cells.maps(self._models.extractor.require(key), weight, bias))
        except UnsupportedArchitectureError:
            return []

    def maps(self, key: str, concepts: Sequence[str]) -> dict[str, np.ndarray]:
        """Returns a map of each concept over a photo, by the concept's name.

        There are none unless the fit learnt from regions and the model gives maps.
        """
        if not concepts or not self.fit.settings.get("grid"):
            return {}
        rows, cbm = [*map(self.fit.concept_index, concepts)], self.fit.cbm
        maps = self._maps(key, np.asarray(cbm.weight)[rows], np.asarray(cbm.bias)[rows])
        return dict(zip(concepts, maps, strict=False))
