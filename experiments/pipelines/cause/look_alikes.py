"""Finds the regions of a class's photos that the model takes to be most like a given one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...cues.masks import enlarged, outline, shrunk
from ...language.vectors import unit_vectors
from ...workdir.cells import Cells
from .known import KnownPhoto

_SHOWN = 4
_AREAS = 0.08, 0.4  # the least and the most of a photo that a look-alike takes up


class LookAlike(NamedTuple):
    """A region of another photo that resembles the cause of an answer, in the model's features."""

    key: str
    image: str  # the photo's name
    outline: str  # an SVG path, in hundredths of the picture
    similarity: float  # the mean cosine of its cells with the cause


def look_alikes(
    cells: Cells, key: str, mask: np.ndarray, members: Sequence[KnownPhoto]
) -> list[LookAlike]:
    """Returns the nearest regions among `members` to the masked part of a photo, nearest first."""
    members = [photo for photo in members if photo.key != key]
    if cells.shape is None or not members:
        return []
    keys = [key, *(photo.key for photo in members)]
    cells.prepare(keys)
    vectors = unit_vectors(cells.read(keys))
    query = unit_vectors(shrunk(mask, cells.shape).ravel() @ vectors[0])
    cosines = vectors[1:] @ query
    area = float(np.clip(mask.mean(), *_AREAS))
    nearest_cells = np.sort(cosines, axis=1)[:, -max(round(area * cosines.shape[1]), 1) :]
    similarities = nearest_cells.mean(axis=1)
    found = []
    for position in np.argsort(-similarities, kind="stable")[:_SHOWN]:
        smooth, photo = enlarged(cosines[position].reshape(cells.shape)), members[position]
        path = outline(smooth >= np.quantile(smooth, 1 - area))
        found.append(LookAlike(photo.key, photo.name, path, float(similarities[position])))
    return found
