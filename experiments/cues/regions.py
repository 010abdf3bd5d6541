"""Divides each photo of a class into two regions and the rest.

One region is what is peculiar to the class, and the other is where the class's evidence lies. An
artificial cue is far more peculiar than any subject, so such a region is kept whole and cut out of
the evidence. A faintly peculiar one is mostly scraps of the subject, so there the evidence is kept
whole, and what remains of the other is usually scenery.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

import coe_jax
from bridge.progress import batched
from coe_jax.audit import MASK_SIDE, cell_peculiarity, centred_cells, usual_cells

from .masks import Masks, enlarged, grown, share_within, shrunk
from .photos import Photos

_RIVALS, _RIVAL_PHOTOS = 5, 20  # the other classes that are compared, and photos of each
_COMPARED = 12  # donors and controls, to locate a region in another photo
_AT_ONCE = 16  # photos
_TRACED_PHOTOS = 20  # of a class, whose evidence is mapped where that takes a backward pass
_PEAK_CELLS, _FLOOR = 3, 0.2  # a map's peak is the mean of so many cells; its floor this quantile
_MARGIN = 3  # pixels by which a mask is grown: a model reads a blank area by its edge


@dataclasses.dataclass(frozen=True)
class RegionThresholds:
    """The values at which a class's photos are divided into regions."""

    closest_share: float = 0.4  # of a class's photos, which must have a match for a peculiar place
    peculiar_level: float = 0.35  # of a photo's peak of peculiarity, above which a place is masked
    distinct_peak: float = 0.5  # of peculiarity, in a quarter of the photos, for a region to lead
    everywhere: float = 0.15  # the median peculiarity, on the evidence and beside it, of processing
    evenly_spread: float = 0.3  # the same, as a share of the peak, which one spot does not reach
    evidence_level: float = 0.4  # of a photo's peak of evidence, above which a place is masked
    present_peak: float = 0.5  # of the usual peak, which a photo that has the region reaches
    minor_piece: float = 0.33  # of the main piece's weight, below which a piece is a scrap
    left_over: float = 0.5  # of the second region, which must lie beside the leading one
    least_rest: float = 0.1  # of a photo, from which its palette and detail can be taken


THRESHOLDS = RegionThresholds()


def peak_of(cells: np.ndarray) -> float:
    """Averages a map's few highest cells."""
    return float(np.sort(cells, axis=None)[-_PEAK_CELLS:].mean())


def main_pieces(mask: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Drops the connected pieces of a mask that weigh little beside its heaviest one.

    Strewn over another photo, such scraps would show nobody what they are.
    """
    pieces, count = ndimage.label(mask)
    if count == 0:
        return mask
    totals = ndimage.sum_labels(np.maximum(weights, 0), pieces, range(1, count + 1))
    return np.isin(pieces, 1 + np.flatnonzero(totals >= THRESHOLDS.minor_piece * totals.max()))


def peculiar_mask(cells: np.ndarray) -> np.ndarray:
    """Masks the places above a share of a peculiarity map's peak, and drops the scraps."""
    # A cell sees far around it, so a strong cue raises the whole map a little.
    raised = cells - max(np.quantile(cells, _FLOOR), 0)
    smooth = enlarged(raised)
    return main_pieces(
        grown(smooth >= THRESHOLDS.peculiar_level * peak_of(raised), _MARGIN), smooth
    )


def _left_over(region: Masks, taken: Masks) -> Masks:
    """Cuts the `taken` masks out of a region, and returns what is left.

    If little is left in most photos, the two are one thing, and the result is empty.
    """
    left = {}
    for key, mask in region.items():
        beside = ~grown(taken[key], _MARGIN) if key in taken else mask
        if share_within(mask, beside) >= THRESHOLDS.left_over:
            left[key] = main_pieces(mask & beside, mask)
    return left if len(left) >= THRESHOLDS.left_over * len(region) else {}


class ClassRegions:
    """Finds the peculiar region and the evidence in one class's photos.

    A region maps each photo that has it to its mask. The peculiar one lists the clearest first.

    Args:
        samples: By class, some of its photos.
    """

    def __init__(self, photos: Photos, samples: Sequence[Sequence[str]], of_class: int):
        self._photos, self._samples, self._of_class = photos, samples, of_class
        self._members = samples[of_class]

    @functools.cached_property
    def _rivals(self) -> list[Sequence[str]]:
        """Lists some photos of each of the classes whose features are most like this one's."""
        centre = self._photos.features(self._members).mean(axis=0)
        others = [keys for index, keys in enumerate(self._samples) if index != self._of_class]
        rivals = [keys[:_RIVAL_PHOTOS] for keys in others if keys]
        rivals.sort(key=lambda keys: np.linalg.norm(self._photos.features(keys).mean(0) - centre))
        return rivals[:_RIVALS]

    @functools.cached_property
    def _usual(self) -> np.ndarray:
        """Averages the rival classes' cells at each position, as the centre to compare with."""
        rival_keys = [key for keys in self._rivals for key in keys]
        return usual_cells(self._photos.middle_cells(rival_keys))

    def _centred(self, keys: Sequence[str]) -> np.ndarray:
        """Gives some photos' cells as unit vectors that say how they differ from the rivals'."""
        return centred_cells(self._photos.middle_cells(keys), self._usual)

    @functools.cached_property
    def _maps(self) -> dict[str, np.ndarray]:
        """Maps, for each photo, how peculiar each of its cells is to the class.

        The result is empty for a model without a spatial layer, or a class without rivals.
        """
        if not self._photos.has_cells or not self._rivals:
            return {}
        class_cells = list(self._centred(self._members))
        rival_cells = [list(self._centred(keys)) for keys in self._rivals]
        maps = {}
        for position, key in enumerate(self._members):
            classmates = class_cells[:position] + class_cells[position + 1 :]
            maps[key] = cell_peculiarity(
                class_cells[position], classmates, rival_cells, THRESHOLDS.closest_share
            )
            self._photos.report_work()
        return maps

    @functools.cached_property
    def _high_peak(self) -> float:
        """Gives the peak of peculiarity that a quarter of the photos reach."""
        return float(np.quantile([*map(peak_of, self._maps.values())] or [0], 0.75))

    @functools.cached_property
    def peculiar(self) -> Masks:
        """Masks what the class's photos have in common, and other classes' photos lack."""
        peaks = {key: peak_of(cells) for key, cells in self._maps.items()}
        least = max(THRESHOLDS.present_peak * self._high_peak, 0)
        clearest_first = sorted(peaks, key=lambda key: -peaks[key])
        return {key: peculiar_mask(self._maps[key]) for key in clearest_first if peaks[key] > least}

    @functools.cached_property
    def _evidence(self) -> Masks:
        """Masks where each photo's evidence for the class is strongest."""
        masks = {}
        limit = None if self._photos.has_exact_evidence else _TRACED_PHOTOS
        for key in list(self._maps)[:limit]:
            evidence = self._photos.evidence_map(key)
            masks[key] = main_pieces(evidence > THRESHOLDS.evidence_level, evidence)
        return {key: mask for key, mask in masks.items() if mask.any()}

    @property
    def is_distinct(self) -> bool:
        """Says whether the peculiar region stands out as an artificial cue does."""
        return self._high_peak >= THRESHOLDS.distinct_peak

    @property
    def is_peculiar_everywhere(self) -> bool:
        """Says whether the photos are peculiar on their evidence and beside it alike."""
        parts = self._evidence, self.beside_the_evidence()
        least = max(THRESHOLDS.everywhere, THRESHOLDS.evenly_spread * self._high_peak)
        return min(map(self._typical_peculiarity, parts)) >= least

    def divided(self) -> tuple[Masks, Masks]:
        """Gives the peculiar region and the evidence, of which one is cut out of the other."""
        if self.is_distinct:
            return self.peculiar, _left_over(self._evidence, self.peculiar)
        return _left_over(self.peculiar, self._evidence), self._evidence

    def halves(self) -> list[Masks]:
        """Splits the peculiar region in two, by clustering its cells into two looks."""
        keys = list(self.peculiar)
        cells = self._centred(keys)
        inside = np.array([shrunk(self.peculiar[key], cells.shape[1:]) > 0.5 for key in keys])
        batch = cells.reshape(inside.size, -1), inside.ravel()
        looks = (cells @ np.asarray(coe_jax.cluster_places(lambda: [batch], 2)).T).argmax(axis=-1)
        halves: list[Masks] = [{}, {}]
        for key, photo_looks, photo_inside in zip(keys, looks, inside, strict=True):
            for look, half in enumerate(halves):
                has_look = photo_inside & (photo_looks == look)
                if has_look.sum() >= _PEAK_CELLS:
                    mask = grown(enlarged(has_look) > 0.5, _MARGIN)
                    half[key] = main_pieces(mask, enlarged(self._maps[key]))
        return halves

    def _beside(self, *regions: Masks) -> Masks:
        """Masks what lies outside all these regions, in the photos where enough is left."""
        masks = {}
        for key in self._evidence or self._members:
            taken = np.zeros((MASK_SIDE, MASK_SIDE), bool)
            for region in regions:
                taken |= region.get(key, False)
            masks[key] = ~grown(taken, _MARGIN)
        return {key: mask for key, mask in masks.items() if mask.mean() >= THRESHOLDS.least_rest}

    def beside_the_evidence(self) -> Masks:
        """Masks the part of each photo that lies outside the class's evidence."""
        return self._beside(self._evidence)

    def beside_both(self) -> Masks:
        """Masks the part of each photo outside both the evidence and the peculiar region."""
        return self._beside(self._evidence, self.peculiar)

    def _typical_peculiarity(self, masks: Masks) -> float:
        """Gives the median peculiarity of the cells under these masks. No one spot can raise it."""
        maps = [(cells, masks[key]) for key, cells in self._maps.items() if key in masks]
        under = [value for cells, mask in maps for value in cells[shrunk(mask, cells.shape) > 0.5]]
        return float(np.median(under or [0]))

    def peculiarity_of(self, masks: Masks) -> float:
        """Gives the mean peculiarity under a typical one of these masks."""
        means = [
            np.average(cells, weights=shrunk(masks[key], cells.shape))
            for key, cells in self._maps.items()
            if key in masks
        ]
        return float(np.median(means)) if means else 0.0


class RegionLocator:
    """Finds a region again, in photos that it was not found on."""

    def __init__(self, photos: Photos, masks: Masks, controls: Sequence[str]):
        self._photos, donors = photos, list(masks)[:_COMPARED]
        control_cells = photos.middle_cells(controls[:_COMPARED])
        self._usual = usual_cells(control_cells)
        self._controls = list(centred_cells(control_cells, self._usual))
        self._parts = []  # each donor's cells within its mask
        for donor, cells in zip(donors, self._centred(donors), strict=True):
            covered = shrunk(masks[donor], cells.shape)
            self._parts.append(cells[covered >= covered.max() / 2])
        peaks = []
        for position, part in enumerate(self._parts):
            others = self._parts[:position] + self._parts[position + 1 :]
            peaks.append(peak_of(self._peculiarity(part, others or self._parts)))
        self._least_peak = max(THRESHOLDS.present_peak * float(np.median(peaks)), 0)

    @classmethod
    def least_alike(cls, photos: Photos, masks: Masks, keys: Sequence[str]) -> list[str]:
        """Picks the half of some photos that match a region worst, to serve as its controls."""
        locator = cls(photos, masks, keys)
        parts = np.concatenate(locator._parts)

        def likeness(key: str) -> float:
            cells = locator._centred([key]).reshape(-1, parts.shape[1])
            return float((parts @ cells.T).max(axis=1).mean())

        keys = keys[: 4 * _COMPARED]
        worst = sorted(keys, key=likeness)[: max(len(keys) // 2, 1)]
        return [key for key in keys if key in worst]

    def _centred(self, keys: Sequence[str]) -> np.ndarray:
        """Gives some photos' cells as unit vectors that say how they differ from the controls'."""
        return centred_cells(self._photos.middle_cells(keys), self._usual)

    def _peculiarity(self, cells: np.ndarray, parts: list[np.ndarray]) -> np.ndarray:
        """Maps how much nearer each cell is to the donors' `parts` than to the control photos."""
        return cell_peculiarity(cells, parts, [self._controls], THRESHOLDS.closest_share)

    def mask_in(self, key: str) -> np.ndarray | None:
        """Masks the region in a photo, or returns `None` if the photo lacks it.

        The photo must match the donors' regions nearly as well as those match each other.
        """
        peculiarity = self._peculiarity(self._centred([key])[0], self._parts)
        return peculiar_mask(peculiarity) if peak_of(peculiarity) > self._least_peak else None

    def masks_in(self, keys: Sequence[str]) -> Iterator[tuple[str, np.ndarray | None]]:
        """Yields each photo with its `mask_in`, and runs the model on them in batches."""
        for some in batched(keys, _AT_ONCE):
            self._photos.middle_cells(some)
            yield from ((key, self.mask_in(key)) for key in some)
