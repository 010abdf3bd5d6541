"""Finds the thing that a few example photos have in common, and most other photos lack."""

from collections.abc import Sequence

import numpy as np

from coe_jax.audit import cell_peculiarity, centred_cells, usual_cells

from .masks import Masks
from .photos import Photos
from .regions import peak_of, peculiar_mask

_CLASSES, _PHOTOS = 6, 12  # that the examples are compared with
_CLOSEST_SHARE = 0.6  # of the other examples, which must have a match for a place


def masks_of_examples(
    photos: Photos, examples: Sequence[str], samples: Sequence[Sequence[str]]
) -> Masks:
    """Masks the common thing in each example, the clearest first.

    Some classes may have the thing too, so a place counts if half of the classes lack it.

    Args:
        samples: By class, some of the audited photos.
    """
    classes = [[key for key in keys if key not in examples][:_PHOTOS] for keys in samples]
    classes = [keys for keys in classes if keys][:_CLASSES]
    usual = usual_cells(photos.middle_cells([key for keys in classes for key in keys]))
    by_class = [list(centred_cells(photos.middle_cells(keys), usual)) for keys in classes]
    own, maps = list(centred_cells(photos.middle_cells(examples), usual)), {}
    for position, key in enumerate(examples):
        others = own[:position] + own[position + 1 :]
        against = [
            cell_peculiarity(own[position], others, [cells], _CLOSEST_SHARE) for cells in by_class
        ]
        maps[key] = np.sort(against, axis=0)[len(against) // 2]
    clearest_first = sorted(maps, key=lambda key: -peak_of(maps[key]))
    return {key: peculiar_mask(maps[key]) for key in clearest_first if peak_of(maps[key]) > 0}
