"""Resolves labels from folders, tables and data sets to a model's outputs. No other module does.

Where labels can be read in several ways, all are listed, for a test on the photos to choose from.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bridge.assumptions import assume

from .classes import UNLABELLED, Classes
from .folders import Photo, in_number_order

_SHOWN = 5  # names, in a message


class PhotoLabel(NamedTuple):
    """A photo's label as the user gave it: a name, a number, or both."""

    name: str | None
    number: int | None  # as a data set returns it, or as a table has it

    @classmethod
    def of(cls, photo: Photo) -> "PhotoLabel | None":
        """Returns a photo's label, or `None` if it has none."""
        return cls(photo.folder, photo.output) if photo.has_class else None

    def __str__(self) -> str:
        return str(self.number) if self.name is None else self.name

    @property
    def value(self) -> int | None:
        """Returns the label's number, or else its name as a number if that is all digits."""
        if self.number is None and str(self).isdecimal():
            return int(str(self))
        return self.number


class Reading(NamedTuple):
    """One way to match labels to outputs."""

    classes: Classes
    outputs: dict[PhotoLabel, int]  # the others count as unlabelled
    is_assumed: bool = False
    names_outputs: bool = False  # the classes have no names but these labels

    def labels(self, photos: Iterable[Photo]) -> np.ndarray:
        """Returns the output of each photo's label, or UNLABELLED."""
        outputs = (self.outputs.get(PhotoLabel.of(photo) or _NONE, UNLABELLED) for photo in photos)
        return np.fromiter(outputs, np.int64)

    def moved(self, to: Mapping[int, int]) -> "Reading":
        """Returns the reading in which the labels of each output `o` belong to `to[o]` instead."""
        outputs = {label: to[output] for label, output in self.outputs.items()}
        if not self.names_outputs:
            return self._replace(outputs=outputs)
        order = sorted(to, key=to.__getitem__)
        return self._replace(
            classes=Classes.named(self.classes.names[o] for o in order), outputs=outputs
        )

    @property
    def text(self) -> str:
        """Returns a sentence that tells the user how the labels were matched."""
        if self.names_outputs:
            order = _first(self.classes.names)
            return f"The outputs are named after the photos' classes, in the order {order}."
        pairs = sorted(self.outputs.items(), key=lambda pair: pair[1])
        shown = _first([f'{label} is "{self.classes.names[output]}"' for label, output in pairs])
        return f"The labels are matched to the outputs by number: {shown}."


_NONE = PhotoLabel(None, None)


def _first(names: Sequence[str]) -> str:
    """Joins the first few names for a message, with "…" if there are more."""
    return ", ".join([*names[:_SHOWN], "…"] if len(names) > _SHOWN else names)


def distinct_labels(photos: Iterable[Photo]) -> list[PhotoLabel]:
    """Lists the different labels of the photos, sorted as text."""
    return sorted({label for photo in photos if (label := PhotoLabel.of(photo))}, key=str)


def _flagged(photo: Photo, classes: int, chosen: int | None) -> int:
    """Returns the class that a photo's vector of zeros and ones stands for.

    If one label was `chosen` among several, the class is that label's flag.
    """
    flags = photo.flags or ()
    if chosen is not None and chosen < len(flags):
        return flags[chosen]
    if len(flags) != classes or sum(flags) != 1:
        raise ValueError(
            f"The label of {photo.name} marks {sum(flags)} of {len(flags)} classes, not one of the "
            f"model's {classes}. If its labels are independent, say --outputs=independent, or "
            "choose one: --multi_label=NAME."
        )
    return flags.index(1)


def with_plain_numbers(photos: Sequence[Photo], classes: int, chosen: int | None) -> list[Photo]:
    """Turns each vector of flags into a class's number, and a negative number into no label.

    `chosen` is the position of the label that `multi_label` names.
    """
    if {photo.output for photo in photos} == {-1, 1}:
        raise ValueError(
            "The labels are -1 and 1, and -1 may be a class or mean that there is no label. Give "
            "0 and 1."
        )

    def plain(photo: Photo) -> Photo:
        if photo.value is not None:
            raise ValueError(
                f"The label of photo {photo.name} is {photo.value:g}, which is no class. If the "
                'model predicts values, say so: --outputs=values, or outputs="values" in Python.'
            )
        if photo.flags is not None:
            return photo._replace(output=_flagged(photo, classes, chosen), flags=None)
        return photo._replace(folder=None, output=None) if (photo.output or 0) < 0 else photo

    return [*map(plain, photos)]


def _by_number(classes: Classes, labels: Sequence[PhotoLabel]) -> list[dict[PhotoLabel, int]]:
    """Lists the ways in which numeric labels could map to outputs, the likeliest first.

    The numbers may be the outputs themselves, give only their order, count from 1, or be sorted as
    text, as torchvision does. Ways that lead outside the model's outputs are left out.
    """
    values, count = {label: label.value or 0 for label in labels}, len(classes)
    numbers = sorted(set(values.values()))
    are_names = all(label.number is None for label in labels)
    options = [values]
    if len(numbers) == count and are_names:
        options.append({label: numbers.index(value) for label, value in values.items()})
    options.append({label: value - 1 for label, value in values.items()})
    if len(labels) == count and are_names:
        options.append({label: position for position, label in enumerate(labels)})
    return [
        option for option in options if min(option.values()) >= 0 and max(option.values()) < count
    ]


def _numbers_decide(classes: Classes, labels: Sequence[PhotoLabel]) -> bool:
    """Says whether the labels may be matched to outputs by their numbers.

    They may not where their names suggest otherwise: a data set of cats and dogs numbers them 0 and
    1, which ImageNet gives to two fish.
    """
    if any(label.value is None for label in labels):
        return False
    worded = [label for label in labels if not str(label).isdecimal()]
    matches = [(label, outputs) for label in worded if (outputs := classes.by_name(str(label)))]
    if not all(label.number in outputs for label, outputs in matches):
        return False
    return bool(matches or not worded or not any(classes.aliases) or len(labels) == len(classes))


def _by_name(classes: Classes, labels: Sequence[PhotoLabel]) -> dict[PhotoLabel, int]:
    """Matches labels to outputs by name, or by number where a label has no name.

    Labels that match no output are reported and left out.
    """
    known = {label: label.number if label.name is None else label.name for label in labels}
    outputs = {
        label: classes.index(name)
        for label, name in known.items()
        if name is not None and (label.name is None or classes.candidates(name))
    }
    unmatched = [label for label in labels if label not in outputs]
    if unmatched and (len(labels) > 1 or labels[0].number is not None):
        _report(unmatched, labels, classes)
    return outputs


def _report(
    unmatched: Sequence[PhotoLabel], labels: Sequence[PhotoLabel], classes: Classes
) -> None:
    """Warns that some labels match no class, so that their photos count as unlabelled."""
    assume(
        f"{len(unmatched)} of {len(labels)} folders or labels match none of the model's "
        f"{len(classes)} classes ({_first([*map(str, unmatched)])}), so their images count as "
        "unlabelled. Give class_names if the outputs go by other names."
    )


def _distinct(options: Iterable[dict[PhotoLabel, int]]) -> list[dict[PhotoLabel, int]]:
    """Drops repeated ways to match the labels, and keeps the order of the rest."""
    return list({tuple(option.items()): option for option in options}.values())


def readings(
    classes: Classes, labels: Sequence[PhotoLabel], settled: Mapping[str, int] | None = None
) -> list[Reading]:
    """Lists the ways in which the labels could be matched to outputs, the likeliest first.

    `settled` has the outputs that an earlier test found.
    """
    named = {label: classes.by_name(label.name or "") for label in labels}
    strays = [label for label in labels if label.value is None and not named[label]]
    if strays and (others := [label for label in labels if label not in strays]):
        _report(strays, labels, classes)
        return readings(classes, others, settled)
    numbered = bool(labels) and all(label.number is not None for label in labels)
    if all(len(matches) == 1 for matches in named.values()):
        options = [{label: matches[0] for label, matches in named.items()}]
        if numbered and len(labels) == len(classes):
            options = _distinct(options + _by_number(classes, labels)[:1])
        is_assumed = len(options) > 1
    elif _numbers_decide(classes, labels) and (options := _distinct(_by_number(classes, labels))):
        as_returned = all(options[0][label] == label.number for label in labels)
        is_assumed = len(options) > 1 or not as_returned
    elif numbered and all(str(label).isdecimal() for label in labels):
        raise ValueError(
            f"The labels {_first([*map(str, labels)])} are neither names nor numbers of the "
            f"model's {len(classes)} classes. Number them from 0, or list them in class_names."
        )
    else:
        options, is_assumed = [_by_name(classes, labels)], False
    if settled and labels and all(str(label) in settled for label in labels):
        earlier = {label: settled[str(label)] for label in labels}
        if is_assumed or earlier in _by_number(classes, labels):
            options, is_assumed = _distinct([earlier, *options]), True
    return [Reading(classes, outputs, is_assumed) for outputs in options]


def orders(
    count: int, labels: Sequence[PhotoLabel], known: Sequence[str] | None
) -> list[list[str]]:
    """Lists the orders in which labels could name a model's unnamed outputs, the likeliest first.

    `count` is the number of outputs, and `known` is the order used so far. Labels that come with
    numbers have that one order. Others may be in the known order, in text order or in number order.
    """
    known = list(known) if known and len(known) == count else None
    names = sorted({label.name for label in labels if label.name})
    if len(names) != count or (known and sorted(known) != names):
        return [known] if known else []
    if is_numbered(labels):
        is_plain = all(str(label.number) == label.name for label in labels)
        in_order = sorted(labels, key=lambda label: label.number or 0)
        return [] if is_plain else [[*map(str, in_order)]]
    candidates = [known or names, names, sorted(names, key=in_number_order)]
    return [*map(list, dict.fromkeys(map(tuple, candidates)))]


def is_numbered(labels: Sequence[PhotoLabel]) -> bool:
    """Says whether every label has a number that no other label has."""
    numbers = {label.number for label in labels}
    return None not in numbers and len(numbers) == len(labels) > 0


def given_labels(
    classes: Classes,
    photos: Sequence[Photo],
    label: str | int | None,
    settled: Mapping[str, int] | None = None,
) -> np.ndarray:
    """Returns the label of each photo to explain, as an output or UNLABELLED.

    That is `label` if it is given; or else the photo's own; or else the class that is named by the
    folder that they all lie in.
    """
    if label is not None:
        return np.full(len(photos), classes.index(label))
    folders = {photo.path.parent.name for photo in photos}
    if labels := distinct_labels(photos):
        reading = readings(classes, labels, settled)[0]
        if reading.is_assumed:
            assume(reading.text)
        return reading.labels(photos)
    # A folder called "12" is more often a date or a batch than an output.
    outputs = classes.by_name(folder := min(folders)) if len(folders) == 1 else []
    if len(folders) == 1 and not outputs and folder in (settled or {}):
        outputs = [(settled or {})[folder]]
    return np.full(len(photos), outputs[0] if len(outputs) == 1 else UNLABELLED)
