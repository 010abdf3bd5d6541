"""Opening, building and sharing the building of a work folder's atlas."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bridge.chain.channels import Layer
from bridge.chain.clustering import ENTAILMENT_MODEL, SHORTLIST_MODEL, Entailment
from bridge.chain.descriptions import Descriptions
from bridge.chain.index import AtlasIndex, build_index, check_options
from bridge.chain.survey import Survey
from bridge.inputs.annotations import read_annotations
from bridge.inputs.folders import Photo, list_splits
from bridge.language.backend import Backend, Context
from bridge.language.text_models import EntailmentModel, SentenceEncoder
from bridge.progress import spread
from bridge.workspace import Workspace
from coe_jax.files import PathLike

logger = logging.getLogger(__name__)

# How many of a fit's photos an explanation surveys when there is no atlas yet.
_BORROWED_PROBES = 1000


class AtlasOptions(NamedTuple):
    layers: Sequence[str] | None = None
    ranking: str = "relevance"
    masks: str = "layer"
    annotations: PathLike | None = None


def probe_photos(images: PathLike, limit: int | None = None) -> list[Photo]:
    """The folder's training photos, or `limit` of them, evenly spread."""
    return spread(list_splits(images)[0], limit)


class AtlasBuilder:
    def __init__(self, workspace: Workspace):
        self._workspace = workspace
        self.path: Path = workspace.folder / "atlas.json"

    @functools.cached_property
    def _entailment(self) -> Entailment:
        cache = self._workspace.cache
        return Entailment(
            SentenceEncoder(cache, SHORTLIST_MODEL), EntailmentModel(cache, ENTAILMENT_MODEL)
        )

    def survey(self, options: AtlasOptions) -> Survey:
        classifier = self._workspace.classifier

        def find() -> list[Layer]:
            model = classifier.loaded
            from bridge.relevance.layers import find_layers

            return find_layers(model.module, model.sample.to(model.device), options.layers)

        records = self._workspace.cache.records("layers", classifier.fingerprint, options.layers)
        layers = [Layer(*row) for row in records.fetch("layers", find)]
        return Survey(self._workspace.views, layers, options.ranking == "relevance")

    def inputs(self, images: PathLike | None, *given: Any) -> tuple[PathLike, AtlasOptions]:
        """The probe folder and the options, with the last atlas's for those that are `None`."""
        settings = self._workspace.settings
        images = self._workspace.inherit("images", images or settings.get("probe_images"))
        chosen = {k: v for k, v in zip(AtlasOptions._fields, given, strict=False) if v is not None}
        inherited = dict(settings.get("atlas") or {})
        if chosen.get("ranking", inherited.get("ranking")) != inherited.get("ranking"):
            inherited = {"layers": inherited.get("layers")}  # the rest went with that ranking
        if isinstance(chosen.get("layers"), str):
            chosen["layers"] = [chosen["layers"]]
        return images, AtlasOptions(**inherited | chosen)

    def remember(self, images: PathLike, options: AtlasOptions) -> None:
        stored = options._asdict() | self._workspace.located(annotations=options.annotations)
        self._workspace.remember(atlas=stored, **self._workspace.located(probe_images=images))

    def current(self) -> AtlasIndex:
        """The folder's atlas. If there is none of this model, builds one from the known photos."""
        if self.path.exists():
            index = AtlasIndex.load(self.path)
            if index.fingerprint == self._workspace.classifier.fingerprint:
                return index
        images, options = self.inputs(None)
        limit = None if self._workspace.settings.get("probe_images") else _BORROWED_PROBES
        logger.info("There is no atlas yet; surveying the photos in %s for one.", images)
        index = self.build(probe_photos(images, limit), options)
        index.save(self.path, {})
        return index

    def build(self, photos: Sequence[Photo], options: AtlasOptions) -> AtlasIndex:
        check_options(options.ranking, options.masks, options.annotations is not None)
        table = None if options.annotations is None else read_annotations(options.annotations)
        if table is not None:
            table.of(photos)
        labels = self._workspace.labels(self._workspace.classes(photos), photos)
        return build_index(
            self.survey(options), photos, labels, options.ranking, options.masks, table
        )

    def prepare(
        self, photos: Sequence[Photo], share: slice, options: AtlasOptions, backend: Backend
    ) -> int:
        """The per-image work of `build` and of describing, for a share of the photos."""
        check_options(options.ranking, options.masks, options.annotations is not None)
        workspace = self._workspace
        labels = workspace.labels(workspace.classes(photos), photos)[share]
        survey, keys = self.survey(options), workspace.extractor.identify(photos[share])
        probes = survey.run([survey.probe(*pair) for pair in zip(keys, labels, strict=True)])
        # An image that leads no channel within its share leads none overall.
        leading = {probes[i].image for i in survey.top(probes).images.ravel().tolist() if i >= 0}
        backend.open(Context(workspace.views, workspace.encoder, ())).prepare(sorted(leading))
        return len(probes)

    def descriptions(self, index: AtlasIndex, backend: Backend) -> Descriptions:
        survey = Survey(self._workspace.views, index.layers, index.ranking == "relevance")
        return Descriptions(index, survey, self._workspace.encoder, backend, self._entailment)
