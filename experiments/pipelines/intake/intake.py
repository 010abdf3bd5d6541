"""From a path to a data set whose labels, levels and model have been tested on a sample."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from bridge.assumptions import note
from bridge.photos.depth import covers, possible_levels
from bridge.progress import logger, spread

from ...inputs.classes import UNLABELLED, Classes
from ...inputs.dataset import PhotoSet
from ...inputs.folders import Photo, Splits, paths_of
from ...inputs.labels import (
    Reading,
    distinct_labels,
    is_numbered,
    orders,
    readings,
    with_plain_numbers,
)
from ...workdir.cached import CachedModels
from ...workdir.settings import Settings, Settled
from ..concepts.class_choice import check_exclusive
from .guesses import Sample
from .receipt import Receipt, counted
from .sample import first_sample

_MEASURED = 1000  # photos, whose values decide the levels of all


class Folder(Protocol):
    """What the intake reads and changes of a work folder."""

    @property
    def settings(self) -> Settings: ...

    @property
    def models(self) -> CachedModels: ...

    def named_classes(self) -> Classes: ...

    @property
    def settled(self) -> Settled: ...

    def settle(self, changes: dict, text: str | None = None) -> None: ...


class Intake:
    def __init__(self, folder: Folder, source: str, splits: Splits, test_source: str | None):
        self._folder, self._source, self._test_source = folder, source, test_source
        self._classes, self._unused = folder.named_classes(), splits.unused
        chosen = folder.models.classifier.account.label_row
        photos = with_plain_numbers(splits.train + splits.test, len(self._classes), chosen)
        self._train, self._test = photos[: len(splits.train)], photos[len(splits.train) :]
        self._levels = self._possible_levels(photos)
        if folder.models.classifier.multi_label:
            check_exclusive(self._train, folder.models)
        self._readings = self._possible_readings(photos)
        self._sample, self._reading = self._tested()
        if self._reading != self._readings[0]:
            logger.warning("%s The photos show that.", self._reading.text)
        note(self._settled())
        self._check_shown()

    def _possible_levels(self, photos: Sequence[Photo]) -> list[str]:
        """Settles on the likeliest, unless earlier ones still do. Returns the others."""
        folder, extractor = self._folder, self._folder.models.extractor
        ranges = extractor.ranges(paths_of(spread(photos, _MEASURED)))
        if not ranges or folder.settings.levels:
            return []
        options = possible_levels(ranges, folder.models.classifier.account.is_users_function)
        earlier = folder.settled.levels
        if earlier is None or not all(covers(earlier, one) for one in ranges):
            folder.settle({"levels": options[0]})
        return [one for one in options if one != folder.settled.levels]

    def _possible_readings(self, photos: Sequence[Photo]) -> list[Reading]:
        settings, classes = self._folder.settings, self._classes
        labels, trained = distinct_labels(photos), distinct_labels(self._train)
        found = [] if any(classes.aliases) else orders(len(classes), trained, settings.folder_names)
        if not found:
            return readings(classes, labels, settings.label_outputs)
        is_assumed = sorted(map(str, trained)) == sorted(found[0]) and not is_numbered(trained)
        named = (readings(Classes.named(names), labels)[0] for names in found)
        return [one._replace(is_assumed=is_assumed, names_outputs=True) for one in named]

    def _tested(self) -> tuple[Sample, Reading]:
        """One change may show that another is needed."""
        first = self._readings[0]
        photos = first_sample(self._train, first) or first_sample(self._test, first)
        while True:
            sample = Sample(photos, self._folder.models)
            reading = sample.best_reading(self._readings)
            if (change := sample.best_change(reading, self._levels)) is None:
                sample.check_preprocessing(reading)
                return sample, reading
            logger.warning("%s", change.text)
            self._folder.settle({change.setting: change.value}, change.text)
            self._levels = [] if change.setting == "levels" else self._levels

    @property
    def to_remember(self) -> dict[str, Any]:
        """Settings for later commands, which may see no labels."""
        reading = self._reading
        if reading.names_outputs:
            return {"folder_names": tuple(reading.classes.names)}
        outputs = {str(label): output for label, output in reading.outputs.items()}
        return {"label_outputs": outputs} if reading.is_assumed else {}

    def _settled(self) -> list[str]:
        is_told = self._reading.is_assumed or self._reading.names_outputs
        return [*self._folder.settled.notes, *[self._reading.text] * is_told]

    def _check_shown(self) -> None:
        """A function that scales deep photos itself may give inputs that no picture stands for."""
        models = self._folder.models
        if not (models.classifier.account.is_users_function and self._deep_levels()):
            return
        preprocessing, extractor = models.classifier.loaded.preprocessing, models.extractor
        for key in extractor.identify(paths_of(spread(self._train, 8))):
            photo = extractor.open(key)
            is_own = photo is not None and preprocessing.scales_itself(photo)
            if photo and is_own and not preprocessing.can_show(preprocessing(photo)):
                raise ValueError(
                    "preprocess scales photos of more than 8 bits otherwise than it scales RGB "
                    "pictures, so edited photos could not be tried. Give one that takes RGB, and "
                    "say which values are black and white, as in --levels=0:4095."
                )

    def _deep_levels(self) -> str | None:
        settings, extractor = self._folder.settings, self._folder.models.extractor
        has_deep = extractor.ranges(paths_of(spread(self._train + self._test, _MEASURED)))
        return (settings.levels or self._folder.settled.levels) if has_deep else None

    @property
    def dataset(self) -> PhotoSet:
        return PhotoSet.labelled(
            self._source, self._train, self._test, self._reading, self._test_source
        )

    def receipt(self) -> Receipt:
        """This looks at every file."""
        dataset, models = self.dataset, self._folder.models
        readable = np.array(models.extractor.readable(dataset.paths), bool)
        unread = [dataset.photos[row].name for row in np.flatnonzero(~readable)]
        skipped = {"unreadable": unread, "in no split that is used": self._unused}
        right = self._sample.right(self._reading)
        return Receipt(
            models.classifier.account,
            self._deep_levels(),
            counted(dataset, readable),
            {reason: names for reason, names in skipped.items() if names},
            int(right.sum()),
            len(right),
            self._settled(),
            "training" if (dataset.train.labels != UNLABELLED).any() else "test",
        )
