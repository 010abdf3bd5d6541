"""Clusters a channel's atoms into meanings, and computes its entropy and its name."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

import coe_jax

from ...language.atoms import ATOMS_PER_PATCH, Atoms, ChannelDescription, folds, normalize_atom
from ...language.entailment import Entailment
from ...language.patches import PATCHES_PER_CHANNEL

_MAX_ATOMS = PATCHES_PER_CHANNEL * ATOMS_PER_PATCH
_FEWEST_NAMED = 4  # patches; of fifteen, any three have something in common


class Meaning(NamedTuple):
    """A cluster of atoms that entail each other, named by its commonest."""

    atom: str
    count: int  # type: ignore[assignment]
    probability: float
    synonyms: list[str]
    patches: list[int]  # those that have it, by their positions in `Atlas.patches`
    share: float  # of the channel's patches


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
    name: str | None  # such as "dog (8 of 15), wheel (5 of 15)"; None if no word fits
    score: float | None  # the share of the patches that, when held out, show a word of the name
    named: list[Meaning]  # those in the name: one for each kind of patch

    def to_json(self) -> dict[str, Any]:
        meanings = [meaning._asdict() for meaning in self.meanings]
        named = [meaning.atom for meaning in self.named]
        return {**dataclasses.asdict(self), "meanings": meanings, "named": named}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Channel":
        meanings = [Meaning(**meaning) for meaning in stored["meanings"]]
        named = [meaning for meaning in meanings if meaning.atom in stored["named"]]
        return cls(**{**stored, "meanings": meanings, "named": named})


def _patches_with(texts: Collection[str], rows: Atoms) -> list[int]:
    """Lists the positions of the patches that have any of these texts among their atoms."""
    return [patch for patch, row in enumerate(rows) if any(text in texts for text in row)]


def _meaning(
    atom: str, count: int, probability: float, synonyms: list[str], rows: Atoms
) -> Meaning:
    """Builds a `Meaning`, with the patches that have its atom or a synonym."""
    patches = _patches_with({atom, *synonyms}, rows)
    return Meaning(atom, count, probability, synonyms, patches, len(patches) / len(rows))


def _meanings(
    rows: Atoms, merged: np.ndarray, leaders: np.ndarray, probabilities: np.ndarray
) -> list[Meaning]:
    """Builds one channel's meanings from its row of `coe_jax.cluster_atoms`, commonest first."""
    atoms, meanings = list(dict.fromkeys(itertools.chain(*rows))), []
    for leader in np.argsort(-merged, kind="stable")[: np.count_nonzero(merged)]:
        synonyms = [atoms[member] for member in np.flatnonzero(leaders == leader).tolist()]
        synonyms.remove(atoms[leader])
        count, probability = int(merged[leader]), float(probabilities[leader])
        meanings.append(_meaning(atoms[leader], count, probability, synonyms, rows))
    return sorted(meanings, key=lambda meaning: -meaning.share)


def _shared_with_other_folds(rows: Atoms) -> Atoms:
    """Keeps each patch's atoms that at least two patches of other folds have too.

    This stands in for the held-out test when a describer holds no patches out.
    """
    pairs = list(zip(rows, folds(len(rows)), strict=True))
    return [
        [atom for atom in row if sum(atom in other for other, f in pairs if f != fold) > 1]
        for row, fold in pairs
    ]


def _named(meanings: Sequence[Meaning], foreseen: Atoms) -> tuple[list[Meaning], float]:
    """Chooses the meanings that make up a channel's name, and returns them with its score.

    It takes the commonest meaning, then the commonest among the patches that are left, and so on.
    Each must have passed the held-out test, `foreseen`, for most of its patches. The score is the
    share of all patches that pass it with a chosen meaning.
    """
    passed = {m.atom: set(_patches_with({m.atom, *m.synonyms}, foreseen)) for m in meanings}
    checked = [m for m in meanings if 2 * len(passed[m.atom] & {*m.patches}) > len(m.patches)]
    left, named = set(range(len(foreseen))), []
    while checked:
        best = max(checked, key=lambda meaning: len(left.intersection(meaning.patches)))
        if len(left.intersection(best.patches)) < _FEWEST_NAMED:
            break
        named.append(best)
        left -= set(best.patches)
    showing = set().union(*(passed[meaning.atom] for meaning in named))
    return named, len(showing) / max(len(foreseen), 1)


def _name(named: Sequence[Meaning], patches: int) -> str | None:
    """Words a channel's name: one atom if a sole meaning has most patches, else with counts."""
    if len(named) == 1 and named[0].share > 0.5:
        return named[0].atom
    return ", ".join(f"{m.atom} ({len(m.patches)} of {patches})" for m in named) or None


def summarize(
    units: Sequence[tuple[str, int]], answers: Sequence[ChannelDescription], entailment: Entailment
) -> list[Channel]:
    """Clusters the atoms of many channels at once, and returns their scored, named entries."""
    atoms = [[[*map(normalize_atom, patch)] for patch in answer.atoms] for answer in answers]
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
    for row, (rows, answer) in enumerate(zip(atoms, answers, strict=True)):
        layer, channel = units[row]
        meanings = _meanings(rows, merged[row], leaders[row], probabilities[row])
        entropies: tuple[float | None, float | None, float | None] = (None, None, None)
        if meanings:
            entropies = (padded[row], clustered[row], naive[row])
        named, score = _named(meanings, answer.foreseen or _shared_with_other_folds(rows))
        name = _name(named, len(rows))
        checked = score if named else None
        channels.append(Channel(layer, channel, rows, meanings, *entropies, name, checked, named))
    return channels
