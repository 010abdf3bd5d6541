"""Whether a model's independent labels may be explained as rival classes."""

from collections.abc import Sequence

import numpy as np

from bridge.assumptions import note
from bridge.progress import spread

from ..inputs.folders import Photo, paths_of
from ..workdir.extraction import Extractor
from ..workdir.models import LazyClassifier

_SAMPLE = 1000  # photos


def check_exclusive(
    photos: Sequence[Photo], extractor: Extractor, classifier: LazyClassifier
) -> None:
    """They may if it never finds two at once, as when each class was trained against the rest."""
    keys = extractor.identify(paths_of(spread(photos, _SAMPLE)))
    store = extractor.features(classifier, keys)
    keys = [key for key in keys if key in store]
    if not keys:
        return  # whoever needs the photos reports this
    weight, bias = classifier.head
    found = np.sum(store.read(keys, "rows") @ weight.T + bias > 0, axis=1)
    if together := np.sum(found > 1):
        raise ValueError(
            f"The model's outputs are independent labels: it finds several at once in {together} "
            f"of {len(keys)} photos, so they cannot be explained as rival classes. Name the one "
            "to explain: --multi_label=NAME, or multi_label=NAME in Python."
        )
    note(
        [
            "The model's outputs are independent labels. They are explained as rival classes, "
            f"since it finds no two together in {len(keys)} photos. --multi_label explains one."
        ]
    )
