"""Building, storing and opening the atlas of one classifier."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bridge.assumptions import assumptions
from bridge.progress import logger
from bridge.protocols import MEASURES, Layer

from ...inputs.annotations import read_annotations
from ...inputs.classes import UNLABELLED, Classes
from ...inputs.dataset import PhotoSet
from ...inputs.folders import Photo, paths_of
from ...language import entailment
from ...language.backend import Backend, Context
from ...language.local.backend import word_scorer
from ...language.local.competence import Competence, sure_answers
from ...language.local.region_words import RegionWords
from ...language.protocols import Preparer
from ...workdir.cache import versioned
from ...workdir.cached import CachedModels
from ...workdir.formats import DamagedFileError
from ...workdir.names import ATLAS_FILE
from ...workdir.settings import AtlasOptions
from ...workdir.staleness import Change, mark_stale
from .atlas import Atlas
from .circuits import CircuitFinder
from .clustering import Channel
from .covering import Coverer
from .explainer import ChainExplainer
from .index import EARLIER_DESCRIBER, AtlasIndex, Descriptions, ProbeImage
from .survey import Probe, Survey

_DEFAULT_LAYERS_VERSION = 2


class AtlasBuilder:
    def __init__(self, models: CachedModels, classes: Callable[[], Classes]):
        self._models, self._classes, self._path = models, classes, models.workdir / ATLAS_FILE
        self._cache, self._extractor = models.cache, models.extractor
        self._classifier = models.classifier
        self._entailment = entailment.pretrained_entailment(models.cache)

    def layers(self, names: Sequence[str] | None) -> list[Layer]:
        rule = () if names else versioned(_DEFAULT_LAYERS_VERSION)
        records = self._cache.records("layers", self._classifier.fingerprint, names, *rule)
        rows = records.fetch("layers", lambda: self._classifier.loaded.layers(names))
        return [Layer(*row) for row in rows]

    def survey(self, layers: Sequence[Layer], ranking: str) -> Survey:
        return Survey(self._models, layers, ranking if ranking in MEASURES else "activation")

    def _competence(self, index: AtlasIndex | None) -> Competence:
        def classes() -> dict[str, int]:
            probes = [image.probe for image in index.images] if index else []
            outputs = self._outputs(probes, sure_answers)
            return dict(zip([probe.image for probe in probes], outputs.tolist(), strict=True))

        return Competence(self._models, self._classes().names, classes)

    def context(self, index: AtlasIndex | None) -> Context:
        """Without an index, it serves only to prepare photos."""
        return Context(self._models, index.reference if index else (), self._competence(index))

    def _probes(self, survey: Survey, dataset: PhotoSet) -> list[Probe]:
        keys = self._extractor.identify(dataset.paths)
        return [*map(survey.probe, keys, dataset.labels.tolist())]

    def build(self, dataset: PhotoSet, options: AtlasOptions) -> AtlasIndex:
        """Surveys the photos. Copies of one photo count once."""
        table = None if options.annotations is None else read_annotations(options.annotations)
        if table is not None:
            table.of(dataset.photos)  # a missing row should not wait for the survey
        survey = self.survey(self.layers(options.layers), options.ranking)
        firsts: dict[str, tuple[Probe, Photo]] = {}
        for probe, photo in zip(self._probes(survey, dataset), dataset.photos, strict=True):
            firsts.setdefault(probe.image, (probe, photo))
        photo_of = dict(firsts.values())
        probes = survey.run(list(photo_of))
        if not probes:
            raise ValueError("None of the probe images can be read.")
        readable = [photo_of[probe] for probe in probes]
        present = None if table is None else table.of(readable) > 0
        top = np.asarray(survey.top(probes, present).images)
        return AtlasIndex(
            **self._classifier.origin,
            ranking=options.ranking,
            masks=options.masks,
            layers=survey.numbering.layers,
            images=[ProbeImage(*p, photo_of[p].name, str(photo_of[p].path)) for p in probes],
            top=[row[row >= 0].tolist() for row in top],
            circuit_shares=survey.circuit_shares(probes).round(4).tolist(),
            relevance_version=self._classifier.relevance_version,
            assumptions=assumptions(),
        )

    def prepare(self, dataset: PhotoSet, options: AtlasOptions, backend: Backend) -> int:
        """The per-image work of `build` and of describing. Returns how many could be read."""
        survey = self.survey(self.layers(options.layers), options.ranking)
        probes = survey.run(self._probes(survey, dataset))
        describer = backend.open(self.context(None)).describer
        if isinstance(describer, Preparer):
            # An image that leads no channel within its share leads none overall.
            rows = np.unique(survey.top(probes).images)
            describer.prepare(sorted({probes[row].image for row in rows[rows >= 0]}))
        return len(probes)

    def stored(self) -> AtlasIndex | None:
        try:
            return AtlasIndex.load(self._path) if self._path.exists() else None
        except DamagedFileError as error:
            self._cache.owner.set_aside(ATLAS_FILE, error)
            return None

    def is_current(self, index: AtlasIndex, classes: Classes) -> bool:
        """Whether it is of this model, by today's rules, and for the labels that photos now get."""
        made_by = index.fingerprint, index.relevance_version
        if made_by != (self._classifier.fingerprint, self._classifier.relevance_version):
            return False
        if index.ranking not in ("relevance", "gradient"):
            return True
        labelled = {
            (photo.folder or "", image.label)
            for photo, image in zip(index.photos, index.images, strict=True)
            if photo.folder
        }
        return all(
            label in (classes.candidates(folder) or [UNLABELLED]) for folder, label in labelled
        )

    def retire_others(self, index: AtlasIndex) -> None:
        """Marks what was made from the stored atlas, if this one is about to replace it."""
        stored = self.stored()
        if stored is not None and not stored.shows_the_same(index):
            logger.info("This replaces the work folder's earlier atlas.")
            mark_stale(self._models.workdir, Change.ATLAS)

    def _outputs(
        self, probes: Sequence[Probe], answer: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """A photo counts for its label, or else for the `answer` that its logits give."""
        outputs = np.array([probe.label for probe in probes])
        if unlabelled := [probe.image for probe in probes if probe.label == UNLABELLED]:
            for key in self._extractor.feature_store(self._classifier).missing(unlabelled):
                self._extractor.require(key)
            self._extractor.features(self._classifier, unlabelled)
            outputs[outputs == UNLABELLED] = answer(self._models.logits(unlabelled))
        return outputs

    def _by_class(self, index: AtlasIndex, survey: Survey) -> dict[str, list[int]]:
        probes = [image.probe for image in index.images]
        names = self._classes().names
        outputs = self._outputs(probes, lambda logits: logits.argmax(axis=1))
        return {names[output]: own for output, own in survey.standing_out(probes, outputs).items()}

    def _earlier_channels(self, index: AtlasIndex) -> list[Channel]:
        describer, channels = Descriptions.load(self._path)
        stored = self.stored() if describer == EARLIER_DESCRIBER else None
        return channels if stored is not None and stored.shows_the_same(index) else []

    def open(
        self, index: AtlasIndex, backend: Backend, preset: str = "default", rule: str | None = None
    ) -> "OpenAtlas":
        """`rule` is the circuits', if it is not to be the preset's."""
        self._extractor.recall([image.key for image in index.images], paths_of(index.photos))
        survey = self.survey(index.layers, index.ranking)
        context = self.context(index)
        steps = backend.open(context)
        is_local, scorer = steps.describer.name == "local", word_scorer(context, backend)
        atlas = Atlas(
            index,
            self._models,
            survey=survey,
            describer=steps.describer,
            entailment=self._entailment,
            by_class=lambda: self._by_class(index, survey),
            earlier=self._earlier_channels(index) if is_local else (),
            doubt=lambda: context.competence.doubt if is_local else None,
        )
        finder = CircuitFinder(self._models, survey, index.reference_probes)
        coverer = Coverer(context, scorer, index.images)
        chains = ChainExplainer(
            atlas,
            self._models.views,
            survey,
            finder,
            coverer,
            steps,
            RegionWords(scorer),
            preset,
            rule or ("paper" if preset == "paper" else "grown"),
        )
        return OpenAtlas(atlas, survey, chains)


class OpenAtlas(NamedTuple):
    """An atlas, and what works with the same layers and back end."""

    atlas: Atlas
    survey: Survey
    chains: ChainExplainer
