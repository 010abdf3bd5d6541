"""Makes a bank from ConceptNet's dump of assertions (CC BY-SA), with the paper's filters."""

import gzip
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bridge.assumptions import assume
from coe_jax.files import PathLike

from ..classes import class_key
from .bank import Bank, Rows, distinct

_INVALID = frozenset({"ObstructedBy", "Antonym", "DistinctFrom", "ExternalURL"})
MAX_LENGTH = 10
PER_CLASS = 10


class Relation(NamedTuple):
    """One edge of ConceptNet, between a class and a concept."""

    class_name: str
    concept: str
    relation: str
    weight: float


def _term(uri: str) -> str:
    """Returns the words of a ConceptNet URI such as "/c/en/a_dog/n", without an article."""
    return re.sub(r"^(?:a|an|the) ", "", class_key(uri.split("/")[3]))


def read_edges(path: PathLike, classes: Sequence[str]) -> Iterator[Relation]:
    """Yields the valid English edges that touch a class, in either direction, line by line."""
    names = {class_key(name): name for name in classes}
    opener = gzip.open if Path(path).suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                cells = line.split("\t", 4)
                if len(cells) != 5 and line.strip():
                    raise ValueError(f"line {number} does not have the dump's five columns")
                if len(cells) != 5 or not cells[2][:6] == cells[3][:6] == "/c/en/":
                    continue
                relation, ends = cells[1].removeprefix("/r/"), (_term(cells[2]), _term(cells[3]))
                if relation in _INVALID or relation.startswith("Not") or ends[0] == ends[1]:
                    continue
                for term, other in (ends, ends[::-1]):
                    if term in names:
                        yield Relation(names[term], other, relation, json.loads(cells[4])["weight"])
    except (EOFError, gzip.BadGzipFile, KeyError, ValueError) as error:
        raise ValueError(f"{path} is not a whole ConceptNet dump: {error}") from error


def conceptnet_bank(
    path: PathLike, classes: Sequence[str], embed: Callable[[Sequence[str]], np.ndarray]
) -> Bank:
    """Makes a bank from each class's ten strongest short neighbours, less near-duplicates.

    Every edge goes into the validity table, whether or not its concept is in the bank.
    """
    edges = sorted(set(read_edges(path, classes)), key=lambda edge: (-edge.weight, edge))
    candidates: list[str] = []
    taken: dict[str, set[str]] = {name: set() for name in classes}
    for edge in edges:
        if (
            edge.weight > 0
            and len(edge.concept) <= MAX_LENGTH
            and len(taken[edge.class_name]) < PER_CLASS
        ):
            taken[edge.class_name].add(edge.concept)
            candidates.append(edge.concept)
    if unknown := [name for name, concepts in taken.items() if not concepts]:
        assume(f"ConceptNet has nothing for {len(unknown)} classes: {', '.join(unknown[:5])}")
    table: Rows = [["class", "concept", "relation", "weight"], *map(list, sorted(edges))]
    concepts = sorted(distinct(candidates, [class_key(name) for name in classes], embed))
    return Bank(concepts, "conceptnet", "ConceptNet's contributors", {"validity.csv": table})
