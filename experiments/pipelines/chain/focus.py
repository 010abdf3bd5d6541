"""Finds which part of a photo a decision rests on, by occluding one part after another.

A cue that the photo shares with its predicted class is found, and removed, as in the audit.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from bridge.progress import spread
from coe_jax.audit import COMPARED, MASK_SIDE
from coe_jax.chain import Decision, share_of

from ...cues.checks.occlusion import Occlusion
from ...cues.checks.overlay import fixed_overlay, moving_overlay
from ...cues.checks.palette import Palette, common_sign, levels_of
from ...cues.checks.region import Region
from ...cues.cue import Cue
from ...cues.harness import ask, features_in, mattered, removals
from ...cues.measures import measured
from ...cues.photos import Photos
from ...cues.search import FEWEST_PHOTOS
from ...language.backend import Context
from ...language.boxes import WHOLE, Box, box_whereabouts, mask_box, whereabouts
from ...language.local import marks
from ...language.local.namer import RegionNamer
from .backdrop import backdrop_of
from .index import ProbeImage

# Part of the cache key: raise it when the same photo would get another result.
_VERSION = 7
_SQUARE, _STEPS = 0.4, (0, 0.2, 0.4, 0.6)
_BAND, _FRAME = 0.25, 0.13
_PALETTE_AREA = 0.3  # what changing the palette counts as, beside occluding a share of the photo
_LAST_NODES, _LARGEST = 3, 0.6
_AROUND = "around the edges"


class _Part(NamedTuple):
    """A candidate for the focus: an area of the photo to occlude, or a cue to remove."""

    mask: np.ndarray | None  # a palette has none
    box: Box
    where: str | None
    around: bool = False
    cue: Cue | None = None  # if it is known to be one, and so no part of the subject
    name: Callable[[], str] | None = None  # names the cue; for a mark that takes an encoder pass

    @property
    def removed(self) -> Cue:
        """The cue whose removal tests this part: its own, or else an occlusion of its mask."""
        if self.cue:
            return self.cue
        assert self.mask is not None
        return Occlusion.of(self.mask)

    @property
    def area(self) -> float:
        """The share of the photo that it takes up. A palette counts as a fixed share."""
        return _PALETTE_AREA if self.mask is None else float(self.mask.mean())


class Covered(NamedTuple):
    """The result of the search for a focus, which `Narration` turns into a `Focus`.

    Only a known cue has a name yet, and the new prediction, `then`, is still a class's position.
    """

    name: str | None
    where: str | None
    box: Box
    around: bool  # whether the part is all that lies outside the box
    share: float
    control_share: float
    decisive: bool
    then: int


def _mask(box: Box, shape: str = "rectangle") -> np.ndarray:
    """Draws a boolean mask of the "rectangle" or "ellipse" that fills a box."""
    mask = Image.new("1", (MASK_SIDE, MASK_SIDE))
    getattr(ImageDraw.Draw(mask), shape)([edge * MASK_SIDE for edge in box], fill=1)
    return np.asarray(mask.convert("L")) > 0


def _boxed(box: Box) -> _Part:
    """Returns the part that fills a box."""
    return _Part(_mask(box), box, box_whereabouts(box))


def _masked(mask: np.ndarray) -> _Part:
    """Returns the part that a mask marks."""
    return _Part(mask, mask_box(mask), whereabouts([mask]) or "in the centre")


def _squares() -> Iterator[_Part]:
    """Yields the overlapping squares of a 4 × 4 grid over the photo."""
    for left, top in itertools.product(_STEPS, _STEPS):
        yield _boxed((left, top, left + _SQUARE, top + _SQUARE))


def _wide_parts() -> Iterator[_Part]:
    """Yields parts that no square holds: the middle, two banners, a frame and a background."""
    yield from map(_boxed, ((0.2, 0.2, 0.8, 0.8), (0, 0, 1, _BAND), (0, 1 - _BAND, 1, 1)))
    inside = _FRAME, _FRAME, 1 - _FRAME, 1 - _FRAME
    for shape in ("rectangle", "ellipse"):
        yield _Part(~_mask(inside, shape), inside, _AROUND, around=True)


def _where_nodes_act(regions: list[np.ndarray]) -> Iterator[_Part]:
    """Yields the part where the nodes' regions are strong, unless it is empty or too large."""
    if regions:
        mask = ndimage.binary_dilation(marks.strong_part(np.max(regions, axis=0)), iterations=5)
        if 0 < mask.mean() <= _LARGEST:
            yield _masked(mask)


class Coverer:
    """Finds a photo's focus by occlusion. Its `focus` is `_search` behind the cache."""

    def __init__(self, context: Context, namer: RegionNamer, probes: Sequence[ProbeImage]):
        self._namer, self._probes, self._photos = namer, probes, Photos(context.models)
        self._classifier = context.models.classifier
        seen = [probe.probe for probe in probes], context.competence.key
        self.focus = context.models.cache.memoised(
            self._search, "coverings", self._classifier.fingerprint, seen, _VERSION
        )

    def _comparison_keys(self, image: str, prediction: int, of_class: bool) -> list[str]:
        """Samples the keys of other probe photos, from the predicted class or from outside it."""
        keys = [probe.key for probe in self._probes if (probe.label == prediction) == of_class]
        return spread([key for key in keys if key != image], COMPARED)

    def _cues(self, image: str, decision: Decision, regions: list[np.ndarray]) -> Iterator[_Part]:
        """Yields the cues that a photo shares with its predicted class: palette, mark, backdrop.

        A mark whose position varies between photos is looked for in `regions`.
        """
        photos, prediction = self._photos, decision.prediction
        in_class, controls = (
            self._comparison_keys(image, prediction, of_class) for of_class in (True, False)
        )
        if min(len(in_class), len(controls)) < FEWEST_PHOTOS:
            return
        keys, levels = [image, *in_class], measured(levels_of, photos, controls)
        classes = len({probe.label for probe in self._probes} - {prediction})
        sign = common_sign(measured(levels_of, photos, keys), levels, classes)
        if sign and sign.shown[0]:
            # The palette of a photo of the label's class could mend the error by itself.
            neutral = {probe.key for probe in self._probes if probe.label != decision.rival}
            donors = np.array(keys)[sign.shown].tolist()
            palette = Palette(donors, controls).among({image, *neutral})
            yield _Part(None, WHOLE, None, cue=palette, name=lambda: sign.name)

        overlay = fixed_overlay(photos, in_class, controls)
        if not (overlay and overlay.is_in(photos, image)):
            overlay = moving_overlay(
                photos, ((image, region) for region in regions), keys, controls
            )
        if overlay and (mark := overlay.mask_in(photos, image)) is not None:
            pictures = [photos.view(image)]
            yield _masked(mark)._replace(
                cue=overlay, name=lambda: self._namer.mark_name(mark, pictures)
            )
            if marks.plain_name(mark) != marks.OVERLAY:  # it is a border, so no backdrop is sought
                return

        if (mask := backdrop_of(photos, keys, controls)) is not None:
            around = Region([image], controls, {image: mask})
            yield _Part(mask, mask_box(~mask), _AROUND, True, around, lambda: marks.BACKDROP)

    def _search(self, image: str, decision: Decision, regions: np.ndarray) -> Covered:
        """Finds the part whose removal matters most. `regions` are those of the circuit's nodes."""
        # The deepest nodes that have a place; a class token's has none.
        placed = [region for region in regions if region.min() < 255][-_LAST_NODES:]
        squares = list(_squares())
        cues = list(self._cues(image, decision, placed))
        parts = [*squares, *_wide_parts(), *_where_nodes_act(placed), *cues]
        questions = [
            question for part in parts for question in removals(part.removed, self._photos, [image])
        ]
        logits = self._classifier.logits(features_in(ask(self._photos, questions)))
        before, after, controls = decision.lead(logits).T
        lead, falls, answers = float(before[0]), before - after, logits[:, 1].argmax(axis=1)
        # An occlusion's control is a typical square. Occluding more takes more away, so a large
        # part's control is scaled up by its size.
        typical = float(np.median(np.abs(falls[: len(squares)])))
        sizes = np.sqrt([part.area for part in parts]) / _SQUARE
        is_cue, corrects = np.array([bool(part.cue) for part in parts]), answers == decision.rival
        controls = np.where(is_cue, controls, lead - typical * np.maximum(sizes, 1))
        decisive = np.array(
            [
                mattered(lead, after[i], controls[i], is_best_of_many=not is_cue[i])
                for i in range(len(parts))
            ]
        )
        ranks = list(
            zip(decisive, corrects & decisive, is_cue & decisive, falls / sizes, strict=True)
        )
        best = ranks.index(max(ranks))
        part, is_decisive = parts[best], bool(decisive[best])
        namer = part.name
        if part.around and not namer:  # it is the photo's frame or backdrop, if it has one
            namer = next((cue.name for cue in cues if cue.where == _AROUND), None)
        name = namer() if namer and is_decisive else None
        shares = share_of(falls[best], lead), share_of(typical, lead)
        then = int(answers[best])
        return Covered(name, part.where, part.box, part.around, *shares, is_decisive, then)
