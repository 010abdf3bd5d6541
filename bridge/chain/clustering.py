"""From a channel's atoms to its meanings and their entropy."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import coe_jax
from bridge.chain.channels import PATCHES_PER_CHANNEL
from bridge.language.backend import ATOMS_PER_PATCH, Atoms
from bridge.language.vocabulary import normalize_atom

ENTAILMENT_MODEL = "cross-encoder/nli-deberta-v3-small"
SHORTLIST_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# Only atoms at least this similar as sentences are worth asking the entailment model about.
_SHORTLIST_SIMILARITY = 0.6
_MAX_ATOMS = PATCHES_PER_CHANNEL * ATOMS_PER_PATCH

Pair = tuple[str, str]


class Meaning(NamedTuple):
    """A cluster of atoms that entail each other, named by its commonest."""

    atom: str
    count: int  # type: ignore[assignment]
    probability: float
    synonyms: list[str]


@dataclasses.dataclass(frozen=True)
class Channel:
    """A channel's entry in the atlas. One that no probe image excites has no atoms and no CPE."""

    layer: str
    channel: int
    patch_atoms: Atoms
    meanings: list[Meaning]  # commonest first
    cpe: float | None
    clustered_cpe: float | None
    naive_cpe: float | None


class Entailment(NamedTuple):
    """`embed` maps texts to unit vectors, and `entails` pairs to booleans."""

    embed: Callable[[Sequence[str]], np.ndarray]
    entails: Callable[[Sequence[Pair]], np.ndarray]

    def synonyms(self, groups: Sequence[Sequence[str]]) -> set[Pair]:
        """The pairs within a group that entail each other, in both orders."""
        texts = sorted({text for group in groups if len(group) > 1 for text in group})
        if not texts:
            return set()
        vectors = dict(zip(texts, self.embed(texts), strict=True))
        together = {pair for group in groups for pair in itertools.combinations(sorted(group), 2)}
        pairs = sorted(
            (a, b) for a, b in together if vectors[a] @ vectors[b] >= _SHORTLIST_SIMILARITY
        )
        for _ in range(2):  # the second direction is asked only where the first holds
            pairs = [
                (b, a) for (a, b), holds in zip(pairs, self.entails(pairs), strict=True) if holds
            ]
        return {*pairs, *((b, a) for a, b in pairs)}


def summarize(
    places: Sequence[tuple[str, int]], atoms: Sequence[Atoms], entailment: Entailment
) -> list[Channel]:
    """Clusters and scores many channels at once."""
    atoms = [[[normalize_atom(atom) for atom in patch] for patch in patches] for patches in atoms]
    tallies = [Counter(itertools.chain.from_iterable(patches)) for patches in atoms]
    names = [list(tally) for tally in tallies]
    synonyms = entailment.synonyms(names)
    # Rounding the number of rows up keeps the number of compilations small.
    counts = np.zeros((-(-len(atoms) // 64) * 64, _MAX_ATOMS), np.float32)
    entails = np.zeros((*counts.shape, _MAX_ATOMS), bool)
    for row, tally in enumerate(tallies):
        size = len(tally)
        counts[row, :size] = list(tally.values())
        entails[row, :size, :size] = [[(a, b) in synonyms for b in tally] for a in tally]
    merged, leaders = map(np.asarray, coe_jax.cluster_atoms(counts, entails))
    probabilities = np.asarray(coe_jax.atom_probabilities(merged, PATCHES_PER_CHANNEL))
    versions = (merged, True), (merged, False), (counts, False)
    entropies = np.array([coe_jax.cpe(c, PATCHES_PER_CHANNEL, padded=pad) for c, pad in versions]).T
    channels = []
    for row, (layer, channel) in enumerate(places):
        meanings = [
            Meaning(
                names[row][leader],
                int(merged[row, leader]),
                float(probabilities[row, leader]),
                [names[row][i] for i in np.flatnonzero(leaders[row] == leader) if i != leader],
            )
            for leader in np.argsort(-merged[row], kind="stable")[: np.count_nonzero(merged[row])]
        ]
        padded, clustered, naive = entropies[row].tolist() if meanings else [None] * 3
        channels.append(Channel(layer, channel, atoms[row], meanings, padded, clustered, naive))
    return channels
