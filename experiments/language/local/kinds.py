"""Groups a channel's patches into kinds by their pictures, without any word."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial import distance

from ..vectors import unit_vectors

_NEIGHBOURS = 10
# On the scale of `KindFinder.likeness`: half way from any two patches to near neighbours.
_ONE_KIND = 0.5


class KindFinder:
    """Judges how alike patches are against some probe patches, and groups them.

    Args:
        probes: The probe patches' embeddings.
        photos: The key of each one's photo.
    """

    def __init__(self, probes: np.ndarray, photos: Sequence[str]):
        self._centre = unit_vectors(probes).mean(axis=0)
        self._probes, self._photos = self._centred(probes), np.array(photos)

    def _centred(self, embeddings: np.ndarray) -> np.ndarray:
        return unit_vectors(unit_vectors(embeddings) - self._centre)

    def likeness(self, embeddings: np.ndarray, photos: Sequence[str]) -> np.ndarray:
        """Returns how alike each two patches are: 0 as any two probe patches, 1 as neighbours.

        X-rays are all close together and dogs far apart, so each patch is measured against its own
        nearest probe patches in other photos.
        """
        centred = self._centred(embeddings)
        is_own = np.array(photos)[:, None] == self._photos
        cosines = np.where(is_own, 0, centred @ self._probes.T)
        nearest = np.sort(cosines, axis=1)[:, -_NEIGHBOURS:].mean(axis=1).clip(min=1e-6)
        return centred @ centred.T / np.sqrt(np.outer(nearest, nearest))

    def kinds(self, embeddings: np.ndarray, photos: Sequence[str]) -> np.ndarray:
        """Gives each patch the number of its kind, by average linkage."""
        if len(embeddings) < 2:
            return np.zeros(len(embeddings), int)
        likeness = self.likeness(embeddings, photos)
        top = max(likeness.max(), _ONE_KIND)
        tree = hierarchy.linkage(distance.squareform(top - likeness, checks=False), "average")
        return np.asarray(hierarchy.fcluster(tree, top - _ONE_KIND, "distance"))
