"""An open work folder: its settings, and the models and cache that they name.

Only `Run` and the commands hold one. They hand its parts on by name.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bridge.assumptions import assume, assumptions, note, noting
from bridge.errors import require_bridge
from bridge.models.names import Choice
from bridge.photos.depth import Range, check_levels, covers, possible_levels
from bridge.photos.sources import Images
from bridge.progress import logger
from coe_jax.files import PathLike, absolute

from ..inputs.classes import Classes
from ..inputs.dataset import PhotoSet
from ..inputs.folders import Photo, Splits, list_photos, list_splits, paths_of
from ..inputs.labels import Reading, given_labels, with_plain_numbers
from ..inputs.lists import NameList, Names, name_list, read_classes, read_concepts, reread
from ..inputs.memory import as_table
from ..workdir.cache import Cache
from ..workdir.cached import CachedModels
from ..workdir.extraction import Extractor
from ..workdir.formats import DamagedFileError
from ..workdir.models import LazyClassifier, LazyEncoder, absolute_spec
from ..workdir.names import RECEIPT_FILE, SETTINGS_FILE
from ..workdir.settings import (
    DEFAULT_ENCODER,
    AtlasOptions,
    FitInputs,
    FitOptions,
    Settings,
    Settled,
    StoredSettings,
    load_settings,
    save_settings,
)
from ..workdir.staleness import Change, mark_bank, mark_stale
from . import upgrade
from .audit.service import Audits
from .chain.building import AtlasBuilder
from .concepts.fitting import stored_fit
from .concepts.from_photos import PhotoFitter
from .concepts.named import ConceptFit
from .hosts import turn_in
from .intake.intake import Intake
from .intake.receipt import Receipt

_NO_CHOICES = dict.fromkeys(("logits", "multi_label", "weights", "preprocess"))
_OF_THE_CLASSIFIER = "classifier", "models", "fitter", "audits", "atlases"


def _for_model(stored: Settings, name: str | None, checkpoint: str | None) -> Settings:
    """Naming a model names all of it: an earlier checkpoint and its classes do not linger."""
    settings = stored.replace(model=name, checkpoint=checkpoint)
    if name != stored.model:
        return settings.without_class_names().replace(atlas=AtlasOptions(), **_NO_CHOICES)
    if checkpoint != stored.checkpoint:
        return settings.without_class_names().replace(weights=None)
    return settings


class WorkFolder:
    """The arguments are those of `Run`."""

    def __init__(
        self,
        workdir: PathLike,
        model: Any = None,
        checkpoint: PathLike | None = None,
        preprocess: Any = None,
        class_names: Names | None = None,
        encoder: str | None = None,
        batch_size: int | None = None,
        logits: str | int | None = None,
        multi_label: str | int | None = None,
        trust_encoder: bool | None = None,
        weights: str | None = None,
        levels: str | None = None,
    ):
        # JAX would otherwise take three quarters of a GPU that it shares with torch.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self.path = Path(absolute(workdir))
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"The work folder {workdir} is a file.")
        self.cache = Cache(self.path)
        self.extractor = Extractor(self.cache, batch_size, self._known_photos, self._levels)
        recipe = preprocess if isinstance(preprocess, str) else None
        self._model, self._preprocess = model, preprocess if recipe is None else None
        check_levels(levels)
        self._levels_given = {} if levels is None else {"levels": levels or None}
        self._checkpoint = absolute(checkpoint) if checkpoint else None
        self._class_names = None if class_names is None else name_list(class_names, read_classes)
        choices = {
            "logits": logits,
            "multi_label": multi_label,
            "weights": weights,
            "preprocess": recipe,
        }
        self._choices = {k: str(v) or None for k, v in choices.items() if v is not None}
        self._stored, version = self._load_settings()
        self._renamed_fit: ConceptFit | None = None
        self._assumed_of_names: list[str] = []
        self._receipt: Receipt | None = None
        if version == 1:
            self._upgrade()
        spec = absolute_spec(encoder or self._stored.encoder or DEFAULT_ENCODER)
        if trust_encoder is None:
            trust_encoder = self._stored.trust_encoder and spec == self._stored.encoder
        self.encoder = LazyEncoder(self.cache, spec, trust_encoder)

    def _load_settings(self) -> StoredSettings:
        try:
            return load_settings(self.path)
        except DamagedFileError as error:
            if self._model is None:
                raise DamagedFileError(
                    f"{error} Give the model, photos and concepts again (--model and so on), or "
                    "delete that file. Results and the cache are kept either way."
                ) from error
            self.cache.owner.set_aside(SETTINGS_FILE, error)
            return StoredSettings(Settings())

    def _upgrade(self) -> None:
        fit = upgrade.readable_fit(self.path)
        self._stored = upgrade.completed(self.path, self._stored, fit)
        if not upgrade.may_be_misnamed(self._stored, fit):
            return
        own = self._stored_models_classes()
        if own is None:
            # Without the model its labels are unknown, but no name is better than a letter.
            if fit is not None and not self._stored.folder_names:
                self._renamed_fit = upgrade.renamed(fit, [[]] * fit.settings["model_classes"])
            return
        names = upgrade.true_folder_names(self._stored, fit, own)
        self._stored = self._stored.replace(folder_names=names)
        if fit is not None and fit.settings.get("fingerprint") == self._stored.fingerprint:
            corrected = upgrade.renamed(fit, (Classes.named(names) if names else own).aliases)
            if corrected is not fit:
                upgrade.store_renamed(self.path, corrected)
                self._renamed_fit = corrected

    def _stored_models_classes(self) -> Classes | None:
        """The own labels of the model that was last used here, if that model is at hand."""
        stored = self._stored
        with contextlib.suppress(OSError, ValueError, ModuleNotFoundError):
            if stored.model is not None:
                classifier = LazyClassifier(self.cache, stored.model, stored.checkpoint, None)
            else:
                classifier = self.classifier
            if classifier.fingerprint == stored.fingerprint:
                return Classes(classifier.aliases)
        return None

    @property
    def _named(self) -> Settings:
        """The stored settings, for the model and checkpoint that were given."""
        if self._model is None:
            checkpoint = self._checkpoint or self._stored.checkpoint
            weights = self._stored.weights if checkpoint == self._stored.checkpoint else None
            changes = {"checkpoint": checkpoint, "weights": weights} | self._choices
            return self._stored.replace(**changes)
        by_name = isinstance(self._model, str) and self._preprocess is None
        name = absolute_spec(self._model) if by_name else None
        settings = _for_model(self._stored, name, self._checkpoint)
        return settings.replace(**({} if by_name else _NO_CHOICES) | self._choices)

    @functools.cached_property
    def _as_given(self) -> LazyClassifier:
        named = self._named
        model, label = named.model or self._model, named.multi_label
        if model is None:
            raise ValueError(f"No model was given (--model), and {self.path} has none stored.")
        names = self._class_names.names if self._class_names else named.class_names
        if label is not None and names:
            label = str(Classes.named(names).index(label))
        choice = Choice(named.logits, label, named.weights, named.preprocess)
        if str(named.model).startswith("open_clip:") and self.settings.class_names:
            choice = choice._replace(classes=tuple(Classes.named(self.settings.class_names).names))
        return LazyClassifier(self.cache, model, named.checkpoint, self._preprocess, choice)

    @functools.cached_property
    def settled(self) -> Settled:
        """What the photos have shown, if that was about this model."""
        stored, has_model = self._stored.settled, self._model or self._named.model
        if any(getattr(self._named, name, None) for name in stored.of_model):  # the user has said
            return Settled()
        with noting():
            if (
                has_model
                and stored.fingerprint
                and stored.fingerprint != self._as_given.fingerprint
            ):
                return Settled()
        return stored

    def settle(self, changes: Mapping[str, Any], text: str | None = None) -> None:
        """Reads the model and its photos with these changes from now on. `remember` stores them."""
        notes = (*self.settled.notes, *filter(None, [text]))
        settled = dataclasses.replace(self.settled, **changes, notes=notes)
        self.settled = dataclasses.replace(settled, fingerprint=self._as_given.fingerprint)
        for name in _OF_THE_CLASSIFIER if set(changes) != {"levels"} else ():
            vars(self).pop(name, None)

    def _levels(self, ranges: list[Range]) -> str:
        if given := self.settings.levels:
            return given
        if settled := self.settled.levels:
            if not all(covers(settled, one) for one in ranges):
                assume(f"Some photos go beyond the levels {settled}, and are clipped. Give levels.")
            return settled
        has_model = self._model or self._named.model
        return possible_levels(
            ranges, bool(has_model) and self.classifier.account.is_users_function
        )[0]

    @functools.cached_property
    def classifier(self) -> LazyClassifier:
        changes = self.settled.of_model
        return self._as_given.changed(changes) if changes else self._as_given

    @functools.cached_property
    def models(self) -> CachedModels:
        return CachedModels(self.cache, self.extractor, self.classifier, self.encoder)

    @functools.cached_property
    def fitter(self) -> PhotoFitter:
        return PhotoFitter(self.models)

    @functools.cached_property
    def audits(self) -> Audits:
        return Audits(self.models)

    @functools.cached_property
    def atlases(self) -> AtlasBuilder:
        return AtlasBuilder(self.models, self.classes)

    @functools.cached_property
    def settings(self) -> Settings:
        """What was given, over what is stored. `remember` replaces it."""
        settings = self._named.replace(
            encoder=self.encoder.name, trust_encoder=self.encoder.trusted, **self._levels_given
        )
        # An object has no name to go by, so it inherits only if it is the model that was here.
        is_object = self._model is not None and settings.model is None
        if (
            is_object
            and settings.fingerprint
            and settings.fingerprint != self.classifier.fingerprint
        ):
            settings = settings.without_class_names().replace(atlas=AtlasOptions())
        names = self._class_names
        if names is None and settings.class_names:
            remembered = NameList(settings.class_names, settings.class_names_file)
            with noting():
                names = reread(remembered, read_classes)
                self._assumed_of_names = assumptions()
        if names is not None:
            settings = settings.replace(class_names=names.names, class_names_file=names.file)
        return settings

    def remember(self, **changes: Any) -> None:
        """Stores the settings. Called once they have proved usable, so that a typo is not kept."""
        settings = self.settings.replace(**changes)
        if "classifier" in vars(self):  # else this command has no use for a model
            fingerprint = self.classifier.fingerprint
            settings = settings.replace(fingerprint=fingerprint, settled=self.settled)
        is_new = settings != self._on_disk()
        with turn_in(self.path) if is_new else contextlib.nullcontext():
            self._store(settings)

    def _store(self, settings: Settings) -> None:
        stored = self._on_disk()
        if stored.fingerprint not in (None, settings.fingerprint) or _relevelled(stored, settings):
            mark_stale(self.path, Change.MODEL)
        elif _names(stored) not in (None, _names(settings)):
            mark_stale(self.path, Change.CLASS_NAMES)
        if stored.concepts not in (None, settings.concepts):
            mark_stale(self.path, Change.BANK)
        if settings.concepts != stored.concepts or settings.concepts_file != stored.concepts_file:
            own_bank = str(self.path / "bank" / "concepts.csv")
            mark_bank(self.path, in_use=settings.concepts_file == own_bank)
        save_settings(self.path, settings)
        self.settings = self._stored = settings
        if self._receipt is not None:
            self.cache.owner.update_json(RECEIPT_FILE, self._receipt.to_json())
            self._receipt = None

    def _on_disk(self) -> Settings:
        """Another run may have stored its own since this one began."""
        with contextlib.suppress(DamagedFileError):
            if (found := load_settings(self.path)).version > 1:
                return found.settings
        return self._stored

    def remember_arrays(self, inputs: FitInputs, options: FitOptions) -> None:
        """Arrays have classes of their own, so the model's settings stay as they are."""
        self._stored = self._stored.replace(fit_inputs=inputs, fit_options=options)
        self.settings = self.settings.replace(fit_inputs=inputs, fit_options=options)
        save_settings(self.path, self._stored)

    @property
    def last_fingerprint(self) -> str | None:
        return self._stored.fingerprint

    def located(self, images: Images) -> str:
        """The path of a folder, a photo or a table. Photos in memory are stored, to get one."""
        if not isinstance(images, str | os.PathLike):
            return str(
                as_table(images, self.cache.owner, lambda: self.classifier.loaded.preprocessing)
            )
        if not os.path.exists(absolute(images)):
            raise FileNotFoundError(f"There is no image or folder at {images}.")
        return absolute(images)

    def images(self, given: Images | None, probes: bool = False) -> str:
        """The given photos, or else the last ones. With `probes`, an atlas's come first."""
        if given is not None:
            return self.located(given)
        known = [self.settings.probe_images if probes else None, self.settings.images]
        remembered = [folder for folder in known if folder is not None]
        if not remembered:
            raise ValueError(f"No photos were given (--images), and {self.path} has none stored.")
        if not os.path.exists(remembered[0]):
            raise FileNotFoundError(
                f"The photos last used here are no longer at {remembered[0]}. Give their present "
                "folder as images (--images); what is cached is kept."
            )
        return remembered[0]

    def _intake(self, images: str, splits: Splits, test_images: str | None) -> Intake:
        intake = Intake(self, images, splits, test_images)
        self.settings = self.settings.replace(**intake.to_remember)
        return intake

    def dataset(
        self, images: str, test_images: str | None = None, splits: Splits | None = None
    ) -> PhotoSet:
        """The photos at a path, split, and labelled with the model's classes.

        What has to be assumed for that is tested on them, and may change the `classifier`. The
        receipt is printed, and `remember` stores it.
        """
        intake = self._intake(images, splits or list_splits(images, test_images), test_images)
        require_bridge("skimage", "sklearn", extra="photos")  # a torch model has asked for more
        self._receipt = intake.receipt()
        logger.info("%s", "\n".join(self._receipt.lines))
        return intake.dataset

    def probes(self, images: str) -> PhotoSet:
        """Its training photos. Their receipt does not replace that of the folder's own photos."""
        dataset = self.dataset(images).train
        if self.settings.images not in (None, images):
            self._receipt = None
        return dataset

    def to_explain(self, source: str, photos: list[Photo], label: str | int | None) -> PhotoSet:
        classes = self.classes()
        if label is None:
            has_flags = any(photo.flags for photo in photos)
            chosen = self.classifier.account.label_row if has_flags else None
            photos = with_plain_numbers(photos, len(classes), chosen)
        labels = given_labels(classes, photos, label, self.settings.label_outputs)
        return PhotoSet.to_explain(source, photos, classes, labels)

    def share_of(self, images: str) -> PhotoSet:
        """As `dataset`, for one of several jobs: it looks at no file that it need not."""
        return self._intake(images, list_splits(images), None).dataset

    def _known_photos(self) -> list[Path]:
        paths: list[Path] = []
        for folder in filter(None, {self.settings.images, self.settings.probe_images}):
            with contextlib.suppress(OSError, ValueError):
                paths += paths_of(list_photos(folder))
        return paths

    def bank(self, given: Names | None) -> NameList | None:
        """The given concepts, or else the last ones, as their file has them now."""
        if given is not None:
            cleared = isinstance(given, str) and not given
            return None if cleared else name_list(given, read_concepts)
        if self.settings.concepts is None:
            return None
        return reread(NameList(self.settings.concepts, self.settings.concepts_file), read_concepts)

    def named_classes(self) -> Classes:
        """The model's classes, by the given names or its own."""
        own, names = Classes(self.classifier.aliases), self.settings.class_names
        note(self._assumed_of_names)
        if names and (label := self.settings.multi_label) is not None:
            outputs = Classes.named(names)
            name = outputs.names[outputs.index(label)]
            return Classes.named([f"no {name}", name])
        return own.renamed(names) if names else own

    def classes(self) -> Classes:
        """As `named_classes`; or else by the photos' classes, as `dataset` has ordered them."""
        classes, names = self.named_classes(), self.settings.folder_names or ()
        note(self.settled.notes)
        if any(classes.aliases) or len(names) != len(classes):
            return classes
        reading = Reading(Classes.named(names), {}, names_outputs=True)
        note([reading.text])
        return reading.classes

    def stored_fit(self) -> ConceptFit | None:
        fit, renamed = stored_fit(self.path), self._renamed_fit
        if fit and renamed and fit.settings["key"] == renamed.settings["key"]:
            return renamed
        return fit


def _relevelled(before: Settings, now: Settings) -> bool:
    old, new = (settings.levels or settings.settled.levels for settings in (before, now))
    return None not in (old, new) and old != new


def _names(settings: Settings) -> tuple[str, ...] | None:
    return settings.class_names or settings.folder_names


def bank_settings(bank: NameList | None) -> dict[str, Any]:
    """For `WorkFolder.remember`."""
    return {"concepts": bank and bank.names, "concepts_file": bank and bank.file}
