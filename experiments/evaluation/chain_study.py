"""The chain's experiments on one atlas, for `coe evaluate` and for the paper's items alike."""

import functools

from ..inputs.dataset import PhotoSet
from ..language.backend import Backend
from ..pipelines.chain.building import AtlasBuilder
from ..pipelines.model import OpenModel
from ..workdir.settings import AtlasOptions
from . import judging
from .descriptions import Baselines, compare_descriptions
from .entropies import Described, described_sample
from .results import Results


class ChainStudy:
    """An atlas that is built in the cache only, so that the work folder's own stays as it is.

    Args:
        per_layer: How many channels of each layer to describe; `None` for all.
        circuit: The rule for circuits, if it is not to be that of the options' preset.
    """

    def __init__(
        self,
        model: OpenModel,
        probes: PhotoSet,
        options: AtlasOptions,
        backend: Backend,
        per_layer: int | None,
        circuit: str | None = None,
    ):
        builder = AtlasBuilder(model)
        self._opened = builder.open(
            builder.build(probes, options), backend, options.preset, circuit
        )
        self._models, self._per_layer = model.cached, per_layer
        self.index, self.atlas = self._opened.index, self._opened.atlas

    @functools.cached_property
    def described(self) -> Described:
        """The sample of channels whose CPEs can be compared."""
        return Described.of(self.atlas, self._per_layer)

    def descriptions(self, test: PhotoSet) -> Results:
        """Scores how well the channels' words predict them on some other photos."""
        channels, opened = described_sample(self.atlas, self._per_layer), self._opened
        keys = self._models.extractor.identify(test.paths)
        return compare_descriptions(
            channels, keys, index=opened.index, survey=opened.survey, scorer=opened.scorer
        )

    @functools.cached_property
    def _single_labels(self) -> list[str]:
        return Baselines(self.index, self._opened.survey, self._opened.scorer).single_labels()

    def cases(self, labelled: PhotoSet, count: int) -> list[judging.JudgedCase]:
        """Explains right and wrong predictions, at seven to three, each in three ways."""
        sample = judging.sample_photos(labelled, count, self._models)
        chains = self._opened.chains
        return judging.judged_cases(sample, self._single_labels, labelled.classes, chains)
