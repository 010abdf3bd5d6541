"""Which part of a photo a decision rests on, found by covering one part after another."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from bridge.progress import batched, spread

from ...language.backend import Context
from ...language.boxes import WHOLE, Box, box_whereabouts, mask_box, whereabouts
from ...language.local import marks
from ...language.local.marks import MASK_SIDE
from ...language.local.mosaics import Mosaics
from ...language.vocabulary.lexicon import open_vocabulary
from ...workdir.hashing import digest
from ...workdir.models import LazyClassifier
from ..audit.casts import hue_name, look_of
from ..audit.edits import filled
from .index import ProbeImage
from .leads import Decision, decisive_fall, share_of

# Part of the cache key: raise it when the same photo would get another result.
_VERSION = 2
_SQUARE, _STEPS = 0.4, (0, 0.2, 0.4, 0.6)
_BAND, _FRAME = 0.25, 0.13
_TINTED = 20  # of 255, in shadows and highlights alike
_TINT_AREA = 0.3  # what undoing a tint counts as, beside covering a share of the photo
_LAST_NODES, _LARGEST = 3, 0.6
_BATCH = 8
_MARKED = 0.5  # of a class's probe photos


class _Edit(NamedTuple):
    picture: Image.Image
    area: float
    box: Box
    where: str | None
    around: bool = False
    name: str | None = None
    mark: np.ndarray | None = None


class Covered(NamedTuple):
    """A `Focus`, before its part and the new prediction have names."""

    name: str | None
    where: str | None
    box: Box
    around: bool  # whether the part is all that lies outside the box
    share: float
    control_share: float
    decisive: bool
    then: int


def _mask(box: Box, shape: str = "rectangle") -> Image.Image:
    mask = Image.new("L", (MASK_SIDE, MASK_SIDE))
    getattr(ImageDraw.Draw(mask), shape)([edge * MASK_SIDE for edge in box], fill=255)
    return mask


def _covering(view: Image.Image, mask: Image.Image, box: Box, where: str) -> _Edit:
    return _Edit(filled(view, mask), float(np.asarray(mask).mean()) / 255, box, where)


def _masked(view: Image.Image, mask: np.ndarray) -> _Edit:
    picture = Image.fromarray(mask.astype(np.uint8) * 255)
    return _covering(view, picture, mask_box(mask), whereabouts([mask]) or "in the centre")


def _squares(view: Image.Image) -> Iterator[_Edit]:
    for left, top in itertools.product(_STEPS, _STEPS):
        box = left, top, left + _SQUARE, top + _SQUARE
        yield _covering(view, _mask(box), box, box_whereabouts(box))


def _wide_parts(view: Image.Image) -> Iterator[_Edit]:
    """What no square holds: the middle, a banner, a frame, a background and a tint."""
    for box in ((0.2, 0.2, 0.8, 0.8), (0, 0, 1, _BAND), (0, 1 - _BAND, 1, 1)):
        yield _covering(view, _mask(box), box, box_whereabouts(box))
    inside = _FRAME, _FRAME, 1 - _FRAME, 1 - _FRAME
    for shape in ("rectangle", "ellipse"):
        outside = ImageOps.invert(_mask(inside, shape))
        yield _covering(view, outside, inside, "around the edges")._replace(around=True)
    levels = look_of(view).levels
    tints = levels - levels.mean(axis=1, keepdims=True)
    if np.ptp(tints, axis=1).min() > _TINTED and (tints @ tints[1] > 0).all():
        name = f"{hue_name(tints.mean(axis=0))} colour cast"
        yield _Edit(ImageOps.autocontrast(view, cutoff=1), _TINT_AREA, WHOLE, None, name=name)


def _where_nodes_act(view: Image.Image, regions: np.ndarray) -> Iterator[_Edit]:
    """The deepest nodes that have a place; a class token's has none."""
    placed = [region for region in regions if region.min() < 255][-_LAST_NODES:]
    if placed:
        mask = ndimage.binary_dilation(marks.place_of(np.max(placed, axis=0)), iterations=5)
        if 0 < mask.mean() <= _LARGEST:
            yield _masked(view, mask)


def _shared(photo: np.ndarray, own: np.ndarray, others: np.ndarray) -> np.ndarray | None:
    """The mask of what a photo has in common, pixel for pixel, with `own` and not with `others`."""
    blobs = marks.shared_pixels(own, others, _MARKED)
    borne = marks.alike(photo, np.median(own, axis=0))
    kept = [blob for blob in np.unique(blobs[blobs > 0]) if borne[blobs == blob].mean() > 0.6]
    return marks.mark_on(blobs, np.isin(blobs, kept), 0)


def _shared_elsewhere(
    photo: np.ndarray, own: np.ndarray, others: np.ndarray, box: Box
) -> np.ndarray | None:
    """The same for something within a box, which the other photos have at places of their own."""
    left, top, right, bottom = (round(edge * MASK_SIDE) for edge in box)
    size = marks.TEMPLATE
    for y in range(top, bottom - size + 1, size // 2):
        for x in range(left, right - size + 1, size // 2):
            shifts = marks.copies_of(photo, np.s_[y : y + size, x : x + size], own, others)
            if shifts is not None:
                return _shared(photo, marks.lined_up(own, shifts), others)
    return None


class Coverer:
    def __init__(self, context: Context, classifier: LazyClassifier, probes: Sequence[ProbeImage]):
        self._context, self._classifier, self._views = context, classifier, context.views
        self._probes = probes
        seen = digest([probe.probe for probe in probes])
        self._records = context.cache.records("coverings", classifier.fingerprint, seen, _VERSION)

    def _marks(self, image: str, view: Image.Image, prediction: int, box: Box) -> Iterator[_Edit]:
        """Of the predicted class's photos. One that moves about is looked for in `box`."""

        def pictures(of_class: bool) -> np.ndarray:
            keys = [p.key for p in self._probes if (p.label == prediction) == of_class]
            keys = spread([key for key in keys if key != image], marks.COMPARED)
            return marks.small([self._views.open(key) for key in keys])

        own = pictures(of_class=True)
        if len(own) == 0:
            return
        compared = marks.small([view])[0], own, pictures(of_class=False)
        mark = _shared(*compared)
        if mark is None and len(compared[2]):
            mark = _shared_elsewhere(*compared, box)
        if mark is not None:
            yield _masked(view, mark)._replace(mark=mark)

    def _name(self, edit: _Edit, view: Image.Image) -> str | None:
        if edit.mark is None:
            return edit.name
        cache, extractor, _, encoder, _ = self._context
        vocabulary = open_vocabulary(extractor, encoder, ())
        return marks.mark_name(edit.mark, [view], Mosaics(cache, extractor, encoder), vocabulary)

    def _logits(self, pictures: list[Image.Image]) -> np.ndarray:
        model = self._classifier.loaded
        import torch

        batches = (torch.stack([*map(model.inputs_of, some)]) for some in batched(pictures, _BATCH))
        return torch.cat([model.logits(batch) for batch in batches]).cpu().numpy()

    def _search(self, image: str, decision: Decision, regions: np.ndarray) -> Covered:
        view = self._views.open(image)
        squares = list(_squares(view))
        edits = [*squares, *_wide_parts(view), *_where_nodes_act(view, regions)]
        logits = self._logits([view, *(edit.picture for edit in edits)])
        weightiest = squares[decision.lead(logits)[1 : len(squares) + 1].argmin()]
        for marked in self._marks(image, view, decision.prediction, weightiest.box):
            edits.append(marked)
            logits = np.concatenate([logits, self._logits([marked.picture])])
        lead, *remaining = decision.lead(logits).tolist()
        falls = lead - np.array(remaining)
        control = float(np.median(np.abs(falls[: len(squares)])))
        # Covering more takes more away, so a large part has to earn its size.
        sizes = np.sqrt([edit.area for edit in edits]) / _SQUARE
        decisive = falls - control * np.maximum(sizes, 1) >= decisive_fall(lead)
        merits = falls / sizes
        answers = logits[1:].argmax(axis=1)
        mends = answers == decision.rival
        # A mark or a tint is known to be no part of the subject, so mending the error is proof.
        known = np.array([edit.name is not None or edit.mark is not None for edit in edits])
        decisive |= known & mends
        ranks = list(zip(decisive, mends & decisive, known & decisive, merits, strict=True))
        best = ranks.index(max(ranks))
        edit, shares = edits[best], (share_of(falls[best], lead), share_of(control, lead))
        then = int(answers[best])
        name = self._name(edit, view) if decisive[best] else None
        return Covered(name, edit.where, edit.box, edit.around, *shares, bool(decisive[best]), then)

    def focus(self, image: str, decision: Decision, regions: np.ndarray) -> Covered:
        """`regions` are those of the circuit's nodes."""
        key = digest(image, decision, regions)
        found = Covered(*self._records.fetch(key, lambda: self._search(image, decision, regions)))
        return found._replace(box=tuple(found.box))  # type: ignore[arg-type]
