"""Explains single photos by the concepts of a fit."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from bridge.errors import UnsupportedArchitectureError
from coe_jax.bottleneck import per_class, probabilities

from ...workdir.cells import Cells
from .from_photos import PhotoFitter
from .maps import concept_maps
from .named import ConceptFit
from .reasons import Reasons
from .terms import Decomposition

_MAPPED = 4


class ByConcepts(NamedTuple):
    """One photo's explanation by concepts: the full sum, the summary, and a contrast.

    All three are about the leading class among those that were fitted.
    """

    decomposition: Decomposition | None = None
    reasons: Reasons | None = None
    contrast: Reasons | None = None

    def doubting(self, concepts: Sequence[str]) -> "ByConcepts":
        """Returns a copy with these concepts marked as not confirmed in the photo."""

        def marked(reasons: Reasons | None) -> Reasons | None:
            if reasons is None:
                return None
            terms = [t._replace(seen=False) if t.concept in concepts else t for t in reasons.terms]
            return dataclasses.replace(reasons, terms=terms)

        return self._replace(reasons=marked(self.reasons), contrast=marked(self.contrast))


def _leading(reasons: Reasons) -> list[str]:
    """Names the first few concepts that speak for a decision by being present."""
    return [term.concept for term in reasons.terms if term.value > 0 and not term.absent][:_MAPPED]


class ConceptExplainer:
    """Explains photos' predictions by a fit's concepts, and maps where those act."""

    def __init__(self, fit: ConceptFit, fitter: PhotoFitter, cells: Cells):
        self.fit, self._fitter, self._cells = fit, fitter, cells

    def seen(self, keys: Sequence[str]) -> Sequence[np.ndarray | None]:
        """Marks the concepts that the encoder finds in each photo; None where that is unknown."""
        seen = self._fitter.seen(self.fit, keys)
        return [None] * len(keys) if seen is None else seen

    def explain(
        self,
        features: np.ndarray,
        logits: np.ndarray,
        names: Sequence[str],
        rival: int | None,
        seen: np.ndarray | None,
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
            dataclasses.replace(fit.why(features, best, seen=seen), **of_best),
            dataclasses.replace(fit.why(features, best, other, seen), **of_best, **of_other),
        )

    def directions(self, reasons: Reasons) -> dict[str, np.ndarray]:
        """Returns each leading concept's direction among the features: its row of W."""
        weight = np.asarray(self.fit.cbm.weight)
        return {name: weight[self.fit.concept_index(name)] for name in _leading(reasons)}

    def maps(self, photo: Image.Image, reasons: Reasons) -> dict[str, np.ndarray]:
        """Returns a map of each leading concept over the photo, by the concept's name.

        There are none unless the fit learnt from regions and the model gives maps.
        """
        names = _leading(reasons)
        if not names or not self.fit.settings.get("grid"):
            return {}
        try:
            maps = concept_maps(self.fit, self._cells, photo, names)
        except UnsupportedArchitectureError:
            return {}
        return dict(zip(names, maps, strict=False))
