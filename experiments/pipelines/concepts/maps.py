"""Maps where a fit's concepts act in one photo."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from ...workdir.cells import Cells
from .named import ConceptFit


class ConceptMaps(np.ndarray):
    """An array of maps whose `method` is "exact" or "relevance"."""

    method: str | None

    def __array_finalize__(self, source: Any) -> None:
        self.method = getattr(source, "method", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Makes whatever is computed from maps a plain array or number."""
        return array[()] if return_scalar else np.asarray(array)


def concept_maps(
    fit: ConceptFit, cells: Cells, photo: Image.Image, concepts: Sequence[str] | None
) -> ConceptMaps:
    """Returns a map over the photo for each named concept, or for all if `concepts` is None."""
    names = [concepts] if isinstance(concepts, str) else concepts
    rows = slice(None) if names is None else [fit.concept_index(name) for name in names]
    weight, bias = np.asarray(fit.cbm.weight)[rows], np.asarray(fit.cbm.bias)[rows]
    maps = cells.maps(photo, weight, bias).view(ConceptMaps)
    maps.method = "relevance" if cells.grid is None else "exact"
    return maps
