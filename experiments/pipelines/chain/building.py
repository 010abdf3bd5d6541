"""Builds and opens the atlas of one classifier."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bridge.assumptions import assumptions
from bridge.protocols import MEASURES, Layer

from ...inputs.annotations import read_annotations
from ...inputs.classes import UNLABELLED
from ...inputs.dataset import PhotoSet
from ...inputs.folders import Photo, paths_of
from ...language.backend import Backend, Context, Steps
from ...language.local.backend import word_scorer
from ...language.local.competence import Competence, sure_answers
from ...language.local.namer import RegionNamer
from ...language.local.scoring import WordScorer
from ...language.protocols import Preparer
from ...workdir.settings import AtlasOptions
from ...workdir.upgrades import EARLIER_DESCRIBER
from ..model import OpenModel
from .atlas import Atlas
from .circuits import CircuitFinder
from .explainer import ChainExplainer
from .index import AtlasIndex, ProbeImage
from .stored import StoredAtlas
from .survey import Probe, Survey

_DEFAULT_LAYERS_VERSION = 2
_NO_SPECIALIST_WORDS = (
    "The encoder was not shown to know these photos, so no channel is named for a medical, "
    "industrial or aerial finding. Give such words as --vocabulary, to have them tested."
)


def _has_earlier_words(stored: StoredAtlas | None, index: AtlasIndex) -> bool:
    """Says whether a stored atlas has an earlier release's words for this index's patches."""
    if stored is None or stored.describer != EARLIER_DESCRIBER:
        return False
    return stored.index.content == index.content


def _doubt(context: Context) -> str | None:
    """Says which built-in words the local describer has not used, if it has left out any."""
    if context.preset == "paper":
        return context.competence.doubt
    return None if context.competence.reason is None else _NO_SPECIALIST_WORDS


class AtlasBuilder:
    """Builds and opens the atlases of one classifier."""

    def __init__(self, model: OpenModel):
        self._models = models = model.cached
        self._cache, self._extractor = models.cache, models.extractor
        self._classifier, self._classes = models.classifier, model.classes
        self._entailment = model.loader.entailment

    def layers(self, names: Sequence[str] | None) -> list[Layer]:
        """Looks up the named layers, or chooses the default ones."""

        def look_up(names: Sequence[str] | None) -> list[Layer]:
            return self._classifier.loaded.layers(names)

        settings = self._classifier.fingerprint, _DEFAULT_LAYERS_VERSION
        return self._cache.memoised(look_up, "layers", *settings)(names)

    def survey(self, layers: Sequence[Layer], ranking: str) -> Survey:
        """Returns the survey of these layers by `ranking`, or by activation if it is no measure."""
        return Survey(self._models, layers, ranking if ranking in MEASURES else "activation")

    def _competence(self, index: AtlasIndex | None) -> Competence:
        """Sets up the test of whether the encoder knows the kind of photo in the index."""

        def classes() -> dict[str, int]:
            probes = [image.probe for image in index.images] if index else []
            outputs = self._outputs(probes, sure_answers)
            return dict(zip([probe.image for probe in probes], outputs.tolist(), strict=True))

        return Competence(self._models, self._classes().names, classes)

    def context(self, index: AtlasIndex | None, preset: str = "default") -> Context:
        """Returns what a language back end needs to know of the models and the probe photos.

        Without an index, it serves only to prepare photos.
        """
        reference = index.reference if index else ()
        return Context(self._models, reference, self._competence(index), preset)

    def _probes(self, survey: Survey, dataset: PhotoSet) -> list[Probe]:
        """Returns a probe for each photo of a data set."""
        keys = self._extractor.identify(dataset.paths)
        return [*map(survey.probe, keys, dataset.labels.tolist())]

    def build(
        self, dataset: PhotoSet, options: AtlasOptions, provenance: dict[str, Any] | None = None
    ) -> AtlasIndex:
        """Surveys the photos, and returns the atlas's index. Copies of one photo count once."""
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
            provenance=provenance or {},
        )

    def prepare(self, dataset: PhotoSet, options: AtlasOptions, backend: Backend) -> int:
        """Does the per-image work of `build` and of describing, to fill the cache.

        Returns how many photos could be read.
        """
        survey = self.survey(self.layers(options.layers), options.ranking)
        probes = survey.run(self._probes(survey, dataset))
        describer = backend.open(self.context(None)).describer
        if isinstance(describer, Preparer):
            # An image that leads no channel within its share leads none overall.
            rows = np.unique(survey.top(probes).images)
            describer.prepare(sorted({probes[row].image for row in rows[rows >= 0]}))
        return len(probes)

    def is_of_this_model(self, index: AtlasIndex) -> bool:
        """Says whether an index was made from this classifier, with its current relevance rules."""
        made_by = index.fingerprint, index.relevance_version
        return made_by == (self._classifier.fingerprint, self._classifier.relevance_version)

    def _outputs(
        self, probes: Sequence[Probe], answer: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Returns each probe's class: its label, or else what `answer` makes of its logits."""
        outputs = np.array([probe.label for probe in probes])
        if unlabelled := [probe.image for probe in probes if probe.label == UNLABELLED]:
            for key in self._extractor.feature_store(self._classifier).missing(unlabelled):
                self._extractor.require(key)
            self._extractor.features(self._classifier, unlabelled)
            outputs[outputs == UNLABELLED] = answer(self._models.logits(unlabelled))
        return outputs

    def _by_class(self, index: AtlasIndex, survey: Survey) -> dict[str, list[int]]:
        """Finds the channels that stand out for each class, by the class's name."""
        probes = [image.probe for image in index.images]
        names = self._classes().names
        outputs = self._outputs(probes, lambda logits: logits.argmax(axis=1))
        return {
            names[output]: channels
            for output, channels in survey.standing_out(probes, outputs).items()
        }

    def open(
        self,
        index: AtlasIndex,
        backend: Backend,
        preset: str = "default",
        rule: str | None = None,
        *,
        stored: StoredAtlas | None = None,
        store: Callable[[Atlas], None] = lambda _: None,
    ) -> "OpenAtlas":
        """Opens an atlas for describing its channels and for tracing circuits.

        Args:
            rule: How circuits are chosen, "grown" or "paper"; by default as the preset says.
            stored: The work folder's atlas, which may hold an earlier release's words.
            store: The function that the atlas's `save` calls.
        """
        self._extractor.recall([image.key for image in index.images], paths_of(index.photos))
        survey = self.survey(index.layers, index.ranking)
        context = self.context(index, preset)
        steps = backend.open(context)
        is_local, scorer = steps.describer.name == "local", word_scorer(context, backend)
        atlas = Atlas(
            index,
            self._models,
            survey=survey,
            describer=steps.describer,
            entailment=self._entailment,
            scorer=scorer,
            by_class=lambda: self._by_class(index, survey),
            earlier=stored if is_local and _has_earlier_words(stored, index) else None,
            store=store,
            doubt=lambda: _doubt(context) if is_local else None,
        )
        chains = self._chains(atlas, survey, index.reference_probes, steps, scorer, preset, rule)
        return OpenAtlas(index, atlas, survey, chains, scorer)

    def _chains(
        self,
        atlas: Atlas | None,
        survey: Survey,
        reference: Sequence[Probe],
        steps: Steps,
        scorer: WordScorer,
        preset: str,
        rule: str | None,
    ) -> ChainExplainer:
        """Builds the explainer of circuits. By default their `rule` is the preset's."""
        return ChainExplainer(
            atlas,
            self._models.views,
            survey,
            CircuitFinder(self._models, survey, reference),
            steps,
            RegionNamer(scorer),
            preset,
            rule or ("paper" if preset == "paper" else "grown"),
        )

    def without_atlas(
        self, options: AtlasOptions, steps: Steps, scorer: WordScorer, rule: str | None
    ) -> ChainExplainer:
        """Builds an explainer that needs no probe photos. Raises if the model cannot be traced."""
        survey = self.survey(self.layers(options.layers), options.ranking)
        survey.check()
        return self._chains(None, survey, (), steps, scorer, options.preset, rule)


@dataclasses.dataclass(frozen=True)
class OpenAtlas:
    """An atlas, and what works with the same layers and back end."""

    index: AtlasIndex
    atlas: Atlas
    survey: Survey
    chains: ChainExplainer
    scorer: WordScorer
