"""Implements the local filter and judge."""

import re
from collections.abc import Sequence

import numpy as np

from coe_jax.audit import alike

from ..patches import PhotoPatch
from ..protocols import Candidates, Verdict
from . import marks
from .namer import RegionNamer
from .pixels import MEASURED

_EXAMPLES, _SAME_SHARE = 3, 0.4


def _same_pixels(node: Candidates) -> bool:
    """Says whether a node acts on the very pixels that its examples have, as it does on a logo."""
    photo, *examples = marks.small([p.picture() for p in (node.region, *node.examples[:_EXAMPLES])])
    place = marks.strong_part(node.region.map)
    shares = [alike(photo, example)[place].mean() for example in examples]
    return len(shares) == _EXAMPLES and min(shares) > _SAME_SHARE


class LocalFilter:
    """Picks a node's commonest meaning that can be seen where the node acts.

    It ignores the caption, which says less than that region does.
    """

    def __init__(self, namer: RegionNamer):
        self._namer = namer

    def _choice(self, node: Candidates) -> str | None:
        """Returns the first of a node's atoms that its region shows, or `None`."""
        if node.atoms[0] in marks.NAMES and _same_pixels(node):
            return node.atoms[0]
        return self._namer.first_seen(node.region, node.atoms)

    def choose(self, caption: str, nodes: Sequence[Candidates]) -> Sequence[str | None]:
        """Returns for each node the first of its atoms that its region shows, or `None`."""
        return [*map(self._choice, nodes)]


class LocalJudge:
    """Scores the three criteria by counting rules.

    Unlike a language model, it cannot follow an argument.
    """

    def __init__(self, namer: RegionNamer):
        self._namer = namer

    def judge(self, photo: PhotoPatch, label: str | None, prediction: str, text: str) -> Verdict:
        """Scores a narrative by how many of its quoted words fit the photo, and by its length."""
        atoms = sorted(set(re.findall(r'"([^"]+)"', text)) - {label, prediction})
        fitting = set(self._namer.seen(photo, atoms))
        share = len(fitting) / max(len(atoms), 1)
        covered = [prediction in text, bool(fitting - {*MEASURED}), bool(fitting & {*MEASURED})]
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
