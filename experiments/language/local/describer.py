"""The local describer: a name from crops and pixels, and atoms that predict the channel."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from bridge.progress import batched
from coe_jax.arrays import z_scores
from coe_jax.chain.atoms import deal_atoms

from ..atoms import ATOMS_PER_PATCH, Description
from ..backend import Context
from ..patches import FEWEST_CHECKS, ChannelPatches, PhotoPatch
from . import marks, naming
from .naming import Name
from .scoring import Crops, WordScorer

_CHANNELS_AT_ONCE = 16
_ACROSS = 3  # half of a channel's patches fit into one mosaic
_VISIBLE_STANDING, _VISIBLE_PIXELS = 2.25, 0.25  # for an atom; a name needs more
_RIDGES = 0.5, 0.05  # of encoded and of measured words
_ON_MARK = 0.25  # of the place where the channel usually acts


class LocalDescriber:
    name = "local"

    def __init__(self, scorer: WordScorer, context: Context, key: str):
        self._scorer, self._context, self.key = scorer, context, key

    def prepare(self, images: Sequence[str]) -> None:
        self._scorer.regions.prepare(images)
        self._scorer.regions.measurements(images)

    @functools.cached_property
    def _reference_scores(self) -> np.ndarray:
        return np.asarray(z_scores(self._scorer.of_photos(self._context.reference)))

    @functools.cached_property
    def _reference_pixels(self) -> np.ndarray:
        photos = self._context.reference[: marks.COMPARED]
        return marks.small([self._context.views.open(photo) for photo in photos])

    def _mark_name(self, patches: Sequence[PhotoPatch]) -> Name | None:
        picking, testing = patches[::2], patches[1::2]
        usual = np.mean([marks.place_of(shown.map) for shown in picking], axis=0) >= 0.5
        if not usual.any():
            return None
        pictures = [shown.picture() for shown in picking]
        small = marks.small(pictures)
        mask = marks.mark_on(marks.shared_pixels(small, self._reference_pixels), usual, _ON_MARK)
        typical = np.median(small, axis=0)
        if mask is None or typical[mask].std(axis=0).max() < marks.FLAT:
            return None
        others = marks.small([shown.picture() for shown in testing])
        score = float(np.mean(marks.alike(others, typical)[:, mask].mean(axis=1) > 0.5))
        if score < naming.MOST:
            return None
        scorer = self._scorer
        return Name(marks.mark_name(mask, pictures, scorer.mosaics, scorer.vocabulary), score)

    def _name(
        self, channel: ChannelPatches, picking: Crops, testing: Crops, measured: np.ndarray
    ) -> Name | None:
        if len(testing.standing) < FEWEST_CHECKS:
            return None
        contrast = np.asarray(z_scores(channel.contrast[:, None]))[:, 0]
        tracking = np.abs(contrast @ self._reference_scores) / len(contrast)
        return self._mark_name(channel.patches) or naming.channel_name(
            picking,
            testing,
            measured,
            words=self._scorer.words,
            tracking=tracking,
            depth=channel.layer.depth,
        )

    def _describe(self, channel: ChannelPatches, picking: Crops, testing: Crops) -> Description:
        scorer, count = self._scorer, len(channel.patches)
        measured = scorer.of_pixels(channel.patches)
        name = self._name(channel, picking, testing, measured)
        standing = np.empty((count, len(scorer.encoded)))
        standing[::2], standing[1::2] = picking.standing, testing.standing[: count // 2]
        # The encoder sees some stray word in every crop, but seldom the same one in two.
        stray = (standing > _VISIBLE_STANDING).sum(axis=0) < min(count, 2)
        standing[:, stray] = 0
        visibility = np.hstack([standing - _VISIBLE_STANDING, measured - _VISIBLE_PIXELS])
        hands = deal_atoms(
            self._reference_scores,
            channel.contrast,
            visibility,
            ATOMS_PER_PATCH,
            ridge=np.repeat(_RIDGES, [len(scorer.encoded), len(scorer.measured)]),
            name=None if name is None else scorer.columns.get(name.text),
        )
        atoms = [[scorer.words[word].text for word in hand] for hand in hands]
        return Description(atoms, *(name or (None, None)))

    def describe(self, channels: Sequence[ChannelPatches]) -> Iterator[Description]:
        for batch in batched(channels, _CHANNELS_AT_ONCE):
            halves = [h for c in batch for h in (c.patches[::2], c.patches[1::2] or c.patches)]
            crops = self._scorer.of_crops(halves, _ACROSS)
            yield from map(self._describe, batch, crops[::2], crops[1::2])
