"""A repair from a few labelled photos, and the one check that every repair takes."""

import shutil

import coe_experiments as coe
import numpy as np
import pytest
import torch
from coe_experiments.pipelines.audit import new_photos, repairing
from PIL import Image

from tests import toys

NAMES = sorted(toys.CLASSES)


def placed(label, seed, place):
    """A toy photo with a band along its foot, in the colour of a class."""
    photo = toys.photo(label, seed)
    photo.paste(toys.CLASSES[place], (0, 32, 48, 48))
    return photo


def write(folder, seeds, shift):
    for label, name in enumerate(toys.CLASSES):
        (folder / name).mkdir(parents=True)
        for seed in seeds:
            placed(label, seed, (label + shift(seed)) % 3).save(folder / name / f"{seed}.png")
    return folder


def accuracy(checkpoint, folder):
    net, paths = toys.Net().eval(), sorted(folder.glob("*/*"))
    net.load_state_dict(torch.load(checkpoint))
    answers = net(torch.stack([toys.preprocess(Image.open(path)) for path in paths])).argmax(1)
    return np.mean([NAMES[k] == path.parent.name for k, path in zip(answers, paths, strict=True)])


@pytest.fixture
def tied(tmp_path, encoder):
    """A model that has learnt the bands, and a few photos in which they mislead."""
    train = write(tmp_path / "photos" / "train", range(20), lambda _: 0)
    write(tmp_path / "photos" / "val", range(100, 110), lambda _: 0)
    write(tmp_path / "few", range(200, 210), lambda seed: 1 + seed % 2)
    torch.save(toys.trained_on(train).state_dict(), tmp_path / "tuned.pt")
    given = {"checkpoint": tmp_path / "tuned.pt", "class_names": NAMES, "encoder": encoder}
    run = coe.Run(tmp_path / "run", toys.classifier, **given)
    run.extract(tmp_path / "photos")
    return run


def test_a_few_photos_mend_the_model_in_other_places(tied, tmp_path, monkeypatch):
    monkeypatch.setattr("coe_experiments.pipelines.audit.repair._MAY_COST", 1)
    done = tied.repair(output=tmp_path / "fixed.pt", examples=tmp_path / "few")
    unseen = write(tmp_path / "unseen", range(300, 320), lambda seed: 1 + seed % 2)
    assert accuracy(done.output, unseen) > accuracy(tmp_path / "tuned.pt", unseen) + 0.3
    assert done.examples["before"] / 30 == accuracy(tmp_path / "tuned.pt", tmp_path / "few")
    assert done.accuracy("after") == accuracy(done.output, tmp_path / "photos" / "val")
    assert "by cross-validation" in done.text and done.removed is None


def test_cross_validation_scores_each_example_by_a_head_that_has_not_seen_it(tied, tmp_path):
    """Labels that are noise can be memorised, and not predicted."""
    random = np.random.default_rng(0)
    for number in range(9):
        (folder := tmp_path / "noise" / NAMES[number % 3]).mkdir(parents=True, exist_ok=True)
        photo = Image.fromarray(random.integers(0, 256, (2, 2, 3), np.uint8)).resize((48, 48))
        for copy in range(3):
            photo.save(folder / f"{number}-{copy}.png")
    shares, refit = [], new_photos.refit
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(new_photos, "refit", lambda *given: shares.append(given[4]) or refit(*given))
        try:
            tied.repair(examples=tmp_path / "noise")
        except coe.RepairFailedError as failed:
            assert "It does harm" in str(failed)
    np.testing.assert_allclose([one[-27:].sum() for one in shares], 0.5, 1e-5)
    left_out = np.array([one[-27:] == 0 for one in shares[1:]]).reshape(5, 9, 3)
    assert (left_out.sum(axis=0) == 1).all()
    assert (left_out.all(axis=2) == left_out.any(axis=2)).all()  # copies go together


def test_examples_must_have_known_labels(tied, tmp_path):
    with pytest.raises(ValueError, match=r"200\.png has no label"):
        tied.repair(examples=shutil.copytree(tmp_path / "few" / "red", tmp_path / "flat"))
    with pytest.raises(ValueError, match="not with a concept or a channel"):
        tied.repair(examples=tmp_path / "few", channel=0)
    (tmp_path / "few" / "red").rename(tmp_path / "few" / "rde")
    with pytest.raises(ValueError, match=r"labelled rde, which is none of the classes: blue, "):
        tied.repair(examples=tmp_path / "few")


def test_a_channel_s_repair_that_fails_writes_no_checkpoint(tied, tmp_path, monkeypatch):
    monkeypatch.setattr(repairing, "unlearn", lambda weight, bias, *_: (weight, bias))
    with pytest.raises(coe.RepairFailedError, match="more than a fifth") as failed:
        tied.repair(output=tmp_path / "never.pt", channel=0)
    assert not (tmp_path / "never.pt").exists() and failed.value.repair.head is None


@pytest.mark.parametrize(
    ("usual", "examples", "opening"),
    [
        (90, 20, "has learnt from the examples."),
        (88, 20, "It gets 2 more of 100 held-out photos wrong."),
        (90, 10, "It was not shown to get more of the examples right."),
        (85, 20, "in the usual places, it costs 5 points."),
        (90, 8, "on the examples, it costs 7 points."),
    ],
)
def test_the_first_line_gives_the_price(usual, examples, opening):
    classes = [{"name": "a", "photos": 100, "before": 90, "after": usual}]
    counts = {"photos": 30, "before": 10, "after": examples}
    done = coe.Repair(None, None, "out.pt", True, classes, 0, 0, 0, None, None, {}, examples=counts)
    assert (done.withheld(None) if done.failure else done).text.splitlines()[0].endswith(opening)
