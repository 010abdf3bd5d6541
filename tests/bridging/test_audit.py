"""Audits of a toy model that has learnt a planted cue, with the real encoder."""

import contextlib
import dataclasses
import itertools
import json
import shutil
import types

import coe_experiments as coe
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from coe_experiments.cues.checks import palette
from coe_experiments.cues.checks.processing import Processing
from coe_experiments.cues.masks import mask_from, mask_text
from coe_experiments.cues.search import ClassSearch, SearchContext
from coe_experiments.language import boxes
from coe_experiments.language.vocabulary.lexicon import open_vocabulary
from coe_experiments.language.vocabulary.words import is_place_or_material
from coe_experiments.pipelines.audit import decisions, findings, repairing, witness
from coe_experiments.pipelines.audit.audited import AuditedSet
from coe_experiments.workdir.cached import CachedModels
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from skimage import data
from torchvision import transforms

import bridge
from bridge.photos.preprocessing import Preprocessing
from bridge.progress import REPORTER
from tests import toys
from tests.commands import shell
from tests.inside import model_of, taken_in
from tests.shapes import CLASSES, PREPROCESS, STAMP, factory, grainy, shape, stamped, trained, write

MODEL = "python:tests.shapes:factory"
ADDED = findings.Outcome(24, 9, 0, 0.4, 0.05, [0.2, 0.6])
FOLLOWED = findings.Finding(
    "a", "", "pattern", False, 1, None, 1, None, None, ADDED, [], [], [], {}, True, peculiarity=0.4
)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    root = tmp_path_factory.mktemp("planted")
    photos = write(root / "photos", stamped)
    torch.save(trained(photos).state_dict(), root / "tuned.pt")
    shutil.copy(photos / "train/square/3.png", photos / "val/square/copy.png")
    stamped(shape(1, 200)).save(photos / "val/square/stamped.png")
    shape(1, 201).save(photos / "train/circle/mislabelled.png")
    run = coe.Run(root / "run", MODEL, checkpoint=root / "tuned.pt")
    return run, run.audit(photos), root


@pytest.fixture(scope="module")
def fitted(planted):
    """A copy that has a fit too, and so has had the encoder's pass."""
    shutil.copytree(planted[0].workdir, planted[2] / "fitted")
    run = coe.Run(planted[2] / "fitted", trust_encoder=True)  # the shapes are too small for it
    return run, run.fit()


@pytest.fixture
def copied(planted, tmp_path):
    """The audited run, to be changed."""
    shutil.copytree(planted[0].workdir, tmp_path / "copy")
    return coe.Run(tmp_path / "copy")


def answers_of(checkpoint, pictures):
    model, _ = factory()
    model.load_state_dict(torch.load(checkpoint))
    logits = model.eval()(torch.stack([PREPROCESS(picture.convert("RGB")) for picture in pictures]))
    return [CLASSES[index] for index in logits.argmax(1)]


@pytest.mark.pretrained
def test_a_planted_stamp_is_the_first_finding(planted):
    run, audit, _ = planted
    first = json.loads((run.workdir / "audit.json").read_text())["findings"][0]
    assert (first["class"], first["suspect"], first["kind"]) == ("circle", True, "mark")
    assert first["where"] == "in the lower right corner" and "Do not ship" in audit.verdict
    for place in first["places"]:
        assert place["image"].startswith("train/circle/")
        np.testing.assert_allclose(place["box"], np.divide(STAMP, 224), atol=0.07)
    assert first["added"]["flipped"] > first["added"]["control_flipped"]
    assert coe.Audit.load(run.workdir / "audit.json").findings[0].added == audit.findings[0].added


@pytest.mark.pretrained
def test_the_pictures_of_a_trial_get_the_answers_that_stand_under_them(planted):
    run, audit, root = planted
    (suspect,) = audit.suspects
    example = suspect.examples[0]
    assert example.given and example.answers == ["square", "circle", "square"]
    pictures = [Image.open(run.workdir / name) for name in example.pictures]
    assert answers_of(root / "tuned.pt", pictures) == example.answers
    assert suspect.followed and suspect.unfair and suspect.places[0].outline.startswith("M")


@pytest.mark.pretrained
def test_the_verdict_follows_a_decision_on_later_runs(planted, copied, tmp_path):
    """Without its test photos, on which a model that goes by the stamp is at chance."""
    path = decide_all(tmp_path / "decisions.json", planted[1].findings)
    training = planted[2] / "photos" / "train"
    for audit in (copied.audit(training, decisions=path), coe.Run(copied.workdir).audit()):
        assert audit.outcome == "clear" and not audit.suspects
        assert [(f.kind, f.followed) for f in audit.findings if f.unfair] == [("mark", True)]
    with pytest.raises(ValueError, match="has no suspect"):
        copied.repair()


def decide_all(path, findings, unfair=None):
    said = [decisions.about(finding) | {"fair": finding is not unfair} for finding in findings]
    path.write_text(json.dumps({"format_version": 2, "decisions": said}))
    return path


def test_what_nobody_has_judged_is_for_review_until_decisions_settle_it(tmp_path, run):
    audit = run.audit(toys.write_photos(tmp_path / "photos", 20))
    waiting, path = audit.undecided, tmp_path / "decisions.json"
    assert audit.outcome == "review" and "does not know these photos" in str(audit.made_from)
    assert waiting[0] is audit.findings[0] and waiting[0].title in audit.verdict
    # A subject's own colour is one finding, and not a palette too.
    assert sorted(finding.class_name for finding in waiting) == sorted(toys.CLASSES)
    assert all(f"{finding.class_name} area" in finding.title for finding in waiting)
    assert run.audit(decisions=decide_all(path, waiting[1:])).outcome == "review"
    assert run.audit(decisions=decide_all(path, waiting)).outcome == "clear"
    audit = run.audit(decisions=decide_all(path, waiting, unfair=waiting[1]))
    assert [(f.class_name, f.title) for f in audit.suspects] == [
        (waiting[1].class_name, waiting[1].title)
    ]


def test_decisions_carry_over_to_a_retrained_model_and_to_nothing_else(tmp_path, run, encoder):
    photos, path = toys.write_photos(tmp_path / "photos", 20), tmp_path / "decisions.json"
    run.audit(decisions=decide_all(path, run.audit(photos).undecided))
    with torch.random.fork_rng():
        torch.manual_seed(1)
        body = toys.Net().eval()
    again = coe.Run(
        run.workdir,
        toys.trained_on(photos, body),
        preprocess=toys.preprocess,
        class_names=sorted(toys.CLASSES),
    ).audit()
    regions = [one for one in again.findings if one.edit["aspect"] == "pattern"]
    assert sorted(one.class_name for one in regions if one.fair) == sorted(toys.CLASSES)
    assert not any(one.undecided for one in regions) and not again.other_decisions

    stored = json.loads(path.read_text())
    for decision in stored["decisions"]:  # each now lies where its finding does not
        decision["masks"] = {
            key: mask_text(~mask_from(own)) for key, own in decision["masks"].items()
        }
    path.write_text(json.dumps(stored))
    audit = coe.Run(run.workdir, toys.classifier, class_names=toys.CLASSES).audit()
    assert audit.outcome == "review" and "fits no finding" in str(audit.made_from)
    assert not any(one.fair for one in audit.findings if one.followed)
    assert stored["decisions"][0] in audit.other_decisions


def test_a_review_stops_a_pipeline_with_its_own_status(tmp_path, encoder):
    given = {
        "model": "python:tests.toys:classifier",
        "encoder": encoder,
        "workdir": tmp_path / "run",
    }
    (tmp_path / "classes.txt").write_text("\n".join(toys.CLASSES))
    given |= {
        "images": toys.write_photos(tmp_path / "photos", 20),
        "class_names": tmp_path / "classes.txt",
    }
    done = shell.coe("audit", fails=True, fail_on_suspect=True, **given)
    assert done.returncode == 5 and "Review before shipping" in done.stdout


@pytest.mark.parametrize("unreadable", [20, 11])
def test_a_class_whose_photos_cannot_be_read_is_untested(tmp_path, run, unreadable):
    photos = toys.write_photos(tmp_path / "photos", 20)
    for path in sorted(photos.glob("blue/*"))[:unreadable]:
        path.write_bytes(b"not a photo" + path.name.encode())
    audit = run.audit(photos)
    assert audit.outcome == "no verdict" and '"blue" could not be read' in audit.verdict
    assert [(row["tested"], row["unreadable"]) for row in audit.classes] == [
        (True, 0),
        (True, 0),
        (False, unreadable),
    ]


def test_boxes_of_another_scale_stop_the_audit_and_are_not_remembered(tmp_path, run):
    photos = toys.write_photos(tmp_path / "photos")
    rows = [f"{path.parent.name}/{path.name},20,20,150,150" for path in photos.glob("*/*")]
    (tmp_path / "boxes.csv").write_text("\n".join(["image,left,top,right,bottom", *rows]))
    with pytest.raises(ValueError, match=r"reach off their photos: .* is 48 × 48"):
        run.audit(photos, subject=tmp_path / "boxes.csv")
    assert run.folder.remembered().audit.subject is None


def test_an_audit_reports_progress_between_any_two_rounds_of_work(tmp_path, run, monkeypatch):
    events, bar = [], types.SimpleNamespace(update=lambda _=1: events.append("progress"))
    features_of = CachedModels.features_of_views
    monkeypatch.setattr(
        CachedModels,
        "features_of_views",
        lambda *given: events.append("work") or features_of(*given),
    )
    token = REPORTER.set(lambda *_: contextlib.nullcontext(bar))
    try:
        run.audit(toys.write_photos(tmp_path / "photos"))
    finally:
        REPORTER.reset(token)
    assert events.count("work") > 10 and ("work", "work") not in itertools.pairwise(events)


def test_metadata_adds_leaks_slices_and_a_reason(tmp_path, run):
    photos = toys.write_photos(tmp_path / "photos", 20)
    names = [path.relative_to(photos).as_posix() for path in sorted(photos.glob("*/*"))]
    rows = [f"{name},{'north' if name.startswith('red') else 'south'}" for name in names]
    (tmp_path / "sites.csv").write_text("\n".join(["image,site", *rows]))
    audit = run.audit(photos, metadata=tmp_path / "sites.csv")
    assert {"class": "red", "through": 'the column "site"', "auc": 1} in audit.leaks
    assert [(row["value"], row["photos"]) for row in audit.slices] == [("north", 20), ("south", 40)]
    assert sum(row["right"] for row in audit.slices) == np.trace(audit.confusion["counts"])
    (suspect,) = audit.suspects  # the south has two palettes, so neither is the site's
    assert suspect.class_name == "red" and '"north"' in suspect.unfair


def test_what_lies_outside_the_outlined_subject_is_a_suspect(tmp_path, run):
    photos = toys.write_photos(tmp_path / "photos", 20)
    rows = [f"{path.parent.name}/{path.name},0,0,9,9" for path in photos.glob("*/*")]
    (tmp_path / "boxes.csv").write_text("\n".join(["image,left,top,right,bottom", *rows]))
    audit = run.audit(photos, subject=tmp_path / "boxes.csv")
    assert {f.class_name for f in audit.suspects if f.name == "surroundings"} == set(toys.CLASSES)
    assert audit.verdict.startswith("Check before shipping")


def test_too_few_photos_or_a_model_at_chance_get_no_verdict(tmp_path, run):
    audit = run.audit(toys.write_photos(tmp_path / "few", 4))
    assert audit.outcome == "no verdict" and "too few photos" in audit.verdict
    for number in range(60):
        (folder := tmp_path / "mixed" / toys.CLASSES[number // 20]).mkdir(
            parents=True, exist_ok=True
        )
        toys.photo(number % 3, number).save(folder / f"{number}.png")
    audit = run.audit(tmp_path / "mixed")
    assert audit.outcome == "no verdict" and "better than chance" in audit.verdict


@pytest.mark.pretrained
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


@pytest.mark.pretrained
def test_example_photos_find_the_stamp_in_its_class_and_place(planted, copied):
    examples = [stamped(shape(seed % 2, 500 + seed)) for seed in range(8)]
    answer = copied.ask(examples=examples)
    (finding,) = answer.findings
    assert (finding.class_name, finding.followed) == ("circle", True)
    assert [row["found"] for row in answer.classes] == [16, 1]  # and the stamped square
    for place in answer.places:
        np.testing.assert_allclose(place.box, np.divide(STAMP, 224), atol=0.15)
    assert copied.repair(answer.numbers[0]).flipped_after == 0


@pytest.mark.pretrained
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


@pytest.mark.pretrained
def test_a_repair_that_fails_its_check_writes_counter_examples_instead(
    planted, copied, tmp_path, monkeypatch
):
    monkeypatch.setattr(repairing, "unlearn", lambda weight, bias, *_: (weight, bias))
    with pytest.raises(coe.RepairFailedError, match="more than a fifth") as failed:
        copied.repair(0, tmp_path / "fixed.pt")
    assert not (tmp_path / "fixed.pt").exists() and failed.value.repair.output is None
    table = copied.workdir / "counter-examples" / "counter-examples.csv"
    rows = [line.split(",") for line in table.read_text("utf-8-sig").splitlines()[1:]]
    squares = [Image.open(table.parent / row[0]) for row in rows if row[1:3] == ["square", "given"]]
    assert answers_of(planted[2] / "tuned.pt", squares).count("circle") > len(squares) / 2


@pytest.mark.parametrize(
    ("after", "evenly_right", "failure"),
    [(4, 96, None), (5, 100, "more than a fifth"), (0, 95, "costs 5 points")],
)
def test_a_repair_fails_beyond_a_fifth_of_the_flips_or_at_five_points(after, evenly_right, failure):
    evenly = {"photos": 100, "before": 100, "after": evenly_right}
    found = coe.Repair("it", "a", "out.pt", True, [], 50, 20, after, 0.1, evenly, {}).failure
    assert found is None if failure is None else failure in found


@pytest.mark.pretrained
def test_a_repair_refuses_an_audit_of_other_photos(planted, copied):
    added = planted[2] / "photos/train/square/added.png"
    shape(1, 400).save(added)
    try:
        with pytest.raises(ValueError, match=r"changed since the audit, such as .*added\.png"):
            copied.repair(0)
    finally:
        added.unlink()


@pytest.mark.pretrained
def test_a_finding_of_format_1_goes_through_the_trial(planted, copied):
    stored = planted[1].to_json()
    names, masks = {key: name for name, key, _ in stored.pop("photos")}, {}
    for key, mask in stored["findings"][0]["edit"]["masks"].items():
        masks[names[key]] = mask
    harmless = {"change": "blur", "amounts": [0.01], "images": list(masks)}
    stored["findings"] = [stored["findings"][0] | {"edit": e} for e in ({"masks": masks}, harmless)]
    (copied.workdir / "audit.json").write_text(json.dumps(stored | {"format_version": 1}))
    with pytest.raises(ValueError, match="not shown to change"):
        copied.repair(1)
    assert copied.repair(0).flipped_after == 0


@pytest.mark.pretrained
def test_a_channel_or_a_concept_can_be_removed(planted, fitted):
    (_, audit, root), (run, _) = planted, fitted
    channel = audit.findings[0].channels[0]
    run.fit(concepts=["logo", "circle", "square"])
    targets = [{"channel": channel}, {"channel": f"layer4:{channel}"}, {"concept": "logo"}]
    for number, target in enumerate(targets):
        done = run.repair(output=root / f"{number}.pt", **target)
        assert done.class_name == "circle" and done.effect_remaining < 0.9
    for target, message in (({"channel": "layer4:512"}, "0 to 511"), ({"finding": 99}, "not 99")):
        with pytest.raises(ValueError, match=message):
            run.repair(output=root / "never.pt", **target)


@pytest.mark.pretrained
def test_a_narrative_names_the_stamp_that_caused_an_error(planted, fitted, run):
    _, _, root = planted
    shutil.copytree(root / "run", root / "explained")
    shutil.copytree(fitted[0].workdir / "cache", root / "explained/cache", dirs_exist_ok=True)
    run = coe.Run(root / "explained", MODEL, checkpoint=root / "tuned.pt", trust_encoder=True)
    run.atlas(root / "photos", layers=["layer4"])
    explanation = run.explain(root / "photos/val/square/stamped.png")
    (what_if,) = explanation.what_ifs
    assert what_if.answers == ["circle", "square", "circle"]
    assert explanation.text.endswith("The audit found that cause to be a shortcut.")
    assert explanation.trial.answers == what_if.answers
    opening, name, place = explanation.text.split('"')[4:7]
    assert opening == ", mainly because of the " and name in ("logo", "coloured square patch")
    assert place.startswith(" in the lower right corner. With that occluded")


@pytest.mark.pretrained
def test_a_built_in_word_that_the_stamp_raises_takes_the_findings_name(planted, fitted):
    fit, name = fitted[1], planted[1].findings[0].name
    strongest = fit.reasons("circle")[0]
    assert strongest.concept.startswith(name) and strongest.value > 0


@pytest.mark.pretrained
def test_a_look_alike_of_the_class_is_no_other_thing(planted):
    model = model_of(planted[0])
    vocabulary = open_vocabulary(model.extractor, model.encoder, ["French horn"])
    words = set(np.array(vocabulary.texts)[vocabulary.look_alikes(0)])
    assert "saxophone" in words and not words & {"french horn", "ruler", "brick wall"}


@pytest.mark.pretrained
def test_a_pipeline_can_stop_on_a_suspect(planted, capsys):
    with pytest.raises(SystemExit) as stopped:
        shell.command(f"coe audit --workdir={planted[0].workdir} --fail_on_suspect")
    printed = capsys.readouterr().out
    assert stopped.value.code == 3 and "Do not ship" in printed and "Not tested" in printed


def test_a_colour_cast_is_found_without_labels_and_given_no_origin(tmp_path, run):
    (tmp_path / "flat").mkdir()
    for number in range(60):
        photo = toys.photo(number % 3, number)
        tinted = Image.blend(photo, Image.new("RGB", photo.size, "lime"), 0.4)
        (tinted if number % 3 == 1 else photo).save(tmp_path / "flat" / f"{number}.png")
    audit = run.audit(tmp_path / "flat")
    (cast,) = [one for one in audit.undecided if one.class_name == "green"]
    assert cast.followed and cast.name == "green colour cast" and "camera" not in audit.text
    assert audit.outcome == "review"  # with no witness, it could be the subject's own colour


def test_clipped_levels_are_evidence_without_a_witness(tmp_path, run):
    photos = toys.write_photos(tmp_path / "photos", 20)
    for path in photos.glob("green/*"):
        ImageOps.autocontrast(Image.open(path), cutoff=25).save(path)
    (clipped,) = [one for one in run.audit(photos).findings if one.name == "clipped contrast"]
    assert (clipped.class_name, clipped.unfair) == ("green", palette.CLIPPED)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("Forest", True), ("grass", True), ("gravel", True), ("fishing", False), ("golf ball", False)],
)
def test_a_class_can_itself_be_scenery(name, expected):
    assert is_place_or_material(name) == expected


def test_a_tint_that_moves_the_witness_is_no_suspect():
    cast = dataclasses.replace(FOLLOWED, kind="whole photo", unfair="Shifted.", suspect=True)
    for pull, is_suspect in ((0.1, True), (0.35, False)):
        judged = witness.judged(cast, findings.WitnessReading(8, 7, 1, pull), may_be_natural=True)
        assert (judged.suspect, judged.undecided) == (is_suspect, not is_suspect)


@pytest.mark.pretrained
def test_a_trace_of_processing_is_found_without_labels(tmp_path, encoder):
    photos = write(
        tmp_path / "photos", lambda picture: picture.resize((40, 40)).resize((224, 224)), grainy
    )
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
    (suspect,) = audit.suspects
    assert suspect.class_name == "circle" and suspect.name in ("low resolution", "blur")
    assert audit.confusion is None and "no folders that name classes" in audit.text


@pytest.mark.pretrained
def test_a_training_photo_takes_an_overlay_as_a_crop(planted):
    run, _, root = planted
    model, dataset, *_ = taken_in(run)
    photos = AuditedSet(dataset, model.cached).photos
    keys = model.extractor.identify([root / f"photos/train/square/{n}.png" for n in (0, 1)])
    cropping = photos.cropping(keys[:1])
    crop, whole = (np.asarray(some.view(keys[0]), float) for some in (cropping, photos))
    corners = [whole[y : y + 72, x : x + 72].mean(axis=(0, 1)) for y in (0, 24) for x in (0, 24)]
    assert np.abs(corners - crop.mean(axis=(0, 1))).max(axis=1).min() < 0.5 < np.std(crop - whole)
    expected = [photos.features_of([cropping.view(keys[0])])[0], photos.features(keys)[1]]
    np.testing.assert_allclose(cropping.features(keys), expected, atol=1e-5)


@pytest.mark.pretrained
def test_unknown_processing_is_the_first_thing_to_review(tmp_path, encoder):
    def hatched(picture):
        stripes = np.indices(picture.size).sum(axis=0) // 4 % 2 * 60 - 30
        return Image.fromarray((picture + stripes[..., None]).clip(0, 255).astype(np.uint8))

    photos = write(tmp_path / "photos", hatched, grainy)
    given = {"preprocess": PREPROCESS, "encoder": encoder, "class_names": CLASSES}
    audit = coe.Run(tmp_path / "run", trained(photos), **given).audit(photos / "train")
    first = audit.findings[0]
    assert (audit.outcome, first.class_name, first.name) == ("review", "circle", "fine detail")


def scribbled(picture):
    """No two photos have the same scribble."""
    points = np.random.default_rng(np.asarray(picture).sum()).uniform(110, 185, (9, 2))
    ImageDraw.Draw(picture).line(points.ravel().tolist(), "cyan", 9, "curve")
    return picture


@pytest.mark.pretrained
def test_the_witness_accuses_a_cue_that_is_never_the_same_twice(tmp_path):
    """The model goes by the scribble alone. The encoder knows the shapes' colours."""

    def save(folder, seeds, colours, cue):
        (tmp_path / folder).mkdir(parents=True)
        for seed, colour in zip(seeds, itertools.cycle(colours)):
            photo = shape(seed % 2, seed)
            photo.paste(colour, mask=Image.fromarray(np.asarray(photo).min(axis=2) > 125))
            cue(grainy(photo)).save(tmp_path / folder / f"{seed}.png")

    save("taught/train/a", range(16), ["red", "yellow"], scribbled)
    save("taught/train/b", range(16), ["red", "yellow"], Image.Image.copy)
    save("photos/red", range(100, 124), ["red"], scribbled)
    save("photos/yellow", range(200, 224), ["yellow"], Image.Image.copy)
    model = trained(tmp_path / "taught")
    model.fc.bias.data += torch.tensor([-1.0, 1.0])  # or any seam would pass for a scribble
    run = coe.Run(tmp_path / "run", model, preprocess=PREPROCESS, class_names=["red", "yellow"])
    first = run.audit(tmp_path / "photos").findings[0]
    assert (first.class_name, first.kind, first.unfair) == ("red", "pattern", witness.KEPT)
    assert first.suspect and first.witness.kept > first.witness.followed
    for place in first.places:
        assert 0.2 < min(place.box[:2]) < 0.66 < min(place.box[2:])  # it, and not the shape


@pytest.mark.parametrize(
    ("changes", "reading", "kind", "standing"),
    [
        ({}, (8, 7, 0, 0.1), "pattern", "suspect"),
        ({}, (8, 2, 6, 0.8), "subject", None),
        ({"question": '"ruler"'}, (8, 2, 6, 0.8), "pattern", "undecided"),
        ({}, (8, 6, 1, 0.35), "pattern", "undecided"),
        ({}, (8, 7, 0, 0.5), "pattern", "undecided"),  # it is moved, and never follows
        ({}, (8, 7, 1, 0.65), "subject", None),  # it sees both subjects
        ({}, (8, 2, 0, 0.1), "pattern", "undecided"),  # the edit hid the photo's own subject
        ({}, (5, 5, 0, 0.0), "pattern", "undecided"),  # too few flips
        ({"kind": "whole photo"}, (8, 5, 2, 0.6), "whole photo", "undecided"),
        ({"kind": "whole photo"}, (8, 1, 7, 0.1), "subject", None),
        ({"peculiarity": 0.0}, (8, 8, 0, 0.0), "pattern", "undecided"),
        ({"followed": False}, (8, 8, 0, 0.0), "pattern", "undecided"),
        ({"kind": "surroundings"}, (8, 8, 0, 0.0), "surroundings", "undecided"),
        ({"kind": "surroundings"}, (8, 0, 8, 1.0), "surroundings", "undecided"),
        ({"kind": "subject"}, (8, 8, 0, 0.0), "pattern", "suspect"),  # a tag within the user's box
        ({"kind": "mark", "unfair": "A copy.", "suspect": True}, (2, 0, 0, 0.0), "mark", "suspect"),
        ({"kind": "mark", "unfair": "A copy.", "suspect": True}, (8, 0, 8, 1), "mark", "undecided"),
        ({"kind": "mark", "unfair": "A copy.", "suspect": True}, (8, 7, 0, 0.5), "mark", "suspect"),
    ],
)
def test_what_the_witness_saw_decides_a_findings_standing(changes, reading, kind, standing):
    judged = witness.judged(
        dataclasses.replace(FOLLOWED, **changes), findings.WitnessReading(*reading)
    )
    assert judged.kind == kind
    assert (judged.suspect, judged.undecided) == (standing == "suspect", standing == "undecided")


def speckled(picture):
    noise = np.random.default_rng(0).normal(0, 15, (picture.height, picture.width, 1))
    return Image.fromarray((picture + noise).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (lambda photo: photo.filter(ImageFilter.UnsharpMask(2, 250, 0)), "sharpening"),
        (speckled, "noise or grain"),
    ],
)
def test_added_detail_is_named_by_the_process_that_closes_the_gap(tmp_path, encoder, edit, name):
    scene, random = Image.fromarray(data.astronaut()), np.random.default_rng(0)
    for number, (left, top) in enumerate(random.integers(0, 288, (24, 2))):
        photo, folder = scene.crop((left, top, left + 224, top + 224)), toys.CLASSES[number % 3]
        (tmp_path / "photos" / folder).mkdir(parents=True, exist_ok=True)
        (edit(photo) if folder == "red" else photo).save(
            tmp_path / "photos" / folder / f"{number}.png"
        )
    whole = transforms.ToTensor()
    run = coe.Run(
        tmp_path / "run",
        toys.classifier()[0],
        preprocess=whole,
        class_names=toys.CLASSES,
        encoder=encoder,
    )
    model, dataset, *_ = taken_in(run, tmp_path / "photos")
    audited = AuditedSet(dataset, model.cached)
    samples = [[key for key, own in audited.class_of.items() if own == index] for index in range(3)]
    survey = SearchContext(audited.photos, audited.head, samples, audited.class_of, None, None)
    searches = [ClassSearch(survey, 0, samples[1] + samples[2]), ClassSearch(survey, 1, samples[2])]
    assert [[found.name for found in Processing.find(search)] for search in searches] == [
        [name],
        [],
    ]


def test_a_transformer_is_audited(tmp_path, encoder, photos):
    torch.manual_seed(0)
    model = timm.create_model("test_vit", num_classes=3)
    features = torch.tensor(bridge.extract_features(model, photos).features)
    weight = features.reshape(3, 8, -1).mean(dim=1) - features.mean(dim=0)
    model.head.load_state_dict({"weight": weight, "bias": -weight @ features.mean(dim=0)})
    audit = coe.Run(tmp_path / "run", model, encoder=encoder).audit(photos)
    placed = [finding for finding in audit.findings if finding.kind != "whole photo"]
    assert {finding.class_name for finding in placed} == set(toys.CLASSES)
    assert all(finding.share is None and finding.places for finding in placed)


def test_boxes_are_shares_of_the_whole_photo():
    crop = transforms.Compose(
        [transforms.Resize(100), transforms.CenterCrop(80), transforms.ToTensor()]
    )
    window = Preprocessing(crop).window((400, 200))
    np.testing.assert_allclose(window, (0.3, 0.1, 0.7, 0.9), atol=0.01)
    np.testing.assert_allclose(
        boxes.within((0.5, 0, 1, 0.5), window), (0.5, 0.1, 0.7, 0.5), atol=0.01
    )


@pytest.mark.parametrize("crop", [[], [transforms.CenterCrop(80)]])
def test_a_view_gives_its_inputs_back_in_their_own_shape(crop):
    steps = transforms.Compose([transforms.Resize(100), *crop, transforms.ToTensor()])
    preprocessing, inputs = Preprocessing(steps), steps(toys.photo(0, 0)).numpy()
    np.testing.assert_allclose(preprocessing.inputs_of(preprocessing.view(inputs)), inputs, 1e-6)


def test_only_what_reaches_the_edges_is_said_to_lie_around_them():
    frame, ring = np.ones((7, 7)), np.pad(np.ones((3, 3)), 2)
    frame[1:-1, 1:-1] = ring[3, 3] = 0
    assert [boxes.whereabouts([m]) for m in (frame, ring)] == ["around the edges", "in the centre"]
