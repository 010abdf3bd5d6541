"""Describes channels locally: scores every word in every patch, and finds what patches share."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import coe_jax
from bridge.progress import batched
from coe_jax.audit import COMPARED, find_mark
from coe_jax.chain import SHOWN

from ...workdir.hashing import digest
from ..atoms import ATOMS_PER_PATCH, ChannelDescription, folds
from ..backend import Context
from ..patches import MASK_THRESHOLD, PATCHES_PER_CHANNEL, ChannelPatches, PhotoPatch
from ..vocabulary.words import entries
from . import marks
from .namer import RegionNamer
from .scoring import WordScorer

_VERSION = 8  # part of the cache key: raise it when the same patches would get other atoms
# Fewer channels at a time would read each photo's tokens more often, and more would not fit.
_CHANNELS_AT_ONCE = 512
# What an encoded word's score loses in the smallest of patches, at the very start of a network.
_CONTEXT_PENALTY = 4
# What it loses for each point by which the whole photo outscores the patch.
_ELSEWHERE_PENALTY = 3
_ON_MARK = 0.25  # the share of the channel's usual place that a mark must cover
_MARK_SCORE = 8  # the score of a mark, in a patch that has its pixels


class _PatchRows(NamedTuple):
    """The embeddings and measurements of one channel's patches, with a row for each patch."""

    regions: np.ndarray  # its embedding
    photos: np.ndarray  # that of its photo
    looks: np.ndarray  # the measured words' scores


class LocalDescriber:
    """The describer that picks each patch's atoms from the vocabulary, by their scores."""

    name = "local"

    def __init__(self, scorer: WordScorer, context: Context):
        self._scorer, self._context, self._namer = scorer, context, RegionNamer(scorer)
        self._small = functools.lru_cache(512)(self._shrink)

    @functools.cached_property
    def key(self) -> str:
        """Returns a digest of all that its answers depend on. This may load the encoder."""
        return digest(
            _VERSION,
            self._context.models.encoder.fingerprint,
            self._context.reference,
            self._context.competence.key,
            entries(),
            self._scorer.own,
        )

    def prepare(self, images: Sequence[str]) -> None:
        """Encodes these photos now, so that describing finds them cached."""
        self._scorer.regions.prepare(images)
        self._scorer.regions.measurements(images)

    def _shrink(self, image: str) -> np.ndarray:
        """Returns a photo at the small size at which marks are looked for."""
        return marks.small([self._context.models.views.open(image)])[0]

    def _mark(self, patches: Sequence[PhotoPatch]) -> tuple[str, np.ndarray]:
        """Finds a mark that the patches lie on, and returns its name and which patches have it.

        The name is "" if there is no such mark.
        """
        nothing = "", np.zeros(len(patches), bool)
        usual = np.mean([marks.strong_part(shown.map) for shown in patches], axis=0) >= 0.5
        if not usual.any():
            return nothing
        small = np.array([self._small(shown.patch.image) for shown in patches])
        others = np.array([*map(self._small, self._context.reference[:COMPARED])])
        mark = find_mark(small, others)
        if mark is None or (mark.mask & usual).sum() < _ON_MARK * usual.sum():
            return nothing
        name = self._namer.mark_name(mark.mask, [patches[i].picture() for i in mark.with_mark[:2]])
        return name, np.isin(np.arange(len(patches)), mark.with_mark)

    def _scores(self, channel: ChannelPatches, seen: _PatchRows) -> np.ndarray:
        """Scores every encoded and measured word in each of a channel's patches.

        The result is (`PATCHES_PER_CHANNEL`, words), padded with copies if there are fewer patches.
        """
        scorer, patches = self._scorer, [shown.patch for shown in channel.patches]
        rows = np.resize(np.arange(len(patches)), PATCHES_PER_CHANNEL)
        things = scorer.of_regions(seen.regions[rows], seen.photos[rows])
        # A region's embedding carries the photo around it. So a word that suits the whole photo
        # better than the patch is about some other part, and an early channel sees little of it.
        of_photos = scorer.of_regions(seen.photos[rows], seen.photos[rows])
        things = things - _ELSEWHERE_PENALTY * np.maximum(of_photos - things, 0)
        outside = np.array([np.mean(patch.map <= MASK_THRESHOLD * 255) for patch in patches])
        unseen = _CONTEXT_PENALTY * outside[rows, None] * (1 - channel.layer.depth)
        return np.hstack([things - unseen * (scorer.kinds != "own"), seen.looks[rows]])

    def _describe(self, channel: ChannelPatches, seen: _PatchRows) -> ChannelDescription:
        """Chooses one channel's atoms, and cross-validates them by leaving out each fold."""
        count, (mark, marked) = len(channel.patches), self._mark(channel.patches)
        words = np.array([*self._scorer.columns, mark], object)
        scores = self._scores(channel, seen)
        on_mark = np.where(np.resize(marked, len(scores)), _MARK_SCORE, scores.min())
        scores = np.column_stack([scores, on_mark])

        # Once with every patch, and once without each fold.
        fold_of = np.array(folds(PATCHES_PER_CHANNEL))
        left_out = np.arange(-1, fold_of.max() + 1)[:, None]
        present = (np.arange(PATCHES_PER_CHANNEL) < count) & (fold_of != left_out)
        stacked = np.broadcast_to(scores, (len(present), *scores.shape))
        common = coe_jax.common_atoms(stacked, present, atoms=ATOMS_PER_PATCH)
        shared = np.asarray(common.counts)[1 + fold_of[:count]] > 1
        foreseen = [words[row].tolist() for row in shared & (scores[:count] >= SHOWN)]
        return ChannelDescription(words[np.asarray(common.words)[0, :count]].tolist(), foreseen)

    def describe(self, channels: Sequence[ChannelPatches]) -> Iterator[ChannelDescription]:
        """Yields the atoms of each channel's patches, from the vocabulary."""
        regions = self._scorer.regions
        for batch in batched(channels, _CHANNELS_AT_ONCE):
            patches = [shown.patch for channel in batch for shown in channel.patches]
            photos = regions.wholes([patch.image for patch in patches])
            rows = regions.embed(patches), photos, self._scorer.of_pixels(patches)
            ends = np.cumsum([len(channel.patches) for channel in batch])[:-1]
            seen = map(_PatchRows, *(np.split(values, ends) for values in rows))
            yield from map(self._describe, batch, seen)
