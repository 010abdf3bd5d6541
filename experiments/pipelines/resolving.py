"""Builds a request from what was given and what the work folder remembers."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bridge.photos.preprocessing import Preprocessing
from bridge.photos.sources import Images
from coe_jax.files import PathLike, absolute

from ..cues.checks.edit import name_of_function
from ..inputs.annotations import read_annotations
from ..inputs.folders import list_splits, some_photos
from ..inputs.lists import NameList, Names, name_list, read_concepts, reread
from ..inputs.memory import as_table
from ..workdir.models import absolute_spec
from ..workdir.paths import without_folders
from ..workdir.settings import (
    DEFAULT_ENCODER,
    AtlasOptions,
    FitInputs,
    FitOptions,
    Remembered,
    UserQuestion,
)
from ..workdir.staleness import PHOTOS, file_input
from .arguments import (
    AtlasArguments,
    AuditArguments,
    FitArguments,
    ModelArguments,
    QuestionArguments,
)
from .chain.circuits import RULES
from .concepts.from_arrays import array_source
from .folder import WorkFolder
from .intake.intake import photos_digest
from .model import OpenModel
from .requests import (
    ArrayFitRequest,
    AtlasRequest,
    AuditRequest,
    BankRequest,
    ExplainRequest,
    FitRequest,
    Memory,
    PhotoFitRequest,
    PhotosRequest,
    RepairRequest,
)

Record = TypeVar("Record", bound=Any)

BANK_SOURCES = ("vocabulary", "conceptnet", "llm", "cub", "awa")
_BORROWED_PROBES = 1000  # of a fit's photos, which are surveyed when there is no atlas
_FILES = {"checkpoint", "annotations", "validity", "subject", "metadata", "decisions"}
_FILES |= {"array_concepts", "array_classes"}
_CHOICES = "logits", "multi_label", "weights", "preprocess"
_LONGEST_VALUE = 60  # characters, in the receipt


def _is_empty(value: Any) -> bool:
    """Says whether a value is an empty text, list or tuple, which clears a setting."""
    return isinstance(value, str | list | tuple) and not value


def _storable(name: str, value: Any) -> Any:
    """Converts an argument for storing: a file's path becomes absolute, and a list a tuple."""
    if isinstance(value, str | os.PathLike):
        return absolute(value) if name in _FILES else os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Sequence | np.ndarray):
        return tuple(_storable("", item) for item in value)
    return value


def overridden(record: Record, given: Mapping[str, Any]) -> Record:
    """Returns a dataclass with given values in place of its own.

    A given `None` keeps the field's value, and an empty value resets it to its default.
    """
    changes = {}
    for field in dataclasses.fields(record):
        if (value := given.get(field.name)) is not None:
            changes[field.name] = (
                field.default if _is_empty(value) else _storable(field.name, value)
            )
    return dataclasses.replace(record, **changes)


def _setting_text(name: str, value: Any) -> str:
    """Formats a setting as "name=value" for the receipt, without folders and cut to length."""
    text = ", ".join(map(str, value)) if isinstance(value, tuple) else without_folders(value)
    return f"{name}={text[:_LONGEST_VALUE]}{'…' if len(text) > _LONGEST_VALUE else ''}"


def _recalled(record: Any, given: Mapping[str, Any]) -> list[str]:
    """Lists as "name=value" the settings that were remembered, rather than given or default."""
    return [
        _setting_text(field.name, getattr(record, field.name))
        for field in dataclasses.fields(record)
        if field.name in given and given[field.name] is None
        if getattr(record, field.name) not in (field.default, DEFAULT_ENCODER)
    ]


def atlas_options(last: AtlasOptions, given: AtlasArguments) -> AtlasOptions:
    """Resolves an atlas's options from the given ones and the last ones.

    Masks and annotations go with their ranking, and naming a preset resets all three.
    """
    changes = dict(vars(given))
    if isinstance(given.layers, str):
        changes["layers"] = [given.layers]
    if given.preset is not None or given.ranking not in (None, last.ranking):
        preset, ranking = given.preset or last.preset, given.ranking or "relevance"
        masks = "heatmap" if (preset, ranking) == ("paper", "relevance") else "layer"
        last = AtlasOptions(last.layers, masks=masks, preset=preset)
    return overridden(last, changes)


def _for_model(stored: Remembered, given: ModelArguments) -> Remembered:
    """Returns a work folder's settings with a `Run`'s arguments laid over them.

    Naming a model replaces all of the earlier one: its checkpoint and classes do not linger.
    """
    settings, checkpoint = stored, absolute(given.checkpoint) if given.checkpoint else None
    if given.model is None:
        if checkpoint not in (None, stored.checkpoint):
            settings = settings.replace(checkpoint=checkpoint, weights=None)
    else:
        name = None if given.is_object else absolute_spec(given.model)
        settings = settings.replace(model=name, checkpoint=checkpoint)
        if name != stored.model:
            settings = _without_classes(settings).replace(atlas=AtlasOptions())
        elif checkpoint != stored.checkpoint:
            settings = settings.without_class_names().replace(weights=None)
        if name != stored.model or given.is_object:
            settings = settings.replace(**dict.fromkeys(_CHOICES))
    choices = {name: getattr(given, name) for name in (*_CHOICES, "levels", "outputs")}
    if given.outputs and given.multi_label is None:  # all of its outputs are asked for
        settings = settings.replace(multi_label=None)
    if given.preprocess_function is not None:
        del choices["preprocess"]
    settings = overridden(settings, {name: str(v) for name, v in choices.items() if v is not None})
    if given.class_names is not None:
        names, file = given.class_names
        settings = settings.replace(class_names=names, class_names_file=file)
    encoder = absolute_spec(given.encoder or stored.encoder or DEFAULT_ENCODER)
    trusted = given.trust_encoder
    if trusted is None:
        trusted = stored.trust_encoder and encoder == stored.encoder
    return settings.replace(encoder=encoder, trust_encoder=trusted)


def _without_classes(settings: Remembered) -> Remembered:
    """Forgets another model's class names, and which of its classes were chosen."""
    return settings.without_class_names().replace(
        fit_inputs=dataclasses.replace(settings.fit_inputs, classes=None),
        audit=dataclasses.replace(settings.audit, classes=None),
    )


def _is_by_photo(annotations: str) -> bool:
    """Says whether a table of annotations has a row per photo, not per class, or is missing."""
    return not (os.path.exists(annotations) and read_annotations(annotations).by_class)


def check_known_photos(images: str | None, workdir: Path) -> str:
    """Returns the path of remembered photos, and raises if there are none or they are gone."""
    if not images:
        raise ValueError(f"No photos were given (--images), and {workdir} has none stored.")
    if not os.path.exists(images):
        raise FileNotFoundError(
            f"The photos last used here are no longer at {images}. Give their present "
            "folder as images (--images); what is cached is kept."
        )
    return images


class Resolver:
    """The builder of one command's request, which reads the remembered settings once.

    It changes none of them.

    Args:
        job: A fit whose checkpoint and outputs take the place of the `Run`'s.
    """

    def __init__(self, folder: WorkFolder, job: FitArguments | None = None):
        self._folder, self._stored = folder, folder.remembered()
        self._given = folder.given.for_job(job)
        if last := self._stored.images or self._stored.probe_images:
            folder.loader.try_on(lambda: some_photos(last))

    @functools.cached_property
    def settings(self) -> Remembered:
        """Gives the folder's remembered settings, adjusted to the model that was given."""
        settings, given = _for_model(self._stored, self._given), self._given
        if given.is_object and settings.fingerprint:
            # An object has no name to go by, so it inherits only if it is the model that was here.
            classifier = self._folder.open_model(settings.of_model).classifier
            if classifier.fingerprint != settings.fingerprint:
                stored = self._stored.without_class_names().replace(atlas=AtlasOptions())
                return _for_model(stored, given)
        return settings

    def model(self) -> OpenModel:
        """Opens the model, for work that stores no result."""
        return self._folder.open_model(self.settings.of_model)

    def located(self, images: Images) -> str:
        """Gives the path of a folder, a photo or a table. Photos in memory are stored first."""
        if not isinstance(images, str | os.PathLike):
            images = as_table(images, self._folder.owner, self._preprocessing_of)
        if not os.path.exists(path := absolute(images)):
            raise FileNotFoundError(f"There is no image or folder at {images}.")
        self._folder.loader.try_on(lambda: some_photos(path))
        return path

    def _preprocessing_of(self, pictures: list[Any]) -> Preprocessing:
        """Loads the model's preprocessing, for some pictures that are in memory."""
        self._folder.loader.try_on(lambda: pictures)
        return self.model().classifier.loaded.preprocessing

    def images(self, given: Images | None, are_probes: bool = False) -> str:
        """Locates the given photos, or else the last ones. An atlas's own probes come first."""
        if given is not None:
            return self.located(given)
        last = (are_probes and self.settings.probe_images) or self.settings.images
        return check_known_photos(last, self._folder.path)

    def bank(self, given: Names | None) -> NameList | None:
        """Reads the given concepts, or else the last ones as their file has them now."""
        if given is not None:
            return None if isinstance(given, str) and not given else name_list(given, read_concepts)
        if self.settings.concepts is None:
            return None
        return reread(NameList(self.settings.concepts, self.settings.concepts_file), read_concepts)

    def _are_the_same(self, images: str, last: str | None) -> bool:
        """Says whether some photos are those of an earlier command, which may have moved."""
        if last in (None, images):
            return True
        then = self._stored.digests.get(file_input(PHOTOS, last or "", self._folder.path))
        return then == photos_digest(self._folder.cache, list_splits(images).train)

    def _with_photos(self, images: str, given: Mapping[str, Any]) -> tuple[Remembered, list[str]]:
        """Returns the settings for some photos, and a list of those that were dropped for them.

        If the photos are not the last ones, the test photos, subjects, metadata and per-photo
        annotations of the last ones are dropped.
        """
        settings = self.settings
        fit, audit = settings.fit_inputs, settings.audit
        tied_files = {
            "test_images": settings.test_images,
            "annotations": fit.annotations,
            "subject": audit.subject,
            "metadata": audit.metadata,
        }
        tied_files = {name: path for name, path in tied_files.items() if path}
        if not tied_files or self._are_the_same(images, settings.images):
            return settings.replace(images=images), []
        if fit.annotations and _is_by_photo(fit.annotations):
            fit = dataclasses.replace(fit, annotations=None)
        else:
            tied_files.pop("annotations", None)
        audit = dataclasses.replace(audit, subject=None, metadata=None)
        forgotten = [
            _setting_text(name, path)
            for name, path in tied_files.items()
            if given.get(name) is None
        ]
        settings = settings.replace(images=images, test_images=None, fit_inputs=fit, audit=audit)
        return settings, forgotten

    def _photos(self, given: Mapping[str, Any]) -> Memory:
        """Resolves the photos and test photos that a command was given."""
        settings, forgotten = self._with_photos(self.images(given["images"]), given)
        if (tests := given.get("test_images")) is not None:
            is_cleared = isinstance(tests, str) and not tests
            settings = settings.replace(test_images=None if is_cleared else self.located(tests))
        asked = {name: given[name] for name in ("images", "test_images") if name in given}
        recalled = [*self._recalled_of_model(), *_recalled(settings, asked)]
        return Memory(settings, tuple(recalled), tuple(forgotten))

    def _recalled_of_model(self) -> list[str]:
        """Lists the model's settings that were remembered rather than given."""
        return _recalled(self.settings.of_model, vars(self._given))

    def photos(self, images: Images | None, bank: NameList | None = None) -> PhotosRequest:
        """Resolves a request that only reads photos. A `bank` is remembered with them."""
        memory = self._photos({"images": images})
        if bank is not None:
            memory = memory._replace(after=_with_bank(memory.after, bank))
        after = memory.after
        return PhotosRequest(model=after.of_model, images=str(after.images), memory=memory)

    def new_bank(
        self,
        source: str,
        images: Images | None,
        path: PathLike | None,
        size: int,
        concepts: Names | None,
    ) -> BankRequest:
        """Resolves the making of a bank. Only the built-in vocabulary needs photos."""
        if source not in BANK_SOURCES:
            raise ValueError(f"source must be one of {', '.join(BANK_SOURCES)}, not {source!r}.")
        if source in ("conceptnet", "cub", "awa") and not path:
            raise ValueError(f"--source={source} needs --path.")
        if concepts is not None and source != "llm":
            raise ValueError('Only the source "llm" takes concepts, which it then rates.')
        has_photos = images or source == "vocabulary"
        memory = self._photos({"images": images or None}) if has_photos else Memory(self.settings)
        return BankRequest(
            model=memory.after.of_model,
            source=source,
            images=memory.after.images,
            path=absolute(path) if path else None,
            size=size,
            bank=self.bank(concepts) if concepts else None,
            memory=memory,
        )

    def _fit_options(self, given: FitArguments) -> FitOptions:
        """Lays the given fit options over the remembered ones; over the defaults with a preset."""
        return overridden(FitOptions() if given.preset else self._stored.fit_options, vars(given))

    def _array_fit(self, given: FitArguments) -> ArrayFitRequest:
        """Resolves a fit of arrays.

        Arrays have classes of their own, so the model's settings stay as they are.
        """
        assert given.arrays is not None
        if given.places:
            raise ValueError("places needs photos, and does nothing with arrays.")
        for name in ("checkpoint", "images", "test_images", "annotations"):
            if getattr(given, name):
                raise ValueError(f"arrays take the place of {name}; give only one.")
        source, last = array_source(given.arrays), self._stored.fit_inputs
        class_names = given.class_names
        if class_names is None and (of_run := self._given.class_names):
            class_names = of_run.file or of_run.names
        asked = vars(given) | {"array_concepts": given.concepts, "array_classes": class_names}
        asked |= {"array_outputs": self._given.outputs, "array_label": self._given.multi_label}
        if self._given.outputs and self._given.multi_label is None:
            asked["array_label"] = ""
        del asked["arrays"]
        inputs = overridden(last if last.arrays == source else FitInputs(source), asked)
        options = self._fit_options(given)
        recalled = *_recalled(inputs, asked), *_recalled(options, asked)
        return ArrayFitRequest(
            model=None,
            array_data=given.arrays if isinstance(given.arrays, Mapping) else source,
            needs_embeddings=bool(given.power),
            inputs=inputs,
            options=options,
            memory=Memory(self._stored.replace(fit_inputs=inputs, fit_options=options), recalled),
        )

    def _photo_fit(self, given: FitArguments) -> PhotoFitRequest:
        """Resolves a fit of photos, with either a bank or annotations as its concepts."""
        asked = dict(vars(given))
        if given.concepts is not None:
            if given.annotations and not _is_empty(given.concepts):
                raise ValueError(
                    "Give concepts or annotations, not both: a table names its concepts."
                )
            asked["annotations"] = given.annotations or ""
        after, recalled, forgotten = self._photos(asked)
        inputs = overridden(FitInputs() if after.fit_inputs.arrays else after.fit_inputs, asked)
        for name in ("power", "places"):
            if asked[name] and inputs.annotations:
                raise ValueError(
                    f"{name} does nothing here, since the targets are given as they are."
                )
        options, bank = self._fit_options(given), None
        after = after.replace(fit_inputs=inputs, fit_options=options)
        if not inputs.annotations:
            bank = self.bank(given.concepts)
            after = _with_bank(after, bank)
            if bank and given.concepts is None:
                recalled += (_setting_text("concepts", bank.file or bank.names),)
        recalled += (*_recalled(inputs, asked), *_recalled(options, asked))
        return PhotoFitRequest(
            model=after.of_model,
            images=str(after.images),
            test_images=after.test_images,
            bank=bank,
            inputs=inputs,
            options=options,
            memory=Memory(after, recalled, forgotten),
        )

    def fit(self, given: FitArguments) -> FitRequest:
        """Resolves a fit of arrays, if any are given, or else of photos."""
        return self._photo_fit(given) if given.arrays is None else self._array_fit(given)

    def _audit(self, given: AuditArguments, questions: Sequence[UserQuestion]) -> AuditRequest:
        """Resolves an audit that asks these questions."""
        after, recalled, forgotten = self._photos(vars(given))
        inputs = dataclasses.replace(overridden(after.audit, vars(given)), questions=(*questions,))
        recalled += tuple(_recalled(inputs, vars(given)))
        if known := [one.title for one in questions if one in after.audit.questions]:
            recalled += (_setting_text("questions", tuple(known)),)
        for question in questions:
            for path in filter(None, [question.examples, question.example_masks]):
                if not os.path.exists(path):
                    raise FileNotFoundError(
                        f"There is no {path} for the question of {question.title}. Ask it with "
                        "the present path, or drop it with coe ask --forget."
                    )
        return AuditRequest(
            model=after.of_model,
            images=str(after.images),
            test_images=after.test_images,
            inputs=inputs,
            memory=Memory(after.replace(audit=inputs), recalled, forgotten),
        )

    def audit(self, given: AuditArguments) -> AuditRequest:
        """Resolves an audit. It shares the photos with the fit, but not the choice of classes."""
        return self._audit(given, self._stored.audit.questions)

    def question(self, given: QuestionArguments) -> UserQuestion:
        """Turns a question's arguments into a record that the work folder can remember."""
        examples = given.examples
        if examples is not None:
            is_path = isinstance(examples, str | os.PathLike)
            examples = absolute(examples) if is_path else self.located(examples)  # type: ignore[arg-type]
        return UserQuestion(
            phrase=given.phrase and " ".join(given.phrase.split()),
            examples=examples,
            example_masks=absolute(given.example_masks) if given.example_masks else None,
            edit=name_of_function(given.edit) if given.edit else None,
        )

    def _other_questions(self, question: UserQuestion) -> list[UserQuestion]:
        return [one for one in self._stored.audit.questions if one.title != question.title]

    def ask(self, images: Images | None, question: UserQuestion) -> AuditRequest:
        """Resolves the audit that has one more question, or has it in place of its namesake."""
        return self._audit(
            AuditArguments(images=images), [*self._other_questions(question), question]
        )

    def forget(self, question: UserQuestion) -> AuditRequest:
        """Resolves the audit that has one question fewer."""
        known, others = self._stored.audit.questions, self._other_questions(question)
        if len(others) == len(known):
            titles = ", ".join(one.title for one in known) or "none"
            raise ValueError(f"No question is of {question.title}. The questions are: {titles}.")
        return self._audit(AuditArguments(), others)

    def repair(
        self,
        finding: int | None,
        concept: str | None,
        channel: str | int | None,
        examples: Images | None,
        output: PathLike | None,
    ) -> RepairRequest:
        """Resolves a repair, which always works on the remembered photos."""
        if sum(target is not None for target in (finding, concept, channel)) > 1:
            raise ValueError("Give one of finding, concept and channel; repair again for the next.")
        if examples is not None and (concept is not None or channel is not None):
            raise ValueError(
                "examples go alone or with a finding, not with a concept or a channel."
            )
        located = None if examples is None else self.located(examples)
        memory = self._photos({"images": None, "test_images": None})
        after = memory.after
        is_of_the_fit = concept is not None and not after.fit_inputs.arrays
        return RepairRequest(
            model=after.of_model,
            images=str(after.images),
            test_images=after.test_images,
            finding=finding and int(finding),
            concept=concept,
            channel=None if channel is None else str(channel),
            classes=after.fit_inputs.classes if is_of_the_fit else after.audit.classes,
            subject=after.audit.subject,
            examples=located,
            output=None if output is None else absolute(output),
            memory=memory,
        )

    def atlas(self, given: AtlasArguments) -> AtlasRequest:
        """Resolves an atlas, whose probe photos are remembered apart from the others."""
        settings, forgotten = self.settings, []
        images, last = self.images(given.images, are_probes=True), settings.atlas
        if last.annotations and not given.annotations:
            has_new_probes = not self._are_the_same(images, settings.probe_images)
            if has_new_probes and _is_by_photo(last.annotations):
                forgotten.append(_setting_text("annotations", last.annotations))
                last = AtlasOptions(last.layers, preset=last.preset)
        options = atlas_options(last, given)
        recalled = self._recalled_of_model() + _recalled(options, vars(given))
        if given.images is None:
            recalled.append(_setting_text("images", images))
        after = settings.replace(probe_images=images, atlas=options)
        memory = Memory(after, tuple(recalled), tuple(forgotten))
        return AtlasRequest(model=after.of_model, images=images, options=options, memory=memory)

    def known_atlas(self, given: AtlasArguments | None = None) -> AtlasRequest:
        """Resolves the atlas that is built if the folder has none that is current.

        It takes the known photos. Whether there are any is checked only when it is built.
        """
        settings, options = self.settings, self.settings.atlas
        if given is not None:
            # Naming the preset that it has already changes none of its options.
            preset = None if given.preset == options.preset else given.preset
            options = atlas_options(options, dataclasses.replace(given, preset=preset))
        images = settings.probe_images or settings.images or ""
        recalled = *self._recalled_of_model(), _setting_text("images", images)
        return AtlasRequest(
            model=settings.of_model,
            images=images,
            options=options,
            most_probes=None if settings.probe_images else _BORROWED_PROBES,
            memory=Memory(settings.replace(atlas=options), recalled),
        )

    def explain(
        self,
        images: Images,
        *,
        label: str | int | None,
        against: str | int | None,
        chain: bool,
        judge: bool,
        circuit: str | None,
        traced: AtlasArguments,
    ) -> ExplainRequest:
        """Resolves the explanation of a photo, or of a folder of them.

        `traced` says how circuits are traced. Naming a preset there asks for its atlas, if the work
        folder has photos to build one from.
        """
        if circuit not in (None, *RULES):
            raise ValueError(f"circuit must be one of {', '.join(RULES)}, not {circuit!r}.")
        located = self.located(images)
        settings, atlas = self.settings, self.known_atlas(traced)
        return ExplainRequest(
            model=settings.of_model,
            images=located,
            label=label,
            against=against,
            chain=chain,
            judge=judge,
            circuit=circuit,
            atlas=atlas,
            builds_atlas=bool(traced.preset and atlas.images),
            memory=Memory(settings),
        )


def _with_bank(settings: Remembered, bank: NameList | None) -> Remembered:
    """Returns the settings with a bank's concepts and file, or without any for `None`."""
    return settings.replace(concepts=bank and bank.names, concepts_file=bank and bank.file)
