"""The audit's suspects, looked for in one photo and taken out of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from PIL import Image

from bridge.assumptions import assume
from bridge.photos.decoding import open_photo

from ...cues.checks import read_cue
from ...cues.harness import ask, margins, mattered, removals
from ...cues.photos import Photos
from ...workdir.hashing import digest
from .examples import Example, Examples
from .findings import Finding

_VERSION = 2  # part of the cache key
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


def _sentences(finding: Finding, tried: dict[str, Any], example: Example | None) -> str:
    opening = f'The audit found that "{finding.class_name}" relies on {finding.described}'
    if not tried["present"]:
        return f"{opening}. That could not be found in this photo."
    if example is None:
        return f"{opening}. This photo seems to have it too, and it cannot be taken out to check."
    before, after, _ = example.answers
    if after == before:
        was, now, _ = example.probabilities
        stays = f"{opening}. Taken out of this photo, the answer stays, at {now:.0%} from {was:.0%}"
        return f"{stays}, but loses much of its lead." if tried["mattered"] else f"{stays}."
    changed = f'{opening}. Taken out of this photo, the answer becomes "{after}"'
    if example.answers[2] == before:
        return f"{changed}; a control edit leaves it as it is."
    if tried["mattered"]:
        return f"{changed}; a control edit changes it too, but by much less."
    return f"{changed}; but a control edit changes it too, so that shows nothing."


class WhatIfs:
    def __init__(
        self, suspects: Sequence[Finding], photos: Photos, examples: Examples, fingerprint: str
    ):
        self._suspects, self._photos, self._examples = suspects, photos, examples
        settings = fingerprint, list(examples.class_names), _VERSION
        self._records = examples.cache.records("trials", *settings)

    def _tried(self, finding: Finding, key: str) -> dict[str, Any]:
        cue, photos, examples = read_cue(finding.edit), self._photos, self._examples
        if not cue.is_in(photos, key):
            return {"present": False, "example": None}
        if not (asked := ask(photos, removals(cue, photos, [key]))):
            return {"present": True, "example": None}
        index = examples.class_names.index(finding.class_name)
        return {
            "present": True,
            "example": examples.of(asked[0], "", given=False),
            "mattered": mattered(*margins(asked[0].features, examples.head, index)),
        }

    def _what_if(self, number: int, finding: Finding, key: str) -> WhatIf:
        tried = self._records.fetch(digest(key, finding.edit), lambda: self._tried(finding, key))
        example = Example(*tried["example"]) if tried["example"] else None
        said = number, finding.name, tried["present"], _sentences(finding, tried, example)
        if example is None:
            return WhatIf(*said, [], [], [])
        pictures = [open_photo(self._examples.cache.owner.root / name) for name in example.pictures]
        return WhatIf(*said, example.answers, example.probabilities, pictures)

    def of(self, key: str, prediction: str) -> list[WhatIf]:
        own = [pair for pair in enumerate(self._suspects) if pair[1].class_name == prediction]
        try:
            return [self._what_if(number, finding, key) for number, finding in own[:_MOST_TRIED]]
        except ValueError as error:
            assume(f'The audit\'s suspects in "{prediction}" could not be tried.', error)
            return []
