"""What the concepts' scores are fitted to, and the moments of that."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

import coe_jax
from bridge.progress import spread
from coe_jax.arrays import inverse_spread
from coe_jax.bottleneck.moments import blend_places
from coe_jax.bottleneck.streaming import accumulate
from coe_jax.bottleneck.targets import (
    PAPER_POWER,
    ExponentialRule,
    PowerRule,
    TargetRule,
    suits_a_power,
)

from .data import FitData, Split

_SAMPLE_REGIONS = 16_384
_SAMPLE_VALUES = 30_000_000

Batches = Iterator[tuple[np.ndarray, np.ndarray]]


class FitMoments(NamedTuple):
    """Targets are in standard deviations over the training photos, unless they were given."""

    fitted: coe_jax.Moments  # with the places, where there are any
    held_out: coe_jax.Moments
    held_out_photos: coe_jax.Moments
    test_photos: coe_jax.Moments | None


def _rule(data: FitData, power: float | None) -> TargetRule | None:
    if data.texts is None:
        return None
    if power is None:
        regions = min(_SAMPLE_REGIONS, _SAMPLE_VALUES // len(data.texts))
        rows = spread(range(len(data.train)), max(regions // math.prod(data.grid or ()), 2))
        sample = data.train.regions(np.array(rows)).reshape(-1, data.texts.shape[1])
        if data.grid or not suits_a_power(coe_jax.cosine_similarity(sample, data.texts)):
            return ExponentialRule.fitted(sample, data.texts, of_regions=data.grid is not None)
    return PowerRule(data.texts, (power or PAPER_POWER,))  # type: ignore[arg-type]


@jax.jit
def _apply(rule: TargetRule, embeddings: jax.Array) -> jax.Array:
    return rule(embeddings)


@jax.jit
def _z_scored(parts: FitMoments, reference: coe_jax.Moments) -> FitMoments:
    return FitMoments(*(part and part.z_scored(reference) for part in parts))  # type: ignore[arg-type]


class Targets:
    """With a `power`, the paper's; otherwise those that suit the encoder."""

    def __init__(self, data: FitData, power: float | None):
        self._data, self._rule = data, _rule(data, power)
        local = jax.local_devices()
        self._mesh = jax.sharding.Mesh(np.array(local), "devices") if len(local) > 1 else None

    @property
    def description(self) -> dict[str, str | float | None]:
        """For the fit's settings."""
        if isinstance(self._rule, PowerRule):
            return {"targets": "power", "power": self._rule.powers[0]}
        return {"targets": "given" if self._rule is None else "exponential", "power": None}

    def raw(self, split: Split, rows: np.ndarray) -> np.ndarray:
        """(images, regions, concepts), before they are z-scored."""
        regions = split.regions(rows)
        return regions if self._rule is None else np.asarray(_apply(self._rule, regions))

    def _of_photos(self, split: Split, chunks: Sequence[np.ndarray]) -> coe_jax.Moments:
        if self._data.grid is None:
            batches = ((split.features(rows), split.paired(rows)) for rows in chunks)
            return accumulate(batches, self._mesh, self._rule)
        means = ((split.features(rows), self.raw(split, rows).mean(axis=1)) for rows in chunks)
        return accumulate(means, self._mesh, None)

    def _of_places(self, split: Split, chunks: Sequence[np.ndarray]) -> coe_jax.Moments:
        def batches() -> Batches:
            assert split.places is not None
            for rows in chunks:
                yield np.concatenate(split.places(rows)), np.concatenate(split.regions(rows))

        return accumulate(batches(), self._mesh, self._rule)

    def learnt_and_photos(
        self, *parts: np.ndarray
    ) -> list[tuple[coe_jax.Moments, coe_jax.Moments]]:
        """For each set of training rows, the raw moments to learn from, and those of its photos."""
        train, pairs = self._data.train, []
        for chunks in self._data.chunks(*parts):
            learnt = photos = self._of_photos(train, chunks)
            if train.places is not None:
                learnt = blend_places(self._of_places(train, chunks), photos)
            pairs.append((learnt, photos))
        return pairs

    @functools.cached_property
    def _raw_moments(self) -> tuple[FitMoments, coe_jax.Moments]:
        """Also those of all the training photos."""
        data, rows = self._data, self._data.rows
        pairs = self.learnt_and_photos(rows.fitted, rows.held_out)
        learnt, photos = zip(*pairs, strict=True)
        test = None
        if data.test is not None and len(rows.test):
            size = len(data.chunks(rows.fitted, rows.held_out)[0][0])
            ends = range(size, len(rows.test), size)
            test = self._of_photos(data.test, np.split(rows.test, ends))
        whole = jax.jit(coe_jax.Moments.merge)(*photos)
        return FitMoments(learnt[0], learnt[1], photos[1], test), whole

    def moments(self) -> FitMoments:
        raw, whole = self._raw_moments
        return raw if self._rule is None else _z_scored(raw, whole)

    def moments_without(self, fifth: int) -> FitMoments:
        """With another fifth of the training images held out, and no test images."""
        held = self._data.rows.fifths == fifth
        pairs = self.learnt_and_photos(np.flatnonzero(~held), np.flatnonzero(held))
        (fitted, _), (held_out, photos) = pairs
        raw = FitMoments(fitted, held_out, photos, None)
        return raw if self._rule is None else _z_scored(raw, self._raw_moments[1])

    def standard(self, raw: np.ndarray) -> np.ndarray:
        """Raw targets in standard deviations over the training photos."""
        _, whole = self._raw_moments
        scale = inverse_spread(whole.target_mean, whole.target_variance)
        return (raw - np.asarray(whole.target_mean)) * np.asarray(scale)
