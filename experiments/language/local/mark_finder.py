"""Finds a mark, such as a logo, that a channel's patches lie on."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coe_jax.audit import COMPARED, find_mark

from ..backend import Context
from ..patches import PhotoPatch
from . import marks
from .namer import RegionNamer

_ON_MARK = 0.25  # the share of the channel's usual place that a mark must cover
MARK_SCORE = 8  # the score of a mark, in a patch that has its pixels


class ChannelMark(NamedTuple):
    """A mark's name, and which patches have it. The name is "" if there is no mark."""

    name: str
    patches: np.ndarray


class MarkFinder:
    """Looks for the same pixels in a channel's patches, and not in other probe photos."""

    def __init__(self, namer: RegionNamer, context: Context):
        self._namer, self._context = namer, context
        self._small = functools.lru_cache(512)(self._shrink)

    def _shrink(self, image: str) -> np.ndarray:
        """Returns a photo at the small size at which marks are looked for."""
        return marks.small([self._context.models.views.open(image)])[0]

    def find(self, patches: Sequence[PhotoPatch]) -> ChannelMark:
        """Finds a mark that the patches lie on."""
        nothing = ChannelMark("", np.zeros(len(patches), bool))
        usual = np.mean([marks.strong_part(shown.map) for shown in patches], axis=0) >= 0.5
        if not usual.any():
            return nothing
        small = np.array([self._small(shown.patch.image) for shown in patches])
        others = np.array([*map(self._small, self._context.reference[:COMPARED])])
        mark = find_mark(small, others)
        if mark is None or (mark.mask & usual).sum() < _ON_MARK * usual.sum():
            return nothing
        name = self._namer.mark_name(mark.mask, [patches[i].picture() for i in mark.with_mark[:2]])
        return ChannelMark(name, np.isin(np.arange(len(patches)), mark.with_mark))
