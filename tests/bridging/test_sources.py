"""Photos in memory and in tables give what the same photos give as files."""

import io

import coe_experiments as coe
import numpy as np
import pandas
import pytest
import torch
from coe_experiments.inputs.folders import list_splits
from coe_experiments.inputs.lists import read_classes, read_concepts
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets, transforms

import bridge
from tests import toys
from tests.inside import taken_in

PHOTOS = [toys.photo(label, 0) for label in range(3)]
ARRAYS = np.array(PHOTOS)
CROP = transforms.Compose([transforms.CenterCrop(40), toys.preprocess])
NORMALISED = torch.stack([CROP(photo) for photo in PHOTOS])


def encoded(photo):
    file = io.BytesIO()
    photo.save(file, "PNG")
    return {"bytes": file.getvalue(), "path": None}


class Hub(list):
    """What is read of a Hugging Face dataset."""

    class Label:
        names = ("red", "green", "blue")

    features = {"image": None, "label": Label}  # noqa: RUF012


FORMS = {
    "pictures": PHOTOS,
    "a tuple of pictures": tuple(PHOTOS),
    "a generator": lambda: iter(PHOTOS),
    "an array": ARRAYS,
    "floats": list(ARRAYS / 255),
    "a tensor": torch.tensor(ARRAYS).permute(0, 3, 1, 2),
    "normalised": NORMALISED,
    "a dataset": TensorDataset(NORMALISED, torch.arange(3)),
    "a loader": DataLoader(TensorDataset(NORMALISED, torch.arange(3)), 2),
    "a loader of mappings": DataLoader([{"pixel_values": x, "labels": 1} for x in NORMALISED], 3),
    "rows": Hub({"image": encoded(photo), "label": 0} for photo in PHOTOS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_features(tmp_path, form):
    net, make = toys.classifier()[0], FORMS[form] if callable(FORMS[form]) else lambda: FORMS[form]
    net.fc, head = torch.nn.Identity(), net.fc
    expected, net.fc = net(NORMALISED).detach(), head
    np.testing.assert_allclose(bridge.extract_features(net, make(), CROP)[0], expected, atol=1e-5)
    names, features = coe.Run(tmp_path, net, preprocess=CROP).features(make())
    np.testing.assert_allclose(features, expected, atol=1e-5)
    assert names == ["0", "1", "2"]


def test_a_dataset_names_and_orders_the_classes_and_is_remembered(tmp_path, encoder):
    def rows(seeds):
        return Hub({"image": toys.photo(i % 3, i), "label": i % 3} for i in seeds)

    splits = {"train": rows(range(24)), "validation": rows(range(24, 30))}
    coe.Run(tmp_path, toys.classifier, encoder=encoder).fit(splits, toys.CONCEPTS)
    run = coe.Run(tmp_path, toys.classifier)
    assert run.fit().class_names == toys.CLASSES
    explanation = run.explain(rows([2]), chain=False)
    assert (explanation.label, explanation.prediction) == ("blue", "blue")
    assert run.explain(ARRAYS[1], chain=False).prediction == "green"
    with pytest.raises(ValueError, match=r"3 photos were given.*explain_all"):
        run.explain(PHOTOS)


def test_an_image_folder_is_read_from_its_files(run, photos):
    loader = DataLoader(Subset(datasets.ImageFolder(photos, transforms.RandomCrop(8)), [0, 9]))
    names, features = run.features(loader)
    np.testing.assert_allclose(features, run.features([photos / name for name in names])[1])
    assert len(names) == 2 and not list(run.workdir.glob("photos/*.png"))


def test_a_data_frame_is_read_by_its_rows(run, photos):
    files = [photos / name / "000.png" for name in toys.CLASSES]
    frame = pandas.DataFrame(
        {"Path": files, "label": toys.CLASSES, "split": ["train", "train", "val"]}
    )
    dataset = taken_in(run, frame).dataset
    assert dataset.paths == files and dataset.labels.tolist() == [0, 1, 2]
    assert dataset.is_test.tolist() == [False, False, True]
    assert len(bridge.extract_features(toys.classifier, frame["Path"]).names) == 3
    assert read_classes(pandas.DataFrame({"id": [1, 0], "class": ["b", "a"]})) == ["a", "b"]
    assert read_concepts(pandas.DataFrame({"anything": ["fur", "tail"]})) == ["fur", "tail"]


def files_in(root, *names):
    for name, text in (pair if isinstance(pair, tuple) else (pair, "") for pair in names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


TWO = "a.jpg", "b.jpg"
BESIDE = {
    "metadata.csv": (*TWO, ("metadata.csv", "file_name,label\nb.jpg,dog\na.jpg,cat")),
    "JSON lines": (
        *TWO,
        (
            "metadata.jsonl",
            '{"file_name": "a.jpg", "label": "cat"}\n{"file_name": "b.jpg", "label": "dog"}',
        ),
    ),
    "one column a class": (*TWO, ("_classes.csv", "filename, cat, dog\na.jpg, 1, 0\nb.jpg, 0, 1")),
    "ids, and a table of something else": (
        "images/a.jpg",
        "images/b.png",
        ("labels.csv", "id,label\na,cat\nb,dog"),
        ("sites.csv", "image,site\na.jpg,Oslo"),
    ),
    "folders that are no classes": (
        "1/a.jpg",
        "1/b.jpg",
        "2/c.jpg",
        ("metadata.csv", "file_name,label\n1/a.jpg,cat\n1/b.jpg,dog\n2/c.jpg,cat"),
    ),
    "class folders, numbered in the table": (
        "cat/a.jpg",
        "dog/b.jpg",
        ("metadata.csv", "file_name,label\ncat/a.jpg,7\ndog/b.jpg,3"),
    ),
}


@pytest.mark.parametrize("layout", BESIDE)
def test_labels_beside_the_photos_are_read(tmp_path, layout):
    train = list_splits(files_in(tmp_path, *BESIDE[layout])).train
    assert [photo.folder for photo in train[:2]] == ["cat", "dog"]


def test_each_split_may_have_its_own_metadata_and_tables_must_agree(tmp_path):
    for split, label in (("train", "cat"), ("test", "dog")):
        files_in(
            tmp_path / "a" / split, "a.jpg", ("metadata.csv", f"file_name,label\na.jpg,{label}")
        )
    assert [split[0].folder for split in list_splits(tmp_path / "a")[:2]] == ["cat", "dog"]
    files_in(
        tmp_path / "b", *TWO, ("new.csv", "path,label\na.jpg,x"), ("old.csv", "path,label\na.jpg,y")
    )
    with pytest.raises(ValueError, match=r"new\.csv and .*old\.csv give a\.jpg different labels"):
        list_splits(tmp_path / "b")


def test_a_table_of_ids_finds_its_photos(tmp_path):
    table = "image_id,label\n1.2,cat\n7,dog"
    files_in(tmp_path, "train_images/1.2.png", "train_images/7.jpg", "test_images/7.jpg")
    files_in(tmp_path, ("train.csv", table), ("all.csv", table))
    found = [photo.path for photo in list_splits(tmp_path / "train.csv").train]
    assert found == [tmp_path / "train_images/1.2.png", tmp_path / "train_images/7.jpg"]
    with pytest.raises(ValueError, match="'7' fits both"):
        list_splits(tmp_path / "all.csv")


def test_a_table_of_paths(tmp_path):
    (tmp_path / "a  b.png").touch()
    (tmp_path / "list.csv").write_text(
        "Id;File name;Label;Split\n7;a  b.png;cat;Train\n8;sub\\c.png;10;train\n9;/d.png;;val\n"
    )
    train, test, _ = list_splits(tmp_path / "list.csv")
    assert [(p.path, p.folder, p.output) for p in train] == [
        (tmp_path / "a  b.png", "cat", None),
        (tmp_path / "sub/c.png", "10", 10),
    ]
    assert [str(photo.path) for photo in test] == ["/d.png"]


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (7, "from int"),
        ([], "No images"),
        ([{"text": "a"}], "keys image"),
        (np.zeros((5, 9, 9)), "1, 3 or 4 channels"),
        (NORMALISED * 2.5, "normalised, but not as"),
        (NORMALISED[:, :, :20], "normalised, but not as"),
    ],
)
def test_what_is_no_photo_is_named(run, images, cause):
    with pytest.raises(ValueError, match=cause):
        run.features(images)


def test_a_photo_that_the_preprocessing_rejects_is_skipped(caplog):
    preprocess = transforms.Compose(
        [transforms.FiveCrop(40), lambda five: toys.preprocess(five[4])]
    )
    photos = [PHOTOS[0], PHOTOS[1].resize((9, 9)), PHOTOS[2]]
    assert bridge.extract_features(toys.Net(), photos, preprocess).names == ["0", "2"]
    assert "(9, 9)" in caplog.text
