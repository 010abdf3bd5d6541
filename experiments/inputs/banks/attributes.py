"""Makes banks from the attribute files of Animals with Attributes and of CUB-200-2011."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from coe_jax.files import PathLike

from ..lists import read_classes
from ..tables import read_text
from .bank import Bank, Rows

_CUB_VALID_PERCENT = 50


def _numbers(path: Path, shape: tuple[int, int]) -> np.ndarray:
    """Reads a matrix of numbers from a text file, and checks its shape."""
    try:
        matrix = np.loadtxt(read_text(path).splitlines(), ndmin=2)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if matrix.shape != shape:
        raise ValueError(
            f"{path} has shape {matrix.shape}, but the lists beside it call for {shape}."
        )
    return matrix


def _wide(key: str, names: Sequence[str], concepts: Sequence[str], values: np.ndarray) -> Rows:
    """Builds a table with a row per name and a column per concept. `key` heads the names."""
    rows = zip(names, values.astype(int).tolist(), strict=True)
    return [[key, *concepts], *([name, *row] for name, row in rows)]


def _class_tables(
    classes: Sequence[str], concepts: Sequence[str], weights: np.ndarray
) -> dict[str, Rows]:
    """Builds the tables of validity and annotations from (classes, concepts) weights.

    A weight is zero where the concept is not valid for the class.
    """
    long = [[classes[k], concepts[m], float(value)] for (k, m), value in np.ndenumerate(weights)]
    return {
        "validity.csv": [["class", "concept", "weight"], *long],
        "annotations.csv": _wide("class", classes, concepts, weights > 0),
    }


def awa_bank(folder: PathLike) -> Bank:
    """Makes a bank from the predicates in a folder of Animals with Attributes."""
    root = Path(folder)
    classes, concepts = (read_classes(root / name) for name in ("classes.txt", "predicates.txt"))
    valid = _numbers(root / "predicate-matrix-binary.txt", (len(classes), len(concepts))) > 0
    credit = "Osherson and Kemp, for Animals with Attributes (Lampert et al.)"
    return Bank(concepts, "awa", credit, _class_tables(classes, concepts, valid))


def _cub_phrase(attribute: str) -> str:
    """Turns an attribute such as "has_wing_color::blue" into "wing color is blue"."""
    part, _, value = attribute.removeprefix("has_").replace("_", " ").partition("::")
    return f"{part} is {value}"


def read_certainty(path: Path, images: int, concepts: int) -> np.ndarray:
    """Reads how certain CUB's annotators were of each attribute, as (images, concepts).

    Certainty runs from 1 (not visible) to 4 (definitely), and is negative if the attribute is
    absent.
    """
    try:
        # Some published rows have a sixth column; the first four are still right.
        rows = np.loadtxt(read_text(path).splitlines(), int, usecols=range(4), ndmin=2)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if (rows[:, :2] < 1).any() or (rows[:, :2] > [images, concepts]).any():
        raise ValueError(f"{path} names an image or attribute that the lists beside it lack.")
    table = np.full((images, concepts), -1)
    table[rows[:, 0] - 1, rows[:, 1] - 1] = np.where(rows[:, 2], 1, -1) * rows[:, 3]
    return table


def cub_bank(folder: PathLike) -> Bank:
    """Makes a bank from the attributes in a folder of CUB-200-2011.

    If the folder has `images.txt`, annotations are per image; otherwise they are per class.
    """
    root = Path(folder)
    places = [
        place / "attributes.txt" for place in (root, root / "attributes", root.absolute().parent)
    ]
    concepts = [*map(_cub_phrase, read_classes(next(filter(Path.exists, places), places[0])))]
    classes = read_classes(root / "classes.txt")
    matrix = root / "attributes" / "class_attribute_labels_continuous.txt"
    percent = _numbers(matrix, (len(classes), len(concepts)))
    tables = _class_tables(classes, concepts, percent * (percent >= _CUB_VALID_PERCENT))
    if (root / "images.txt").exists():
        images = read_classes(root / "images.txt")
        labels = root / "attributes" / "image_attribute_labels.txt"
        certainty = read_certainty(labels, len(images), len(concepts))
        tables["annotations.csv"] = _wide("image", images, concepts, certainty > 0)
        tables["certainty.csv"] = _wide("image", images, concepts, certainty)
        training = _numbers(root / "train_test_split.txt", (len(images), 2))[:, 1]
        tables["test.csv"] = [["image"], *([images[i]] for i in np.flatnonzero(training == 0))]
    return Bank(concepts, "cub", "the annotators of CUB-200-2011 (Wah et al.)", tables)
