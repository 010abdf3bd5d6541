"""From a channel's atoms to its meanings and their entropy."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import coe_jax

from ...language.atoms import ATOMS_PER_PATCH, Atoms, normalize_atom
from ...language.entailment import Entailment
from ...language.patches import PATCHES_PER_CHANNEL

_MAX_ATOMS = PATCHES_PER_CHANNEL * ATOMS_PER_PATCH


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
    units: Sequence[tuple[str, int]], atoms: Sequence[Atoms], entailment: Entailment
) -> list[Channel]:
    """Clusters and scores many channels at once."""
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
        channels.append(Channel(layer, channel, atoms[row], meanings, *entropies))
    return channels
