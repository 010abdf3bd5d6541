"""Looks for the audit's suspects in one photo, and tells what removing each does to its answer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from PIL import Image

from bridge.assumptions import assume
from bridge.photos.decoding import open_photo

from ...cues.checks import read_cue
from ...cues.harness import ask, margins, mattered, removals
from ...cues.photos import Photos
from ...workdir.cached import CachedModels
from .examples import TrialExample, TrialExamples
from .findings import Finding

_VERSION = 3  # part of the cache key
_MOST_TRIED = 3  # suspects of one class


class WhatIf(NamedTuple):
    """One of the audit's suspects in the predicted class, and what this photo does without it."""

    finding: int  # its position in the audit
    name: str
    present: bool  # whether it was found in this photo
    text: str
    # Before, after and control; or none, where it is absent or cannot be taken out.
    answers: list[str]
    probabilities: list[float]
    pictures: list[Image.Image]

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "pictures"}


class _RemovalFromPhoto(NamedTuple):
    """What came of looking for a cue in one photo, and of removing it."""

    present: bool
    example: TrialExample | None = None  # None if it is absent, or cannot be removed
    mattered: bool = False


def _sentences(finding: Finding, removal: _RemovalFromPhoto) -> str:
    """Tells what the audit found, and what removing that did to this photo's answer."""
    opening = f'The audit found that "{finding.class_name}" relies on {finding.described}'
    if not removal.present:
        return f"{opening}. That could not be found in this photo."
    if removal.example is None:
        return f"{opening}. This photo seems to have it too, and it cannot be taken out to check."
    before, after, control = removal.example.answers
    if after == before:
        was, now, _ = removal.example.probabilities
        stays = f"{opening}. Taken out of this photo, the answer stays, at {now:.0%} from {was:.0%}"
        return f"{stays}, but loses much of its lead." if removal.mattered else f"{stays}."
    changed = f'{opening}. Taken out of this photo, the answer becomes "{after}"'
    if control == before:
        return f"{changed}; a control edit leaves it as it is."
    if removal.mattered:
        return f"{changed}; a control edit changes it too, but by much less."
    return f"{changed}; but a control edit changes it too, so that shows nothing."


class WhatIfs:
    """Tries an audit's suspects on single photos."""

    def __init__(self, suspects: Sequence[Finding], models: CachedModels, class_names: list[str]):
        self._suspects, self._photos = suspects, Photos(models)
        self._examples = TrialExamples(models.cache, models.classifier.head, class_names)
        settings = models.classifier.fingerprint, class_names, _VERSION
        self._removal = models.cache.memoised(self._remove, "trials", *settings)

    def _remove(self, edit: dict[str, Any], class_name: str, key: str) -> _RemovalFromPhoto:
        """Looks for a stored cue of a class in a photo, and asks the model without it."""
        cue, photos, examples = read_cue(edit), self._photos, self._examples
        if not cue.is_in(photos, key):
            return _RemovalFromPhoto(present=False)
        if not (asked := ask(photos, removals(cue, photos, [key]))):
            return _RemovalFromPhoto(present=True)
        index = examples.class_names.index(class_name)
        matters = mattered(*margins(asked[0].features, examples.head, index))
        return _RemovalFromPhoto(True, examples.of(asked[0], "", given=False), matters)

    def _what_if(self, number: int, finding: Finding, key: str) -> WhatIf:
        """Tries one suspect on a photo, or reads the cached result, and describes what happened."""
        removal = self._removal(finding.edit, finding.class_name, key)
        text = _sentences(finding, removal)
        if (example := removal.example) is None:
            return WhatIf(number, finding.name, removal.present, text, [], [], [])
        pictures = [open_photo(self._examples.cache.owner.root / name) for name in example.pictures]
        return WhatIf(
            number,
            finding.name,
            removal.present,
            text,
            example.answers,
            example.probabilities,
            pictures,
        )

    def of(self, key: str, prediction: str) -> list[WhatIf]:
        """Tries the first few suspects of the predicted class on a photo.

        If they cannot be tried, it records that as an assumption and returns none.
        """
        suspects = [
            (number, finding)
            for number, finding in enumerate(self._suspects)
            if finding.class_name == prediction
        ]
        try:
            return [
                self._what_if(number, finding, key) for number, finding in suspects[:_MOST_TRIED]
            ]
        except ValueError as error:
            assume(f'The audit\'s suspects in "{prediction}" could not be tried.', error)
            return []
