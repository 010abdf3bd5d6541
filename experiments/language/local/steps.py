"""The local describer, filter and judge, which all score words on regions."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from bridge.hashing import digest
from bridge.progress import batched
from bridge.relevance.channels import Layer
from coe_jax.chain import atoms as scoring

from ...workdir.cache import RecordStore
from ..atoms import ATOMS_PER_PATCH, DIRECTIONS, Atoms
from ..patches import ChannelPatches, PhotoPatch
from ..protocols import Candidates, Verdict
from .scoring import RegionScorer
from .vocabulary import HIGH_LEVEL, Word

_CHANNELS_AT_ONCE = 256
# Layers in the first half of a model are described without objects, scenes, parts or materials.
_EARLY = 0.55


def usable_words(words: Sequence[Word], layer: Layer) -> np.ndarray:
    """An early unit sees a few dozen pixels; the objects around them say nothing about it."""
    return np.array([layer.depth > _EARLY or word.direction not in HIGH_LEVEL for word in words])


def pick_atoms(
    scores: np.ndarray,
    words: Sequence[Word],
    usable: np.ndarray,
    commonality: float = scoring.COMMONALITY,
) -> Atoms:
    """One channel's atoms, from `scores` of (patches, words)."""
    directions = np.array([DIRECTIONS.index(word.direction) for word in words])
    best = scoring.best_words(scores, directions, usable, ATOMS_PER_PATCH, commonality)
    return [[words[index].text for index in row] for row in best]


def fitting_atom(node: Candidates, scores: np.ndarray, words: Sequence[Word]) -> str | None:
    """The node's atom for a region with these word scores. Positions and sizes name nothing."""
    own = [
        index
        for index, word in enumerate(words)
        if word.text in node.atoms and word.direction not in ("position", "size")
    ]
    probabilities = [node.probabilities[node.atoms.index(words[index].text)] for index in own]
    things = [words[index].direction in HIGH_LEVEL for index in own]
    best = scoring.fitting_atom(np.array(scores)[own], np.array(probabilities), np.array(things))
    return None if best is None else words[own[best]].text


class LocalDescriber:
    name = "local"

    def __init__(self, scorer: RegionScorer, key: str):
        self._scorer, self.key = scorer, key

    def prepare(self, images: Sequence[str]) -> None:
        self._scorer.regions.prepare(images)

    def describe(self, channels: Sequence[ChannelPatches]) -> Iterator[Atoms]:
        words = self._scorer.words
        self.prepare([shown.patch.image for channel in channels for shown in channel.patches])
        for batch in batched(channels, _CHANNELS_AT_ONCE):
            patches = [shown.patch for channel in batch for shown in channel.patches]
            ends = np.cumsum([len(channel.patches) for channel in batch])
            by_channel = np.split(self._scorer.scores(patches), ends[:-1])
            for channel, scores in zip(batch, by_channel, strict=True):
                yield pick_atoms(scores, words, usable_words(words, channel.layer))


class LocalFilter:
    """Scores a node's atoms on the region where it acts, which says more than a caption."""

    def __init__(self, scorer: RegionScorer, records: RecordStore):
        self._scorer, self._records = scorer, records

    def choose(self, caption: str, nodes: Sequence[Candidates]) -> Sequence[str | None]:
        def best() -> list[str | None]:
            scores = self._scorer.scores([node.region.patch for node in nodes])
            pairs = zip(nodes, scores, strict=True)
            return [fitting_atom(node, row, self._scorer.words) for node, row in pairs]

        asked = [(node.atoms, node.probabilities, node.region.patch) for node in nodes]
        return self._records.fetch(digest("choices", asked), best)


class LocalJudge:
    """The three criteria as countable rules. Unlike a language model, it follows no argument."""

    def __init__(self, scorer: RegionScorer, records: RecordStore):
        self._scorer, self._records = scorer, records
        self._columns = {word.text: index for index, word in enumerate(scorer.words)}

    def judge(self, photo: PhotoPatch, label: str | None, prediction: str, text: str) -> Verdict:
        scores = self._records.fetch(
            digest("whole", photo.patch.image),
            lambda: self._scorer.scores([photo.patch])[0].tolist(),
        )
        atoms = [atom for atom in re.findall(r'"([^"]+)"', text) if atom in self._columns]
        fitting = [atom for atom in atoms if scores[self._columns[atom]] > 0.5]
        share = len(fitting) / max(len(atoms), 1)
        directions = {self._scorer.words[self._columns[atom]].direction for atom in fitting}
        covered = [prediction in text, bool(directions & HIGH_LEVEL), bool(directions - HIGH_LEVEL)]
        length = np.mean([len(sentence.split()) for sentence in re.split(r"[.;:] ", text)])
        return Verdict(
            accuracy=(share >= 0.5) + (share >= 0.8),
            completeness=max(sum(covered) - 1, 0),
            interpretability=int(length <= 40) + int(length <= 25 and share >= 0.5),
            evidence={
                "accuracy": f"{len(fitting)} of {len(atoms)} atoms stand out in the image.",
                "completeness": f"It gives {sum(covered)} of: the prediction, a fitting object "
                "or scene, a fitting low-level feature.",
                "interpretability": f"Its clauses average {length:.0f} words.",
            },
        )
