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
from ...language.local.predicting import FEWEST_TESTED
from ...language.patches import PATCHES_PER_CHANNEL

_MAX_ATOMS = PATCHES_PER_CHANNEL * ATOMS_PER_PATCH
_MOST_NAMED = 3  # tested words
_FEWEST_NAMED = 4  # patches; of fifteen, any three have something in common


Unit = tuple[str, int]  # a layer's name and a channel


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
    # How well the name holds for patches that did not choose it. With `kinds`, it is the share of
    # their look-alikes that it tells them from; without, the share of them that show it.
    score: float | None
    named: list[Meaning]  # those in the name: one for each kind of patch
    kinds: list[list[int]] | None = None  # the patches of each, if they are grouped by pictures
    related: list[str] | None = None  # words that its patches are near to, for searching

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


def _covering(meanings: Sequence[Meaning]) -> list[Meaning]:
    """Takes the commonest meaning, then the commonest among the patches left, and so on."""
    left, named = {patch for meaning in meanings for patch in meaning.patches}, []
    while meanings:
        best = max(meanings, key=lambda meaning: len(left.intersection(meaning.patches)))
        if len(left.intersection(best.patches)) < _FEWEST_NAMED:
            break
        named.append(best)
        left -= set(best.patches)
    return named


def _named(meanings: Sequence[Meaning], foreseen: Atoms) -> tuple[list[Meaning], float]:
    """Chooses the meanings that make up a channel's name, and returns them with its score.

    Each must have passed the held-out test, `foreseen`, for most of its patches. The score is the
    share of all patches that pass it with a chosen meaning.
    """
    passed = {m.atom: set(_patches_with({m.atom, *m.synonyms}, foreseen)) for m in meanings}
    named = _covering(
        [m for m in meanings if 2 * len(passed[m.atom] & {*m.patches}) > len(m.patches)]
    )
    showing = set().union(*(passed[meaning.atom] for meaning in named))
    return named, len(showing) / max(len(foreseen), 1)


def _name(named: Sequence[Meaning], patches: int) -> str | None:
    """Words a channel's name: one atom if a sole meaning has most patches, else with counts."""
    if len(named) == 1 and named[0].share > 0.5:
        return named[0].atom
    return ", ".join(f"{m.atom} ({len(m.patches)} of {patches})" for m in named) or None


def _padded(rows: Sequence[Sequence[int]]) -> np.ndarray:
    """Pads channels' counts of atoms with zeros, to one of a few shapes, to compile less."""
    counts = np.zeros((math.ceil(len(rows) / 64) * 64, _MAX_ATOMS), np.float32)
    for padded, row in zip(counts, rows, strict=False):
        padded[: len(row)] = row
    return counts


def _entropies(counts: np.ndarray, merged: np.ndarray) -> list[tuple[Any, Any, Any]]:
    """Returns each channel's CPE, clustered CPE and naive CPE, which are None without atoms."""
    versions = (
        coe_jax.cpe(values, PATCHES_PER_CHANNEL, padded=padded).tolist()
        for values, padded in ((merged, True), (merged, False), (counts, False))
    )
    triples = zip(*versions, strict=True)
    return [(None, None, None) if math.isnan(triple[0]) else triple for triple in triples]


def _tested_names(meanings: Sequence[Meaning], tested: Sequence[str]) -> list[Meaning]:
    """Takes the first few tested words that each add patches. Returns the commonest first."""
    by_atom, named = {meaning.atom: meaning for meaning in meanings}, list[Meaning]()
    for meaning in (by_atom[atom] for atom in tested if atom in by_atom):
        added = set(meaning.patches).difference(*(earlier.patches for earlier in named))
        if meaning.count >= FEWEST_TESTED and len(added) > 1 and len(named) < _MOST_NAMED:
            named.append(meaning)
    return sorted(named, key=lambda meaning: -meaning.count)


def _by_kinds(units: Sequence[Unit], answers: Sequence[ChannelDescription]) -> list[Channel]:
    """Builds the entries of channels whose patches are grouped by their pictures.

    The patches of a kind share three atoms, whether or not there are words for them.
    """
    sizes = [[len(kind) for kind in answer.kinds or ()] for answer in answers]
    counts, channels = _padded([row * ATOMS_PER_PATCH for row in sizes]), []
    for unit, answer, entropies in zip(units, answers, _entropies(counts, counts), strict=False):
        rows, scores = answer.atoms, answer.scores or {}
        tally = Counter(itertools.chain(*rows))
        meanings = [
            _meaning(atom, count, count / tally.total(), [], rows)
            for atom, count in tally.most_common()
        ]
        named = _tested_names(meanings, list(scores))
        score = None
        if named:
            weights = [meaning.count for meaning in named]
            score = float(np.average([scores[meaning.atom] for meaning in named], weights=weights))
        name, grouping = _name(named, len(rows)), (answer.kinds, answer.related)
        channels.append(Channel(*unit, rows, meanings, *entropies, name, score, named, *grouping))
    return channels


def _by_entailment(
    units: Sequence[Unit], answers: Sequence[ChannelDescription], entailment: Entailment
) -> list[Channel]:
    """Builds the entries of channels by clustering the atoms that entail each other."""
    atoms = [[[*map(normalize_atom, patch)] for patch in answer.atoms] for answer in answers]
    tallies = [Counter(itertools.chain.from_iterable(patches)) for patches in atoms]
    synonyms = entailment.synonyms([list(tally) for tally in tallies])
    counts = _padded([list(tally.values()) for tally in tallies])
    entails = np.zeros((*counts.shape, _MAX_ATOMS), bool)
    for row, tally in enumerate(tallies):
        size = len(tally)
        entails[row, :size, :size] = [[(a, b) in synonyms for b in tally] for a in tally]
    merged, leaders = map(np.asarray, coe_jax.cluster_atoms(counts, entails))
    probabilities = np.asarray(coe_jax.atom_probabilities(merged, PATCHES_PER_CHANNEL))
    entropies, channels = _entropies(counts, merged), []
    for row, (rows, answer) in enumerate(zip(atoms, answers, strict=True)):
        meanings = _meanings(rows, merged[row], leaders[row], probabilities[row])
        named, score = _named(meanings, answer.foreseen or _shared_with_other_folds(rows))
        name, checked = _name(named, len(rows)), score if named else None
        channels.append(Channel(*units[row], rows, meanings, *entropies[row], name, checked, named))
    return channels


def summarize(
    units: Sequence[Unit], answers: Sequence[ChannelDescription], entailment: Entailment
) -> list[Channel]:
    """Returns the scored, named entries of many channels that one describer has described."""
    if all(answer.kinds or not answer.atoms for answer in answers):
        return _by_kinds(units, answers)
    return _by_entailment(units, answers, entailment)
