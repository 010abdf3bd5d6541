"""Turns a path into a data set whose labels, levels and model have been tested on a sample."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bridge.assumptions import note
from bridge.errors import require_bridge
from bridge.photos.depth import covers, possible_levels
from bridge.progress import logger, spread
from coe_jax.bottleneck import EXCLUSIVE

from ...inputs.classes import UNLABELLED, Classes, with_unused
from ...inputs.dataset import PhotoSet
from ...inputs.folders import Photo, Splits, list_splits, paths_of
from ...inputs.labels import (
    Reading,
    distinct_labels,
    is_numbered,
    orders,
    readings,
    with_plain_numbers,
)
from ...inputs.manifests import is_table
from ...inputs.tables import encoding_note
from ...inputs.truths import truths_of
from ...workdir.cache import Cache
from ...workdir.files import file_keys
from ...workdir.hashing import digest
from ...workdir.staleness import PHOTOS, TEST_PHOTOS, Digests, file_input, model_digests
from ..concepts.class_choice import check_exclusive
from ..model import OpenModel
from ..requests import PhotosRequest, Request
from .guesses import FirstSample
from .outputs import with_used_outputs
from .pictures import try_pictures
from .receipt import Receipt, counted
from .sample import first_sample

_MEASURED = 1000  # photos, whose values decide the levels of all
_ROLES_IN_AN_EXPERIMENT = "evaluated photos", "evaluated test photos"


class Intake(NamedTuple):
    """A data set, and the model as its photos have shown it should be read."""

    model: OpenModel
    dataset: PhotoSet
    digests: Digests  # of the photos
    receipt: Receipt | None  # a shard has none

    def provenance(self, request: Request, digests: Digests | None = None) -> dict[str, Any]:
        """Gives what a result records of its request, and of the inputs that it came from."""
        inputs = model_digests(self.model.to_remember) | self.digests | (digests or {})
        return {"request": request.to_json(), "digests": inputs}


def photos_digest(cache: Cache, photos: Sequence[Photo]) -> str:
    """Digests some photos' contents and labels, whatever their names and their order."""
    contents = file_keys(cache, paths_of(photos))
    labels = [repr((photo.folder, photo.output, photo.flags)) for photo in photos]
    return digest(sorted(zip(contents, labels, strict=True)))


def _encodings(request: PhotosRequest) -> list[str]:
    """Names the encoding of each of the user's lists and tables that is not in UTF-8."""
    settings = request.memory.after
    fit, audit = settings.fit_inputs, settings.audit
    files = [path for path in (request.images, request.test_images) if path and is_table(path)]
    files += filter(None, [settings.class_names_file, settings.concepts_file])
    files += filter(None, [fit.annotations, fit.validity, settings.atlas.annotations])
    files += filter(None, [audit.subject, audit.metadata, audit.decisions])
    return [text for path in files if os.path.isfile(path) and (text := encoding_note(path))]


def take_in(model: OpenModel, request: PhotosRequest, splits: Splits | None = None) -> Intake:
    """Reads a request's photos, tests on them what had to be assumed, and prints the receipt.

    Args:
        splits: An experiment's own way to split the photos.
    """
    images, test_images, cache = request.images, request.test_images, model.loader.cache
    roles = (PHOTOS, TEST_PHOTOS) if splits is None else _ROLES_IN_AN_EXPERIMENT
    splits = splits or list_splits(images, test_images)
    reader = _Reader(model, images, splits, test_images)
    require_bridge("skimage", "sklearn", extra="photos")  # a torch model has asked for more
    try_pictures(reader.model.cached, splits.train)
    receipt = reader.receipt([*request.memory.lines, *_encodings(request)])
    logger.info("%s", "\n".join(receipt.lines))
    workdir = cache.owner.root
    digests = {
        file_input(roles[0], images, workdir): photos_digest(cache, splits.train),
        file_input(roles[1], test_images or images, workdir): photos_digest(cache, splits.test),
    }
    return Intake(reader.model, reader.dataset, digests, receipt)


def take_in_share(model: OpenModel, request: PhotosRequest) -> Intake:
    """Does what `take_in` does for one of several shards, and opens no file that it need not."""
    reader = _Reader(model, request.images, list_splits(request.images), None)
    return Intake(reader.model, reader.dataset, {}, None)


class _Reader:
    """Finds how a model and its labels are to be read. `model` is the outcome."""

    def __init__(self, model: OpenModel, source: str, splits: Splits, test_source: str | None):
        self.model, self._source, self._test_source = model, source, test_source
        self._unused = splits.unused
        self._levels = self._possible_levels(splits.train + splits.test)
        self.model = with_used_outputs(self.model, splits.train)
        self._classes = self.model.named_classes()
        if model.output_kind != EXCLUSIVE:  # its labels test nothing
            self._train, self._test = splits.train, splits.test
            self._sample, self._reading = FirstSample([], model.cached), Reading(self._classes, {})
            return
        chosen = model.classifier.account.label_row
        photos = with_plain_numbers(splits.train + splits.test, len(self._classes), chosen)
        self._train, self._test = photos[: len(splits.train)], photos[len(splits.train) :]
        if model.classifier.multi_label:
            check_exclusive(self._train, self.model.cached)
        self._readings = self._possible_readings(photos)
        self._sample, self._reading = self._tested()
        if self._reading != self._readings[0]:
            logger.warning("%s The photos show that.", self._reading.text)
        self._keep_reading()
        note(self._settled())

    def _possible_levels(self, photos: Sequence[Photo]) -> list[str]:
        """Chooses the levels of photos with more than 8 bits, and returns the other candidates.

        It takes the likeliest levels, unless those of an earlier command still cover the photos.
        """
        ranges = self.model.extractor.ranges(paths_of(spread(photos, _MEASURED)))
        if not ranges or self.model.settings.levels:
            return []
        options = possible_levels(ranges, self.model.classifier.account.is_users_function)
        earlier = self.model.settings.settled.levels
        if earlier is None or not all(covers(earlier, values) for values in ranges):
            self.model = self.model.settling({"levels": options[0]})
        return [levels for levels in options if levels != self.model.settings.settled.levels]

    def _possible_readings(self, photos: Sequence[Photo]) -> list[Reading]:
        """Lists the ways to match the labels to the outputs, the likeliest first.

        If the outputs have no names, these are the orders in which the labels could name them.
        """
        settings, classes = self.model.settings, self._classes
        labels, trained = distinct_labels(photos), distinct_labels(self._train)
        count = settings.settled.used_outputs or len(classes)
        known = settings.folder_names and settings.folder_names[:count]
        name_orders = [] if any(classes.aliases) else orders(count, trained, known)
        if not name_orders:
            return readings(classes, labels, settings.label_outputs)
        is_assumed = sorted(map(str, trained)) == sorted(name_orders[0]) and not is_numbered(
            trained
        )
        whole = (Classes.named(with_unused(names, len(classes))) for names in name_orders)
        named = (readings(in_order, labels)[0] for in_order in whole)
        return [reading._replace(is_assumed=is_assumed, names_outputs=True) for reading in named]

    def _tested(self) -> tuple[FirstSample, Reading]:
        """Tests the reading and the model's settings on a sample, and adopts any clearly better.

        It repeats, since one change may show that another is needed. Returns the last sample and
        the best reading.
        """
        first = self._readings[0]
        photos = first_sample(self._train, first) or first_sample(self._test, first)
        while True:
            sample = FirstSample(photos, self.model.cached)
            if (change := sample.change_of_pixels(self._readings, self._levels)) is None:
                reading = sample.best_reading(self._readings)
                if (change := sample.best_change(reading, self._levels)) is None:
                    sample.check_preprocessing(reading)
                    return sample, reading
            logger.warning("%s", change.text)
            self.model = self.model.settling({change.setting: change.value}, change.text)
            self._levels = [] if change.setting == "levels" else self._levels

    def _keep_reading(self) -> None:
        """Keeps how the labels were read, for later commands that may see none."""
        reading = self._reading
        if reading.names_outputs:
            self.model = self.model.with_settings(folder_names=tuple(reading.classes.names))
        elif reading.is_assumed:
            outputs = {str(label): output for label, output in reading.outputs.items()}
            self.model = self.model.with_settings(label_outputs=outputs)

    def _settled(self) -> list[str]:
        """Lists what was assumed, or was changed after a test."""
        notes = list(self.model.settings.settled.notes)
        if self._reading.is_assumed or self._reading.names_outputs:
            notes.append(self._reading.text)
        return notes

    def _deep_levels(self) -> str | None:
        """Returns the levels in use, or `None` if no sampled photo has more than 8 bits."""
        settings, extractor = self.model.settings, self.model.cached.extractor
        has_deep = extractor.ranges(paths_of(spread(self._train + self._test, _MEASURED)))
        return (settings.levels or settings.settled.levels) if has_deep else None

    @functools.cached_property
    def dataset(self) -> PhotoSet:
        dataset = PhotoSet.labelled(
            self._source, self._train, self._test, self._reading, self._test_source
        )
        if (kind := self.model.output_kind) == EXCLUSIVE:
            return dataset
        truths = truths_of(dataset.photos, self._classes, kind)
        return dataclasses.replace(dataset, output_kind=kind, truths=truths)

    def receipt(self, opening: list[str]) -> Receipt:
        """Builds the receipt, for which it checks that every photo's file can be read."""
        dataset, models = self.dataset, self.model.cached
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
            opening,
            dataset.output_kind,
        )
