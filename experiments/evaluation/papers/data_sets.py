"""Finds the CBM-zero paper's six data sets in a folder, and opens each as a benchmark."""

import dataclasses
import functools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...inputs.banks.attributes import awa_bank, cub_bank
from ...inputs.classes import Classes, folder_classes
from ...inputs.dataset import PhotoSet
from ...inputs.labels import distinct_labels, readings
from ...inputs.lists import read_classes, read_concepts
from ...pipelines.concepts.from_arrays import array_data
from ...presets import preset_flags
from ...workdir.extraction import Extractor
from ...workdir.models import LazyEncoder
from ...workdir.settings import FitInputs
from .. import benchmark
from ..results import Need

_ATTRIBUTES = {"cub": cub_bank, "awa2": awa_bank}


class Tables(NamedTuple):
    """The files of a data set's concept bank, validity table, annotations and test split."""

    concepts: Path
    validity: Path
    annotations: Path | None = None
    certainty: Path | None = None
    test_list: Path | None = None


def _existing(*paths: Path) -> Path | None:
    """Returns the first of the paths that exists, or `None`."""
    return next(filter(Path.exists, paths), None)


@dataclasses.dataclass(frozen=True)
class DataSet:
    """One of the paper's data sets, which may or may not be present in the folder `data`."""

    data: Path
    name: str  # of its preset
    title: str
    classes: int
    folders: tuple[str, ...]  # the names that it may have within `data`

    @functools.cached_property
    def folder(self) -> Path:
        """Returns the first of its possible folders that exists, or else the preferred one."""
        paths = [self.data / name for name in self.folders]
        return _existing(*paths) or paths[0]

    @property
    def arrays(self) -> Path | None:
        """Returns the path of its `arrays.npz`, which replaces its photos, if there is one."""
        return _existing(self.folder / "arrays.npz")

    @property
    def is_annotated(self) -> bool:
        """Says whether its preset takes the targets from annotations, and not from an encoder."""
        return "annotated" in preset_flags(self.name)

    @property
    def has_image_annotations(self) -> bool:
        """Says whether it is present as photos that each have their own annotations."""
        return self.is_annotated and not self.arrays and (self.folder / "images.txt").exists()

    @property
    def _validity(self) -> Path | None:
        """Finds its validity table in `banks/`: the first by name, if there are several."""
        return min(self.data.glob(f"banks/{self.name}_*.valid.csv"), default=None)

    @property
    def need(self) -> Need:
        """Says whether the data set and its bank are present, and how to supply them."""
        how = f"Put its photos, in class folders, in {self.folders[0]}/ under --data"
        if self.name in _ATTRIBUTES:
            how += ", with the files of attributes that they come with"
            has_bank = (self.folder / "classes.txt").exists()
        else:
            how += f", and the authors' bank as banks/{self.name}_SOURCE.txt and .valid.csv"
            has_bank = self._validity is not None
        present = self.folder.is_dir() and (has_bank or self.arrays is not None)
        return Need(self.title, present, f"{how}. Or give {self.folders[0]}/arrays.npz.")

    def _tables(self, workdir: Path) -> Tables:
        """Finds the data set's tables, or writes them into `workdir` from its attribute files."""
        if self.name not in _ATTRIBUTES:
            assert self._validity is not None
            concepts = self._validity.with_suffix("").with_suffix(".txt")
            return Tables(
                concepts, self._validity, test_list=_existing(self.folder / "meta/test.txt")
            )
        written = _ATTRIBUTES[self.name](self.folder).write(workdir / "banks" / self.name)
        files = {path.stem: path for path in written}
        annotations = files["annotations"] if self.is_annotated else None
        others = files.get("certainty"), files.get("test")
        return Tables(files["concepts"], files["validity"], annotations, *others)

    def _photos(self, test_list: Path | None) -> PhotoSet:
        """Lists the data set's photos with their labels, divided into training and test photos."""
        root = _existing(self.folder / "images", self.folder / "JPEGImages") or self.folder
        train, test = benchmark.split_photos(root, None, test_list)
        classes, names = folder_classes(train), self.data / "banks" / f"{self.name}.classes.txt"
        if re.fullmatch(r"n\d{8}", classes.names[0]) and names.exists():
            words = read_classes(names)  # in the order of the WordNet ids
            if len(words) != len(classes):
                raise ValueError(f"{names} has {len(words)} names for {len(classes)} folders.")
            classes = Classes.named(map(" ".join, zip(classes.names, words, strict=True)))
        reading = readings(classes, distinct_labels(train + test))[0]
        return PhotoSet.labelled(str(root), train, test, reading)

    def opened(
        self, workdir: Path, extractor: Extractor, encoder: LazyEncoder
    ) -> benchmark.Benchmark:
        """Opens the data set as a benchmark, from its arrays or else from its photos.

        From photos, it trains the paper's black box on the frozen encoder.
        """
        preset = preset_flags(self.name)
        threshold = float(preset.get("validity_threshold", 0))
        if self.arrays:
            data = array_data(self.arrays, FitInputs())
            if data.validity is None and self._validity:
                given = FitInputs(validity=str(self._validity), validity_threshold=threshold)
                data = array_data(self.arrays, given)
            return benchmark.from_arrays(benchmark.checked(data))
        tables = self._tables(workdir)
        inputs = benchmark.PhotoBenchmark(
            self._photos(tables.test_list),
            read_concepts(tables.concepts),
            tables.validity,
            threshold,
            tables.annotations,
            tables.certainty,
            int(preset["mlp_hidden"]),
        )
        return benchmark.from_photos(inputs, extractor, encoder)

    def test_photos(self, opened: benchmark.Benchmark) -> dict[int, Path]:
        """Returns the file of each of the benchmark's test images that has one, by row.

        Arrays may name some as `test_files`, within the folder or its `test/`. Those are not used
        if the benchmark is a sample of the arrays, since its rows then differ.
        """
        if not self.arrays:
            return {row: photo.path for row, photo in enumerate(opened.photos[1])}
        with np.load(self.arrays) as arrays:
            names = (
                arrays["test_files"].tolist() if "test_files" in arrays and not opened.note else []
            )
        paths = (_existing(self.folder / name, self.folder / "test" / name) for name in names)
        return {row: path for row, path in enumerate(paths) if path and path.is_file()}


def data_sets(data: Path) -> dict[str, DataSet]:
    """Returns the paper's six data sets within the folder `data`, by name."""
    rows = (
        ("cifar10", "CIFAR-10", 10, ("cifar10",)),
        ("cifar100", "CIFAR-100", 100, ("cifar100",)),
        ("imagenet", "ImageNet-1K", 1000, ("imagenet",)),
        ("cub", "CUB-200-2011", 200, ("cub", "CUB_200_2011")),
        ("awa2", "AwA2", 50, ("awa", "awa2", "Animals_with_Attributes2")),
        ("food101", "Food-101", 101, ("food101", "food-101")),
    )
    return {row[0]: DataSet(data, *row) for row in rows}
