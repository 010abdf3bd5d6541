"""The Python entry point: each command is a method of `Run`."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bridge.bottleneck.from_arrays import array_data
from bridge.bottleneck.from_photos import PhotoInputs, photo_data
from bridge.bottleneck.named import ConceptFit
from bridge.bottleneck.pipeline import MODEL_FILE, FitOptions, fit_into, fit_of
from bridge.chain.atlas import Atlas
from bridge.chain.building import AtlasBuilder, probe_photos
from bridge.errors import UnsupportedArchitectureError
from bridge.explanation import Explanation, explain_photos
from bridge.inputs.folders import list_photos, list_splits
from bridge.inputs.lists import Names, read_concepts
from bridge.inputs.photos import open_photo
from bridge.language.backend import Backend
from bridge.language.local import LocalBackend
from bridge.workspace import Workspace, absolute
from coe_jax.files import PathLike

logger = logging.getLogger(__name__)


def _share(shard: tuple[int, int]) -> slice:
    index, count = shard
    if not 0 <= index < count:
        raise ValueError(f"The shard index must lie from 0 to {count - 1}, not {index}.")
    return slice(index, None, count)


class Run:
    """A classifier and its work folder. Every method computes only what the folder lacks.

    Settings that are left out are those of the last call in this folder.

    Args:
        workdir: Where results and the cache go.
        model: "timm:NAME", "torchvision:NAME", "hf:NAME_OR_FOLDER", "python:MODULE:FACTORY", an
            `nn.Module`, or a function that returns one. A module is copied, never changed.
        checkpoint: Fine-tuned weights for that architecture, with any number of classes.
        preprocess: From a PIL image to a tensor, in place of the model's own.
        class_names: The model's classes in output order, as a list or a file.
        encoder: "hf:NAME" or "open_clip:ARCHITECTURE:WEIGHTS". SigLIP by default.
        batch_size: Images per pass; by default 8 on a CPU and 64 on a GPU.
    """

    def __init__(
        self,
        workdir: PathLike,
        model: Any = None,
        *,
        checkpoint: PathLike | None = None,
        preprocess: Any = None,
        class_names: Names | None = None,
        encoder: str | None = None,
        batch_size: int | None = None,
    ):
        # JAX would otherwise take three quarters of a GPU that it shares with torch.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self._space = Workspace(
            workdir, model, checkpoint, preprocess, class_names, encoder, batch_size
        )
        self._atlases = AtlasBuilder(self._space)
        self._class_names = class_names
        self.workdir: Path = self._space.folder

    def extract(
        self,
        images: PathLike | None = None,
        concepts: Names | None = None,
        *,
        shard: tuple[int, int] = (0, 1),
    ) -> int:
        """Caches features and embeddings. Returns the number of images that could be read.

        With `shard=(i, n)`, takes every nth image from the ith, so that jobs can share a folder.
        """
        space, share = self._space, _share(shard)
        images = space.inherit("images", images)
        train, test = list_splits(images)
        bank = None if concepts is None else read_concepts(concepts)
        keys = space.extractor.identify((train + test)[share])
        features = space.extractor.features(space.classifier, keys)
        space.extractor.embeddings(space.encoder, keys)
        space.extractor.texts(space.encoder, (bank or [])[share])
        space.remember(images=absolute(images), concepts=bank or space.settings.get("concepts"))
        return sum(key in features for key in keys)

    def features(self, images: PathLike) -> tuple[list[str], np.ndarray]:
        """The names of a folder's readable photos, and their features, for use with `coe_jax`."""
        photos = list_photos(images)
        keys = self._space.extractor.identify(photos)
        store = self._space.extractor.features(self._space.classifier, keys)
        names = [photo.name for photo, key in zip(photos, keys, strict=True) if key in store]
        return names, store.read([key for key in keys if key in store], "rows")

    def fit(
        self,
        images: PathLike | None = None,
        concepts: Names | None = None,
        *,
        annotations: PathLike | None = None,
        classes: Sequence[str | int] | str | None = None,
        test_images: PathLike | None = None,
        validity: PathLike | None = None,
        validity_threshold: float = 0,
        **options: Any,
    ) -> ConceptFit:
        """Fits CBM-zero, and writes `model.npz` and `metrics.json`.

        Args:
            images: A flat folder, class folders, or `train` and `val` or `test` folders of those.
            concepts: The concept bank, as a list or a file. By default the last one used here,
                or else one chosen from the built-in vocabulary.
            annotations: A table of concept values per image or class, in place of the encoder.
            classes: The classes to explain, or "all". By default those of the class folders.
            test_images: Photos to score the fit on, if they are not inside `images`.
            validity: A table of the concepts that hold for each class, for X-Factuality.
            validity_threshold: The least weight in that table that counts as valid.
            **options: `power`, and `preset`, `penalty`, `l1_ratio` and `shrinkage` of
                `coe_jax.fit`.
        """
        settings = FitOptions(**options)
        inputs = PhotoInputs(
            images, concepts, annotations, classes, test_images, validity, validity_threshold
        )
        return fit_into(self.workdir, photo_data(self._space, inputs), settings)

    def fit_arrays(
        self,
        arrays: PathLike | Mapping[str, Any],
        concepts: Names | None = None,
        *,
        classes: Sequence[str | int] | str | None = None,
        validity: PathLike | None = None,
        validity_threshold: float = 0,
        **options: Any,
    ) -> ConceptFit:
        """As `fit`, from an `.npz` file or a mapping with the keys listed in docs/formats.md."""
        settings = FitOptions(**options)
        data = array_data(
            arrays, concepts, self._class_names, classes, validity, validity_threshold
        )
        return fit_into(self.workdir, data, settings)

    def load_fit(self) -> ConceptFit:
        """The fit that the work folder holds."""
        return ConceptFit.load(self.workdir / MODEL_FILE)

    def atlas(
        self,
        images: PathLike | None = None,
        *,
        layers: Sequence[str] | None = None,
        ranking: str | None = None,
        masks: str | None = None,
        annotations: PathLike | None = None,
        backend: Backend | None = None,
    ) -> Atlas:
        """Finds every channel's patches, and writes `atlas.json`. Describes nothing yet.

        Args:
            images: The probe photos; the more varied, the better.
            layers: Module names. By default a CNN's stages, or four of a transformer's MLPs.
            ranking: "relevance" (the default), "activation" or "mutual_information".
            masks: "layer" (the default) takes a patch from the layer's own map. "heatmap" takes
                it from the pixels' relevance, as the paper does, at one more pass per patch.
            annotations: The table of concepts that "mutual_information" needs.
            backend: `LocalBackend()`, the default, or an `Endpoint`.
        """
        images, options = self._atlases.inputs(images, layers, ranking, masks, annotations)
        index = self._atlases.build(probe_photos(images), options)
        self._atlases.remember(images, options)
        atlas = Atlas(
            self._atlases.descriptions(index, backend or LocalBackend()), self._atlases.path
        )
        atlas.save()
        return atlas

    def survey(
        self,
        images: PathLike | None = None,
        *,
        shard: tuple[int, int] = (0, 1),
        layers: Sequence[str] | None = None,
        ranking: str | None = None,
        masks: str | None = None,
        annotations: PathLike | None = None,
        backend: Backend | None = None,
    ) -> int:
        """Does `atlas`'s per-image work for one shard. Returns the number of readable images."""
        share = _share(shard)
        images, options = self._atlases.inputs(images, layers, ranking, masks, annotations)
        count = self._atlases.prepare(
            probe_photos(images), share, options, backend or LocalBackend()
        )
        self._atlases.remember(images, options)
        return count

    def explain(
        self,
        image: PathLike,
        *,
        label: str | int | None = None,
        chain: bool = True,
        judge: bool = False,
        backend: Backend | None = None,
    ) -> Explanation:
        """Explains one photo's prediction.

        Args:
            image: The photo.
            label: Its true class. By default that of its folder, if that names a class.
            chain: Whether to trace and narrate a circuit. Without an atlas, one is built from
                the fit's photos. If false, only the fit's decomposition is given.
            judge: Whether the back end also scores the narrative.
            backend: `LocalBackend()`, the default, or an `Endpoint`.
        """
        if Path(absolute(image)).is_dir():
            raise ValueError(f"{image} is a folder; use explain_all.")
        return self.explain_all(image, label=label, chain=chain, judge=judge, backend=backend)[0]

    def explain_all(
        self,
        images: PathLike,
        *,
        label: str | int | None = None,
        chain: bool = True,
        judge: bool = False,
        backend: Backend | None = None,
    ) -> list[Explanation]:
        """As `explain`, for every readable photo in a folder."""
        space, photos = self._space, list_photos(images)
        if len(photos) == 1:
            open_photo(photos[0].path)
        if not chain and not (self.workdir / MODEL_FILE).exists():
            raise ValueError(
                f"{self.workdir} holds no fit, so there is only the chain to explain by."
            )
        classes = space.classes()
        labels = space.given_labels(photos, label)
        fit, atlas = fit_of(self.workdir, space.classifier), None
        if chain:
            try:
                atlas = self._atlases.descriptions(
                    self._atlases.current(), backend or LocalBackend()
                )
            except UnsupportedArchitectureError as error:
                if fit is None:
                    raise
                logger.warning("Explaining by concepts alone. %s", error)
        explanations = explain_photos(space.views, classes, photos, labels, fit, atlas, judge)
        if not explanations:
            raise ValueError(f"None of the images in {images} can be read.")
        return explanations
