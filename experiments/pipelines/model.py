"""Opens a classifier with the settings of one request, behind its work folder's cache."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from bridge.assumptions import assume, note, noting
from bridge.models.names import ModelChoice, local_path
from bridge.photos.depth import Range, covers, possible_levels
from bridge.photos.sources import TRIAL_PHOTOS, trial_photos
from coe_jax.bottleneck import EXCLUSIVE, VALUES

from ..inputs.classes import Classes, with_unused
from ..inputs.dataset import PhotoSet
from ..inputs.folders import Photo, list_photos, paths_of
from ..inputs.labels import Reading, given_labels, with_plain_numbers
from ..inputs.lists import NameList, read_classes, reread
from ..language import entailment
from ..workdir.cache import Cache
from ..workdir.cached import CachedModels
from ..workdir.extraction import Extractor
from ..workdir.files import path_key
from ..workdir.hashing import digest
from ..workdir.models import LazyClassifier, LazyEncoder
from ..workdir.settings import ModelSettings, Settled


class ModelLoader:
    """Keeps the models that were last used, so that the next call on a `Run` need not load them.

    Args:
        model: What the user gave as the model, for settings that have no name for it.
        preprocess: Their function, if they gave one.
    """

    def __init__(self, cache: Cache, model: Any, preprocess: Any, batch_size: int | None):
        self.cache, self.batch_size = cache, batch_size
        self._model, self._preprocess = model, preprocess
        self._trial_sources: Callable[[], Iterable[Any]] = list
        # Two are kept: the classifier as it was given, and with settings inferred from its photos.
        self._classifier = functools.lru_cache(2)(self._new_classifier)
        self._encoder = functools.lru_cache(1)(self._new_encoder)

    def try_on(self, sources: Callable[[], Iterable[Any]]) -> None:
        """Sets the photos on which a classifier is tried if it loads, as paths or pictures."""
        self._trial_sources = sources

    def _trial_photos(self) -> list[Image.Image]:
        with contextlib.suppress(OSError, ValueError), noting():  # whoever reads them reports that
            return trial_photos(itertools.islice(self._trial_sources(), TRIAL_PHOTOS))
        return []

    def has_model(self, settings: ModelSettings) -> bool:
        """Says whether there is a classifier, named in the settings or given as an object."""
        return settings.model is not None or self._model is not None

    def _contents(self, spec: str | None, checkpoint: str | None = None) -> str:
        """Digests the files behind a model, so that one which is replaced is loaded again."""
        folder = local_path(spec)[1] if spec else ""
        return digest(path_key(self.cache, folder), path_key(self.cache, checkpoint or ""))

    def _new_classifier(
        self, name: str | None, checkpoint: str | None, choice: ModelChoice, _contents: str
    ) -> LazyClassifier:
        """Builds a lazy classifier. `_contents` only serves as part of the LRU cache's key."""
        given = name or self._model, checkpoint, self._preprocess, choice
        return LazyClassifier(self.cache, *given, self._trial_photos)

    def classifier(self, settings: ModelSettings, choice: ModelChoice) -> LazyClassifier:
        """Returns the lazy classifier for some settings, reusing one whose files are unchanged."""
        if not self.has_model(settings):
            workdir = self.cache.owner.root
            raise ValueError(f"No model was given (--model), and {workdir} has none stored.")
        contents = self._contents(settings.model, settings.checkpoint)
        return self._classifier(settings.model, settings.checkpoint, choice, contents)

    def _new_encoder(self, spec: str, trusted: bool, _contents: str) -> LazyEncoder:
        """Builds a lazy encoder. `_contents` only serves as part of the LRU cache's key."""
        return LazyEncoder(self.cache, spec, trusted)

    def encoder(self, spec: str, trusted: bool) -> LazyEncoder:
        """Returns the lazy encoder of a name, reusing the last one if its files are unchanged."""
        return self._encoder(spec, trusted, self._contents(spec))

    @functools.cached_property
    def entailment(self) -> entailment.Entailment:
        """Gives the pretrained entailment model, which tells which atoms mean the same."""
        return entailment.pretrained_entailment(self.cache)


def _choice(settings: ModelSettings) -> ModelChoice:
    """Gathers what the user has said about reading the classifier."""
    label, classes = settings.multi_label, None
    if settings.class_names:
        named = Classes.named(settings.class_names)
        if label is not None:
            label = str(named.index(label))
        if str(settings.model).startswith("open_clip:"):  # an image tower has no classes of its own
            classes = tuple(named.names)
    return ModelChoice(
        settings.logits, label, settings.weights, settings.preprocess, classes=classes
    )


@dataclasses.dataclass(frozen=True)
class OpenModel:
    """A classifier, its encoder and its classes. Nothing loads until a result is missing."""

    loader: ModelLoader
    settings: ModelSettings
    known_photos: Sequence[str] = ()  # folders among which a photo that has moved may be found

    @classmethod
    def open(
        cls, loader: ModelLoader, settings: ModelSettings, known_photos: Sequence[str] = ()
    ) -> "OpenModel":
        """Opens a model, and reads its class names afresh from their file.

        Settings that were inferred from photos are dropped if they were for another model, or if
        the user has since given their own.
        """
        if settings.class_names:
            names = reread(NameList(settings.class_names, settings.class_names_file), read_classes)
            settings = settings.replace(class_names=names.names)
        model = cls(loader, settings, known_photos)
        if not model._settled_holds():
            return model.with_settings(settled=Settled())
        return model

    def _settled_holds(self) -> bool:
        """Says whether the settings that were inferred from photos still apply to this model."""
        settled = self.settings.settled
        if any(getattr(self.settings, name, None) for name in settled.choice_changes):
            return False  # the user has since said otherwise
        if not (settled.fingerprint and self.loader.has_model(self.settings)):
            return True
        with noting():
            return settled.fingerprint == self._as_given.fingerprint

    def with_settings(self, **changes: Any) -> "OpenModel":
        """Returns a copy with some of its settings changed."""
        return dataclasses.replace(self, settings=self.settings.replace(**changes))

    def settling(self, changes: Mapping[str, Any], text: str | None = None) -> "OpenModel":
        """Returns a copy with more settings inferred from its photos. `text` says why."""
        settled = self.settings.settled
        notes = (*settled.notes, text) if text else settled.notes
        fingerprint = self._as_given.fingerprint
        return self.with_settings(
            settled=dataclasses.replace(settled, **changes, notes=notes, fingerprint=fingerprint)
        )

    @property
    def to_remember(self) -> ModelSettings:
        """Gives the settings to store, with the fingerprint of the classifier that they load."""
        return self.settings.replace(fingerprint=self.classifier.fingerprint)

    @property
    def _as_given(self) -> LazyClassifier:
        """Gives the classifier as the user described it, without any inferred settings."""
        return self.loader.classifier(self.settings, _choice(self.settings))

    @functools.cached_property
    def classifier(self) -> LazyClassifier:
        """Gives the classifier, with the user's settings and those inferred from its photos."""
        choice = _choice(self.settings)._replace(**self.settings.settled.choice_changes)
        return self.loader.classifier(self.settings, choice)

    @functools.cached_property
    def encoder(self) -> LazyEncoder:
        assert self.settings.encoder is not None
        return self.loader.encoder(self.settings.encoder, self.settings.trust_encoder)

    @functools.cached_property
    def extractor(self) -> Extractor:
        loader = self.loader
        return Extractor(loader.cache, loader.batch_size, self._known_paths, self._levels)

    @functools.cached_property
    def cached(self) -> CachedModels:
        """Gives the classifier and the encoder behind the work folder's cache."""
        return CachedModels(self.loader.cache, self.extractor, self.classifier, self.encoder)

    def _known_paths(self) -> list[Path]:
        """Lists the photos in the `known_photos` folders, skipping a folder that cannot be read."""
        paths: list[Path] = []
        for folder in self.known_photos:
            with contextlib.suppress(OSError, ValueError):
                paths += paths_of(list_photos(folder))
        return paths

    def _levels(self, ranges: list[Range]) -> str:
        """Chooses the values that are black and white, for photos of more than 8 bits."""
        if given := self.settings.levels:
            return given
        if settled := self.settings.settled.levels:
            if not all(covers(settled, value_range) for value_range in ranges):
                assume(f"Some photos go beyond the levels {settled}, and are clipped. Give levels.")
            return settled
        has_model = self.loader.has_model(self.settings)
        return possible_levels(ranges, has_model and self.classifier.account.is_users_function)[0]

    @property
    def output_kind(self) -> str:
        """Says what the model's outputs are. One label that was picked makes two rival classes."""
        return EXCLUSIVE if self.settings.multi_label is not None else self.settings.outputs

    def check_rivals(self, work: str) -> None:
        """Raises unless the outputs are rival classes, which some `work` needs."""
        if self.output_kind == VALUES:
            raise ValueError(
                f"{work} needs a model that chooses among classes, and this one predicts values. "
                "coe fit and coe explain work on it."
            )
        if self.output_kind != EXCLUSIVE:
            raise ValueError(
                f"{work} needs rival classes, and this model's outputs are independent labels. "
                "Pick one: --multi_label=NAME, or multi_label=NAME in Python."
            )

    def _named_outputs(self) -> Classes:
        """Gives one entry for each of the model's independent labels or values."""
        count, own = len(self.classifier.head[0]), Classes(self.classifier.aliases)
        if self.output_kind == VALUES and (link := self.classifier.account.link) != "none":
            note([f"The model ends in a {link}. The values that are explained are its inputs."])
        if self.settings.class_names or not (len(own) == count and any(own.aliases)):
            return Classes.of_outputs(self.settings.class_names, count)
        return own

    def named_classes(self) -> Classes:
        """Gives the model's classes, by the user's names or else its own."""
        if self.output_kind != EXCLUSIVE:
            return self._named_outputs()
        model_classes, names = Classes(self.classifier.aliases), self.settings.class_names
        if used := self.settings.settled.used_outputs:
            if not names:  # its own are those of the classes that it had before
                return Classes([[]] * len(model_classes))
            if len(names) == used:
                return Classes.named(with_unused(names, len(model_classes)))
        if names and (label := self.settings.multi_label) is not None:
            outputs = Classes.named(names)
            name = outputs.names[outputs.index(label)]
            return Classes.named([f"no {name}", name])
        return model_classes.renamed(names) if names else model_classes

    def classes(self) -> Classes:
        """Gives the `named_classes`; for a model without names, those that class folders gave."""
        classes, names = self.named_classes(), self.settings.folder_names or ()
        note(self.settings.settled.notes)
        if any(classes.aliases) or len(names) != len(classes):
            return classes
        reading = Reading(Classes.named(names), {}, names_outputs=True)
        note([reading.text])
        return reading.classes

    def to_explain(self, source: str, photos: list[Photo], label: str | int | None) -> PhotoSet:
        """Labels photos that are to be explained: all with `label`, or else each by its folder."""
        classes = self.classes()
        if label is None:
            has_flags = any(photo.flags for photo in photos)
            chosen = self.classifier.account.label_row if has_flags else None
            photos = with_plain_numbers(photos, len(classes), chosen)
        labels = given_labels(classes, photos, label, self.settings.label_outputs)
        return PhotoSet.to_explain(source, photos, classes, labels)
