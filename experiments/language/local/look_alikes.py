"""Finds places that look like a channel's patches, and where the channel does not fire."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from coe_jax.arrays import z_scores

from ..patches import MASK_THRESHOLD, ChannelPatches, Patch
from ..vectors import unit_vectors
from .scoring import WordScorer

_OTHER_PHOTOS = 3  # for each patch
_MARGIN = 2  # cells between a patch and the rest of its photo
_LEAST_REST = 0.2  # of the photo
_FEWEST_CORRELATED = 30  # photos
_FAINT = 0.5  # of the weakest firing in a photo that has a patch


class QuietPlaces(NamedTuple):
    """The look-alikes of each of a channel's patches."""

    rests: list[Patch | None]  # of its own photo, unless the patch fills that
    others: list[list[Patch]]  # equally many for each patch


def _rest(patch: Patch) -> Patch | None:
    """Returns the part of a photo that lies away from a patch, if there is enough of it."""
    outside = ~ndimage.binary_dilation(patch.map > MASK_THRESHOLD * 255, iterations=_MARGIN)
    return (
        Patch(patch.image, 255 * outside.astype(np.uint8))
        if outside.mean() >= _LEAST_REST
        else None
    )


class ProbePhotos:
    """The probe photos that channels' `activations` are given for, with their words' scores."""

    def __init__(self, scorer: WordScorer, photos: Sequence[str]):
        self._scorer, self.keys = scorer, np.array(photos)

    @functools.cached_property
    def embeddings(self) -> np.ndarray:
        return self._scorer.regions.wholes(self.keys.tolist())

    @functools.cached_property
    def _word_scores(self) -> np.ndarray:
        """Gives each word's score in each photo, in deviations from its mean over the photos."""
        return np.asarray(z_scores(self._scorer.of_photos(self.keys.tolist())))

    def _without_patch(self, channel: ChannelPatches) -> np.ndarray:
        """Marks the photos that have none of a channel's patches."""
        return ~np.isin(self.keys, [shown.patch.image for shown in channel.patches])

    def quiet_places(self, channel: ChannelPatches, photos: np.ndarray) -> QuietPlaces:
        """Finds the look-alikes of a channel's patches, given the embeddings of their photos."""
        firing, patches = (
            np.asarray(channel.activations),
            [shown.patch for shown in channel.patches],
        )
        quiet = np.flatnonzero(self._without_patch(channel) & (firing <= np.median(firing)))
        likeness = unit_vectors(photos) @ unit_vectors(self.embeddings[quiet]).T
        nearest = self.keys[quiet[np.argsort(-likeness, axis=1)[:, :_OTHER_PHOTOS]]].tolist()
        others = [
            [Patch(key, patch.map) for key in keys]
            for patch, keys in zip(patches, nearest, strict=True)
        ]
        return QuietPlaces([*map(_rest, patches)], others)

    def correlations(self, channel: ChannelPatches) -> np.ndarray:
        """Correlates each word with a channel, over the photos that have none of its patches.

        Those say nothing if it fires far less in all of them: the patches then hold every probe
        that has its thing, and what is left is a faint response to something else.
        """
        rows, activations = self._without_patch(channel), np.asarray(channel.activations)
        firing, in_patches = activations[rows], activations[~rows]
        is_used_up = len(in_patches) and firing.max(initial=0) < _FAINT * in_patches.min()
        if len(firing) < _FEWEST_CORRELATED or not np.ptp(firing) or is_used_up:
            return np.zeros(self._word_scores.shape[1], np.float32)
        deviations = np.zeros(len(rows), np.float32)
        deviations[rows] = (firing - firing.mean()) / firing.std()
        return deviations @ self._word_scores / len(firing)
