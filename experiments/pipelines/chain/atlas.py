"""Defines the atlas: every channel's patches and, once asked for, its meanings."""

import base64
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bridge.progress import logger, progress
from bridge.protocols import Layer

from ...language.atoms import ATOMS_PER_PATCH, ChannelDescription
from ...language.boxes import peak_box
from ...language.entailment import Entailment
from ...language.errors import ItemError
from ...language.local.scoring import WordScorer
from ...language.patches import CROP_SIDES, MASK_THRESHOLD, ChannelPatches, PhotoPatch
from ...language.protocols import Answer, Budgeted, Describer
from ...workdir.cache import RecordStore
from ...workdir.cached import CachedModels
from ...workdir.hashing import digest
from ..display import Displayed, Table
from .clustering import Channel, summarize
from .index import AtlasIndex
from .searching import Match, PatchSearch
from .stored import AtlasPatches, PatchSource, ShownPatch, StoredAtlas
from .survey import Survey


def _checked(atoms: Answer, patches: int) -> Answer:
    """Returns a describer's answer if it has the right shape, and otherwise an `ItemError`.

    A user's own describer may answer anything, and answers are kept for good. A
    `ChannelDescription` is passed on unchecked.
    """
    if isinstance(atoms, ItemError | ChannelDescription):
        return atoms
    rows = [[row] if isinstance(row, str) else list(row) for row in atoms]
    texts = all(isinstance(atom, str) for row in rows for atom in row)
    if texts and [len(row) for row in rows] == [ATOMS_PER_PATCH] * patches:
        return rows
    return ItemError(f"The describer must give {ATOMS_PER_PATCH} texts for each of its patches.")


def _packed(patch: PhotoPatch, photo: int) -> ShownPatch:
    """Packs a patch for the atlas's page: its mask as bits, and the square to zoom to."""
    mask = base64.b64encode(np.packbits(patch.map > MASK_THRESHOLD * 255).tobytes()).decode()
    left, top, right, _ = peak_box(patch.map, CROP_SIDES).box
    return ShownPatch(photo, mask, round(left, 3), round(top, 3), round(right - left, 3))


class Atlas(Displayed):
    """The patches and meanings of a model's channels, as `Run.atlas` returns them.

    A channel is described when first needed, and never again.

    Attributes:
        layers: From shallow to deep, each with its `name` and its number of `channels`.
    """

    def __init__(
        self,
        index: AtlasIndex,
        models: CachedModels,
        *,
        survey: Survey,
        describer: Describer,
        entailment: Entailment,
        scorer: WordScorer,
        by_class: Callable[[], dict[str, list[int]]],
        doubt: Callable[[], str | None],
        earlier: StoredAtlas | None,
        store: Callable[["Atlas"], None],
    ):
        """Opens an atlas on an index, without describing any channel yet.

        `doubt` says which built-in words the describer has not used, and why. `earlier` has an
        earlier release's words, which stand until any channel is described.
        """
        self._models, self._index, self._survey = models, index, survey
        self._describer, self._entailment, self._scorer = describer, entailment, scorer
        self._numbering, self._by_class = survey.numbering, by_class
        self._doubt, self._earlier, self._store = doubt, earlier, store
        # Both are keyed by the channels' running numbers.
        self._channels: dict[int, Channel] = {}
        self._failures: dict[int, str] = {}
        self._searched: tuple[list[int], PatchSearch] | None = None
        self.layers: list[Layer] = index.layers

    @functools.cached_property
    def _records(self) -> RecordStore:
        """The cache of the atoms that this describer has given to channels."""
        settings = *self._survey.key, self._index.masks, self._describer.key
        return self._models.cache.records("atoms", *settings)

    def __repr__(self) -> str:
        layers = ", ".join(layer.name for layer in self.layers)
        return f"<Atlas of {len(self._numbering)} channels in {layers}>"

    def table(self) -> Table:
        """Returns a table with a row for each described channel."""
        plain = ("layer", "channel", "name", "score", "cpe")
        return Table({key: getattr(entry, key) for key in plain} for entry in self.described())

    @property
    def failures(self) -> list[str]:
        """The reasons why channels could not be described. Those are retried when next needed."""
        return list(self._failures.values())

    def channel(self, layer: str, channel: int) -> Channel:
        """Returns one channel's `name`, `score`, `cpe` and `meanings`, describing it if need be.

        Each meaning has its `atom`, its `patches` and their `share`. `named` lists those in the
        name. `kinds` has the patches of each kind, whether or not there is a word for it.

        Args:
            layer: The name of one of `layers`.
            channel: Its number within that layer.
        """
        number = self._numbering.number(layer, channel)
        self._describe([number])
        if number in self._failures:
            raise ItemError(self._failures[number])
        return self._channels[number]

    def patches(self, layer: str, channel: int) -> list[PhotoPatch]:
        """Returns a channel's patches, strongest first.

        Args:
            layer: The name of one of `layers`.
            channel: Its number within that layer.
        """
        return self._patches([self._numbering.number(layer, channel)])[0]

    def _with_cheap_patches(self) -> list[int]:
        """Lists all channels; or only the described ones, if each mask costs a pass."""
        if self._index.masks == "layer":
            return list(range(len(self._numbering)))
        return [self._numbering.number(c.layer, c.channel) for c in self.described()]

    def search(self, query: str | Path | Image.Image, count: int = 10) -> list[Match]:
        """Finds the channels whose patches are most like a text or a photo, whatever their names.

        Each match has its `layer`, `channel`, `name` and `likeness`. Some channel is always the
        nearest, so look at its `patches`.

        Args:
            query: Any text; or a photo, as a `Path` or a PIL image.
            count: How many channels, the best first.
        """
        numbers = [number for number in self._with_cheap_patches() if self._index.top[number]]
        if not numbers:
            raise ValueError("No channel has patches yet. With heatmaps, describe some first.")
        if self._searched is None or self._searched[0] != numbers:
            patches = [[shown.patch for shown in own] for own in self._patches(numbers)]
            self._searched = numbers, PatchSearch(self._scorer, patches)
        likeness = self._searched[1].likeness(query)
        names = {(entry.layer, entry.channel): entry.name for entry in self.described()}
        matches = []
        for row in np.argsort(-likeness)[:count]:
            unit = self._numbering.unit(numbers[row])
            matches.append(Match(*unit, names.get(unit), float(likeness[row])))
        return matches

    def unspecific(self, layer: str, channel: int) -> bool:
        """Says whether a channel is in the circuit of nearly every probe image.

        Args:
            layer: The name of one of `layers`.
            channel: Its number within that layer.
        """
        return self._index.is_unspecific(self._numbering.number(layer, channel))

    def describe(self) -> list[Channel]:
        """Describes every channel that has not been, saves, and returns `described`."""
        self._describe(range(len(self._numbering)))
        self.save()
        return self.described()

    def described(self) -> list[Channel]:
        """Lists the channels that this back end has described, in this run or an earlier one."""
        return self.stored().channels

    def entries(
        self, units: Sequence[tuple[str, int]], explanations: int = 0
    ) -> list[Channel | ItemError]:
        """Returns what `channel` would for many channels, with an `ItemError` for any that fails.

        Args:
            units: Pairs of a layer's name and a channel.
            explanations: How many will follow, for an endpoint's estimate of the cost.
        """
        numbers = [self._numbering.number(*unit) for unit in units]
        self._describe(numbers, explanations)
        return [self._channels.get(n) or ItemError(self._failures[n]) for n in numbers]

    def summary(self) -> dict[str, Any]:
        """Returns the atlas's origin, and the mean of each CPE version by layer and in all."""
        return self.stored().summary()

    def has_news_for(self, stored: StoredAtlas) -> bool:
        """Says whether a channel that was asked for has atoms which a stored atlas lacks."""
        known = {(entry.layer, entry.channel): entry.patch_atoms for entry in stored.channels}
        asked = self._channels.values()
        return any(known.get((e.layer, e.channel)) != e.patch_atoms for e in asked)

    def save(self) -> None:
        """Writes the work folder's `atlas.json`, with every channel described so far."""
        self._store(self)

    def stored(self) -> StoredAtlas:
        """Gives what `save` would write."""
        if self._models.cache.holds("atoms"):  # looking for them may load the encoder
            self._recall(range(len(self._numbering)))
        channels = [channel for _, channel in sorted(self._channels.items())]
        has_words = any(channel.patch_atoms for channel in channels)
        if self._earlier is not None and not has_words:
            return dataclasses.replace(self._earlier, index=self._index)
        doubt = self._doubt() if has_words else None
        assumptions = [*filter(None, [doubt]), *self._index.assumptions]
        return StoredAtlas(self._index, self._describer.name, channels, self.failures, assumptions)

    def patch_source(self) -> PatchSource:
        """Gives the patches that its page shows, to be gathered only if they are new."""
        numbers = self._with_cheap_patches()
        index, by_class = self._index, self._by_class()
        names = [image.name for image in index.images]
        key = digest(index.content, names, list(numbers), by_class)
        return PatchSource(key, functools.partial(self._gather_patches, key, numbers, by_class))

    def _gather_patches(
        self, key: str, numbers: Sequence[int], by_class: dict[str, list[int]]
    ) -> AtlasPatches:
        """Packs the patches of some channels for the page."""
        views, positions = self._models.views, dict[str, int]()
        photos: list[tuple[str, str]] = []
        shown: list[list[ShownPatch]] = [[] for _ in range(len(self._numbering))]
        for number, patches in zip(numbers, self._patches(numbers), strict=True):
            for patch in patches:
                if (image := patch.patch.image) not in positions:
                    positions[image] = len(photos)
                    patch.picture()  # stores the photo's view, which the page links to
                    photos.append((views.name(image), patch.name))
                shown[number].append(_packed(patch, positions[image]))
        workdir = str(self._models.workdir)
        return AtlasPatches(key, self._index.content, workdir, photos, shown, by_class)

    def _key(self, number: int) -> str:
        """Returns the cache key of a channel's atoms, which depends on its top probe images."""
        return digest(number, [self._index.images[i].probe for i in self._index.top[number]])

    def _patches(self, numbers: Sequence[int]) -> list[list[PhotoPatch]]:
        """Returns the patches of each channel, given by its running number."""
        images = [[self._index.images[i] for i in self._index.top[n]] for n in numbers]
        pairs = [(image.probe, n) for n, top in zip(numbers, images, strict=True) for image in top]
        patches = iter(self._survey.patches(pairs, self._index.masks))
        return [
            [PhotoPatch(i.name, next(patches), self._models.views.open) for i in top]
            for top in images
        ]

    def _firing(self, numbers: Sequence[int]) -> list[np.ndarray]:
        """Returns some channels' activations on the reference photos, with their patches' sign.

        A transformer's channel may add to a class by being low.
        """
        if not numbers:
            return []
        usual = self._survey.require(self._index.reference_probes, "activations")
        rows = sorted({row for number in numbers for row in self._index.top[number]})
        probes = [self._index.images[row].probe for row in rows]
        of_row = dict(zip(rows, self._survey.require(probes, "activations"), strict=True))
        firing = []
        for number in numbers:
            at_patches = np.mean([of_row[row][number] for row in self._index.top[number]])
            firing.append(usual[:, number] * (-1 if at_patches < usual[:, number].mean() else 1))
        return firing

    def _recall(self, numbers: Sequence[int]) -> list[int]:
        """Loads and clusters these channels' cached atoms. Returns the channels that have none."""
        known: dict[int, ChannelDescription] = {}
        unknown = []
        for number in dict.fromkeys(numbers):
            if number in self._channels:
                continue
            atoms = self._records.get(self._key(number)) if self._index.top[number] else []
            if atoms is None:
                unknown.append(number)
            elif isinstance(atoms, dict):
                known[number] = ChannelDescription(**atoms)
            else:
                known[number] = ChannelDescription(atoms)
        if known:
            units = [self._numbering.unit(number) for number in known]
            channels = summarize(units, list(known.values()), self._entailment)
            self._channels |= dict(zip(known, channels, strict=True))
        return unknown

    def _describe(self, numbers: Sequence[int], explanations: int = 0) -> None:
        """Has the describer describe those of these channels whose atoms are not cached."""
        todo = self._recall(numbers)
        channels = []
        for number, patches, firing in zip(
            todo, self._patches(todo), self._firing(todo), strict=True
        ):
            layer = self.layers[self._numbering.locate(number)[0]]
            channels.append(ChannelPatches(layer, patches, firing))
        if isinstance(self._describer, Budgeted):
            self._describer.check_budget(channels, explanations)
        answers = self._describer.describe(channels) if todo else []
        with progress("Describing", len(todo)) as bar:
            for number, shown, answer in zip(todo, channels, answers, strict=True):
                self._keep(number, _checked(answer, len(shown.patches)))
                bar.update()
        self._recall(todo)

    def _keep(self, number: int, atoms: Answer) -> None:
        """Caches a channel's atoms, or records why it could not be described."""
        if isinstance(atoms, ItemError):
            layer, channel = self._numbering.unit(number)
            self._failures[number] = f"{layer} channel {channel} was not described. {atoms}"
            logger.warning("%s", self._failures[number])
        else:
            self._failures.pop(number, None)
            stored = atoms._asdict() if isinstance(atoms, ChannelDescription) else atoms
            self._records.put(self._key(number), stored)
