"""Runs the CoE experiments on one atlas, for both `coe evaluate` and `coe reproduce`."""

import functools

from ..inputs.dataset import PhotoSet
from ..language.backend import Backend
from ..pipelines.cause.examining import Examiner
from ..pipelines.chain.building import AtlasBuilder
from ..pipelines.model import OpenModel
from ..workdir.settings import AtlasOptions
from . import judging
from .descriptions import Baselines, compare_descriptions
from .entropies import Described, described_sample
from .results import Results


class ChainStudy:
    """The Chain-of-Explanation experiments on one model's atlas.

    The atlas is built in the cache only, so that the work folder's own stays as it is.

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
        """Describes a sample of channels, and returns those whose CPEs can be compared."""
        return Described.of(self.atlas, self._per_layer)

    def descriptions(self, test: PhotoSet) -> Results:
        """Scores how well the channels' words predict their activations on the `test` photos."""
        channels, opened = described_sample(self.atlas, self._per_layer), self._opened
        keys = self._models.extractor.identify(test.paths)
        return compare_descriptions(
            channels, keys, index=opened.index, survey=opened.survey, scorer=opened.scorer
        )

    @functools.cached_property
    def _single_labels(self) -> list[str]:
        """Returns the baseline's one word for each channel, chosen as CLIP-Dissect does."""
        return Baselines(self.index, self._opened.survey, self._opened.scorer).single_labels()

    def cases(self, labelled: PhotoSet, count: int) -> list[judging.JudgedCase]:
        """Explains up to `count` photos by each of the three methods, and has them judged.

        The photos are sampled so that the model gets seven right for every three that it gets
        wrong.
        """
        sample = judging.sample_photos(labelled, count, self._models)
        classes, chains = labelled.classes, self._opened.chains
        examiner = Examiner(
            self._models, classes.names, scorer=None
        )  # its words are not under test
        return judging.judged_cases(sample, self._single_labels, classes, chains, examiner)
