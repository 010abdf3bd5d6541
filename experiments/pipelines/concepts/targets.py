"""Computes the targets that the concepts' scores are fitted to, and their moments."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

import coe_jax
from bridge.progress import progress, spread
from coe_jax.arrays import inverse_spread
from coe_jax.bottleneck import (
    PAPER_POWER,
    ExponentialRule,
    JoinedRule,
    PowerRule,
    TargetRule,
    accumulate,
    blend_places,
    of_concepts,
    suits_a_power,
)

from .data import FitData, Split

_SAMPLE_REGIONS = 16_384
_SAMPLE_VALUES = 30_000_000

_Read = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class FitMoments(NamedTuple):
    """The moments of features and targets for each part of a fit's data.

    Targets are in standard deviations over the training photos, unless the user gave them.
    """

    fitted: coe_jax.Moments  # blended with the cells' moments, where there are cells
    held_out: coe_jax.Moments
    held_out_photos: coe_jax.Moments
    test_photos: coe_jax.Moments | None


class _Raw(NamedTuple):
    """A fit's moments before the targets are z-scored."""

    parts: FitMoments
    whole: coe_jax.Moments  # of all the training photos


def _rule(data: FitData, power: float | None) -> TargetRule | None:
    """Chooses the rule that turns embeddings into targets; None if the user gave the targets.

    Without a `power`, the rule is exponential for regions and for cosines that do not suit a power,
    and otherwise has the paper's power.
    """
    if data.texts is None:
        return None
    if power is None:
        regions = min(_SAMPLE_REGIONS, _SAMPLE_VALUES // len(data.texts))
        rows = spread(range(len(data.train)), max(regions // math.prod(data.grid or ()), 2))
        sample = data.train.regions(np.array(rows)).reshape(-1, data.texts.shape[1])
        if data.grid or not suits_a_power(coe_jax.cosine_similarity(sample, data.texts)):
            return ExponentialRule.fitted(sample, data.texts, data.general_words)
    return PowerRule(data.texts, (power or PAPER_POWER,))  # type: ignore[arg-type]


@jax.jit
def _apply(rule: TargetRule, embeddings: jax.Array) -> jax.Array:
    """Turns embeddings into targets by a rule, as a compiled program."""
    return rule(embeddings)


@jax.jit
def _z_scored(parts: FitMoments, reference: coe_jax.Moments) -> FitMoments:
    """Standardises each part's targets by their mean and spread in `reference`."""
    return FitMoments(*(part and part.z_scored(reference) for part in parts))  # type: ignore[arg-type]


def mesh_of(devices: Sequence[Any]) -> Mesh | None:
    """Returns a one-axis mesh of the devices, or None for a single device."""
    return Mesh(np.array(devices), "devices") if len(devices) > 1 else None


class _MomentsReader(NamedTuple):
    """Reads images into moments.

    With `all_hosts`, each host reads a share of the images and gets the moments of them all.
    """

    data: FitData
    rule: TargetRule | None
    all_hosts: bool = False
    done: Callable[[int], object] = lambda _: None

    def raw(self, split: Split, rows: np.ndarray) -> np.ndarray:
        """Returns some images' targets before z-scoring, as (images, regions, concepts)."""
        regions = split.regions(rows)
        return regions if self.rule is None else np.asarray(_apply(self.rule, regions))

    def _accumulate(
        self, chunks: Sequence[np.ndarray], read: _Read, rule: TargetRule | None
    ) -> coe_jax.Moments:
        """Reads this host's batches of rows with `read`, and accumulates their moments."""
        share = chunks[jax.process_index() :: jax.process_count()] if self.all_hosts else chunks

        def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            if not share:  # an empty batch still tells `accumulate` the arrays' widths
                features, paired = read(chunks[0][:1])
                yield features[:0], paired[:0]
            for rows in share:
                yield read(rows)
                self.done(len(rows))

        mesh = mesh_of(jax.devices() if self.all_hosts else jax.local_devices())
        return accumulate(batches(), mesh, rule)

    def of_photos(self, split: Split, chunks: Sequence[np.ndarray]) -> coe_jax.Moments:
        """Returns the moments of whole photos. A photo's target is the mean over its regions."""
        if self.data.grid is None:
            return self._accumulate(
                chunks, lambda r: (split.features(r), split.paired(r)), self.rule
            )
        return self._accumulate(
            chunks, lambda r: (split.features(r), self.raw(split, r).mean(axis=1)), None
        )

    def _of_cells(self, split: Split, chunks: Sequence[np.ndarray]) -> coe_jax.Moments:
        """Returns the moments of photos' cells, each cell counting as one sample."""

        def read(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            assert split.cells is not None
            return np.concatenate(split.cells(rows)), np.concatenate(split.regions(rows))

        return self._accumulate(chunks, read, self.rule)

    def learnt_and_photos(
        self, *parts: np.ndarray
    ) -> list[tuple[coe_jax.Moments, coe_jax.Moments]]:
        """Returns two raw moments for each set of training rows: to learn from, and of photos.

        The first blends cells with whole photos where there are cells, and else equals the second.
        """
        train, pairs = self.data.train, []
        for chunks in self.data.chunks(*parts):
            learnt = photos = self.of_photos(train, chunks)
            if train.cells is not None:
                learnt = blend_places(self._of_cells(train, chunks), photos)
            pairs.append((learnt, photos))
        return pairs


def _raw_moments(data: FitData, rule: TargetRule | None, all_hosts: bool) -> _Raw:
    """Reads the fitted, held-out and test images into moments, without z-scoring the targets."""
    rows, test = data.rows, None
    images = len(data.train) * (1 if data.train.cells is None else 2) + len(rows.test)
    with progress("Moments", images // (jax.process_count() if all_hosts else 1)) as bar:
        reader = _MomentsReader(data, rule, all_hosts, bar.update)
        learnt, photos = zip(*reader.learnt_and_photos(rows.fitted, rows.held_out), strict=True)
        if data.test is not None and len(rows.test):
            size = len(data.chunks(rows.fitted, rows.held_out)[0][0])
            test = reader.of_photos(
                data.test, np.split(rows.test, range(size, len(rows.test), size))
            )
    whole = jax.jit(coe_jax.Moments.merge)(*photos)
    return _Raw(FitMoments(learnt[0], learnt[1], photos[1], test), whole)


class Targets:
    """The targets of one fit's concepts, and their moments.

    With a `power` they are the paper's targets; otherwise they are those that suit the encoder.
    """

    def __init__(self, data: FitData, power: float | None):
        self._data, self._rule = data, _rule(data, power)
        self._pass = _MomentsReader(data, self._rule)
        self.learnt_and_photos = self._pass.learnt_and_photos
        self._without: dict[int, FitMoments] = {}

    @staticmethod
    def share_a_pass(group: Sequence["Targets"]) -> None:
        """Computes the moments of several `Targets` in one pass over their images.

        All must have the same images and grid. Every host of a job must call this alike.
        """
        rules = tuple(targets._rule for targets in group if targets._rule is not None)
        joined, start = _raw_moments(group[0]._data, JoinedRule(rules) if rules else None, True), 0
        for targets in group:
            block = slice(start, start + len(targets._data.concepts))
            parts = (part and of_concepts(part, block) for part in joined.parts)
            targets._raw = _Raw(FitMoments(*parts), of_concepts(joined.whole, block))  # type: ignore[arg-type]
            start = block.stop if rules else 0

    @property
    def description(self) -> dict[str, str | float | None]:
        """The kind of targets and their power, as the fit's settings record them."""
        if isinstance(self._rule, PowerRule):
            return {"targets": "power", "power": self._rule.powers[0]}
        return {"targets": "given" if self._rule is None else "exponential", "power": None}

    def raw(self, split: Split, rows: np.ndarray) -> np.ndarray:
        """Returns some images' targets before z-scoring, as (images, regions, concepts)."""
        return self._pass.raw(split, rows)

    @functools.cached_property
    def _raw(self) -> _Raw:
        """The moments before z-scoring, read on first use unless `share_a_pass` has set them."""
        return _raw_moments(self._data, self._rule, all_hosts=False)

    def moments(self) -> FitMoments:
        """Returns the moments of the fitted, held-out and test images."""
        raw, whole = self._raw
        return raw if self._rule is None else _z_scored(raw, whole)

    def moments_without(self, fifth: int) -> FitMoments:
        """Returns moments with the given fifth of the training images held out, and no test set."""
        if fifth not in self._without:
            held = self._data.rows.fifths == fifth
            pairs = self.learnt_and_photos(np.flatnonzero(~held), np.flatnonzero(held))
            (fitted, _), (held_out, photos) = pairs
            raw = FitMoments(fitted, held_out, photos, None)
            self._without[fifth] = raw if self._rule is None else _z_scored(raw, self._raw.whole)
        return self._without[fifth]

    def moments_of(self, rows: np.ndarray) -> coe_jax.Moments:
        """Returns the moments to learn from for these training rows, which may repeat."""
        ((learnt, _),) = self.learnt_and_photos(rows)
        return learnt if self._rule is None else learnt.z_scored(self._raw.whole)

    def standard(self, raw: np.ndarray) -> np.ndarray:
        """Converts raw targets to standard deviations from their mean over the training photos."""
        _, whole = self._raw
        scale = inverse_spread(whole.target_mean, whole.target_variance)
        return (raw - np.asarray(whole.target_mean)) * np.asarray(scale)
