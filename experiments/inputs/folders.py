"""Lists the photos of a folder or a table, which may be flat, by class, or split for testing."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bridge.assumptions import assume
from bridge.photos.labels import Label
from bridge.photos.listing import first_photos
from bridge.photos.sources import Item, items
from coe_jax.files import PathLike, absolute

from ..workdir.owner import is_our_picture
from .manifests import is_table, read_manifest
from .tables_beside import with_labels_beside

_SPLIT = re.compile(
    r"(?:.*[ _.-])?(?:(?P<train>train|training|trn)|(?P<test>test|testing)"
    r"|(?P<validation>val|valid|validation|validate|dev|eval|evaluation|holdout))"
    r"(?:[ _.-]?(?:sets?|data|dataset|images|imgs|photos|split|dir|folder|\d+))?",
    re.IGNORECASE,
)


class Photo(NamedTuple):
    """One photo's file and name, with its label and split as the user gave them."""

    path: Path
    name: str  # the path within the folder that was given
    folder: str | None  # its class's name: the class folder, if it lies in one
    output: int | None = None  # its class's number, if a table or a dataset gave one
    flags: tuple[int, ...] | None = None  # or a zero or a one for each class
    split: str | None = None
    value: float | None = None  # or a number that is not whole, for a regression

    @classmethod
    def labelled(cls, path: Path, name: str, label: Label) -> "Photo":
        """Makes a photo with the label of a table's row, or raises if that cannot be read."""
        check_label(label, name)
        return cls(path, name, label.name, label.number, label.flags, value=label.value)

    @property
    def has_class(self) -> bool:
        return self.folder is not None or self.output is not None


class Splits(NamedTuple):
    """A data set's photos, divided into those for training, those for testing and the rest."""

    train: list[Photo]
    test: list[Photo]
    unused: list[str]  # the names of the others


def check_label(label: Label, photo: str) -> None:
    """Raises if a photo's label could not be read as a class."""
    if label.unclear:
        raise ValueError(
            f"The label of photo {photo} is {label.unclear}, which is no class. Give a name, a "
            "whole number, or zeros and ones; or give the photos without labels."
        )


def in_number_order(name: str) -> str:
    """Returns a sort key that puts "part-2" before "part-10"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name.lower())


def paths_of(photos: Iterable[Photo]) -> list[Path]:
    return [photo.path for photo in photos]


def shard_of(items: Sequence[Any], index: int, count: int) -> Sequence[Any]:
    """Returns shard `index` of `count`, which has every `count`th item."""
    if not 0 <= index < count:
        raise ValueError(f"The shard index must lie from 0 to {count - 1}, not {index}.")
    return items[index::count]


def _role(name: str) -> str | None:
    """Returns "train", "test" or "validation" if a name is that of such a split, or else `None`."""
    match = _SPLIT.fullmatch(name)
    return match and match.lastgroup


def class_folders(names: Sequence[str]) -> list[str | None]:
    """Returns the class folder of each photo, from the photos' paths within their folder."""
    paths = [name.split("/") for name in names]
    # An unpacked archive wraps the class folders in one more folder.
    depth = 0
    while all(len(parts) > depth + 2 and parts[depth] == paths[0][depth] for parts in paths):
        depth += 1
    return [parts[depth] if len(parts) > depth + 1 else None for parts in paths]


def _are_splits(folders: set[str]) -> bool:
    """Says whether the folders of one level are splits rather than classes.

    "train" and "bullet train" are also vehicles, so one such name among other folders is a class. A
    "train" that is the only folder is a split.
    """
    roles = {_role(name) for name in folders}
    if len(roles - {None}) < 2:
        return len(folders) == 1 and roles == {"train"}
    return None not in roles or "train" in roles


def _split_depth(paths: Sequence[list[str]]) -> int | None:
    """Finds the level of the splits' folders, which may lie above or below the classes'."""
    for depth in range(max(map(len, paths)) - 1):
        folders = {parts[depth] for parts in paths if len(parts) > depth + 1}
        if _are_splits(folders):
            return depth
    return None


def _in_folders(listed: Sequence[Item]) -> dict[str | None, list[Photo]]:
    """Groups a folder's photos by split, and gives each the class folder that it lies in."""
    paths = [(item.name or "").split("/") for item in listed]
    depth, groups = _split_depth(paths), {}  # type: ignore[var-annotated]
    wrapped = depth is not None and len({tuple(parts[:depth]) for parts in paths}) == 1
    for item, parts in zip(listed, paths, strict=True):
        split = None
        if depth is not None and len(parts) > depth + 1:
            split, parts = parts[depth], ([] if wrapped else parts[:depth]) + parts[depth + 1 :]
        groups.setdefault(split, {})["/".join(parts)] = item.picture
    return {
        split: list(map(Photo, named.values(), named, class_folders(list(named))))
        for split, named in groups.items()
    }


def _items(path: PathLike) -> list[Item]:
    """Lists the images of a table, a folder or a single file.

    A folder may hold work folders, so the pictures that coe-jax wrote are left out.
    """
    if is_table(path):
        return list(read_manifest(Path(absolute(path))))
    if not Path(absolute(path)).is_dir():
        return list(items(path))
    images = [item for item in items(path) if not is_our_picture(item.picture)]
    if not images:
        raise ValueError(f"{path} holds no images but those that coe-jax has written.")
    return images


def _with_tables_labels(
    root: Path, groups: dict[str | None, list[Photo]]
) -> dict[str | None, list[Photo]]:
    """Gives a folder's photos the labels and splits of the tables that lie beside them, if any."""
    folders = {photo.path: photo.folder for photos in groups.values() for photo in photos}
    if not (root.is_dir() and (rows := with_labels_beside(root, folders))):
        return groups
    labelled: dict[str | None, list[Photo]] = {}
    for split, photos in groups.items():
        for photo in photos:
            row = rows.get(photo.path, Item(photo.path))
            relabelled = Photo.labelled(photo.path, photo.name, row.label)
            labelled.setdefault(split or row.split, []).append(relabelled)
    return labelled


def _by_split(path: PathLike, listed: Sequence[Item]) -> dict[str | None, list[Photo]]:
    """Groups the images of a folder or a table by split, under `None` where they have none."""
    if not is_table(path):
        return _with_tables_labels(Path(absolute(path)), _in_folders(listed))
    if not any(item.picture.exists() for item in listed):
        raise FileNotFoundError(
            f"None of the photos in {path} exists, such as {listed[0].picture}. A path there is "
            "absolute, or relative to that file."
        )
    groups: dict[str | None, list[Photo]] = {}
    for item in listed:
        photo = Photo.labelled(item.picture, item.name or "", item.label)
        groups.setdefault(item.split, []).append(photo)
    return groups


def some_photos(path: PathLike) -> Iterator[Path]:
    """Yields the photos of a folder or a table as they are found, for a caller that needs a few."""
    if Path(path).is_dir():
        return (photo for photo in first_photos(Path(path)) if not is_our_picture(photo))
    return (item.picture for item in _items(path))


def list_photos(path: PathLike) -> list[Photo]:
    """Lists every photo of a folder or a table, in order. `path` may also be one photo."""
    listed = _items(path)
    photos = {photo.path: photo for group in _by_split(path, listed).values() for photo in group}
    return [photos[item.picture]._replace(name=item.name or "") for item in listed]


def list_splits(path: PathLike, test_path: PathLike | None = None) -> Splits:
    """Divides the photos of a folder or a table into training and test photos.

    Without splits, all are training photos. `test_path` takes the place of any test splits.
    """
    groups = {
        split: [photo._replace(split=split) for photo in photos]
        for split, photos in _by_split(path, _items(path)).items()
    }
    roles = {split: _role(split or "") for split in groups}
    train = [split for split in groups if roles[split] == "train"]
    tests = [split for split in groups if roles[split] in ("test", "validation")]
    # Public test folders often come without labels.
    tests.sort(key=lambda split: (not groups[split][0].has_class, roles[split] != "test"))
    if not train:
        train, tests = [split for split in groups if split not in tests[:1]], tests[:1]
    if not train:
        train, tests = tests, []
    tests = [] if test_path else tests
    left = [split for split in groups if split not in train + tests]
    if left:
        counts = ", ".join(f"{split or 'no split'} ({len(groups[split])})" for split in left)
        assume(f"The photos in {counts} are left out. test_images chooses the test photos.")
    test = list_photos(test_path) if test_path else [p for split in tests for p in groups[split]]
    unused = [f"{split or '.'}/{photo.name}" for split in left for photo in groups[split]]
    return Splits([photo for split in train for photo in groups[split]], test, unused)
