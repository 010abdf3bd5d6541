"""Describes channels locally as the paper's describer does: three atoms for every patch.

It scores every word in every patch, and finds what patches share. Only the paper's preset uses it.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import coe_jax
from bridge.progress import batched
from coe_jax.chain import SHOWN

from ...workdir.hashing import digest
from ..atoms import ATOMS_PER_PATCH, ChannelDescription, folds
from ..backend import Context
from ..patches import MASK_THRESHOLD, PATCHES_PER_CHANNEL, ChannelPatches
from ..vocabulary.words import entries
from .mark_finder import MARK_SCORE, MarkFinder
from .namer import RegionNamer
from .scoring import WordScorer

_VERSION = 8  # part of the cache key: raise it when the same patches would get other atoms
# Fewer channels at a time would read each photo's tokens more often, and more would not fit.
_CHANNELS_AT_ONCE = 512
# What an encoded word's score loses in the smallest of patches, at the very start of a network.
_CONTEXT_PENALTY = 4
# What it loses for each point by which the whole photo outscores the patch.
_ELSEWHERE_PENALTY = 3


class _PatchRows(NamedTuple):
    """The embeddings and measurements of one channel's patches, with a row for each patch."""

    regions: np.ndarray  # its embedding
    photos: np.ndarray  # that of its photo
    looks: np.ndarray  # the measured words' scores


class PatchwiseDescriber:
    """The describer that picks each patch's atoms from the vocabulary, by their scores."""

    name = "local"

    def __init__(self, scorer: WordScorer, context: Context):
        self._scorer, self._context = scorer, context
        self._marks = MarkFinder(RegionNamer(scorer), context)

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
        self._scorer.prepare(images)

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
        count, (mark, marked) = len(channel.patches), self._marks.find(channel.patches)
        words = np.array([*self._scorer.columns, mark], object)
        scores = self._scores(channel, seen)
        on_mark = np.where(np.resize(marked, len(scores)), MARK_SCORE, scores.min())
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
