"""A work folder remembers what it was told, and serves no stale or renamed result."""

import errno
import json
import shutil
from pathlib import Path

import coe_experiments as coe
import numpy as np
import pytest
import torch
from coe_experiments.inputs.banks.bank import Bank
from coe_experiments.language.local.captioner import CaptionModel
from coe_experiments.pipelines.concepts import fitting
from coe_experiments.reports.pages import concept_page
from coe_experiments.workdir import models
from coe_experiments.workdir.cache import Cache
from coe_experiments.workdir.extraction import Extractor
from coe_experiments.workdir.models import LazyEncoder
from PIL import Image

from tests import toys
from tests.bridging.test_models import tiny_vit
from tests.commands.test_export import dead_links
from tests.core import problems

MODEL = "python:tests.toys:classifier"


@pytest.fixture
def named(run, encoder):
    """A run whose model can be reopened from the work folder alone."""
    return coe.Run(run.workdir, MODEL, encoder=encoder, class_names=toys.CLASSES)


def renamed_folders(source, target, names):
    for colour, name in zip(toys.CLASSES * 2, names, strict=False):
        shutil.copytree(source / colour, target / name)
    return target


def test_a_five_class_model_keeps_its_labels(run, photos, tmp_path, encoder):
    labels = ["rose", "daisy", "tulip", "iris", "lily"]
    model = tiny_vit(labels)
    for images in (photos, renamed_folders(photos, tmp_path / "flowers", labels)):
        five = coe.Run(run.workdir, model, preprocess=toys.preprocess, encoder=encoder)
        assert five.fit(images, toys.CONCEPTS).class_names == labels


@pytest.mark.parametrize("model", [MODEL, toys.classifier])
def test_folders_never_rename_named_classes(run, photos, tmp_path, encoder, model):
    animals = renamed_folders(photos, tmp_path / "animals", ["ant", "bee", "cat"])
    years = renamed_folders(photos, tmp_path / "years", ["2019", "2020", "2021"])
    coe.Run(run.workdir, model, encoder=encoder).fit(animals, toys.CONCEPTS)
    coe.Run(run.workdir, model).atlas(years)
    assert coe.Run(run.workdir, model).explain(photos / "red" / "000.png").prediction == "ant"


def test_a_bare_fit_inherits_everything_until_it_is_cleared(run, photos, tmp_path):
    (tmp_path / "a.csv").write_text("class,warm,leafy,cold\nred,1,0,0\ngreen,0,1,0\nblue,0,0,1\n")
    rows = "".join(f"red,{word},0.4\n" for word in "abcd")
    (tmp_path / "v.csv").write_text(f"class,concept,weight\nred,warm,1\nred,cold,0.4\n{rows}")
    first = run.fit(
        photos,
        annotations=tmp_path / "a.csv",
        classes=["red", np.int64(2)],
        test_images=toys.write_photos(tmp_path / "test", count=2, start=50),
        validity=tmp_path / "v.csv",
        validity_threshold=0.5,
        preset="paper",
        penalty=0.1,
    )
    again = coe.Run(run.workdir, toys.classifier)
    assert again.fit().metrics == first.metrics and first.metrics["x_factuality"]
    plain = again.fit(
        None, toys.CONCEPTS, classes="", test_images="", validity="", preset="default"
    )
    assert (plain.class_names, plain.concept_names) == (toys.CLASSES, toys.CONCEPTS)
    assert plain.metrics["x_factuality"] is plain.settings["penalty"] is None
    assert list(plain.metrics["images"]) == ["train"]


def test_arrays_inherit_too_but_other_arrays_only_the_options(tmp_path):
    np.savez(tmp_path / "a.npz", **problems.make()._asdict())
    first = coe.Run(tmp_path, class_names=list("wxyz"))
    first.fit_arrays(tmp_path / "a.npz", classes=["x", "z"], preset="paper")
    again = coe.Run(tmp_path).fit_arrays(tmp_path / "a.npz")
    assert (again.class_names, again.settings["preset"]) == (["x", "z"], "paper")
    other = coe.Run(tmp_path).fit_arrays(problems.make()._asdict())
    assert (len(other.class_names), other.settings["preset"]) == (4, "paper")


def test_edited_lists_are_read_again(run, photos, tmp_path, encoder, caplog):
    bank, classes = tmp_path / "bank.txt", tmp_path / "classes.txt"
    bank.write_text("\n".join(toys.CONCEPTS))
    classes.write_text("\n".join(toys.CLASSES))
    coe.Run(run.workdir, MODEL, encoder=encoder, class_names=classes).fit(photos, bank)
    edited = [*toys.CONCEPTS[1:], "edited"]
    bank.write_text("\n".join(edited))
    classes.write_text("Red\nGreen\nBlue")
    fit = coe.Run(run.workdir).fit()
    assert (fit.concept_names, fit.class_names) == (edited, ["Red", "Green", "Blue"])
    bank.unlink()
    assert coe.Run(run.workdir).fit().concept_names == edited
    assert "bank.txt is gone" in caplog.text


def write_everything(run, photos):
    coe.write_report(run.fit(photos, toys.CONCEPTS), run.workdir)
    coe.write_atlas(run.atlas(photos), run.workdir)
    coe.write_explanations([run.explain(photos / "red" / "000.png")], run.workdir)


def stale(workdir):
    results = [*workdir.glob("*.*"), *workdir.glob("explanations/0*"), *workdir.glob("bank/*.*")]
    marked = [path for path in results if b"Out of date" in path.read_bytes()]
    return {p.name if p.parent == workdir else p.parent.name + p.suffix for p in marked}


def test_results_say_what_made_them_and_stale_ones_are_marked(named, photos, tmp_path):
    workdir, explanations = named.workdir, {"explanations.html", "explanations.json"}
    for _ in range(2):
        write_everything(named, photos)
    named.fit()
    assert not stale(workdir)
    named.fit(None, toys.CONCEPTS[::-1])
    assert stale(workdir) == explanations and dead_links(workdir) == []
    assert "Explanations that are out of date: 1" in (workdir / "index.html").read_text()
    assert "000.png" in (workdir / "explanations" / "index.html").read_text()
    write_everything(named, photos)
    named.atlas(layers=["layer1"])
    assert stale(workdir) == explanations

    write_everything(named, photos)
    torch.save(toys.Net().state_dict(), tmp_path / "other.pt")
    other = coe.Run(workdir, checkpoint=tmp_path / "other.pt")
    other.fit()
    assert stale(workdir) == {
        "atlas.html",
        "atlas.json",
        *explanations,
    }
    write_everything(other, photos)
    assert not stale(workdir)
    for result in [*workdir.glob("*.html"), *workdir.glob("*.json"), *workdir.glob("expl*/*.*")]:
        assert "other.pt" in result.read_text(), result


def test_a_fits_classes_do_not_reach_an_audit_nor_an_audits_a_fit(named, photos):
    assert named.fit(photos, toys.CONCEPTS, classes=["red", "blue"]).class_names == ["red", "blue"]
    assert [row["name"] for row in named.audit().classes] == toys.CLASSES
    assert len(named.audit(classes=["red", "green"]).classes) == len(named.audit().classes) == 2
    assert named.fit().class_names == ["red", "blue"]


def receipt(run):
    return " ".join(json.loads((run.workdir / "receipt.json").read_text())["lines"])


def test_what_belongs_to_some_photos_moves_with_them_and_does_not_outlive_them(
    named, photos, tmp_path
):
    test = toys.write_photos(tmp_path / "unseen", count=2, start=50)
    named.fit(photos, toys.CONCEPTS, test_images=test, penalty=0.1)
    moved = photos.rename(tmp_path / "moved")
    assert coe.Run(named.workdir).fit(moved).metrics["images"] == {"train": 24, "test": 6}
    for remembered in (f"model={MODEL}", "test_images=unseen", "penalty=0.1", "concepts=word0, "):
        assert remembered in receipt(named)
    others = toys.write_photos(tmp_path / "others", start=100)
    assert named.fit(others).metrics["images"] == {"train": 24}
    assert "Not used, as it was for other photos: test_images=unseen." in receipt(named)


@pytest.mark.usefixtures("no_bgr_check")
def test_a_copied_project_never_falls_back_on_the_original(run, encoder, tmp_path):
    first = tmp_path / "first"
    photos = toys.write_photos(first / "data" / "photos")
    torch.save(toys.classifier()[0].state_dict(), first / "tuned.pt")
    workdir = first / "runs" / "a"
    coe.Run(workdir, MODEL, checkpoint=first / "tuned.pt", encoder=encoder).extract(photos)
    stored = json.loads((workdir / "run.json").read_text())
    assert (stored["checkpoint"], stored["images"]) == ("../../tuned.pt", "../../data/photos")

    def remembered(folder):
        settings = coe.Run(folder).folder.remembered()
        return settings.checkpoint, settings.images, settings.encoder

    second = shutil.copytree(first, tmp_path / "deeper" / "second")
    (second / "tuned.pt").unlink()
    expected = str(second / "tuned.pt"), str(second / "data" / "photos"), encoder
    assert remembered(second / "runs" / "a") == expected
    with pytest.raises(FileNotFoundError, match=r"second.tuned\.pt"):
        coe.Run(second / "runs" / "a").extract()
    alone = shutil.copytree(workdir, tmp_path / "elsewhere" / "runs" / "a")
    assert remembered(alone) == (str(first / "tuned.pt"), str(photos), encoder)


def test_a_run_notices_a_checkpoint_that_is_replaced_while_it_lives(run, photos, tmp_path):
    net, path = toys.classifier()[0], tmp_path / "tuned.pt"
    torch.save(net.state_dict(), path)
    run = coe.Run(run.workdir, MODEL, checkpoint=path)
    before = run.features(photos)[1]
    net.stem.weight.data *= 2
    torch.save(net.state_dict(), path)
    assert not np.allclose(run.features(photos)[1], before)


def test_only_the_concepts_that_a_page_shows_get_one(tmp_path):
    random = np.random.default_rng(0)
    features = random.normal(size=(100, 6))
    arrays = {"features": features, "targets": features @ random.normal(size=(6, 2000))}
    fit = coe.Run(tmp_path).fit_arrays(arrays | {"head_weight": random.normal(size=(3, 6))})
    pages = {f"site/{path.name}" for path in tmp_path.glob("site/concept-*")}
    assert {concept_page(reason.concept) for reason in fit.reasons(0)} <= pages
    assert len(pages) <= 3 * (10 + 12) and dead_links(tmp_path) == []


def test_an_atlas_loads_no_encoder_and_a_template_no_captioner(named, photos, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(models, "load_encoder", lambda _: pytest.fail("the encoder was loaded"))
        assert named.atlas(photos).summary()["images"] == 24
    monkeypatch.setattr(CaptionModel, "_write", lambda *_: pytest.fail("a caption was written"))
    assert named.explain(photos / "red" / "000.png").chain.narrative


def test_an_earlier_banks_tables_are_marked_or_moved(named, photos):
    workdir = named.workdir
    table = {"validity.csv": [["class", "concept"], ["red", "word0"]]}
    concepts, validity = Bank(toys.CONCEPTS, "test", tables=table).write(workdir)
    named.fit(photos, concepts)
    assert not stale(workdir)
    named.fit(photos, toys.CONCEPTS[1:])
    assert stale(workdir) == {"bank.txt"}
    Bank(toys.CONCEPTS[2:], "test").write(workdir)
    named.fit(photos, concepts)
    assert not stale(workdir) and not validity.exists()
    assert "word0" in (validity.parent / "earlier" / validity.name).read_text()


@pytest.mark.usefixtures("no_bgr_check")
def test_an_atlas_follows_the_labels(named, photos):
    named.atlas(photos)
    swapped = coe.Run(named.workdir, class_names=toys.CLASSES[::-1])
    assert swapped.explain(photos / "red" / "000.png").built_on == []
    swapped.load_atlas()
    images = json.loads((named.workdir / "atlas.json").read_text())["index"]["images"]
    assert {image["label"] for image in images if image["name"].startswith("red")} == {2}


def embed(workdir, spec):
    cache = Cache(workdir)
    return Extractor(cache).texts(LazyEncoder(cache, spec), ["fur"])


def test_one_file_in_two_architectures_is_two_encoders(tmp_path):
    import open_clip

    vision = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16}
    text = {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1}
    for name, quick in (("Twin", False), ("Twin-quickgelu", True)):
        config = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": text, "quick_gelu": quick}
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
        open_clip.add_model_config(tmp_path / f"{name}.json")
    torch.save(open_clip.create_model("Twin").state_dict(), tmp_path / "w.pt")
    plain, quick = (f"open_clip:{name}:{tmp_path / 'w.pt'}" for name in ("Twin", "Twin-quickgelu"))
    assert not np.array_equal(embed(tmp_path / "a", plain), embed(tmp_path / "a", quick))
    np.testing.assert_array_equal(embed(tmp_path / "a", quick), embed(tmp_path / "b", quick))


def test_another_tokenizer_is_another_encoder(tmp_path):
    folder = toys.save_tiny_siglip(tmp_path / "encoder")
    before = embed(tmp_path, f"hf:{folder}")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["f"], ids["z"] = ids["z"], ids["f"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert not np.allclose(embed(tmp_path, f"hf:{folder}"), before)


def test_a_new_version_of_an_algorithm_computes_afresh(run, photos, monkeypatch):
    first = run.fit(photos, toys.CONCEPTS)
    run.atlas(photos)
    monkeypatch.setattr(fitting, "FIT_VERSION", 99)
    monkeypatch.setattr(models, "rules_key", lambda: "other rules")
    assert run.fit().settings["key"] != first.settings["key"]
    assert run.explain(photos / "red" / "000.png").built_on == ["fit"]
    run.load_atlas()
    assert len(list(run.workdir.glob("cache/v1/channels-*"))) == 2


def cut_short(paths):
    for path in paths:
        path.write_bytes(path.read_bytes()[:200])


def test_damaged_files_are_made_again_or_come_with_a_remedy(named, photos, encoder):
    photo, workdir = photos / "red" / "000.png", named.workdir
    named.fit(photos, toys.CONCEPTS)
    named.atlas()
    expected = named.explain(photo)
    cut_short([*workdir.glob("cache/v1/views-*/*.jpg"), workdir / "atlas.json"])
    assert coe.Run(workdir).explain(photo).built_on == ["fit"]
    coe.Run(workdir).atlas()
    found = coe.Run(workdir).explain(photo)
    assert found.text == expected.text and found.picture.tobytes() == expected.picture.tobytes()

    cut_short([workdir / "model.npz"])
    with pytest.raises(ValueError, match="Fit again to replace it"):
        coe.Run(workdir).explain(photo)
    cut_short([workdir / "run.json"])
    with pytest.raises(ValueError, match=r"run\.json is damaged.*Give the model"):
        coe.Run(workdir)
    again = coe.Run(workdir, MODEL, encoder=encoder, class_names=toys.CLASSES)
    again.fit(photos, toys.CONCEPTS)
    assert again.explain(photo).text == expected.text
    assert len(list(workdir.glob("*.damaged"))) == 3


def test_moved_photos(named, photos, tmp_path):
    named.fit(photos, toys.CONCEPTS)
    named.load_atlas()
    expected = named.explain(photos / "red" / "000.png").text
    moved = photos.rename(tmp_path / "moved")
    shutil.rmtree(next(named.workdir.glob("cache/v1/views-*")))
    with pytest.raises(FileNotFoundError, match=r"no longer at.*--images"):
        coe.Run(named.workdir).fit()
    coe.Run(named.workdir).fit(moved)
    explanation = coe.Run(named.workdir).explain(moved / "red" / "000.png")
    assert explanation.text == expected
    assert isinstance(explanation.chain.nodes[0].patches[1].picture(), Image.Image)

    (tmp_path / "desk").mkdir()
    workdir, _ = (path.rename(tmp_path / "desk" / path.name) for path in (named.workdir, moved))
    assert coe.Run(workdir).fit().metrics["images"] == {"train": 24}


def test_a_read_only_folder_serves_what_it_holds(named, photos, monkeypatch):
    named.atlas(photos).describe()
    write_everything(named, photos)
    for photo in photos.rglob("*.png"):
        photo.chmod(0o444)  # which makes them look new
    original = Path.open

    def refusing(path, mode="r", *arguments, **options):
        if "w" in mode:
            raise OSError(errno.EROFS, "Read-only file system")
        return original(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", refusing)
    write_everything(coe.Run(named.workdir), photos)
    with pytest.raises(PermissionError, match=r"read-only.*work in a copy"):
        coe.Run(named.workdir).fit(None, [*toys.CONCEPTS, "new"])
