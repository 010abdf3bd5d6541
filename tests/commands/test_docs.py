"""Runs the manual's examples, with toy models standing in for the named ones.

Blocks marked `sh needs-data` only have their flags parsed, and `bash` blocks are not ours to run.
"""

import dataclasses
import re
import runpy

import numpy as np
import pytest
import torch
from absl import flags
from absl.testing import flagsaver
from coe_experiments.cues import regions, trial
from coe_experiments.cues.checks import all_checks
from coe_experiments.language.local import locating
from coe_experiments.pipelines import resolving
from coe_experiments.pipelines.audit import witness
from PIL import Image

from bridge.models import catalog
from bridge.relevance import custom
from tests import reference, toys
from tests.commands.shell import command
from tests.conftest import ROOT
from tests.core import problems

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
CLASSES = ["tench", "church", "parachute"]


def blocks(page):
    return re.findall(
        r"^```(python|sh|sh needs-data)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M
    )


@pytest.fixture
def desk(run, tmp_path, monkeypatch, encoder, server):
    """The current folder holds the files that the examples name."""
    for folder, start in (("photos", 0), ("more", 100), ("elsewhere", 0)):
        toys.write_photos(tmp_path / folder, start=start)
        for colour, name in zip(toys.CLASSES, CLASSES, strict=True):
            (tmp_path / folder / colour).rename(tmp_path / folder / name)
    # With this stamp, the toy model's first finding is one that its last layer can do without.
    for path in (tmp_path / "photos" / CLASSES[1]).iterdir():
        stamped = Image.open(path)
        stamped.paste("yellow", (30, 30, 48, 48))
        stamped.save(path)
    for seed in (200, 201):
        toys.photo(1, seed).save(tmp_path / "more" / "tench" / f"{seed}.png")
    toys.photo(0, 300).save(tmp_path / "dog.jpg")
    (tmp_path / "bank.txt").write_text("\n".join(["fish", "watermark", *toys.CONCEPTS[2:]]))
    (tmp_path / "classes.txt").write_text("\n".join(CLASSES))
    torch.save(toys.classifier()[0].state_dict(), tmp_path / "tuned.pt")
    np.savez(tmp_path / "arrays.npz", **problems.make()._asdict())

    def toy(name, checkpoint):
        built = catalog._made(toys.classifier, checkpoint)
        built.module.pretrained_cfg = {"label_names": CLASSES}
        return built

    monkeypatch.setitem(catalog._BUILDERS, "timm", toy)
    monkeypatch.setattr(resolving, "DEFAULT_ENCODER", encoder)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.chdir(tmp_path)
    yield
    custom.LAYER_RULES.clear()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_examples(page, desk):
    namespace = {}
    for kind, code in blocks(page):
        if kind == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            for line in code.splitlines():
                command(line, execute=kind == "sh")


def test_the_demo(desk, monkeypatch, tmp_path, capsys):
    from coe_experiments import demo, flawed

    monkeypatch.setattr(flawed, "CLASSES", toys.CLASSES)
    monkeypatch.setattr(flawed, "photos", lambda: {"train": tmp_path / "photos"})
    monkeypatch.setattr(flawed, "fine_tuned", lambda _: toys.classifier)
    monkeypatch.setattr(demo, "CLASSES", CLASSES)
    monkeypatch.setattr(demo, "PHOTOS", dict.fromkeys(demo.PHOTOS, 2))
    command("coe demo", execute=True)
    assert "0 of 24 predictions changed" in capsys.readouterr().out
    assert len(list((tmp_path / "coe-demo").glob("*.html"))) == 3
    assert (tmp_path / "coe-demo" / "flawed" / "audit.json").exists()


def test_a_sampled_comparison_also_fits_every_row(tmp_path, monkeypatch, capsys):
    from coe_experiments.evaluation import bottlenecks
    from coe_experiments.evaluation.results import Results

    random, sampled = np.random.default_rng(0), []
    arrays = {"head_weight": np.eye(2, 6), "text_embeddings": np.eye(6), "valid": np.ones((2, 6))}
    for split in ("train", "test"):
        rows = arrays[f"{split}_features"] = random.normal(size=(100, 6))
        arrays |= {f"{split}_image_embeddings": rows, f"{split}_labels": np.arange(100) % 2}
    np.savez(tmp_path / "a.npz", **arrays)

    def compare(benchmark, _):
        sampled.append(len(benchmark.task.train.labels))
        return Results("Rivals", [], [])

    monkeypatch.setattr(bottlenecks, "compare_methods", compare)
    command(f"coe evaluate --arrays={tmp_path}/a.npz --workdir={tmp_path} --max_images=20", True)
    right = arrays["test_features"][:, :2].argmax(axis=1) == arrays["test_labels"]
    assert sampled == [20] and f"| {right.mean():.3f} |" in capsys.readouterr().out


def test_the_thresholds_of_every_check_are_documented():
    owners = [check.thresholds for check in all_checks() if check.thresholds]
    owners += [regions.THRESHOLDS, trial.THRESHOLDS, witness.THRESHOLDS, locating.THRESHOLDS]
    values = sorted(pair for owner in owners for pair in dataclasses.asdict(owner).items())
    manual = (ROOT / "docs" / "thresholds.md").read_text("utf-8")
    rows = sorted(re.findall(r"(?m)^\| `(\w+)` \| ([\d.]+) ", manual))
    assert [name for name, _ in rows] == [name for name, _ in values]
    assert [float(own) for _, own in rows] == pytest.approx([own for _, own in values], rel=0.02)


def test_the_reference_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.text()


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "imagenet", "cub", "awa2", "food101"])
@pytest.mark.parametrize(("given", "hidden"), [("--mlp_hidden=7", 7), ("--model=timm:a", None)])
def test_presets_yield_to_the_command_line(name, given, hidden):
    from coe_experiments import evaluate

    with flagsaver.flagsaver():
        flags.FLAGS(["coe", given, f"--dataset={name}"])
        evaluate._apply_preset()
        assert (flags.FLAGS.mlp_hidden, flags.FLAGS.encoder) == (
            hidden,
            "open_clip:ViT-L-14:openai",
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text("utf-8")):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.pretrained
def test_the_tutorials_script(tmp_path):
    script = runpy.run_path(str(ROOT / "examples" / "ship_or_not.py"))
    before, answer, repair, after = script["main"](tmp_path)
    assert [(one.class_name, one.kind) for one in before.suspects] == [("gravel", "mark")]
    # Both classes have the same tints, and the photos are sharp.
    placed = {finding.name for finding in before.findings if finding.kind != "whole photo"}
    assert not placed & {"sepia tone", "jpeg blocks", "blurry", "out of focus", "film grain"}
    assert not [one for one in before.findings if one.unfair and one.class_name == "grass"]
    assert answer.text.startswith('The model relies on "logo" for "gravel".')
    assert repair.examples["after"] > repair.examples["before"]
    assert repair.effect_remaining < 0.3 and repair.accuracy("after") >= repair.accuracy("before")
    assert after.outcome == "clear"


def test_each_equation_is_where_the_manual_says():
    page = (ROOT / "docs" / "equations.md").read_text("utf-8")
    rows = re.findall(r"\]\(\.\./([\w/]+\.py)\) \| `(\w+)` \|", page)
    assert len(rows) == page.count(".py)")
    for file, name in rows:
        assert re.search(rf"(def|class) {name}\b", (ROOT / file).read_text("utf-8")), name
