"""Finds leaks: views of the photos that reveal the class without any model, and should not."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

import coe_jax
from bridge.progress import progress, spread

from ...cues.checks.detail import DETAIL
from ...cues.checks.palette import PALETTE, levels_of
from ...cues.measures import range_of
from ...cues.processes import detail_of
from ...cues.search import FEWEST_PHOTOS
from ...inputs.classes import UNLABELLED
from .audited import AuditedSet

Columns = Mapping[str, Sequence[str | None]]  # each photo's slice

_LEAKS = 0.9  # the area under the ROC curve that makes a leak
_MOST_PHOTOS, _NEIGHBOURS = 2000, 9


def _corners(picture: Image.Image) -> np.ndarray:
    """Measures the mean colour of each of a picture's four corners."""
    return np.asarray(picture.resize((8, 8), Image.Resampling.BOX), float)[::7, ::7].ravel()


def _one_hot(values: Sequence[Any]) -> np.ndarray:
    """Encodes values with one column for each of the 32 commonest."""
    common = [value for value, _ in Counter(values).most_common(32)]
    return np.array([[value == other for other in common] for value in values], float)


def _auc(values: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Measures how well nearest neighbours tell each group from the rest, as an ROC area.

    A little noise breaks ties between equal values, so that their order does not.
    """
    jitter = np.random.default_rng(0).normal(0, 1e-2, (len(values), 8))
    scaled = np.hstack([values / np.maximum(range_of(values), values.std(axis=0) + 1e-9), jitter])
    smallest = np.median(np.bincount(groups)[np.unique(groups)])
    neighbours = int(np.clip(smallest // 2, 1, _NEIGHBOURS))
    return np.asarray(coe_jax.leak_auc(scaled.astype(np.float32), groups, count, neighbours))


class Leaks:
    """Measures how well each view of the photos reveals their class, without the model.

    The views are the palette, the fine detail, the corners, the files' size and format, and each
    column of metadata.
    """

    def __init__(self, audited: AuditedSet, columns: Columns):
        self._audited, self._columns = audited, columns
        firsts = {key: row for row, key in reversed(list(enumerate(audited.keys)))}
        self._rows = rows = spread(sorted(firsts.values()), _MOST_PHOTOS)
        keys, photos = [audited.keys[row] for row in rows], audited.photos
        files = [audited.dataset.photos[row].path for row in rows]
        measures = {PALETTE: levels_of, DETAIL: detail_of, "their corners": _corners}
        values: dict[str, list[np.ndarray]] = {view: [] for view in measures}
        with progress("Measuring", len(keys)) as bar:
            for key in keys:
                for view, measure in measures.items():
                    values[view].append(photos.measure(measure, key))
                bar.update()
        self._views = {
            **{view: np.array(measured) for view, measured in values.items()},
            "their files' size and format": np.hstack(
                [
                    np.log([[path.stat().st_size] for path in files]),
                    _one_hot([p.suffix for p in files]),
                ]
            ),
        }
        for name, column in columns.items():
            self._views[f'the column "{name}"'] = _one_hot([column[row] for row in rows])
        classes, count = audited.assumed[rows], len(audited.class_names)
        self._aucs = {name: _auc(values, classes, count) for name, values in self._views.items()}

    def found(self) -> list[dict[str, Any]]:
        """Lists each class and view that make a leak, the strongest first."""
        leaks = [
            {"class": name, "through": view, "auc": round(float(auc), 3)}
            for view, aucs in self._aucs.items()
            for name, auc in zip(self._audited.class_names, aucs, strict=True)
            if auc >= _LEAKS
        ]
        return sorted(leaks, key=lambda leak: -leak["auc"])  # type: ignore[operator]

    def _differs_within(self, view: str, in_class: np.ndarray, in_slice: np.ndarray) -> bool:
        """Says whether a view tells a class from the other photos of its slice."""
        if np.count_nonzero(in_slice & ~in_class) < FEWEST_PHOTOS:
            return False
        return bool(
            _auc(self._views[view][in_slice], in_class[in_slice].astype(int), 2)[1] >= _LEAKS
        )

    def match(self, view: str, index: int) -> str | None:
        """Returns a sentence of evidence if a view of a class's photos goes with their metadata.

        The view must reveal the class's usual slice, such as its camera, and must not tell the
        class from the other photos of that slice.
        """
        in_class = self._audited.assumed[self._rows] == index
        for name, values in self._columns.items():
            slices = np.array([values[row] for row in self._rows], object)
            ((usual, _),) = Counter(slices[in_class]).most_common(1) or [(None, 0)]
            in_slice = slices == usual
            if (
                usual is None
                or in_slice.all()
                or in_slice[in_class].mean() <= in_slice[~in_class].mean()
            ):
                continue
            auc = _auc(self._views[view], in_slice.astype(int), 2)[1]
            if auc >= _LEAKS and not self._differs_within(view, in_class, in_slice):
                return f'It goes with "{name}" being "{usual}", as much as with the class.'
        return None


def slices(audited: AuditedSet, columns: Columns) -> list[dict[str, Any]]:
    """Counts the right answers in each slice, which is one value of a column of metadata.

    They are counted on the labelled test photos or, without any, on the training photos.
    """
    labelled = audited.labels != UNLABELLED
    scored = labelled & (audited.is_test == (labelled & audited.is_test).any())
    right, rows = audited.predicted == audited.labels, []
    for name, values in columns.items():
        for value in sorted({value for value in values if value}):
            inside = np.array(values, object) == value
            counts = Counter(audited.class_names[index] for index in audited.assumed[inside])
            row = {"column": name, "value": value, "classes": dict(counts.most_common())}
            rows.append(
                row
                | {"photos": int(sum(inside & scored)), "right": int(sum(inside & scored & right))}
            )
    return rows
