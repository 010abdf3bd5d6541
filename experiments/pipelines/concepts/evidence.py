"""Gathers the photos on which each concept scores highest and lowest, with its maps there."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

import coe_jax
from bridge.progress import progress
from coe_jax.bottleneck import EXCLUSIVE

from .data import FitData
from .summaries import ScoredSample

_HIGHEST, _LOWEST, _IN_CLASS = 4, 2, 3
_MAX_MAPPED_CONCEPTS = 1000

# From a photo's key, and rows of W and h, to one map per row; None if the model gives none.
Mapper = Callable[[str, np.ndarray, np.ndarray], np.ndarray | None]


class ScoredPhoto(NamedTuple):
    """A training image, and one concept's score on it."""

    name: str
    score: float
    map: np.ndarray | None  # (rows, columns), over the photo as the model sees it
    path: str | None  # of the photo
    view: str | None  # of the photo as the model sees it, within the work folder
    answer: str | None = None  # the model's, among the fitted classes


class Evidence(NamedTuple):
    """The evidence for a concept's name: its reliability, and its most extreme photos."""

    concept: str
    reliable: bool  # if not, it is never offered as a reason
    reliability: float | None  # held-out AUC for where the encoder sees it most; 0.5 is chance
    interval: tuple[float, float] | None  # at 95%
    highest: list[ScoredPhoto]
    lowest: list[ScoredPhoto]
    # How often its word scores higher where it fires than in a look-alike where it does not.
    look_alikes: float | None = None


class Gallery:
    """Reads what `gather_gallery` stored."""

    def __init__(self, stored: dict[str, Any]):
        self._stored = stored

    def has_photos(self) -> bool:
        """Says whether any of its images is a photo file. A fit of arrays has none."""
        return any(path for _, path, *_ in self._stored.get("images", {}).values())

    def _examples(self, concept: int, rows: Iterable[tuple[int, float]]) -> list[ScoredPhoto]:
        """Turns stored pairs of a training row and a concept's score into `ScoredPhoto`s."""
        examples = []
        for row, score in rows:
            name, *rest = self._stored["images"][str(row)]
            values = self._stored["maps"].get(f"{row}:{concept}")
            examples.append(ScoredPhoto(name, score, values and np.array(values), *rest))
        return examples

    def extreme(self, concept: int, end: str) -> list[ScoredPhoto]:
        """Lists the photos on which a concept scores "highest" or "lowest", as `end` says."""
        return self._examples(concept, self._stored[end][concept]) if self._stored else []

    def in_class(self, index: int, concept: int) -> list[ScoredPhoto]:
        """Lists a concept's highest-scoring photos among those predicted as the class `index`."""
        rows = self._stored.get("in_class", {}).get(f"{index}:{concept}", [])
        return self._examples(concept, rows)


def _maps(
    pairs: Iterable[tuple[int, int]], data: FitData, cbm: coe_jax.ConceptBottleneck, mapper: Mapper
) -> dict[str, Any]:
    """Computes the map of each (training row, concept) pair, under the key "row:concept"."""
    by_row = defaultdict(list)
    for row, concept in sorted(set(pairs)):
        by_row[row].append(concept)
    weight, bias = np.asarray(cbm.weight), np.asarray(cbm.bias)
    maps = {}
    with progress("Maps", len(by_row)) as bar:
        for row, concepts in by_row.items():
            photo_maps = mapper(data.train.keys[row], weight[concepts], bias[concepts])
            if photo_maps is None:
                break
            for concept, values in zip(concepts, photo_maps.astype(float).round(2), strict=True):
                maps[f"{row}:{concept}"] = values.tolist()
            bar.update()
    return maps


def gather_gallery(
    data: FitData,
    cbm: coe_jax.ConceptBottleneck,
    sample: ScoredSample,
    summary_weight: np.ndarray,
    mapper: Mapper | None,
    view_path: Callable[[str], str] | None,
) -> dict[str, Any]:
    """Picks each concept's example photos and draws its maps, as plain values for `Gallery`.

    A map by relevance takes a pass of the model, so those are drawn only for the concepts that
    speak for a class in the summary.
    """

    def best(concept: int, among: np.ndarray, count: int, sign: int = 1) -> list[tuple[int, float]]:
        """Lists the rows and scores of the highest-scoring images; with `sign` −1, the lowest."""
        scores = sample.scores[among, concept]
        order = np.argsort(-sign * scores, kind="stable")[:count]
        return [(int(sample.rows[among[i]]), round(float(scores[i]), 3)) for i in order]

    everything, concepts = np.arange(len(sample.rows)), range(len(data.concepts))
    highest = [best(concept, everything, _HIGHEST) for concept in concepts]
    lowest = [best(concept, everything, _LOWEST, -1) for concept in concepts]
    predicted = sample.predicted
    are_rivals = data.output_kind == EXCLUSIVE
    members = (
        np.eye(len(data.classes), dtype=bool)[predicted]
        if are_rivals
        else sample.deviations > data.baselines
    )
    in_class = {
        (index, concept): best(concept, np.flatnonzero(members[:, index]), _IN_CLASS)
        for index, concept in np.argwhere(summary_weight > 0).tolist()
    }
    of_reasons = [(row, concept) for (_, concept), rows in in_class.items() for row, _ in rows]
    of_extremes = [(row, m) for m in concepts for row, _ in highest[m] + lowest[m]]
    cheap = data.train.cells is not None and len(concepts) <= _MAX_MAPPED_CONCEPTS

    answers = dict(zip(sample.rows.tolist(), predicted.tolist(), strict=True))

    def described(row: int) -> list[str | None]:
        """Returns an image's name, path and view and, for a photo, the model's answer."""
        if not data.train.photos:
            return [f"row {row}", None, None]
        photo = data.train.photos[row]
        view = view_path and view_path(data.train.keys[row])
        return [
            photo.name,
            str(photo.path),
            view,
            data.classes.names[answers[row]] if are_rivals else None,
        ]

    mapped = of_reasons + of_extremes if cheap else of_reasons
    return {
        "images": {str(row): described(row) for row, _ in of_reasons + of_extremes},
        "highest": highest,
        "lowest": lowest,
        "in_class": {f"{index}:{concept}": rows for (index, concept), rows in in_class.items()},
        "maps": {} if mapper is None else _maps(mapped, data, cbm, mapper),
    }
