"""Labels are read as meant or refused, a guess is tested on the photos, and a receipt says so."""

import json

import coe_experiments as coe
import numpy as np
import pytest
import torch
from coe_experiments.inputs.classes import Classes
from coe_experiments.inputs.folders import Photo
from coe_experiments.inputs.labels import distinct_labels, readings
from coe_experiments.pipelines.intake import sample
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset
from torchvision.datasets import ImageFolder

from tests import toys
from tests.bridging.test_sources import Hub
from tests.inside import model_of, taken_in

TRUTH = np.arange(24) % 3
PHOTOS = [toys.photo(label, seed) for seed, label in enumerate(TRUTH)]
INPUTS = torch.stack([*map(toys.preprocess, PHOTOS)])


def read(run, images):
    return taken_in(run, images).dataset


def right(run):
    return tuple(json.loads((run.workdir / "receipt.json").read_text())["sample"].values())


def in_folders(root, names, count=8):
    for label, name in enumerate(names):
        (root / name).mkdir(parents=True, exist_ok=True)
        for seed in range(count):
            toys.photo(label, seed).save(root / name / f"{seed}.png")
    return root


class Diagnosed(Hub):
    features = {"image": None, "diagnosis": Hub.Label}  # noqa: RUF012


DATASETS = {
    "whole floats": TensorDataset(INPUTS, torch.tensor(TRUTH).float()[:, None]),
    "one-hot": TensorDataset(INPUTS, torch.eye(3)[TRUTH]),
    "one-hot lists, collated": DataLoader(list(zip(INPUTS, np.eye(3)[TRUTH].tolist())), 5),  # noqa: B905
    "from one": list(zip(PHOTOS, TRUTH + 1, strict=True)),
    "digits": list(zip(PHOTOS, map(str, TRUTH), strict=True)),
    "with an index": list(zip(PHOTOS, TRUTH[:, None], range(24), strict=True)),
    "a column of its own": Diagnosed({"image": p, "diagnosis": k} for p, k in zip(PHOTOS, TRUTH)),  # noqa: B905
    "WebDataset's keys": [{"jpg": p, "cls": k} for p, k in zip(PHOTOS, TRUTH, strict=True)],
}


@pytest.mark.parametrize("form", DATASETS)
def test_a_datasets_labels_are_read_as_meant(run, form):
    assert read(run, DATASETS[form]).labels.tolist() == TRUTH.tolist()


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("label", ["0.0", "1.0", "2.000e+00"]),
        ("target", toys.CLASSES),
        ("class", "123"),
        ("red,green,blue", ["1,0,0", "0,1.0,0", "0,0,1"]),
        ("labels", ['"[1, 0, 0]"', "[0. 1. 0.]", "0 0 1"]),
    ],
)
def test_a_tables_labels_are_read_as_meant(run, photos, header, cells):
    rows = [f"{name}/000.png,{cell}" for name, cell in zip(toys.CLASSES, cells, strict=True)]
    (photos / "t.csv").write_text("\n".join([f"path,{header}", *rows]))
    assert read(run, photos / "t.csv").labels.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (np.eye(3)[TRUTH] * 0.9 + 0.03, r"0\.93.*no class"),
        (np.ones((24, 3)), "marks 3 of 3.*--multi_label"),
        (TRUTH % 2 * 2 - 1, "-1 and 1"),
        (TRUTH * 10, "0, 10, 20 are neither"),
        ([{"boxes": []}] * 24, "a dict"),
    ],
)
def test_ambiguous_labels_are_refused(run, labels, cause):
    with pytest.raises(ValueError, match=cause):
        read(run, list(zip(PHOTOS, labels, strict=True)))


def test_one_of_several_labels_is_its_column(tmp_path):
    run = coe.Run(tmp_path, toys.classifier, class_names=toys.CLASSES, multi_label="blue")
    assert read(run, DATASETS["one-hot"]).labels.tolist() == (TRUTH == 2).tolist()


def test_image_folders_give_their_files_and_the_labels_that_they_return(tmp_path, photos):
    to_output = [2, 1, 0].__getitem__  # from blue, green, red
    folder = ImageFolder(photos, lambda _: pytest.fail("it augmented"), to_output)
    run = coe.Run(tmp_path / "run", toys.classifier)
    dataset = read(run, {"train": ConcatDataset([folder]), "val": DataLoader(folder, 4)})
    assert dataset.classes.names == toys.CLASSES and right(run) == (21, 24)
    assert dataset.photos[0].name == "blue/000.png" and dataset.is_test.sum() == 24


def test_a_name_decides_unless_the_numbers_bear_the_names_out():
    classes = Classes([["tench"], ["crane"], ["cat"], ["crane"]])

    def outputs(*pairs):
        labels = distinct_labels(Photo(None, "", *pair) for pair in pairs)
        return {str(label): k for label, k in readings(classes, labels)[0].outputs.items()}

    assert outputs(("cat", 0), ("tench", 1)) == {"cat": 2, "tench": 0}
    assert outputs(("crane", 1), ("crane2", 3)) == {"crane": 1, "crane2": 3}
    assert outputs(("kitty", 0), ("puppy", 1)) == {}
    assert outputs(("1", None), ("4", None), ("misc", None)) == {"1": 0, "4": 3}


@pytest.mark.parametrize("names", [("c1", "c2", "c10"), ("pear", "apple", "fig")])
def test_the_order_of_unnamed_outputs_is_tested(tmp_path, names):
    run = coe.Run(tmp_path / "run", toys.classifier)
    assert read(run, in_folders(tmp_path / "p", names)).classes.names == list(names)
    assert model_of(coe.Run(run.workdir, toys.classifier)).classes().names == list(names)


@pytest.mark.parametrize("names", ["123", "12", ("10", "11", "9")])
def test_numbered_folders_are_tested_and_remembered(run, tmp_path, names):
    photos = in_folders(tmp_path / "p", names)
    read(run, photos)
    assert right(run) == (8 * len(names) - 3, 8 * len(names))  # the toy errs on three
    later = model_of(coe.Run(run.workdir, toys.classifier))
    one = Photo(photos / names[1] / "0.png", "0.png", None)
    assert later.to_explain("", [one], None).labels.tolist() == [1]


def test_an_order_that_is_wrong_and_cannot_be_settled_stops_the_run(tmp_path):
    photos = in_folders(tmp_path / "p", "cab", 12)
    for path in sorted((photos / "b").iterdir())[2:]:
        path.unlink()
    with pytest.raises(ValueError, match=r"That is wrong.*--class_names"):
        read(coe.Run(tmp_path / "run", toys.classifier), photos)


class Thresholded(nn.Module):
    """It answers by the colour, but only if the brightest input is about 1."""

    def __init__(self, brightest=1):
        super().__init__()
        self.fc, self.brightest = nn.Linear(3, 3, bias=False), brightest
        self.fc.weight.data = torch.eye(3)

    def forward(self, x):
        fits = (x.amax(dim=(1, 2, 3)) - self.brightest).abs() < 0.5
        colours = nn.functional.adaptive_avg_pool2d(x, 4).mean(dim=(2, 3))
        return self.fc(colours * fits[:, None] + 1e-3 * colours.mean(dim=1, keepdim=True))


def test_missing_preprocessing_is_found_on_the_photos_and_kept(tmp_path, photos):
    options = {"class_names": toys.CLASSES}
    read(run := coe.Run(tmp_path / "run", Thresholded, **options), photos)
    assert (
        right(run) == (24, 24)
        and "24 of 24 photos, and not 8" in run.folder.remembered().settled.notes[0]
    )
    later = model_of(coe.Run(run.workdir, Thresholded)).classifier
    assert later.fingerprint == model_of(run).classifier.fingerprint and not later.assumptions
    with pytest.raises(ValueError, match=r"right on 8 of 24.*--preprocess"):
        read(coe.Run(tmp_path / "other", Thresholded(9), **options), photos)
    run = coe.Run(tmp_path / "other", Thresholded(9), preprocess="mean=0 std=0.1", **options)
    read(run, photos)
    assert right(run)[0] > 16
    with pytest.raises(ValueError, match="'sise' is none of size"):
        read(coe.Run(tmp_path / "other", Thresholded, preprocess="sise=3"), photos)


def of_bgr():
    """A model that was trained on BGR, and came without its preprocessing."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    model[2].weight.data = torch.eye(3).flip(0)
    return model


def test_a_mismatch_of_colours_is_never_mended_by_renaming_classes(tmp_path):
    photos = in_folders(tmp_path / "p", ["a red", "b green", "c blue"], 12)
    with pytest.raises(ValueError, match=r"colours=bgr.*do not show which.*--class_names"):
        read(coe.Run(tmp_path / "unnamed", of_bgr), photos)
    names = {"class_names": ["a red", "b green", "c blue"]}
    read(run := coe.Run(tmp_path / "run", of_bgr, **names), photos)
    assert right(run) == (36, 36) and "colours=bgr" in run.folder.remembered().settled.preprocess
    with pytest.raises(ValueError, match=r"12 of 36 photos, and on 36 with red and blue exchanged"):
        read(coe.Run(tmp_path / "own", of_bgr, preprocess=toys.preprocess, **names), photos)


def with_spare_outputs(count):
    net, preprocess = toys.classifier()
    head, net.fc = net.fc, nn.Linear(8, count)
    net.fc.weight.data = nn.functional.pad(head.weight.data, (0, 0, 0, count - 3))
    net.fc.bias.data = nn.functional.pad(head.bias.data, (0, count - 3), value=-99)
    return lambda: (net, preprocess)


@pytest.mark.parametrize(
    ("count", "names"), [(1000, ["daisy", "rose", "tulip"]), (1000, None), (5, None)]
)
def test_unused_outputs_are_recognised_from_the_photos(tmp_path, count, names):
    photos, model = (
        in_folders(tmp_path / "p", ["daisy", "rose", "tulip"]),
        with_spare_outputs(count),
    )
    read(run := coe.Run(tmp_path / "run", model, class_names=names), photos)
    assert right(run) == (21, 24)
    classes = model_of(coe.Run(run.workdir, model)).classes().names
    assert classes[:4] == ["daisy", "rose", "tulip", "unused output 3"] and len(classes) == count


def test_a_list_that_lacks_a_name_is_still_refused(tmp_path, photos):
    with pytest.raises(ValueError, match="lists 2 names, but the model has 3"):
        read(coe.Run(tmp_path / "run", toys.classifier, class_names=["red", "blue"]), photos)


def test_the_receipt_names_an_encoding(tmp_path, photos):
    (tmp_path / "names.txt").write_bytes("růže\nšeřík\ntulipán".encode("cp1250"))
    read(
        run := coe.Run(tmp_path / "run", toys.classifier, class_names=tmp_path / "names.txt"),
        photos,
    )
    assert "names.txt is read as Windows-1250" in (run.workdir / "receipt.json").read_text()


def test_the_better_copy_is_taken_unless_the_user_chose(tmp_path, photos, encoder):
    good, cold = (toys.classifier()[0] for _ in range(2))
    cold.fc.bias.data[0] += 99
    torch.save({"model": good.state_dict(), "ema": cold.state_dict()}, tmp_path / "w.pt")
    options = {"checkpoint": tmp_path / "w.pt", "class_names": toys.CLASSES, "encoder": encoder}
    run = coe.Run(tmp_path / "run", "python:tests.toys:classifier", **options)
    (photos / "red" / "torn.png").write_text("no picture")
    coe.write_report(run.fit(photos, toys.CONCEPTS), run.workdir)
    page = (run.workdir / "index.html").read_text("utf-8").replace("&#39;", "'")
    for line in (
        "Weights: 17 tensors under 'model' in w.pt.",
        "Left out, 17, as another copy of the weights: ema.stem.weight",
        "Photos in train: 24 (blue 8, green 8, red 8).",
        "Skipped, 1, as unreadable: red/torn.png.",
        "First sample: right on 21 of 24 training photos.",
    ):
        assert line in page
    read(run := coe.Run(run.workdir, weights="ema"), None)
    assert right(run) == (8, 24)
    assert "stale" in json.loads((run.workdir / "metrics.json").read_text())


def test_no_candidate_that_is_as_good_is_taken_by_chance():
    random, labels = np.random.default_rng(0), np.arange(64) % 4
    rights = random.random((300, 25, 64)) < 0.7
    taken = [any(sample.is_clearly_better(b, a, 24) for b in rest) for a, *rest in rights]
    guesses = random.integers(0, 4, (300, 64))
    reordered = [sample.right_if_reordered(labels, answers, 4).mean() for answers in guesses]
    assert np.mean(taken) <= 0.01 and np.mean(reordered) == pytest.approx(0.25, abs=0.02)


def test_every_split_is_used_or_named_and_searched_for_copies(run, tmp_path):
    for split, start in (("train", 0), ("val", 6), ("test", 13), ("spare", 50)):
        toys.write_photos(tmp_path / "p" / split, 8, start)
    audit = run.audit(tmp_path / "p")
    pairs = {tuple(one[side]["image"].split("/")[0] for side in one) for one in audit.shared_photos}
    assert pairs >= {("val", "train"), ("val", "test")}
    assert any("spare (24) are left out" in text for text in audit.made_from["assumptions"])
