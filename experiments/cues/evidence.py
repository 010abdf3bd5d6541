"""Maps where in each photo the evidence for its own class lies."""

from collections.abc import Mapping

import numpy as np

from bridge.protocols import Head
from coe_jax.bottleneck import class_directions, class_scores

from ..workdir.cells import Cells


class ClassEvidence:
    """Maps how much each cell of a photo speaks for the photo's class.

    Where the features are the cells' average, a cell's evidence is its exact share of the score. In
    any other model it is the cell's relevance, which takes a backward pass for each photo.
    """

    def __init__(self, cells: Cells, head: Head, class_of: Mapping[str, int]):
        self._cells, self._head, self._class_of = cells, head, class_of
        self.is_exact = cells.grid is not None

    def _scores(self, key: str) -> np.ndarray:
        """Gives each cell's score for each class, as (rows, columns, classes)."""
        scores = class_scores(self._cells.read([key])[0], self._head)
        return scores.reshape(*(self._cells.grid or ()), -1)

    def of_any_class(self, key: str) -> np.ndarray:
        """Maps each cell's highest score for any class. It needs a model whose evidence is exact.

        Of two classes, the places that speak least for the one speak most for the other, so only
        this map shows where a photo is neutral.
        """
        return self._scores(key).max(axis=-1)

    def of(self, key: str) -> np.ndarray | None:
        """Maps a photo's evidence by cell, from zero up. Returns `None` if it cannot be placed."""
        index = self._class_of[key]
        if self.is_exact:
            return self._scores(key)[..., index].clip(0)
        relevance = self._cells.decision_map(key, class_directions(self._head[0])[index])
        return None if relevance is None else relevance.clip(0)
