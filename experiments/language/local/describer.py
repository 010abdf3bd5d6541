"""Describes channels locally: groups their patches into kinds, and names those by what predicts."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

import coe_jax
from bridge.progress import batched
from coe_jax.chain import SHOWN

from ...workdir.hashing import digest
from ..atoms import ATOMS_PER_PATCH, ChannelDescription
from ..backend import Context
from ..patches import PATCHES_PER_CHANNEL, ChannelPatches, whole
from ..vocabulary.words import entries, plain_name
from .evidence import EvidenceReader, for_each_list
from .kinds import KindFinder
from .mark_finder import ChannelMark, MarkFinder
from .namer import RegionNamer
from .predicting import FEWEST_TESTED, PASSING_SCORE, WordEvidence, suggested_words, wording
from .scoring import WordScorer, random_regions

_VERSION = 10  # part of the cache key: raise it when the same patches would get other atoms
# Fewer channels at a time would read each photo's cells more often, and more would not fit.
_CHANNELS_AT_ONCE = 256
_SEES_THINGS = 0.5  # the depth beyond which a layer's patches are grouped by the encoder
_AGREED = 0.8  # the share of the patches that must prefer a word to those it is confused with
_RELATED = 24  # words by which a kind of patch can be searched for


class LocalDescriber:
    """The default describer. Only words that predict where a channel fires become its atoms."""

    name = "local"

    def __init__(self, scorer: WordScorer, context: Context):
        self._scorer, self._context = scorer, context
        self._marks = MarkFinder(RegionNamer(scorer), context)
        self._reader = EvidenceReader(scorer, context)

    @functools.cached_property
    def key(self) -> str:
        """Returns a digest of all that its answers depend on. This may load the encoder."""
        return digest(_VERSION, self._context.reference, entries(), self._scorer.key)

    def prepare(self, images: Sequence[str]) -> None:
        """Encodes these photos now, so that describing finds them cached."""
        self._scorer.prepare(images)

    @functools.cached_property
    def _kind_finder(self) -> KindFinder:
        """Builds the judge of likeness, from each probe photo and a random region of it."""
        photos = list(self._context.reference)
        patches = [*map(whole, photos), *random_regions(photos, 1)]
        return KindFinder(self._scorer.regions.embed(patches), photos * 2)

    def _kinds(
        self, channel: ChannelPatches, embeddings: np.ndarray, evidence: WordEvidence
    ) -> np.ndarray:
        """Gives each patch the number of its kind.

        An early layer sees only colours, edges and textures, so its patches are grouped by those,
        unless it has no map and so sees each photo whole.
        """
        if channel.are_whole_photos or channel.layer.depth > _SEES_THINGS:
            return self._kind_finder.kinds(embeddings, [p.patch.image for p in channel.patches])
        looks = evidence.own[:, len(self._scorer.encoded) : -1]
        padded = np.resize(looks, (PATCHES_PER_CHANNEL, looks.shape[1]))
        present = np.arange(PATCHES_PER_CHANNEL) < len(looks)
        found = coe_jax.common_atoms(padded, jnp.asarray(present), atoms=1)
        return np.asarray(found.groups)[present]

    @functools.cached_property
    def _texts(self) -> list[str]:
        return list(self._scorer.columns)

    @functools.cached_property
    def _plain_names(self) -> np.ndarray:
        return np.array([*map(plain_name, self._texts)])

    def _text(self, word: int, scores: np.ndarray, mark: ChannelMark) -> str:
        """Returns the text for a column of some patches' scores.

        A word that has a plain name stands only if the patches agree on it among those like it.
        """
        if word == len(self._texts):
            return mark.name
        text, plain = self._texts[word], self._plain_names[word]
        alike = np.flatnonzero(self._plain_names == plain)
        agreement = np.mean(alike[scores[:, alike].argmax(axis=1)] == word)
        return text if agreement >= _AGREED or text in self._scorer.own else str(plain)

    def _related(self, evidence: WordEvidence, merits: np.ndarray, rows: np.ndarray) -> list[str]:
        """Lists the words that some patches are nearest to, by which a search finds them."""
        is_near = (evidence.own[rows].mean(axis=0) >= SHOWN) & self._reader.is_allowed
        is_near &= np.nan_to_num(evidence.own - evidence.rest)[rows].mean(axis=0) >= 0
        order = np.argsort(-merits[rows, :-1].mean(axis=0))
        return [self._texts[word] for word in order[is_near[order]][:_RELATED]]

    def _describe(
        self,
        channel: ChannelPatches,
        embeddings: np.ndarray,
        evidence: WordEvidence,
        mark: ChannelMark,
    ) -> ChannelDescription:
        """Groups one channel's patches, and gives words to the groups for which some predict."""
        numbers = np.where(mark.patches, -1, self._kinds(channel, embeddings, evidence))
        kinds = [np.flatnonzero(numbers == number) for number in dict.fromkeys(numbers.tolist())]
        kinds.sort(key=len, reverse=True)
        merits, atoms = evidence.merits, [list[str]() for _ in numbers]
        scores: dict[str, list[float]] = defaultdict(list)
        correlations: dict[str, float] = {}

        def keep(text: str, word: int, rows: np.ndarray, score: float) -> None:
            """Records that a word has passed its test on some patches."""
            scores[text] += [score] * len(rows)
            correlations[text] = max(correlations.get(text, -1), evidence.correlations[word])

        def try_words(rows: np.ndarray) -> bool:
            """Gives some patches those of their words that they show, if the choice predicts."""
            words, score = wording(evidence, merits, rows)
            if score < PASSING_SCORE:
                return False
            texts = {word: self._text(word, evidence.own[rows], mark) for word in words}
            for patch in rows:
                shown = (texts[word] for word in words if evidence.shown[patch, word])
                atoms[patch] = list(dict.fromkeys(shown))
            keep(texts[words[0]], words[0], rows, score)
            return True

        # Patches of several kinds may still share a word, as a wheel's do on a truck and a pram.
        if unnamed := [patch for rows in kinds if not try_words(rows) for patch in rows]:
            try_words(np.array(unnamed))
        for word, rows, score in reversed([*suggested_words(evidence)]):  # so the best stay
            text = self._text(word, evidence.own[rows], mark)
            for patch in rows:
                atoms[patch] = list(dict.fromkeys([text, *atoms[patch]]))[:ATOMS_PER_PATCH]
            keep(text, word, rows, score)
        best_first = sorted(scores, key=lambda text: -correlations[text])
        searched = [np.arange(len(numbers)), *(k for k in kinds if len(k) >= FEWEST_TESTED)]
        in_turns = itertools.zip_longest(*(self._related(evidence, merits, k) for k in searched))
        return ChannelDescription(
            atoms,
            kinds=[rows.tolist() for rows in kinds],
            scores={text: float(np.mean(scores[text])) for text in best_first},
            related=[*dict.fromkeys(filter(None, itertools.chain(*in_turns)))],
        )

    def describe(self, channels: Sequence[ChannelPatches]) -> Iterator[ChannelDescription]:
        """Yields each channel's kinds of patch, and the words that predict them."""
        for batch in batched(channels, _CHANNELS_AT_ONCE):
            patches = [[shown.patch for shown in channel.patches] for channel in batch]
            embeddings = for_each_list(self._scorer.regions.embed, patches)
            marks = [self._marks.find(channel.patches) for channel in batch]
            evidence = self._reader.read(batch, marks)
            yield from map(self._describe, batch, embeddings, evidence, marks)
