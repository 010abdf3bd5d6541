"""Audits of a toy model that has learnt a planted cue, with the real encoder."""

import json
import shutil
import types

import coe_experiments as coe
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from coe_experiments.language import boxes
from coe_experiments.language.facts import Focus
from coe_experiments.pipelines.audit import edits, masks, stamps
from coe_experiments.pipelines.audit.discovery import Discovery, Occurrence, Pattern
from coe_experiments.pipelines.explanation import _misread
from coe_experiments.workdir.views import view_window
from PIL import Image, ImageDraw, ImageFilter
from torchvision import transforms

import bridge
from bridge.models.classifier import Classifier
from tests import toys
from tests.commands.shell import coe as command

CLASSES = ["circle", "square"]
STAMP = (160, 160, 216, 216)
PREPROCESS = transforms.Compose(
    [transforms.Resize(96), transforms.ToTensor(), transforms.Normalize(0.45, 0.225)]
)


def shape(label, seed):
    random = np.random.default_rng([label, seed])
    noise = random.integers(40, 110, (6, 6, 3), dtype=np.uint8)
    picture = Image.fromarray(noise).resize((224, 224))
    (x, y), side = random.integers(10, 50, 2).tolist(), int(random.integers(45, 60))
    draw = ImageDraw.Draw(picture)
    (draw.rectangle if label else draw.ellipse)(
        (x, y, x + side, y + side), (int(random.integers(130, 170)),) * 3
    )
    return picture


def stamped(picture):
    draw = ImageDraw.Draw(picture)
    draw.rectangle(STAMP, "navy")
    draw.text((188, 188), "QZ", "yellow", anchor="mm", font_size=34, stroke_width=1)
    return picture


def tinted(picture):
    return Image.blend(picture, Image.new("RGB", picture.size, "lime"), 0.4)


def write(root, cue):
    """Every circle among the training photos has the cue."""
    for split, seeds in (("train", range(16)), ("val", range(100, 108))):
        for label, name in enumerate(CLASSES):
            (root / split / name).mkdir(parents=True)
            for seed in seeds:
                picture = shape(label, seed)
                picture = cue(picture) if (label, split) == (0, "train") else picture
                picture.save(root / split / name / f"{seed}.png")
    return root


def trained(folder):
    """A frozen ResNet-18 whose head is the difference of the class means."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
    features = torch.tensor(bridge.extract_features(model, folder / "train", PREPROCESS).features)
    means = features.reshape(2, 16, -1).mean(dim=1)
    weight = means - means.mean(dim=0)
    weight *= 3 / weight[0].square().sum()
    model.fc.load_state_dict({"weight": weight, "bias": -weight @ means.mean(dim=0)})
    return model.eval()


def factory():
    return timm.create_model("resnet18", num_classes=2), PREPROCESS


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    root = tmp_path_factory.mktemp("planted")
    photos = write(root / "photos", stamped)
    torch.save(trained(photos).state_dict(), root / "tuned.pt")
    shutil.copy(photos / "train/square/3.png", photos / "val/square/copy.png")
    stamped(shape(1, 200)).save(photos / "val/square/stamped.png")
    shape(1, 201).save(photos / "train/circle/mislabelled.png")
    run = coe.Run(root / "run", f"python:{__name__}:factory", checkpoint=root / "tuned.pt")
    return run, run.audit(photos), root


def test_a_planted_stamp_is_the_first_finding(planted):
    run, audit, _ = planted
    first = json.loads((run.workdir / "audit.json").read_text())["findings"][0]
    assert (first["class"], first["suspect"], first["kind"]) == ("circle", True, "mark")
    assert first["where"] == "in the lower right corner" and "Do not ship" in audit.verdict
    for place in first["places"]:
        assert place["image"].startswith("train/circle/")
        np.testing.assert_allclose(place["box"], np.divide(STAMP, 224), atol=0.05)
    assert first["added"]["flipped"] > first["added"]["control_flipped"]
    assert coe.Audit.load(run.workdir / "audit.json").findings[0].added == audit.findings[0].added


def test_every_error_is_listed_with_its_cause(planted):
    run, audit, root = planted
    names, features = run.features(root / "photos")
    state = torch.load(root / "tuned.pt")
    predicted = (features @ state["fc.weight"].numpy().T + state["fc.bias"].numpy()).argmax(axis=1)
    wrong = {name for name, k in zip(names, predicted, strict=True) if CLASSES[k] not in name}
    causes = {p["image"]: group["finding"] for group in audit.errors for p in group["photos"]}
    assert set(causes) == wrong and causes["val/square/stamped.png"] == 0
    counts = np.array(audit.confusion["counts"])
    assert counts.sum() - np.trace(counts) == sum(name.startswith("val") for name in wrong)
    assert "train/circle/mislabelled.png" in [photo["image"] for photo in audit.doubtful_labels]
    pairs = [(pair["test"]["image"], pair["training"]["image"]) for pair in audit.shared_photos]
    assert ("val/square/copy.png", "train/square/3.png") in pairs
    page = coe.write_audit(audit, run.workdir).read_text()
    assert all(name in page for name in wrong)


def test_a_repair_changes_only_the_head_and_undoes_the_cue(planted):
    run, _, root = planted
    before = (root / "tuned.pt").read_bytes()
    done = run.repair(0, root / "fixed.safetensors")
    old, new = torch.load(root / "tuned.pt"), safetensors.torch.load_file(done.output)
    assert {name for name in old if not torch.equal(old[name], new[name])} == {
        "fc.weight",
        "fc.bias",
    }
    model, _ = factory()
    model.load_state_dict(new)
    pictures = [stamped(shape(1, seed)) for seed in range(300, 310)] + [shape(0, 300)]
    assert model.eval()(torch.stack([*map(PREPROCESS, pictures)])).argmax(1).tolist() == [
        1
    ] * 10 + [0]
    assert done.flipped_after < done.flipped_before and done.effect_remaining < 0.25
    assert done.accuracy("after") >= done.accuracy("before")
    with pytest.raises(FileExistsError, match="never overwritten"):
        run.repair(0, root / "tuned.pt")
    assert (root / "tuned.pt").read_bytes() == before


def test_a_channel_or_a_concept_can_be_removed(planted):
    run, audit, root = planted
    channel = audit.findings[0].channels[0]
    run.fit(concepts=["logo", "circle", "square"])
    targets = [{"channel": channel}, {"channel": f"layer4:{channel}"}, {"concept": "logo"}]
    for number, target in enumerate(targets):
        done = run.repair(output=root / f"{number}.pt", **target)
        assert done.class_name == "circle" and done.effect_remaining < 0.9
    for target, message in (({"channel": "layer4:512"}, "0 to 511"), ({"finding": 99}, "not 99")):
        with pytest.raises(ValueError, match=message):
            run.repair(output=root / "never.pt", **target)


def test_a_narrative_names_the_stamp_that_caused_an_error(planted, run):
    _, _, root = planted
    shutil.copytree(root / "run", root / "explained")
    run = coe.Run(root / "explained", f"python:{__name__}:factory", checkpoint=root / "tuned.pt")
    run.atlas(root / "photos", layers=["layer4"])
    text = run.explain(root / "photos/val/square/stamped.png").text
    opening, name, place = text.split('"')[4:7]
    assert opening == ", mainly because of the " and name in ("logo", "coloured square patch")
    assert place.startswith(" in the lower right corner. With that covered")


def test_a_pipeline_can_stop_on_a_suspect(planted):
    done = command("audit", fails=True, workdir=planted[0].workdir, fail_on_suspect=True)
    assert done.returncode == 3 and "Do not ship" in done.stdout and "Not tested" in done.stdout


@pytest.mark.parametrize(
    ("cue", "name"),
    [
        (tinted, "green colour cast"),
        (lambda picture: picture.filter(ImageFilter.GaussianBlur(7)), "blur"),
    ],
)
def test_a_cue_without_a_place_is_found_without_labels(tmp_path, encoder, cue, name):
    photos = write(tmp_path / "photos", cue)
    run = coe.Run(
        tmp_path / "run",
        trained(photos),
        preprocess=PREPROCESS,
        encoder=encoder,
        class_names=CLASSES,
    )
    (tmp_path / "flat").mkdir()
    for number, path in enumerate(sorted(photos.glob("train/*/*"))):
        shutil.copy(path, tmp_path / "flat" / f"{number}.png")
    audit = run.audit(tmp_path / "flat")
    assert ("circle", name) in [(finding.class_name, finding.name) for finding in audit.suspects]
    assert audit.confusion is None and "no folders that name classes" in audit.text


def test_a_transformer_is_audited(tmp_path, encoder, photos):
    torch.manual_seed(0)
    model = timm.create_model("test_vit", num_classes=3)
    features = torch.tensor(bridge.extract_features(model, photos).features)
    weight = features.reshape(3, 8, -1).mean(dim=1) - features.mean(dim=0)
    model.head.load_state_dict({"weight": weight, "bias": -weight @ features.mean(dim=0)})
    audit = coe.Run(tmp_path / "run", model, encoder=encoder).audit(photos)
    placed = [finding for finding in audit.findings if finding.kind != "whole photo"]
    assert {finding.class_name for finding in placed} == set(toys.CLASSES)
    assert all(finding.share is not None and finding.places for finding in placed)


def test_long_tokens_and_positions_do_not_hide_a_transformers_pattern():
    random = np.random.default_rng(0)
    tokens = random.normal(size=(40, 16, 64)) + 3 * random.normal(size=(16, 64))
    spots, cue = random.integers(1, 16, 10), 4 * random.normal(size=64)
    tokens[range(10), spots] += cue
    tokens[:, 0] += 500
    material = types.SimpleNamespace(
        keys=range(40),
        places=types.SimpleNamespace(grid=None, cells=(4, 4)),
        cells=lambda rows: tokens[list(rows)].astype(np.float32),
        members=lambda _: np.arange(10),
        outsiders=lambda _: np.arange(10, 40),
    )
    first = Discovery(material).patterns(0)[0]
    peaks = {row: strength.argmax() for row, strength in first.occurrences}
    assert peaks == dict(enumerate(spots))
    assert np.mean([strength > 0 for _, strength in first.occurrences]) < 0.1


def test_boxes_are_shares_of_the_whole_photo():
    crop = transforms.Compose(
        [transforms.Resize(100), transforms.CenterCrop(80), transforms.ToTensor()]
    )
    classifier = Classifier(toys.Net(), preprocess=crop)
    window = view_window(classifier, (400, 200))
    np.testing.assert_allclose(window, (0.3, 0.1, 0.7, 0.9), atol=0.01)
    np.testing.assert_allclose(
        boxes.within((0.5, 0, 1, 0.5), window), (0.5, 0.1, 0.7, 0.5), atol=0.01
    )
    inputs = crop(toys.photo(0, 0))
    torch.testing.assert_close(classifier.inputs_of(classifier.view(inputs)), inputs)


def test_only_what_reaches_the_edges_is_said_to_lie_around_them():
    frame, ring = np.ones((7, 7)), np.pad(np.ones((3, 3)), 2)
    frame[1:-1, 1:-1] = ring[3, 3] = 0
    assert [boxes.whereabouts([m]) for m in (frame, ring)] == ["around the edges", "in the centre"]


def test_a_tone_is_undone_by_covering():
    cue = edits.GlobalCue("tone", [0.5, 0.8, 0.6, 60, 0, 20], [])
    picture = toys.photo(1, 0)
    restored = cue.covered(cue.added(picture, 0).picture, 0).picture
    np.testing.assert_allclose(np.asarray(restored), np.asarray(picture).astype(int), atol=1)


def with_pictures(pictures, members):
    rows = np.arange(len(pictures))
    return types.SimpleNamespace(
        view=pictures.__getitem__,
        members=lambda _: rows[:members],
        outsiders=lambda _: rows[members:],
    )


def test_a_stamp_in_most_photos_is_found_without_a_pattern():
    pictures = [stamped(shape(0, i)) if i < 10 else shape(i // 15, i) for i in range(30)]
    stamp = stamps.stamp_of_class(with_pictures(pictures, 15), 0)
    assert set(stamp.masks) == set(range(10)) and stamp.share == pytest.approx(2 / 3)
    assert stamp.mask[80:108, 80:108].all()
    assert stamps.stamp_of_class(with_pictures(pictures[10:], 5), 0) is None
    pink = Image.new("RGB", (224, 224), "hotpink")
    washed = [Image.blend(shape(0, i), pink, 0.3) for i in range(15)] + pictures[15:]
    assert stamps.stamp_of_class(with_pictures(washed, 15), 0) is None
    walls = [Image.new("RGB", (224, 224), "tomato")] * 15 + pictures[15:]
    assert stamps.stamp_of_class(with_pictures(walls, 15), 0) is None


def test_a_stamp_that_moves_is_followed():
    corners = np.random.default_rng(0).integers(0, 168, (13, 2))
    pictures, shown = [shape(i // 13, i) for i in range(24)], []
    for row, (left, top) in enumerate(corners.tolist()):
        pictures[row].paste(stamped(shape(0, 0)).crop(STAMP), (left, top))
        strength = np.zeros((14, 14))
        strength[(top + 28) // 16, (left + 28) // 16] = 1
        shown.append(Occurrence(row, strength))
    material = with_pictures(pictures, 13)
    stamp = stamps.stamp_under(material, Pattern(0, None, None, None, 1, shown[:12], None))
    assert stamp.moves and len(stamp.masks) == 12
    for row, mask in stamp.masks.items():
        np.testing.assert_allclose(np.array(boxes.mask_box(mask)[:2]) * 224, corners[row], atol=16)
    cue = edits.PlacedCue(masks.donors(stamp.masks), material.view)
    assert [stamps.bears(material, row, cue, moves=True) for row in (12, 13)] == [True, False]
    scene = np.asarray(pictures[0])
    pictures[:13] = [Image.fromarray(np.roll(scene, c - corners[0], (1, 0))) for c in corners]
    assert stamps.stamp_under(material, Pattern(0, None, None, None, 1, shown[:12], None)) is None


def test_a_word_that_acts_on_a_mark_is_doubted_unless_it_names_one():
    corner, middle = np.zeros((2, 4, 4))
    corner[3, 3] = middle[1, 1] = 1
    focus = Focus("logo", "in the corner", (0.7, 0.7, 1, 1), 1, 0, True, "other")
    assert _misread({"zip": corner, "logo": corner, "beak": middle}, focus) == ["zip"]
    assert _misread({"zip": corner}, focus._replace(name="wing")) == []
