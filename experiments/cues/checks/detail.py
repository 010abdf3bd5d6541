"""Checks fine detail, whatever made it: a subject's texture, or an unknown kind of processing."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageFilter

from coe_jax.audit import MASK_SIDE

from ..cue import SURROUNDINGS, WHOLE_PHOTO, Candidate
from ..masks import box_mask, masks_to_json
from ..measures import is_nearest_a_donor
from ..photos import Photos
from ..processes import detail_of
from ..search import ClassSearch
from ..swap import Swap

DETAIL = "their fine detail"  # as a view of the photos
_NAME = "fine detail"
_SMALL_PIECE, _LARGE_PIECE = 6, 12  # pixels
_AROUND = 2  # how far beyond a piece the shapes must agree


def _coarse(picture: Image.Image, side: int) -> np.ndarray:
    """Blurs away the detail that is finer than a piece of this side."""
    return np.asarray(picture.filter(ImageFilter.GaussianBlur(side / 4)), np.float32)


def _pieces(pixels: np.ndarray, side: int, step: int, margin: int = 0) -> np.ndarray:
    """Cuts out the piece that begins at every `step`, as (rows, columns, colours, side, side)."""
    padded = np.pad(pixels, [(margin, margin + side - 1)] * 2 + [(0, 0)], "symmetric")
    window = side + 2 * margin
    return sliding_window_view(padded, (window, window), axis=(0, 1))[::step, ::step]


def _shading(coarse: np.ndarray, side: int, step: int) -> np.ndarray:
    """Describes the light and shade in and around each piece, as (pieces, values)."""
    pieces = _pieces(coarse.mean(axis=2, keepdims=True), side, step, _AROUND)[..., ::2, ::2]
    values = pieces.reshape(-1, pieces[0, 0].size)
    return values - values.mean(axis=1, keepdims=True)


def _nearest(pieces: np.ndarray, offered: np.ndarray) -> np.ndarray:
    """Finds the index of the nearest `offered` piece, for each piece.

    It takes a third of the time of SciPy's `vq`, because its blocks stay in the cache.
    """
    # The nearest has the largest piece·other − |other|²/2, which is one product with a row more.
    columns = np.vstack([offered.T, -np.square(offered).sum(axis=1) / 2])
    rows = np.pad(pieces, ((0, 0), (0, 1)), constant_values=1)
    blocks = np.array_split(rows, math.ceil(len(rows) / 64))
    return np.concatenate([(block @ columns).argmax(axis=1) for block in blocks])


@dataclasses.dataclass(frozen=True)
class Detail(Swap):
    """The fine detail of a class's photos, which is swapped piece by piece.

    Each small piece of a photo takes the detail of the donor's piece that is shaded most alike. So
    the photo keeps its own outlines, and none of the donor's come along.
    """

    aspect, order, is_imitation = "detail", 40, True
    side: int = _SMALL_PIECE

    @classmethod
    def find(cls, search: ClassSearch) -> Iterator[Candidate]:
        """Proposes the class's fine detail for a trial.

        It takes small pieces from beside the subject, or large ones if the photos are peculiar all
        over. Large pieces show coarse processing too, but in other photos they would bring the
        scene.
        """
        evidence, regions = search.metadata_evidence(DETAIL), search.regions
        if regions.is_peculiar_everywhere:
            cue = cls(search.members, search.controls, side=_LARGE_PIECE)
            peculiarity = regions.peculiarity_of(regions.peculiar)
            yield Candidate(
                cue,
                WHOLE_PHOTO,
                _NAME,
                _NAME,
                evidence=evidence,
                peculiarity=peculiarity,
                stands_out=True,
            )
        else:
            yield from cls.candidates(search, _NAME, evidence, regions.beside_the_evidence())

    def beyond(self, followed: Sequence[Candidate]) -> Self | None:
        """Drops the cue if the model relies on a spurious one that the detail brings along.

        That is any cue with measured evidence but the surroundings, such as a mark or processing.
        """
        is_explained = any(
            earlier.evidence and earlier.kind != SURROUNDINGS for earlier in followed
        )
        return None if is_explained else self

    def swapped(
        self, picture: Image.Image, donor: Image.Image, part: np.ndarray | None
    ) -> Image.Image:
        """Gives each piece of a picture the detail of the donor's most similar piece."""
        side = self.side
        coarse, donor_coarse = _coarse(picture, side), _coarse(donor, side)
        step = math.ceil(max(donor.size) / MASK_SIDE)
        details = _pieces(donor - donor_coarse, side, step)
        offered = np.arange(details.shape[0] * details.shape[1])
        if part is not None:
            inside = np.asarray(Image.fromarray(part).resize(details.shape[1::-1]))
            offered = offered[inside.ravel()]
        nearest = _nearest(
            _shading(coarse, side, side), _shading(donor_coarse, side, step)[offered]
        )
        pieces = details[np.unravel_index(offered[nearest], details.shape[:2])]
        grid = pieces.reshape(math.ceil(picture.height / side), -1, 3, side, side)
        detail = grid.transpose(0, 3, 1, 4, 2).reshape(len(grid) * side, -1, 3)
        pixels = coarse + detail[: picture.height, : picture.width]
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

    def is_in(self, photos: Photos, key: str) -> bool:
        """Says whether a photo's fine detail is nearer a donor's than any control's."""
        return is_nearest_a_donor(self, detail_of, photos, key)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        if stored.get("from_the_rim"):  # as audits of format version 2 have it
            rim = ~box_mask((1 / 7, 1 / 7, 6 / 7, 6 / 7))
            stored = stored | {"taken_from": masks_to_json(dict.fromkeys(stored["donors"], rim))}
        return super().from_json(stored)
