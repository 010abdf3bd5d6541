"""Matches names and class folders to a classifier's outputs."""

import dataclasses
import difflib
import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from .folders import Photo
from .tables import name_key

UNLABELLED = -1
ClassChoice = Sequence[str | int] | str  # names or outputs, or "all"


def class_key(name: str) -> str:
    """Returns a class's `name_key`, without the number in a name like `001.Laysan_Albatross`."""
    return name_key(re.sub(r"^\d+\.(?=\D)", "", name))


def _aliases(name: str) -> list[str]:
    """Splits a line of ImageNet's lists into its synonyms and its WordNet id.

    Any other name is its own only alias.
    """
    listed = re.fullmatch(r"(n\d{8}) (.+)", name)
    return [*listed[2].split(", "), listed[1]] if listed else [name]


def with_unused(names: Sequence[str], outputs: int) -> list[str]:
    """Returns a name for each of a head's outputs, of which only the first were trained."""
    return [*names, *(f"unused output {output}" for output in range(len(names), outputs))]


@dataclasses.dataclass(frozen=True)
class Classes:
    """The classes of a model in output order, each with all the names that it goes by."""

    aliases: Sequence[Sequence[str]]  # empty for a class without a name

    @classmethod
    def named(cls, names: Iterable[str]) -> "Classes":
        """Builds the classes from one name for each output."""
        return cls([_aliases(name) for name in names])

    @classmethod
    def of_outputs(cls, names: Sequence[str] | None, count: int) -> "Classes":
        """Builds one entry for each of a head's labels or values, which are numbered if unnamed."""
        numbered = cls.named(f"output {row}" for row in range(count))
        return numbered.renamed(names) if names else numbered

    def __len__(self) -> int:
        return len(self.aliases)

    @functools.cached_property
    def names(self) -> list[str]:
        """Returns one distinct name per class. A repeated name gains its output number."""
        first = [names[0] if names else f"class {i}" for i, names in enumerate(self.aliases)]
        counts = Counter(first)
        return [name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(first)]

    @functools.cached_property
    def _lookups(self) -> list[dict[str, set[int]]]:
        """Returns two maps from a `class_key` to outputs: by displayed name, then by any alias."""
        shown: dict[str, set[int]] = {}
        other: dict[str, set[int]] = {}
        for output, names in enumerate(self.aliases):
            shown.setdefault(class_key(self.names[output]), set()).add(output)
            for name in names:
                other.setdefault(class_key(name), set()).add(output)
        return [shown, other]

    def renamed(self, names: Sequence[str]) -> "Classes":
        """Returns the same outputs under the user's names. WordNet ids still match."""
        if len(names) != len(self):
            advice = "To explain only some classes, use classes."
            if len(names) < len(self):
                advice += (
                    " If its other outputs are unused, labelled photos (--images) will show it."
                )
            if len(names) == len(self) + 1:
                advice = f"If the first, {names[0]!r}, is a header, make it 'class'."
            raise ValueError(
                f"class_names lists {len(names)} names, but the model has {len(self)} classes. "
                + advice
            )
        synsets = [[*filter(re.compile(r"n\d{8}").fullmatch, known)] for known in self.aliases]
        return Classes([[*_aliases(name), *ids] for name, ids in zip(names, synsets, strict=True)])

    def by_name(self, name: str) -> list[int]:
        """Returns the outputs that a name or a WordNet id may mean."""
        if name in self.names:
            return [self.names.index(name)]
        keys = class_key(name), *re.findall(r"^n\d{8}", name)
        return sorted(next((t[key] for key in keys for t in self._lookups if key in t), set()))

    def candidates(self, name: str | int) -> list[int]:
        """Returns the outputs that a name may mean, or else the output that has that number."""
        if isinstance(name, str) and ((outputs := self.by_name(name)) or not name.isdecimal()):
            return outputs
        return [int(name)] if 0 <= int(name) < len(self) else []

    def index(self, name: str | int) -> int:
        """Returns the one output that `name` means, and raises if there is none or several."""
        outputs = self.candidates(name)
        if len(outputs) > 1:
            options = ", ".join(repr(self.names[output]) for output in outputs)
            raise ValueError(f"The class {name!r} is ambiguous; use one of {options}.")
        if not outputs:
            close = difflib.get_close_matches(str(name), self.names, n=3)
            hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise ValueError(f"None of the {len(self)} classes is called {name!r}.{hint}")
        return outputs[0]

    def chosen(
        self, wanted: ClassChoice | None, logits: int, are_rivals: bool = True
    ) -> tuple["Classes", list[int]]:
        """Returns the wanted classes, and their outputs in the whole model.

        `logits` is how many logits the model has. A model with one keeps both of its classes.
        """
        outputs = list(range(len(self)))
        if wanted not in (None, "all"):
            names = [wanted] if isinstance(wanted, str) else wanted or ()
            picked = list(dict.fromkeys(map(self.index, names)))
            if len(picked) < 1 + are_rivals:
                raise ValueError("Choose at least two classes: each is explained beside others.")
            outputs = picked if logits > 1 else outputs
        return Classes([list(self.aliases[o]) or [self.names[o]] for o in outputs]), outputs


def positions_among(outputs: Sequence[int], labels: Sequence[int]) -> np.ndarray:
    """Returns each label's position among the chosen outputs, or UNLABELLED."""
    position = {output: index for index, output in enumerate(outputs)}
    return np.array([position.get(label, UNLABELLED) for label in labels], dtype=np.int64)


def folder_classes(photos: Sequence[Photo]) -> Classes:
    """Makes classes from the names of the class folders, for photos that come without a model."""
    return Classes.named(sorted({class_key(photo.folder) for photo in photos if photo.folder}))
