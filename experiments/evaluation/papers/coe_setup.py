"""Configures the `ChainStudy` objects behind the CoE paper's items."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...inputs.dataset import PhotoSet
from ...language.backend import Backend
from ...pipelines.arguments import ModelArguments
from ...pipelines.folder import WorkFolder
from ...pipelines.intake.intake import take_in
from ...pipelines.model import OpenModel
from ...pipelines.requests import Memory, PhotosRequest
from ...pipelines.resolving import Resolver
from ...workdir.settings import AtlasOptions, Remembered
from .. import judging
from ..chain_study import ChainStudy
from ..entropies import Described
from ..results import Need
from .items import tried

RESNETS = "timm:resnet18.a1_in1k", "timm:resnet50.a1_in1k", "timm:resnet152.a1_in1k"
CLIP = "open_clip:RN50:openai"
VIT = "hf:google/vit-base-patch16-224"
_PROBES = "imagenet/val", "imagenet-1000/images", "imagenette/train"
_LABELLED = "imagenet/val", "imagenette/val"


class Sizes(NamedTuple):
    """How many photos, channels and pairs the items use, and how their patches are masked.

    With the defaults, a CPU gets through them in well under an hour.
    """

    probes: int | None = 300
    channels: int | None = 16  # of each layer
    samples: int = 20
    rated: int = 10
    pairs: int = 30
    masks: str = "layer"


FULL = Sizes(None, None, 500, 100, 300, "heatmap")


class CoeSetup:
    """The models, photos and sizes of the paper's items. It holds one model at a time."""

    def __init__(
        self, data: Path, workdir: Path, models: Sequence[str], sizes: Sizes, backend: Backend
    ):
        """Finds the photos within `data`. `models` must be ordered from shallow to deep."""
        self.workdir, self.models, self.sizes, self.backend = workdir, models, sizes, backend
        self.probes, self.labelled = (
            next((data / name for name in names if (data / name).is_dir()), None)
            for names in (_PROBES, _LABELLED)
        )
        self.annotations = data / "annotations.csv"
        self._model = functools.lru_cache(1)(self._open_model)
        self.study = functools.lru_cache(1)(self._study)
        self.model_need = functools.cache(self._model_need)
        self.described = functools.cache(self._described)
        self.cases = functools.cache(self._cases)

    def _open_model(self, model: str) -> OpenModel:
        return Resolver(WorkFolder(self.workdir, ModelArguments(model))).model()

    @staticmethod
    def wanted(model: str) -> Need:
        """Returns a model as a need that has not been tried."""
        return Need(model, None, "Let it download. --models and --clip_model name others.")

    def _model_need(self, model: str) -> Need:
        """Tries to load a model, and returns a `Need` that says whether it is available."""
        what, _, how = self.wanted(model)
        return tried(what, how, lambda: self._model(model).classifier.fingerprint)

    @property
    def main_model(self) -> str | None:
        """Returns the deepest of the models that can be loaded, or `None` if none can."""
        return next((name for name in self.models[::-1] if self.model_need(name).present), None)

    def _photos(self, model: str, folder: Path | None) -> tuple[OpenModel, PhotoSet]:
        """Reads a folder of photos for a model, as `coe evaluate --images` does."""
        opened = self._model(model)
        request = PhotosRequest(
            model=opened.settings, images=str(folder), memory=Memory(Remembered())
        )
        intake = take_in(opened, request)
        return intake.model, intake.dataset

    def _study(self, model: str, ranking: str) -> ChainStudy:
        """Configures `coe evaluate`'s study with the paper's preset, at these sizes."""
        options = AtlasOptions(
            ranking=ranking,
            masks=self.sizes.masks if ranking == "relevance" else "layer",
            annotations=str(self.annotations) if ranking == "mutual_information" else None,
            preset="paper",
        )
        opened, photos = self._photos(model, self.probes)
        probes = photos.train.sample(self.sizes.probes)
        return ChainStudy(opened, probes, options, self.backend, self.sizes.channels)

    def _described(self, model: str, ranking: str) -> tuple[Described, int]:
        """Describes a sample of channels. Also returns the number of probe photos."""
        study = self.study(model, ranking)
        return study.described, len(study.index.images)

    def _cases(self, model: str, count: int) -> list[judging.JudgedCase]:
        """Explains and judges up to `count` of the labelled photos with a model."""
        _, labelled = self._photos(model, self.labelled)
        return self.study(model, "relevance").cases(labelled, count)
