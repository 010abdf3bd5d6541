"""The language steps on this machine, with no key."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from bridge.cache.store import digest
from bridge.chain.channels import ChannelPatches, Layer
from bridge.chain.facts import Facts
from bridge.inputs.lists import Names, read_concepts
from bridge.language.backend import ATOMS_PER_PATCH, Atoms, Candidates, Context, Verdict
from bridge.language.regions import RegionScorer, whole
from bridge.language.template import compose
from bridge.language.text_models import CaptionModel
from bridge.language.vocabulary import HIGH_LEVEL, Word
from bridge.progress import batched

# Part of the cache key: raise it when the same patches would get other atoms.
_DESCRIBER_VERSION = 1
_CHANNELS_AT_ONCE = 256
# Layers in the first half of a model are described without objects, scenes, parts or materials.
_EARLY = 0.55
# How much what a channel's patches share counts, beside what one patch shows.
COMMONALITY = 3.0
# The best of a channel's dozen unrelated things scores nearly this high by chance.
_VISIBLE_THING = 2.0


@dataclasses.dataclass(frozen=True)
class LocalBackend:
    """The default back end. No image or text leaves the machine.

    Args:
        vocabulary: More words for the describer, such as the terms of your field.
        captioner: A transformers image-text-to-text model, by name or folder.
    """

    vocabulary: Names | None = None
    captioner: str = "HuggingFaceTB/SmolVLM-256M-Instruct"

    def __post_init__(self) -> None:
        if self.vocabulary is not None:
            object.__setattr__(self, "vocabulary", read_concepts(self.vocabulary))

    def open(self, context: Context) -> "LocalLanguage":
        return LocalLanguage(self, context)


def usable_words(words: Sequence[Word], layer: Layer) -> np.ndarray:
    """An early unit sees a few dozen pixels; the objects around them say nothing about it."""
    return np.array([layer.depth > _EARLY or word.direction not in HIGH_LEVEL for word in words])


def pick_atoms(
    scores: np.ndarray, words: Sequence[Word], usable: np.ndarray, commonality: float = COMMONALITY
) -> Atoms:
    """Per patch, the best word of each of its three best directions. `scores` is (patches, words).

    As in the paper's prompt, what recurs across a channel's patches comes first.
    """
    ranked = np.where(usable, scores + commonality * scores.mean(axis=0), -np.inf)
    atoms = []
    for order in np.argsort(-ranked, axis=1, kind="stable"):
        chosen: dict[str, str] = {}
        for index in order:
            chosen.setdefault(words[index].direction, words[index].text)
            if len(chosen) == ATOMS_PER_PATCH:
                break
        atoms.append(list(chosen.values()))
    return atoms


def fitting_atom(node: Candidates, scores: np.ndarray, words: Sequence[Word]) -> str | None:
    """The atom that is both common in the channel and visible in the region, if any is."""
    fits = {}
    for word, score in zip(words, scores, strict=True):
        if word.text in node.atoms and word.direction not in ("position", "size"):
            thing = word.direction in HIGH_LEVEL
            if score >= (_VISIBLE_THING if thing else 0):
                # Every region has edges; a thing that fits as well tells a reader more.
                prior = 0.5 * np.log(node.probabilities[node.atoms.index(word.text)])
                fits[word.text] = score + prior + thing
    return max(fits, key=fits.__getitem__, default=None)


class LocalLanguage:
    name = "local"
    writes_narratives = False

    def __init__(self, settings: LocalBackend, context: Context):
        self._views, cache = context.views, context.views.extractor.cache
        extra = list(settings.vocabulary or ())  # type: ignore[arg-type]
        self.scorer = RegionScorer(context.views, context.encoder, context.reference, extra)
        self._columns = {word.text: index for index, word in enumerate(self.scorer.words)}
        self._captions = CaptionModel(cache, settings.captioner)
        self.key = digest(
            _DESCRIBER_VERSION, context.encoder.fingerprint, context.reference, self.scorer.words
        )
        self._records = cache.records("local", self.key, context.views.classifier.view_key)

    def prepare(self, images: Sequence[str]) -> None:
        self.scorer.prepare(images)

    def check_budget(self, channels: Sequence[ChannelPatches], images: int) -> None:
        """Local work is free."""

    def describe(self, channels: Sequence[ChannelPatches]) -> Iterator[Atoms]:
        self.prepare([patch.image for channel in channels for patch in channel.patches])
        for batch in batched(channels, _CHANNELS_AT_ONCE):
            scores = self.scorer.scores([patch for channel in batch for patch in channel.patches])
            ends = np.cumsum([len(channel.patches) for channel in batch])
            for channel, rows in zip(batch, np.split(scores, ends[:-1]), strict=True):
                yield pick_atoms(
                    rows, self.scorer.words, usable_words(self.scorer.words, channel.layer)
                )

    def caption(self, picture: Image.Image) -> str:
        return self._captions(picture)

    def choose(self, caption: str, nodes: Sequence[Candidates]) -> Sequence[str | None]:
        """Scores a node's atoms on the region where it acts, which says more than a caption."""

        def best() -> list[str | None]:
            scores = self.scorer.scores([node.region for node in nodes])
            return [
                fitting_atom(node, row, self.scorer.words)
                for node, row in zip(nodes, scores, strict=True)
            ]

        return self._records.fetch(digest("choices", nodes), best)

    def narrate(self, facts: Facts, objections: Sequence[str]) -> str:
        return compose(facts)

    def judge(self, image: str, label: str | None, prediction: str, text: str) -> Verdict:
        """The three criteria as countable rules. It cannot read, as a language model would."""
        scores = self._records.fetch(
            digest("whole", image), lambda: self.scorer.scores([whole(image)])[0].tolist()
        )
        atoms = [atom for atom in re.findall(r'"([^"]+)"', text) if atom in self._columns]
        fitting = [atom for atom in atoms if scores[self._columns[atom]] > 0.5]
        share = len(fitting) / max(len(atoms), 1)
        directions = {self.scorer.words[self._columns[atom]].direction for atom in fitting}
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
