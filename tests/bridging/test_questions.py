"""The user's own questions: a phrase, example photos, or an edit."""

import dataclasses
import json
import shutil

import coe_experiments as coe
import numpy as np
import pytest
from coe_experiments.cues import masks
from coe_experiments.language.local.locating import PhraseFinder
from coe_experiments.pipelines.audit import auditing, decisions, errors, verdict
from PIL import Image, ImageDraw
from scipy import stats
from skimage import data
from torchvision import transforms

from tests import toys
from tests.commands.shell import command
from tests.inside import model_of

CORNER = 32, 32, 48, 48


def tagged(picture):
    picture = picture.copy()
    ImageDraw.Draw(picture).rectangle(CORNER, "yellow")
    return picture


def reddened(picture):
    return Image.blend(picture, Image.new("RGB", picture.size, "red"), 0.7)


def untouched(picture):
    return np.asarray(picture)


def write_examples(folder, edit=tagged):
    folder.mkdir()
    for seed in range(8):
        edit(toys.photo(seed % 3, 500 + seed)).save(folder / f"{seed}.png")
    return folder


@pytest.fixture(scope="module")
def audited_once(tmp_path_factory, encoder):
    """The green photos have a yellow tag, which the model has learnt."""
    root = tmp_path_factory.mktemp("asked")
    photos = toys.write_photos(root / "photos", 24)
    for path in photos.glob("green/*"):
        tagged(toys.photo(int(path.stem) % 2 * 2, 900 + int(path.stem))).save(path)
    model = toys.trained_on(photos)
    given = {"preprocess": toys.preprocess, "class_names": sorted(toys.CLASSES), "encoder": encoder}
    coe.Run(root / "run", model, **given).audit(photos)
    return root, model, given


@pytest.fixture
def audited(audited_once, tmp_path):
    root, model, given = audited_once
    shutil.copytree(root, tmp_path / "project")
    return coe.Run(tmp_path / "project" / "run", model, **given)


def test_an_edit_is_tried_against_the_unedited_photo_and_joins_the_audit(audited, monkeypatch):
    before = audited.load_audit()
    monkeypatch.setattr(auditing, "find_candidates", None)  # the audit is not run again
    answer = audited.ask(edit=reddened)
    first = answer.findings[0]
    assert answer.text.startswith('The model relies on the edit "reddened" for "red".')
    assert (first.class_name, first.followed, first.added.control_flipped) == ("red", True, 0)
    assert first.undecided and not answer.classes

    after = audited.load_audit()
    assert [one for one in after.findings if not one.question] == before.findings
    assert [one.text for one in after.answers] == [answer.text]
    assert after.answers[0].findings == answer.findings
    assert "Your questions" in (audited.workdir / "audit.html").read_text()
    assert "relies on the edit" in answer._repr_html_()


def test_what_the_model_ignores_is_an_answer_with_a_bound(audited):
    answer = audited.ask(edit=untouched)
    added = answer.findings[0].added
    bound = stats.binomtest(0, added.photos).proportion_ci(0.95, "exact").high
    assert added.flipped == 0 and added.photos >= 32
    assert answer.text.startswith("No class was shown to rely on")
    assert f"at most {bound:.0%} of such photos" in answer.text


def test_masks_say_where_a_thing_is_that_no_class_has(audited, tmp_path):
    def barred(picture):
        ImageDraw.Draw(picture).rectangle((0, 0, 47, 15), "white")
        return picture

    examples = write_examples(tmp_path / "bars", barred)
    rows = [f"{seed}.png,0,0,47,15" for seed in range(8)]
    (tmp_path / "boxes.csv").write_text("\n".join(["image,left,top,right,bottom", *rows]))
    answer = audited.ask(examples=examples, example_masks=tmp_path / "boxes.csv")
    assert "tried for the classes that it lifted most" in answer.text
    np.testing.assert_allclose(answer.places[0].box, (0, 0, 1, 1 / 3), atol=0.02)
    assert answer.findings and all(one.places[0].image in str(rows) for one in answer.findings)

    (tmp_path / "boxes.csv").write_text("\n".join(["image,left,top,right,bottom", *rows[1:]]))
    with pytest.raises(ValueError, match=r"marks nothing .* of 0\.png"):
        audited.ask(examples=examples, example_masks=tmp_path / "boxes.csv")


def test_later_audits_ask_again_and_decisions_apply(audited, tmp_path):
    write_examples(audited.workdir.parent / "tags")
    audited.ask(examples=audited.workdir.parent / "tags")
    audited.ask(edit=lambda picture: picture)
    finding = audited.ask(edit=reddened).findings[0]
    said = [decisions.about(finding) | {"fair": False}]
    (tmp_path / "said.json").write_text(json.dumps({"format_version": 2, "decisions": said}))
    stored = json.loads((audited.workdir / "run.json").read_text())["audit"]["questions"]
    assert [stored[0]["examples"], stored[2]["edit"]] == ["../tags", f"python:{__name__}:reddened"]

    with pytest.MonkeyPatch.context() as another_process:
        another_process.setattr("coe_experiments.cues.checks.edit._IN_MEMORY", {})
        audit = audited.audit(decisions=tmp_path / "said.json")
    assert [one.question for one in audit.answers] == ['the thing in "tags"', finding.question]
    assert '<lambda>" is left out' in " ".join(audit.made_from["assumptions"])
    assert [one.suspect for one in audit.answers[1].findings if one.followed] == [True]

    shutil.rmtree(audited.workdir.parent / "tags")
    with pytest.raises(FileNotFoundError, match="--forget"):
        audited.audit()
    audit = audited.forget(examples=audited.workdir.parent / "tags")
    assert not any("tags" in (one.question or "") for one in audit.findings)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "exactly one"),
        ({"phrase": "  "}, "exactly one"),
        ({"phrase": "water", "edit": reddened}, "exactly one"),
        ({"phrase": "water", "example_masks": "masks"}, "go with examples"),
        ({"edit": "glare"}, "python:MODULE:FUNCTION"),
        ({"edit": "python:nowhere:glare"}, "Cannot import the edit"),
        ({"edit": lambda picture: None}, "must return a PIL image"),
        ({"examples": [toys.photo(0, 0), toys.photo(0, 1)]}, "4 to 32 different example photos"),
    ],
)
def test_a_bad_question_is_refused_and_not_remembered(audited, given, message):
    with pytest.raises(ValueError, match=message):
        audited.ask(**given)
    assert not audited.folder.remembered().audit.questions


def test_the_command_audits_first_and_sets_the_status(tmp_path, encoder, capsys):
    (tmp_path / "classes.txt").write_text("\n".join(toys.CLASSES))
    flags = {"model": "python:tests.toys:classifier", "encoder": encoder}
    flags |= {"images": toys.write_photos(tmp_path / "photos", 20), "workdir": tmp_path / "run"}
    flags |= {"class_names": tmp_path / "classes.txt"}
    line = " ".join(["coe ask", *(f"--{name}={value}" for name, value in flags.items())])
    with pytest.raises(SystemExit) as stopped:
        command(f"{line} '--phrase=<b>water' --fail_on_suspect")
    printed = capsys.readouterr().out
    assert stopped.value.code == 5 and "Review before shipping" in printed
    assert "The encoder does not know these photos" in printed
    assert "<b>water" not in (tmp_path / "run" / "audit.html").read_text()


def test_an_outvoted_photo_is_doubtful_only_without_another_account_of_it():
    class Stub:
        keys, class_names = ["cued", "unusual", "wrong"], ["a", "b"]

        def describe(self, row):
            return {"image": self.keys[row]}

        def sees(self, key):
            return int(key != "unusual")

        def has_a_cue_of(self, key, index):
            return key == "cued"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(errors, "_outvoted", lambda _: [(0, 1), (1, 1), (2, 1)])
        doubtful, unusual = errors.outvoted_photos(Stub(), Stub(), Stub())
    assert [[one["image"] for one in some] for some in (doubtful, unusual)] == [
        ["wrong"],
        ["cued", "unusual"],
    ]


def test_scenery_is_continued_by_its_own_pixels_alone():
    pixels = np.random.default_rng(0).integers(0, 100, (112, 112, 3), np.uint8)
    mask = masks.box_mask((0, 0.6, 0.7, 1))
    pixels[~mask] = 255
    filled = np.asarray(masks.continued(Image.fromarray(pixels), mask))
    assert filled.max() < 100 and np.array_equal(filled[70:, :75], pixels[70:, :75])
    assert filled[:50].std() > 25  # it keeps the texture, where a blur would not


def cat_on(backdrop, seed):
    """A cat's face in the middle of a tinted crop of one of scikit-image's textures."""
    left, top = np.random.default_rng(seed).integers(0, 288, 2)
    grey = getattr(data, backdrop)()[top : top + 224, left : left + 224, None]
    tint = (0.5, 1, 0.3) if backdrop == "grass" else (1.3, 0.75, 0.6)
    picture = Image.fromarray((grey * tint).clip(0, 255).astype(np.uint8))
    picture.paste(Image.fromarray(data.chelsea()[:300, 90:390]).resize((96, 96)), (64, 64))
    return picture


@pytest.mark.pretrained
def test_a_phrase_is_located_where_it_is_true_and_nowhere_else(tmp_path):
    cat_on("grass", 0).save(tmp_path / "lawn.png")
    cat_on("brick", 0).save(tmp_path / "wall.png")
    run = coe.Run(tmp_path / "run", toys.Net(), preprocess=transforms.ToTensor())
    models = model_of(run).cached
    lawn, wall = models.extract([tmp_path / "lawn.png", tmp_path / "wall.png"]).keys
    finder, face = PhraseFinder(models), masks.box_mask(np.array([64, 64, 160, 160]) / 224)
    grass, cat = finder.mask("grass", lawn), finder.mask("cat", lawn)
    assert grass[~face].mean() > 0.8 and grass[face].mean() < 0.2
    assert cat[face].mean() > 0.7 and masks.share_within(finder.subject(lawn), face) > 0.7
    assert [finder.mask(phrase, wall) for phrase in ("grass", "water", "violin")] == [None] * 3
    assert finder.is_scenery("a green lawn") and not finder.is_scenery("cat")


def test_a_verdict_names_each_class_s_scenery_and_the_photos_to_collect(audited):
    (region, *_) = [one for one in audited.load_audit().findings if one.added]
    scenery = {"kind": "surroundings", "followed": True, "unfair": None, "suspect": False}
    places = [("diving", '"water"'), ("diving", '"sand"'), ("climbing", '"rock"')]
    review = verdict._review(
        [dataclasses.replace(region, class_name=k, title=t, **scenery) for k, t in places]
    )
    assert '"diving" relies on "water" and "climbing" relies on "rock"' in review.verdict
    assert '"diving" with no "water" and "climbing" with no "rock"' in review.next_step
    assert "--examples" in review.next_step and "1 more thing is" in review.verdict
