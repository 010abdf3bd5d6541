"""Scores every channel on every probe image, and finds each channel's patches."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import coe_jax
from bridge.photos.batches import load_batches
from bridge.progress import batched, progress
from bridge.protocols import Layer, Trace, Tracer
from coe_jax.chain import best_concepts

from ...language.patches import PATCHES_PER_CHANNEL, Patch, patch_maps
from ...workdir.cache import ArrayStore, versioned
from ...workdir.cached import CachedModels
from ...workdir.numbering import Numbering

_READ_ROWS = 1024
_PER_CLASS = 6  # channels a layer


class Probe(NamedTuple):
    """A photo, and the class that its relevance is conditioned on; −1 for the predicted one."""

    image: str
    label: int

    @property
    def key(self) -> str:
        return f"{self.image}:{self.label}"


def _layer_masks(trace: Trace, numbering: Numbering, rows: Any, numbers: Any) -> np.ndarray:
    """Returns the mask of each (image, channel) pair from the layer's own map.

    These are the fast masks: unlike heatmaps, they need no further pass of the model.
    """
    order, parts = [], []
    for index, span in enumerate(numbering.spans):
        here = np.flatnonzero((numbers >= span.start) & (numbers < span.stop))
        if len(here):
            order.append(here)
            parts.append(patch_maps(trace.maps(index, rows[here], numbers[here] - span.start)))
    return np.concatenate(parts)[np.argsort(np.concatenate(order))]


class Survey:
    """The cached channel scores and maps of one classifier's chosen layers."""

    def __init__(self, models: CachedModels, layers: Sequence[Layer], measure: str):
        self._cache, self._extractor, self._views = models.cache, models.extractor, models.views
        self._classifier = classifier = models.classifier
        self.numbering, self.measure = Numbering(layers), measure
        self.by_class = measure != "activation"
        # All that its results depend on, for cache keys.
        self.key = (
            classifier.fingerprint,
            [layer.name for layer in layers],
            measure if measure == "gradient" else self.by_class,
            *versioned(classifier.relevance_version if measure == "relevance" else 1),
        )
        self._scores = self._cache.arrays("channels", *self.key)

    @functools.cached_property
    def tracer(self) -> Tracer:
        """The classifier's tracer for these layers and this measure. Using it loads the model."""
        return self._classifier.loaded.tracer(self.numbering.layers, self.measure)

    def check(self) -> None:
        """Raises if the model cannot be traced by this measure. A pass is cached."""

        def can_trace() -> bool:
            return self.tracer is not None

        self._cache.memoised(can_trace, "layouts", *self.key)()

    def _maps(self, masks: str) -> ArrayStore:
        """Returns the cache's store of patch masks of one kind."""
        return self._cache.arrays("maps", *self.key, masks)

    def _batches(self, probes: Sequence[Probe]) -> Iterator[tuple[list[Probe], np.ndarray]]:
        """Yields the distinct readable probes in batches, each with its preprocessed images."""
        model = self._classifier.loaded
        size = max(1, self._extractor.batch_size(model) // 2)  # the backward pass is kept

        def open_image(probe: Probe) -> Any:
            return self._extractor.open(probe.image)

        distinct = list(dict.fromkeys(probes))
        return load_batches("Channels", distinct, open_image, model.preprocessing, size)

    def probe(self, image: str, label: int) -> Probe:
        """Returns an image's probe, without the label if the measure is activation.

        Activations do not depend on a label.
        """
        return Probe(image, label if self.by_class else -1)

    def run(self, probes: Sequence[Probe]) -> list[Probe]:
        """Scores the probes that are new. Returns those that could be read."""
        missing = set(self._scores.missing(probe.key for probe in probes))
        todo = [probe for probe in probes if probe.key in missing]
        if self._extractor.any_readable([probe.image for probe in todo]):
            self._score(todo, self.top([probe for probe in probes if probe.key not in missing]))
        return [probe for probe in probes if probe.key in self._scores]

    def _score(self, probes: Sequence[Probe], top: coe_jax.TopImages) -> None:
        """Caches the probes' scores and activations, and masks where they enter a channel's top."""
        tracer = self.tracer
        with self._scores.writer() as add, self._maps("layer").writer() as add_maps:
            for done, batch in self._batches(probes):
                with tracer.trace(batch, [probe.label for probe in done]) as trace:
                    scores = trace.scores()
                    top = top.update(scores, np.zeros(len(done), np.int32))
                    # Keeping the maps of whatever leads so far saves a second pass at the end.
                    rows, numbers = np.nonzero(
                        (scores > 0) & (scores >= np.asarray(top.scores)[:, -1])
                    )
                    if len(rows):
                        keys = [f"{done[r].key}:{n}" for r, n in zip(rows, numbers, strict=True)]
                        add_maps(keys, {"rows": _layer_masks(trace, self.numbering, rows, numbers)})
                    activations = trace.activations()
                leading = np.unique(rows)
                self._views.keep([done[row].image for row in leading], batch[leading])
                add([probe.key for probe in done], {"scores": scores, "activations": activations})

    def read(self, probes: Sequence[Probe], name: str = "scores") -> np.ndarray:
        """Reads the probes' cached "scores" or "activations", as (probes, channels)."""
        self._scores.missing([])  # takes in the rows that other jobs have added
        return self._scores.read([probe.key for probe in probes], name)

    def require(self, probes: Sequence[Probe], name: str) -> np.ndarray:
        """Reads as `read` does, but first scores again any probes that the cache has lost.

        It is for an atlas's photos, so one that cannot be read raises an error.
        """
        missing = set(self._scores.missing(probe.key for probe in probes))
        for probe in probes:
            if probe.key in missing:
                self._extractor.require(probe.image)
        self.run(probes)
        return self.read(probes, name)

    def top(self, probes: Sequence[Probe], present: np.ndarray | None = None) -> coe_jax.TopImages:
        """Finds each channel's highest-scoring probes.

        With annotations, `present`, only probes that show the channel's most informative concept
        count, if it has one.
        """
        top = coe_jax.TopImages.empty(len(self.numbering), PATCHES_PER_CHANNEL)
        concepts = (
            None if present is None else np.asarray(best_concepts(self.read(probes), present))
        )
        for start in range(0, len(probes), _READ_ROWS):
            scores = self.read(probes[start : start + _READ_ROWS])
            rows = start + np.arange(len(scores), dtype=np.int32)
            if present is not None and concepts is not None:
                scores = scores * (present[rows][:, concepts] | (concepts < 0))
            top = top.update(scores, rows)
        return top

    def nodes(self, scores: np.ndarray) -> np.ndarray:
        """Selects each image's circuit by the paper's rule.

        Returns (images, channels): a node's weight, and 0 for every other channel.
        """
        weights = np.zeros_like(scores)
        for span in self.numbering.spans:
            channels, values, kept = map(np.asarray, coe_jax.select_circuit(scores[:, span]))
            np.put_along_axis(weights[:, span], channels, values * kept, axis=1)
        return weights

    def circuit_shares(self, probes: Sequence[Probe]) -> np.ndarray:
        """Returns, for each channel, the share of the probes whose circuit it is in."""
        counts = np.zeros(len(self.numbering))
        for chunk in batched(probes, _READ_ROWS):
            counts += (self.nodes(self.read(chunk)) > 0).sum(axis=0)
        return counts / len(probes)

    def standing_out(self, probes: Sequence[Probe], groups: np.ndarray) -> dict[int, list[int]]:
        """Finds, for each group of probes, the channels that most exceed their overall mean.

        It takes a few from each layer, the deepest layer first.
        """
        kinds, rows, counts = np.unique(groups, return_inverse=True, return_counts=True)
        totals = np.zeros((len(kinds), len(self.numbering)))
        for start in range(0, len(probes), _READ_ROWS):
            chunk = slice(start, start + _READ_ROWS)
            np.add.at(totals, rows[chunk], self.require(probes[chunk], "scores"))
        usual = totals.sum(axis=0) / len(probes) * (len(kinds) > 1)
        by_group: dict[int, list[int]] = {}
        for kind, excess in zip(kinds.tolist(), totals / counts[:, None] - usual, strict=True):
            by_group[kind] = []
            for span in self.numbering.spans[::-1]:
                best = span.start + np.argsort(-excess[span], kind="stable")[:_PER_CLASS]
                by_group[kind] += best[excess[best] > 0].tolist()
        return by_group

    def patches(self, pairs: Sequence[tuple[Probe, int]], masks: str) -> list[Patch]:
        """Returns the patch of each (probe, channel) pair, computing masks that are not cached.

        `masks` says whether they come from the layer's map or from the pixels' heatmap.
        """
        store, keys = self._maps(masks), [f"{probe.key}:{number}" for probe, number in pairs]
        if missing := set(store.missing(keys)):
            todo: dict[Probe, list[int]] = defaultdict(list)
            for key, (probe, number) in dict(zip(keys, pairs, strict=True)).items():
                if key in missing:
                    todo[probe].append(number)
            with store.writer() as add, progress("Masks", len(missing)) as bar:
                for probe, numbers in todo.items():
                    maps = self._compute_maps(probe, numbers, masks)
                    add([f"{probe.key}:{number}" for number in numbers], {"rows": maps})
                    bar.update(len(numbers))
        maps = store.read(keys, "rows")
        return [Patch(probe.image, row) for (probe, _), row in zip(pairs, maps, strict=True)]

    def preprocessed(self, image: str) -> np.ndarray:
        """Returns a photo as the model's input, in a batch of one, and stores its view."""
        batch = self._classifier.loaded.preprocessing(self._extractor.require(image))[None]
        self._views.keep([image], batch)
        return batch

    def _compute_maps(self, probe: Probe, numbers: list[int], masks: str) -> np.ndarray:
        """Traces one probe, and returns the masks of these channels in it."""
        tracer = self.tracer
        with tracer.trace(self.preprocessed(probe.image), [probe.label]) as trace:
            if masks == "layer":
                return _layer_masks(
                    trace, self.numbering, np.zeros(len(numbers), int), np.array(numbers)
                )
            units = map(self.numbering.locate, numbers)
            return np.concatenate(
                [patch_maps(trace.heatmaps(i, [channel])) for i, channel in units]
            )
