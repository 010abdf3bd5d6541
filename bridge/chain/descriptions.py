"""Describing channels when they are first needed, and never again."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

from bridge.cache.store import RecordStore, digest
from bridge.chain.channels import ChannelPatches
from bridge.chain.clustering import Channel, Entailment, summarize
from bridge.chain.index import AtlasIndex
from bridge.chain.survey import Survey
from bridge.chain.views import AtlasPatch
from bridge.errors import ItemError
from bridge.language.backend import Atoms, Backend, Context, Language
from bridge.models.lazy import LazyEncoder
from bridge.progress import progress

logger = logging.getLogger(__name__)

# A channel is unspecific if it is in the circuit of this share of the probe images.
UNSPECIFIC_SHARE = 0.8


class Descriptions:
    """Channels go by their running number here."""

    def __init__(
        self,
        index: AtlasIndex,
        survey: Survey,
        encoder: LazyEncoder,
        backend: Backend,
        entailment: Entailment,
    ):
        self.index, self.survey, self._entailment = index, survey, entailment
        self._backend, self._context = backend, Context(survey.views, encoder, index.reference)
        self.channels: dict[int, Channel] = {}
        self.failures: dict[int, str] = {}
        paths = [Path(image.path) for image in index.images]
        survey.views.extractor.recall([image.key for image in index.images], paths)

    @functools.cached_property
    def language(self) -> Language:
        return self._backend.open(self._context)

    @functools.cached_property
    def _records(self) -> RecordStore:
        settings = *self.survey.settings, self.index.masks, self.language.key
        return self.survey.views.extractor.cache.records("atoms", *settings)

    def _key(self, number: int) -> str:
        return digest(number, [self.index.images[i].probe for i in self.index.top[number]])

    def place(self, number: int) -> tuple[str, int]:
        """The layer's name, and the channel within it."""
        index, channel = self.survey.numbering.locate(number)
        return self.index.layers[index].name, channel

    def unspecific(self, number: int) -> bool:
        return self.index.circuit_shares[number] >= UNSPECIFIC_SHARE

    def patches(self, numbers: Sequence[int]) -> list[ChannelPatches]:
        top, images, locate = self.index.top, self.index.images, self.survey.numbering.locate
        pairs = [(images[i].probe, number) for number in numbers for i in top[number]]
        found = iter(self.survey.patches(pairs, self.index.masks))
        return [
            ChannelPatches(self.index.layers[locate(n)[0]], [next(found) for _ in top[n]])
            for n in numbers
        ]

    def pictures(self, number: int) -> list[AtlasPatch]:
        pairs = zip(self.index.top[number], self.patches([number])[0].patches, strict=True)
        return [
            AtlasPatch(self.index.images[i].name, patch, self.survey.views) for i, patch in pairs
        ]

    def recall(self, numbers: Sequence[int]) -> list[int]:
        """Takes up the stored atoms of these channels. Returns the channels that have none."""
        new = [number for number in dict.fromkeys(numbers) if number not in self.channels]
        stored: dict[int, Atoms | None] = {
            n: self._records.get(self._key(n)) if self.index.top[n] else [] for n in new
        }
        known = {n: atoms for n, atoms in stored.items() if atoms is not None}
        if known:
            channels = summarize([*map(self.place, known)], list(known.values()), self._entailment)
            self.channels |= dict(zip(known, channels, strict=True))
        return [number for number in new if number not in known]

    def describe(self, numbers: Sequence[int], images: int = 0) -> None:
        """`images` is how many explanations will follow, for the estimate of the cost."""
        todo = self.recall(numbers)
        channels = self.patches(todo)
        self.language.check_budget(channels, images)
        with progress("Describing", len(todo)) as bar:
            for number, atoms in zip(todo, self.language.describe(channels), strict=True):
                self.failures.pop(number, None)
                if isinstance(atoms, ItemError):
                    layer, channel = self.place(number)
                    self.failures[number] = f"{layer} channel {channel} was not described. {atoms}"
                    logger.warning("%s", self.failures[number])
                else:
                    self._records.put(self._key(number), atoms)
                bar.update()
        self.recall(todo)
