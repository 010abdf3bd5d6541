"""Reads every word's score in channels' patches, and in look-alike places where they are quiet."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from coe_jax.chain import SHOWN

from ..backend import Context
from ..patches import MASK_THRESHOLD, ChannelPatches, Patch
from ..vectors import unit_vectors
from ..vocabulary.words import SPECIALIST_TOPICS, plain_name, plain_names
from .look_alikes import ProbePhotos, QuietPlaces
from .mark_finder import MARK_SCORE, ChannelMark
from .pixels import RANGES
from .predicting import WordEvidence
from .scoring import WordScorer

# What an encoded word's merit loses in the smallest of patches at the very start of a network,
_CONTEXT_PENALTY = 8
# and what a measured word's loses at its very end.
_LOOK_PENALTY = 2
_THING_SHOWN = 3  # the score from which a patch shows an encoded word
# Where the encoder may not know the photos, it needs more than the best word gets by chance.
_BEYOND_CHANCE = 4.5
_BEHIND = 1.5  # the most by which it may trail the patch's best word
_IN_PHOTO = 1.5  # and what that needs in the whole photo: a scrap of one thing passes for another


def for_each_list(
    compute: Callable[[Sequence[Patch]], np.ndarray], lists: Sequence[Sequence[Patch]]
) -> list[np.ndarray]:
    """Computes rows for several lists of patches in one call, which reads each photo once."""
    return np.split(compute([*itertools.chain(*lists)]), np.cumsum([*map(len, lists)])[:-1])


def _places(channel: ChannelPatches, quiet: QuietPlaces) -> list[Patch]:
    """Lists a channel's patches, the rests of their photos, and their look-alikes in others."""
    patches = [shown.patch for shown in channel.patches]
    rests = [rest or patch for rest, patch in zip(quiet.rests, patches, strict=True)]
    return [*patches, *rests, *itertools.chain(*quiet.others)]


def _best_of_group(scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Replaces each word's score by the best in its group. Groups are numbered from 0."""
    order = np.argsort(groups)
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    return np.maximum.reduceat(scores[:, order], starts, axis=1)[:, groups]


class EvidenceReader:
    """Gathers `WordEvidence`. Its words are the scorer's, and last the channel's mark."""

    def __init__(self, scorer: WordScorer, context: Context):
        self._scorer, self._context = scorer, context
        self._probes = ProbePhotos(scorer, context.reference)

    @functools.cached_property
    def _is_finding(self) -> np.ndarray:
        """Marks a specialist's words, which no other reader could check against a picture.

        Those for a kind of picture, such as "x-ray", are not among them.
        """
        found = [e.topic in SPECIALIST_TOPICS and e.kind != "scene" for e in self._scorer.encoded]
        return np.pad(found, (0, len(self._scorer.columns) + 1 - len(found)))

    @functools.cached_property
    def is_allowed(self) -> np.ndarray:
        """Marks the words that may be used: no finding, if the encoder does not know the photos."""
        return ~self._is_finding | (self._context.competence.reason is None)

    @functools.cached_property
    def _needs_no_photo(self) -> np.ndarray:
        """Marks the encoded words that may be true of a patch and not suit its whole photo."""
        scenery = {word for word, name in plain_names().items() if name.is_scenery}
        return np.array([e.text in scenery or e.kind == "own" for e in self._scorer.encoded])

    @functools.cached_property
    def _plain_groups(self) -> np.ndarray:
        """Numbers the encoded words by their plain names."""
        names = [plain_name(entry.text) for entry in self._scorer.encoded]
        return np.unique(names, return_inverse=True)[1]

    def _holds_its_own(self, scores: np.ndarray) -> np.ndarray:
        """Marks the encoded words that come near the best word that may be used, in each patch.

        Every word for a bird scores well on every bird. Words with one plain name count together.
        """
        best = scores[:, self.is_allowed[: scores.shape[1]]].max(axis=1, keepdims=True)
        return _best_of_group(scores, self._plain_groups) >= best - _BEHIND

    def _prefer_single_colours(self, shown: np.ndarray) -> None:
        """Unmarks each range of colours that no more patches show than one of its colours."""
        columns, counts = self._scorer.columns, shown.sum(axis=0)
        for name, colours in RANGES.items():
            if max(counts[columns[colour]] for colour in colours) >= counts[columns[name]]:
                shown[:, columns[name]] = False

    def _things(self, contents: np.ndarray, photos: np.ndarray, patches: int) -> np.ndarray:
        """Scores the encoded words in a channel's `_places`, each in the unit of its patch."""
        others = np.arange(patches).repeat(len(contents) // patches - 2)
        units = self._scorer.spreads(contents)
        scales = units / units[np.r_[:patches, :patches, others]].clip(min=1e-30)
        return self._scorer.of_any_regions(contents, photos) * scales[:, None]

    def _arranged(
        self,
        channel: ChannelPatches,
        quiet: QuietPlaces,
        scores: np.ndarray,
        mark: ChannelMark,
        photos: np.ndarray,
    ) -> WordEvidence:
        """Arranges the scores of a channel's `_places` as evidence, given its patches' photos."""
        count, encoded = len(channel.patches), len(self._scorer.encoded)
        scores = np.pad(scores, ((0, 0), (0, 1)))
        own, rest, others = np.split(scores, [count, 2 * count])
        own[:, -1] = MARK_SCORE * mark.patches
        rest[[place is None for place in quiet.rests]] = np.nan

        is_thing = np.zeros(scores.shape[1], bool)
        is_thing[:encoded] = self._scorer.kinds != "own"
        outside = np.array([np.mean(p.map <= MASK_THRESHOLD * 255) for p in channel.patches])
        handicaps = _CONTEXT_PENALTY * (1 - channel.layer.depth) * np.outer(outside, is_thing)
        handicaps[:, encoded:-1] += _LOOK_PENALTY * channel.layer.depth
        least = _THING_SHOWN if self._context.competence.reason is None else _BEYOND_CHANCE
        shown = (own >= np.where(is_thing, least, SHOWN)) & self.is_allowed
        suits = self._scorer.of_any_regions(photos, photos) >= _IN_PHOTO
        shown[:, :encoded] &= suits | self._needs_no_photo
        shown[:, :encoded] &= self._holds_its_own(own[:, :encoded]) | ~is_thing[:encoded]
        others = others.reshape(count, len(others) // count, scores.shape[1])
        # Any finding tells an X-ray from a daisy. It is tested only by look-alikes of its field.
        has_its_field = 2 * (others >= _THING_SHOWN).sum(axis=1) > others.shape[1]
        shown &= ~self._is_finding | has_its_field
        self._prefer_single_colours(shown)
        return WordEvidence(
            own=own,
            rest=rest,
            others=others,
            correlations=np.append(self._probes.correlations(channel), 0),
            handicaps=handicaps,
            shown=shown,
        )

    def read(
        self, channels: Sequence[ChannelPatches], marks: Sequence[ChannelMark]
    ) -> Iterator[WordEvidence]:
        """Yields the evidence of each channel."""
        with_patch = [shown.patch.image for channel in channels for shown in channel.patches]
        keys = list(dict.fromkeys([*with_patch, *self._context.reference]))
        photo_of = dict(zip(keys, self._scorer.regions.wholes(keys), strict=True))

        def photos(places: Sequence[Patch]) -> np.ndarray:
            return np.array([photo_of[place.image] for place in places])

        quiet = [
            self._probes.quiet_places(channel, photos([shown.patch for shown in channel.patches]))
            for channel in channels
        ]
        places = [*map(_places, channels, quiet)]
        contents = for_each_list(self._scorer.contents, places)
        looks = for_each_list(self._scorer.of_pixels, places)
        for row, channel in enumerate(channels):
            count, its_photos = len(channel.patches), photos(places[row])
            seen = unit_vectors(its_photos) if channel.are_whole_photos else contents[row]
            scores = np.hstack([self._things(seen, its_photos, count), looks[row]])
            yield self._arranged(channel, quiet[row], scores, marks[row], its_photos[:count])
