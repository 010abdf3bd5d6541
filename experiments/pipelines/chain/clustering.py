"""From a channel's atoms to its meanings and their entropy."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import coe_jax

from ...language.atoms import ATOMS_PER_PATCH, Atoms, Description, normalize_atom
from ...language.entailment import Entailment
from ...language.patches import FEWEST_CHECKS, PATCHES_PER_CHANNEL

_MAX_ATOMS = PATCHES_PER_CHANNEL * ATOMS_PER_PATCH
_SUPPORTED = 0.5  # of a channel's patches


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
    name: str | None = None  # None if no word fits
    score: float | None = None  # the share of held-out patches that show the name

    @property
    def supported(self) -> dict[str, float]:
        """The name and then the other meanings of most patches, with their probabilities."""
        if self.name is None:
            return {}
        found = {self.name: 0.0}
        for meaning in self.meanings:
            if self.name in (meaning.atom, *meaning.synonyms):
                found[self.name] = meaning.probability
            elif _share(meaning, self.patch_atoms) >= _SUPPORTED:
                found[meaning.atom] = meaning.probability
        return found


def _share(meaning: Meaning, patches: Atoms) -> float:
    texts = {meaning.atom, *meaning.synonyms}
    return sum(not texts.isdisjoint(atoms) for atoms in patches) / len(patches)


def _headline(meanings: Sequence[Meaning], atoms: Atoms) -> tuple[str | None, float | None]:
    """Every second patch picks a name, and the others score it."""
    picking, checking = atoms[::2], atoms[1::2]
    if len(checking) < FEWEST_CHECKS:
        return None, None
    best = max(meanings, key=lambda meaning: _share(meaning, picking))
    score = _share(best, checking)
    return (best.atom, score) if score >= _SUPPORTED else (None, None)


def _meanings(
    atoms: Sequence[str], merged: np.ndarray, leaders: np.ndarray, probabilities: np.ndarray
) -> list[Meaning]:
    """One channel's clusters, from its row of `coe_jax.cluster_atoms`."""
    meanings = []
    for leader in np.argsort(-merged, kind="stable")[: np.count_nonzero(merged)]:
        synonyms = [atoms[member] for member in np.flatnonzero(leaders == leader).tolist()]
        synonyms.remove(atoms[leader])
        count, probability = int(merged[leader]), float(probabilities[leader])
        meanings.append(Meaning(atoms[leader], count, probability, synonyms))
    return meanings


def summarize(
    units: Sequence[tuple[str, int]], answers: Sequence[Atoms | Description], entailment: Entailment
) -> list[Channel]:
    """Clusters and scores many channels at once."""
    atoms = [answer.atoms if isinstance(answer, Description) else answer for answer in answers]
    atoms = [[[normalize_atom(atom) for atom in patch] for patch in patches] for patches in atoms]
    tallies = [Counter(itertools.chain.from_iterable(patches)) for patches in atoms]
    synonyms = entailment.synonyms([list(tally) for tally in tallies])
    # Rounding the number of rows up keeps the number of compilations small.
    counts = np.zeros((math.ceil(len(atoms) / 64) * 64, _MAX_ATOMS), np.float32)
    entails = np.zeros((*counts.shape, _MAX_ATOMS), bool)
    for row, tally in enumerate(tallies):
        size = len(tally)
        counts[row, :size] = list(tally.values())
        entails[row, :size, :size] = [[(a, b) in synonyms for b in tally] for a in tally]
    merged, leaders = map(np.asarray, coe_jax.cluster_atoms(counts, entails))
    probabilities = np.asarray(coe_jax.atom_probabilities(merged, PATCHES_PER_CHANNEL))
    padded = coe_jax.cpe(merged, PATCHES_PER_CHANNEL).tolist()
    clustered = coe_jax.cpe(merged, PATCHES_PER_CHANNEL, padded=False).tolist()
    naive = coe_jax.cpe(counts, PATCHES_PER_CHANNEL, padded=False).tolist()
    channels = []
    for row, (layer, channel) in enumerate(units):
        meanings = _meanings(list(tallies[row]), merged[row], leaders[row], probabilities[row])
        entropies = (padded[row], clustered[row], naive[row]) if meanings else (None, None, None)
        entry = Channel(layer, channel, atoms[row], meanings, *entropies)
        answer = answers[row]
        if isinstance(answer, Description):
            name, score = answer.name, answer.score
        else:
            name, score = _headline(meanings, atoms[row])
        channels.append(dataclasses.replace(entry, name=name, score=score))
    return channels
