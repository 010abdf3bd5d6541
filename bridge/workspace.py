"""A work folder's models and classes, and the settings that later commands inherit."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bridge.cache.store import Cache, write_json
from bridge.chain.views import Views
from bridge.extraction import Extractor
from bridge.inputs.classes import Classes, match_folders, name_by_folders
from bridge.inputs.folders import Photo
from bridge.inputs.lists import Names, read_classes
from bridge.inputs.tables import read_json
from bridge.models.lazy import DEFAULT_ENCODER, LazyClassifier, LazyEncoder, absolute_spec
from coe_jax.files import PathLike, check_version

FORMAT_VERSION = 1
_OF_THE_MODEL = ("model", "checkpoint", "class_names", "folder_names", "atlas")


def absolute(path: PathLike) -> str:
    return os.path.abspath(os.path.expanduser(path))


class Workspace:
    def __init__(
        self,
        workdir: PathLike,
        model: Any = None,
        checkpoint: PathLike | None = None,
        preprocess: Any = None,
        class_names: Names | None = None,
        encoder: str | None = None,
        batch_size: int | None = None,
    ):
        self.folder = Path(absolute(workdir))
        if self.folder.exists() and not self.folder.is_dir():
            raise ValueError(f"The work folder {workdir} is a file.")
        self.cache = Cache(self.folder)
        self.extractor = Extractor(self.cache, batch_size)
        self.settings = self._stored()
        self._model, self._preprocess = model, preprocess
        if model is not None:
            name = absolute_spec(model) if isinstance(model, str) and preprocess is None else None
            if name != self.settings.get("model") or name is None:
                self.settings = {k: v for k, v in self.settings.items() if k not in _OF_THE_MODEL}
            # Naming a model names all of it: an earlier checkpoint does not linger.
            checkpoint_path = checkpoint and absolute(checkpoint)
            if checkpoint_path != self.settings.get("checkpoint"):
                self.settings |= {"class_names": None, "folder_names": None}
            self.settings |= {"model": name, "checkpoint": checkpoint_path}
        elif checkpoint is not None:
            self.settings["checkpoint"] = absolute(checkpoint)
        if class_names is not None:
            self.settings["class_names"] = read_classes(class_names)
        self.settings["encoder"] = absolute_spec(
            encoder or self.settings.get("encoder") or DEFAULT_ENCODER
        )
        self.encoder = LazyEncoder(self.cache, self.settings["encoder"])

    def _stored(self) -> dict[str, Any]:
        path = self.folder / "run.json"
        if not path.exists():
            return {}
        stored = read_json(path)
        check_version(path, stored.pop("format_version", None), FORMAT_VERSION)
        return stored

    def remember(self, **settings: Any) -> None:
        """Stores the settings. Called once they have proved usable, so that a typo is not kept."""
        self.settings |= settings
        write_json(self.folder / "run.json", {"format_version": FORMAT_VERSION, **self.settings})

    @staticmethod
    def located(**paths: PathLike | None) -> dict[str, str]:
        """The paths that were given, in a form that works from any folder."""
        return {name: absolute(path) for name, path in paths.items() if path}

    def inherit(self, name: str, given: Any, *fallbacks: str) -> Any:
        """The given value, or else what an earlier command in this folder used."""
        if given is not None:
            return given
        for key in (name, *fallbacks):
            if self.settings.get(key) is not None:
                return self.settings[key]
        raise ValueError(f"No {name} was given (--{name}), and {self.folder} has none stored.")

    @functools.cached_property
    def classifier(self) -> LazyClassifier:
        model = self.settings.get("model") or self.inherit("model", self._model)
        return LazyClassifier(self.cache, model, self.settings.get("checkpoint"), self._preprocess)

    @functools.cached_property
    def views(self) -> Views:
        return Views(self.extractor, self.classifier)

    def classes(self, photos: Sequence[Photo] = ()) -> Classes:
        """The model's classes: by the given names, the class folders of `photos`, or its own."""
        own = Classes(self.classifier.aliases)
        if names := self.settings.get("class_names"):
            if len(names) != len(own):
                raise ValueError(
                    f"class_names lists {len(names)} names, but the model has {len(own)} classes. "
                    "To explain only some classes, use classes."
                )
            synsets = [[a for a in aliases if a[1:].isdigit()] for aliases in own.aliases]
            return Classes([[name, *ids] for name, ids in zip(names, synsets, strict=True)])
        if len(names := self.settings.get("folder_names", "atlas") or ()) == len(own):
            own = Classes.named(names)
        if by_folders := name_by_folders(own, [p.folder for p in photos if p.folder]):
            self.settings["folder_names"] = by_folders.names
        return by_folders or own

    def labels(self, classes: Classes, photos: Sequence[Photo]) -> list[int]:
        """Each photo's output by its class folder, or −1."""
        outputs = match_folders(classes, [photo.folder for photo in photos if photo.folder])
        return [outputs.get(photo.folder or "", -1) for photo in photos]

    def given_labels(self, photos: Sequence[Photo], label: str | int | None) -> list[int]:
        """For photos to explain: `label`, or their class folders, or the folder they all lie in."""
        classes = self.classes()
        if label is not None:
            return [classes.index(label)] * len(photos)
        if any(photo.folder for photo in photos):
            return self.labels(classes, photos)
        folder = photos[0].path.parent.name
        # A folder called "12" is more often a date or a batch than an output.
        found = (
            [] if folder.isdigit() and folder not in classes.names else classes.candidates(folder)
        )
        return [found[0] if len(found) == 1 else -1] * len(photos)
