"""Traces photos' circuits, and prepares a `Narration` for each."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bridge.progress import progress

from ...language.backend import Steps
from ...language.local.namer import RegionNamer
from ...language.patches import PhotoPatch, whole
from ...workdir.views import Views
from .atlas import Atlas
from .chain import Chain
from .circuits import CircuitFinder
from .narration import Narration, Traced
from .survey import Probe, Survey


class PhotoToExplain(NamedTuple):
    """A photo to explain: its key in the cache, its name and its label."""

    key: str
    name: str
    label: int


@dataclasses.dataclass(frozen=True)
class ChainExplainer:
    """Explains photos by their circuits, with one back end's language steps and any atlas."""

    atlas: Atlas | None
    views: Views
    survey: Survey
    finder: CircuitFinder
    steps: Steps
    namer: RegionNamer
    preset: str
    rule: str

    def _trace(self, photo: PhotoToExplain) -> Traced:
        """Finds a photo's circuit."""
        circuit = self.finder.find(Probe(photo.key, photo.label), self.rule)
        return Traced(
            PhotoPatch(photo.name, whole(photo.key), self.views.open),
            self.survey.measure,
            circuit,
            [self.survey.numbering.unit(number) for number in circuit.numbers],
            self.survey.numbering,
        )

    def begin(self, photos: Sequence[PhotoToExplain], rounds: int = 1) -> list[Narration]:
        """Traces each photo, describes its circuit's channels, and returns a `Narration` for it.

        Channels that several photos share are described once. `rounds` is how often each photo will
        be narrated, for an endpoint's estimate of the cost.
        """
        traces = []
        with progress("Circuits", len(photos)) as bar:
            for photo in photos:
                traces.append(self._trace(photo))
                bar.update()
        needed = [unit for traced in traces for unit in traced.units]
        described = self.atlas.entries(needed, rounds * len(photos)) if self.atlas else []
        entries = dict(zip(needed, described, strict=False))
        return [
            Narration(
                traced,
                [entries.get(unit) for unit in traced.units],
                atlas=self.atlas,
                views=self.views,
                steps=self.steps,
                namer=self.namer,
                preset=self.preset,
            )
            for traced in traces
        ]

    def with_concepts(self, chain: Chain, key: str, directions: Mapping[str, np.ndarray]) -> Chain:
        """Adds the edges from the last layer to concepts, each a direction among the features."""
        last = self.survey.numbering.layers[-1].name
        has_last_layer = any(node.layer == last for node in chain.nodes)
        if not (directions and has_last_layer and self.survey.by_class):
            return chain
        shares = self.finder.concept_shares(key, np.array(list(directions.values())))
        nodes = []
        for node in chain.nodes:
            if node.layer == last:
                concepts = dict(zip(directions, shares[:, node.channel].tolist(), strict=True))
                node = dataclasses.replace(node, concepts=concepts)
            nodes.append(node)
        return dataclasses.replace(chain, nodes=nodes)
