"""The local filter and judge."""

import re
from collections.abc import Sequence

import numpy as np

from ...workdir.cache import RecordStore
from ...workdir.hashing import digest
from ..patches import PhotoPatch
from ..protocols import Candidates, Verdict
from . import marks
from .scoring import MEASURED, WordScorer

# A lone crop is seen more sharply than one of a mosaic, so a true word stands out further.
_STANDING, _PIXELS = 3.3, 0.3
_EXAMPLES, _SAME_SHARE = 3, 0.4


def _same_pixels(node: Candidates) -> bool:
    """Whether the node acts on the very pixels that it was named by, as it does on a logo."""
    own, *examples = marks.small([p.picture() for p in (node.region, *node.examples[:_EXAMPLES])])
    place = marks.place_of(node.region.map)
    shares = [marks.alike(own, example)[place].mean() for example in examples]
    return len(shares) == _EXAMPLES and min(shares) > _SAME_SHARE


def visible(scorer: WordScorer, region: PhotoPatch, text: str) -> bool:
    if text not in scorer.columns:
        return False
    column = scorer.columns[text]
    if text in MEASURED:
        return bool(scorer.of_pixels([region])[0, column - len(scorer.encoded)] >= _PIXELS)
    (crop,) = scorer.of_crops([[region]], across=1)
    return bool(crop.standing[0, column] >= _STANDING)


class LocalFilter:
    """Takes a node's first atom that is to be seen where it acts, which says more than a caption.

    The words of another describer cannot be checked, and are taken on trust.
    """

    def __init__(self, scorer: WordScorer, records: RecordStore):
        self._scorer, self._records = scorer, records

    def _choice(self, node: Candidates) -> str | None:
        name = node.atoms[0]
        if _same_pixels(node) or not (name in self._scorer.columns or name in marks.NAMES):
            return name
        return next((a for a in node.atoms if visible(self._scorer, node.region, a)), None)

    def choose(self, caption: str, nodes: Sequence[Candidates]) -> Sequence[str | None]:
        asked = [(n.atoms, [p.patch for p in (n.region, *n.examples[:_EXAMPLES])]) for n in nodes]
        return self._records.fetch(digest("choices", asked), lambda: [*map(self._choice, nodes)])


class LocalJudge:
    """The three criteria as countable rules. Unlike a language model, it follows no argument."""

    def __init__(self, scorer: WordScorer, records: RecordStore):
        self._scorer, self._records = scorer, records

    def judge(self, photo: PhotoPatch, label: str | None, prediction: str, text: str) -> Verdict:
        def seen() -> dict[str, bool]:
            quoted = [a for a in re.findall(r'"([^"]+)"', text) if a in self._scorer.columns]
            return {atom: visible(self._scorer, photo, atom) for atom in quoted}

        atoms = self._records.fetch(digest("seen", photo.patch.image, text), seen)
        fitting = {atom for atom, fits in atoms.items() if fits}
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
