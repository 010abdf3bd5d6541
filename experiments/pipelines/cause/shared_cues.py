"""Finds the cues that one photo shares with its predicted class, by the audit's own checks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bridge.progress import spread
from coe_jax.audit import COMPARED
from coe_jax.chain import Decision

from ...cues.checks.overlay import fixed_overlay, moving_overlay
from ...cues.checks.palette import Palette, common_sign, levels_of
from ...cues.checks.region import Region
from ...cues.cue import Cue
from ...cues.measures import measured
from ...cues.photos import Photos
from ...cues.search import FEWEST_PHOTOS
from ...language.local import marks
from .backdrop import backdrop_of
from .known import ClassSample


class SharedCue(NamedTuple):
    """A cue that a photo has in common with other photos of its predicted class."""

    cue: Cue
    name: Callable[[], str | None]  # naming a mark takes a pass of the encoder
    finding: int | None = None  # its position among the audit's suspects, if it is one


def shared_cues(
    photos: Photos,
    key: str,
    decision: Decision,
    sample: ClassSample,
    evidence: np.ndarray,
    name_mark: Callable[[np.ndarray], str],
) -> Iterator[SharedCue]:
    """Yields the palette, the mark and the backdrop that a photo shares with a class's `sample`.

    A mark whose place varies between photos is looked for where the map of `evidence` peaks.
    """
    members = spread([photo.key for photo in sample.members if photo.key != key], COMPARED)
    others = [photo for photo in sample.controls if photo.key != key]
    keys, controls = [key, *members], [photo.key for photo in others]
    if min(len(members), len(controls)) < FEWEST_PHOTOS:
        return

    levels = measured(levels_of, photos, keys), measured(levels_of, photos, controls)
    sign = common_sign(*levels, len({photo.label for photo in others}))
    if sign and sign.shown[0]:
        # The palette of a photo of the label's class could mend the error by itself.
        neutral = {photo.key for photo in others if photo.label != decision.rival}
        donors = np.array(keys)[sign.shown].tolist()
        yield SharedCue(Palette(donors, controls).among({key, *neutral}), lambda: sign.name)

    overlay = fixed_overlay(photos, members, controls)
    if not (overlay and overlay.is_in(photos, key)):
        overlay = moving_overlay(photos, [(key, evidence)], keys, controls)
    if overlay and (mark := overlay.mask_in(photos, key)) is not None:
        yield SharedCue(overlay, lambda: name_mark(mark))
        if marks.plain_name(mark) != marks.OVERLAY:  # it is a border, so no backdrop is sought
            return

    if (backdrop := backdrop_of(photos, keys, controls)) is not None:
        yield SharedCue(Region([key], controls, {key: backdrop}), lambda: marks.BACKDROP)
