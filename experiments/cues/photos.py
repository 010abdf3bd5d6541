"""Gives access to the photos that cues are edited in, and to the model that is run on them."""

import collections
import contextlib
import copy
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from bridge.progress import batched, progress
from coe_jax.audit import MASK_SIDE

from ..inputs.subjects import Outline
from ..language.local.locating import PhraseFinder
from ..language.local.marks import small
from ..workdir.cached import CachedModels
from .evidence import ClassEvidence
from .masks import enlarged

# A larger file is shrunk before it is processed. The model would not see finer traces.
_LARGEST_FILE = 640
_CROP = 0.75  # of each side
_CELLS_KEPT = 512  # photos
_EVIDENCE_BLUR = 5  # pixels of a mask; single tokens are noisy
_BELL = np.exp(-4 * np.linspace(-1, 1, MASK_SIDE, dtype=np.float32) ** 2)
_MIDDLE = np.outer(_BELL, _BELL)


def _corner(view: Image.Image, key: str) -> Image.Image:
    """Crops a picture towards one corner, which its key chooses, and enlarges that to full size."""
    left, top = (1 - _CROP) * np.array(divmod(int(key[:2], 16) % 4, 2)) * view.size
    box = left, top, left + _CROP * view.width, top + _CROP * view.height
    return view.resize(view.size, box=box)


def _smoothed(cells: np.ndarray | None) -> np.ndarray:
    """Turns a map of cells into one of a mask's size, from 0 to 1."""
    if cells is None or not cells.any():
        return np.zeros((MASK_SIDE, MASK_SIDE), np.float32)
    smooth = ndimage.gaussian_filter(enlarged(cells).clip(0), _EVIDENCE_BLUR)
    return smooth / smooth.max()


class Photos:
    """A set of photos, with cached views, maps and features. A key is the digest of a file.

    Args:
        outlines: The subjects that the user has outlined.
        evidence: Tells where each photo's evidence lies. Only a search and an insertion need it.
    """

    def __init__(
        self,
        models: CachedModels,
        outlines: Mapping[str, Outline] | None = None,
        evidence: ClassEvidence | None = None,
    ):
        self._models, self._extractor = models, models.extractor
        self._outlines, self.evidence = outlines or {}, evidence
        self._views = functools.lru_cache(512)(models.views.open)
        self._crops_features: dict[str, np.ndarray] = {}
        self._middle_cells = collections.OrderedDict[str, np.ndarray]()
        self._bars: list = []
        self.cropped: Collection[str] = ()
        self.measure = functools.lru_cache(8192)(lambda measure, key: measure(self._views(key)))
        self.original = functools.lru_cache(64)(self._original)
        self.outlined = functools.lru_cache(4096)(self._outlined)
        self.evidence_map = functools.lru_cache(512)(self._evidence_map)
        self._salience = functools.lru_cache(512)(self._salience_map)
        self._phrases = functools.cache(lambda: PhraseFinder(models))

    @property
    def phrases(self) -> PhraseFinder:
        """Gives the finder of phrases in the uncropped views. It needs the encoder."""
        return self._phrases()

    @contextlib.contextmanager
    def working(self, description: str, total: int) -> Iterator:
        """Opens a progress bar that every batch of work on these photos keeps alive."""
        with progress(description, total) as bar:
            self._bars.append(bar)
            try:
                yield bar
            finally:
                self._bars.pop()

    def report_work(self) -> None:
        """Redraws the open progress bar, so that a long step does not look stuck."""
        if self._bars:
            self._bars[-1].update(0)

    def cropping(self, keys: Collection[str]) -> "Photos":
        """Gives the same photos, with a crop in place of each of these.

        A model is far surer of the very photos that it was trained on than of new ones, so an edit
        flips too few of them. A crop is nearly as new to it as a test photo.
        """
        other = copy.copy(self)
        other.cropped = keys
        return other

    def view(self, key: str) -> Image.Image:
        """Gives the photo as the model sees it."""
        return _corner(self._views(key), key) if key in self.cropped else self._views(key)

    def in_view(self, key: str, values: np.ndarray) -> np.ndarray:
        """Crops a mask or a map of the uncropped view as the photo's `view` is cropped."""
        return np.asarray(_corner(Image.fromarray(values), key)) if key in self.cropped else values

    def small(self, keys: Sequence[str]) -> np.ndarray:
        """Stacks some photos' views at the size of a mask, as (photos, rows, columns, 3)."""
        return small([*map(self.view, keys)])

    def file(self, key: str) -> Image.Image:
        """Opens a photo's file at its full size, before the model's preprocessing."""
        return self._extractor.require(key)

    def _original(self, key: str) -> Image.Image:
        """Opens a photo's `file`, and shrinks it if it is large."""
        photo = self.file(key)
        photo.thumbnail((_LARGEST_FILE, _LARGEST_FILE))
        return photo

    def seen(self, picture: Image.Image, key: str) -> Image.Image:
        """Preprocesses an edited copy of a photo's `original` into what the model would see."""
        preprocessing = self._models.classifier.loaded.preprocessing
        picture.info = self.original(key).info
        return preprocessing.view_of(picture)

    def _outlined(self, key: str) -> np.ndarray | None:
        """Gives the subject's mask in the uncropped view, if the user has outlined it."""
        return self.mask_of(key, self._outlines[key]) if key in self._outlines else None

    def mask_of(self, key: str, outline: Outline) -> np.ndarray:
        """Turns what the user has drawn on a photo's file into a mask of its uncropped view."""
        drawn = outline.drawn(self.file(key).size)
        seen = self.seen(drawn.resize(self.original(key).size).convert("RGB"), key)
        return np.asarray(seen.convert("L").resize((MASK_SIDE, MASK_SIDE))) > 127

    def _evidence_map(self, key: str) -> np.ndarray:
        """Maps the evidence for a photo's own class over its uncropped view, from 0 to 1."""
        cells = self.evidence.of(key) if self.evidence else None
        self.report_work()
        return _smoothed(cells)

    def _salience_map(self, key: str) -> np.ndarray:
        """Maps the evidence for any class over a photo's uncropped view, from 0 to 1."""
        return _smoothed(self.evidence.of_any_class(key) if self.evidence else None)

    def subject_map(self, key: str) -> np.ndarray:
        """Maps a photo's subject over its `view`, from 0 to 1.

        It is the user's outline, or else what speaks for any class. Where that would take a
        backward pass for each recipient and control, the subject is taken to lie in the middle.
        """
        if (outline := self.outlined(key)) is not None:
            subject = outline.astype(np.float32)
        elif self.has_exact_evidence:
            subject = self._salience(key)
        else:
            return _MIDDLE
        return self.in_view(key, subject)

    @property
    def has_exact_evidence(self) -> bool:
        """Says whether a class's score splits exactly over the cells, with no backward pass."""
        return self.evidence is not None and self.evidence.is_exact

    @property
    def has_cells(self) -> bool:
        """Says whether the model has a spatial layer."""
        return self._models.cells.shape is not None

    def middle_cells(self, keys: Sequence[str]) -> np.ndarray:
        """Gives a middle layer's cells of uncropped photos, as (photos, rows, columns, width)."""
        kept = self._middle_cells
        for some in batched([key for key in dict.fromkeys(keys) if key not in kept], 16):
            kept.update(zip(some, self._models.cells.middle(some), strict=True))
            self.report_work()
        cells = np.array([kept[key] for key in keys])
        for key in keys:
            kept.move_to_end(key)
        while len(kept) > _CELLS_KEPT:
            kept.popitem(last=False)
        return cells

    def features(self, keys: Sequence[str]) -> np.ndarray:
        """Gives the model's features of each photo's `view`, which may be a crop."""
        rows = self._models.features(keys)
        crops = self._crops_features
        if new := [key for key in keys if key in self.cropped and key not in crops]:
            crops.update(zip(new, self.features_of([*map(self.view, new)]), strict=True))
        for position, key in enumerate(keys):
            if key in self.cropped:
                rows[position] = crops[key]
        return rows

    def features_of(self, views: Sequence[Image.Image]) -> np.ndarray:
        """Runs the model on views that may have been edited."""
        self.report_work()
        return self._models.features_of_views(views)
