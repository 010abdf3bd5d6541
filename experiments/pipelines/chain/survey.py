"""Scoring every channel on every probe image, and finding each channel's patches."""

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


def _own_maps(trace: Trace, numbering: Numbering, rows: Any, numbers: Any) -> np.ndarray:
    """The fast masks: each (image, channel) pair's place in the layer's own map."""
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
        return self._classifier.loaded.tracer(self.numbering.layers, self.measure)

    def _maps(self, masks: str) -> ArrayStore:
        return self._cache.arrays("maps", *self.key, masks)

    def _batches(self, probes: Sequence[Probe]) -> Iterator[tuple[list[Probe], np.ndarray]]:
        model = self._classifier.loaded
        size = max(1, self._extractor.batch_size(model) // 2)  # the backward pass is kept

        def open_image(probe: Probe) -> Any:
            return self._extractor.open(probe.image)

        distinct = list(dict.fromkeys(probes))
        return load_batches("Channels", distinct, open_image, model.preprocessing, size)

    def probe(self, image: str, label: int) -> Probe:
        """Activations do not depend on a label."""
        return Probe(image, label if self.by_class else -1)

    def run(self, probes: Sequence[Probe]) -> list[Probe]:
        """Scores the probes that are new. Returns those that could be read."""
        missing = set(self._scores.missing(probe.key for probe in probes))
        todo = [probe for probe in probes if probe.key in missing]
        if self._extractor.any_readable([probe.image for probe in todo]):
            self._score(todo, self.top([probe for probe in probes if probe.key not in missing]))
        return [probe for probe in probes if probe.key in self._scores]

    def _score(self, probes: Sequence[Probe], top: coe_jax.TopImages) -> None:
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
                        add_maps(keys, {"rows": _own_maps(trace, self.numbering, rows, numbers)})
                    activations = trace.activations()
                leading = np.unique(rows)
                self._views.keep([done[row].image for row in leading], batch[leading])
                add([probe.key for probe in done], {"scores": scores, "activations": activations})

    def read(self, probes: Sequence[Probe], name: str = "scores") -> np.ndarray:
        """(probes, channels): "scores" or "activations"."""
        self._scores.missing([])
        return self._scores.read([probe.key for probe in probes], name)

    def require(self, probes: Sequence[Probe], name: str) -> np.ndarray:
        """As `read`, for an atlas's photos, which are scored again if the cache is gone."""
        missing = set(self._scores.missing(probe.key for probe in probes))
        for probe in probes:
            if probe.key in missing:
                self._extractor.require(probe.image)
        self.run(probes)
        return self.read(probes, name)

    def top(self, probes: Sequence[Probe], present: np.ndarray | None = None) -> coe_jax.TopImages:
        """Each channel's best probes; with annotations, those of its most informative concept."""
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
        """(images, channels): a circuit node's weight, and 0 for every other channel."""
        weights = np.zeros_like(scores)
        for span in self.numbering.spans:
            channels, values, kept = map(np.asarray, coe_jax.select_circuit(scores[:, span]))
            np.put_along_axis(weights[:, span], channels, values * kept, axis=1)
        return weights

    def circuit_shares(self, probes: Sequence[Probe]) -> np.ndarray:
        """For each channel, the share of the probes whose circuit it is in."""
        counts = np.zeros(len(self.numbering))
        for chunk in batched(probes, _READ_ROWS):
            counts += (self.nodes(self.read(chunk)) > 0).sum(axis=0)
        return counts / len(probes)

    def standing_out(self, probes: Sequence[Probe], groups: np.ndarray) -> dict[int, list[int]]:
        """Per group of probes, each layer's channels that most exceed their mean; deepest first."""
        kinds, rows, counts = np.unique(groups, return_inverse=True, return_counts=True)
        totals = np.zeros((len(kinds), len(self.numbering)))
        for start in range(0, len(probes), _READ_ROWS):
            chunk = slice(start, start + _READ_ROWS)
            np.add.at(totals, rows[chunk], self.require(probes[chunk], "scores"))
        usual = totals.sum(axis=0) / len(probes) * (len(kinds) > 1)
        found: dict[int, list[int]] = {}
        for kind, excess in zip(kinds.tolist(), totals / counts[:, None] - usual, strict=True):
            found[kind] = []
            for span in self.numbering.spans[::-1]:
                best = span.start + np.argsort(-excess[span], kind="stable")[:_PER_CLASS]
                found[kind] += best[excess[best] > 0].tolist()
        return found

    def patches(self, pairs: Sequence[tuple[Probe, int]], masks: str) -> list[Patch]:
        """The patch of each (probe, channel) pair, from the layer's map or the pixels' heatmap."""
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
        """A batch of one."""
        batch = self._classifier.loaded.preprocessing(self._extractor.require(image))[None]
        self._views.keep([image], batch)
        return batch

    def _compute_maps(self, probe: Probe, numbers: list[int], masks: str) -> np.ndarray:
        tracer = self.tracer
        with tracer.trace(self.preprocessed(probe.image), [probe.label]) as trace:
            if masks == "layer":
                return _own_maps(
                    trace, self.numbering, np.zeros(len(numbers), int), np.array(numbers)
                )
            units = map(self.numbering.locate, numbers)
            return np.concatenate([patch_maps(trace.heatmaps(i, [own])) for i, own in units])
