"""Both papers, on a toy folder of data."""

import json
import re

import numpy as np
import pytest
from coe_experiments.evaluation import bottlenecks, sweeps
from coe_experiments.language.protocols import CRITERIA
from coe_experiments.pipelines import resolving

import coe_jax
from bridge.models import catalog
from tests import toys
from tests.commands.shell import command

WORDS = [f"word{i}" for i in range(12)]


def entries(workdir, paper):
    stored = json.loads((workdir / "evaluation" / paper / "results.json").read_text())
    return {entry["number"]: entry for entry in stored["items"]}


def listed(capsys, paper, data):
    command(f"coe reproduce --paper={paper} --data={data} --list")
    text = capsys.readouterr().out
    return re.findall(r"(?m)^(\S.*?):", text), text


def test_the_lists_name_every_table_and_figure(tmp_path, capsys):
    (tmp_path / "cifar10").mkdir()
    (tmp_path / "cifar10" / "arrays.npz").touch()
    numbers, text = listed(capsys, "cbm-zero", tmp_path)
    figures = [*"1234", *(f"A.{n}" for n in range(1, 14))]
    wanted = [f"Figure {n}" for n in figures] + [f"Table {n}" for n in (1, 2, 3, "A.1")]
    assert sorted(numbers) == sorted(wanted)
    assert "CIFAR-10: present" in text and "Food-101: missing. Put its photos" in text
    numbers, text = listed(capsys, "coe", tmp_path)
    wanted = [f"Figure S{n}" for n in range(1, 8)] + [f"Table S{n}" for n in range(1, 10)]
    assert set(wanted) < set(numbers) and "A hosted judge: missing. Give --backend" in text
    assert [path.name for path in tmp_path.iterdir()] == ["cifar10"]


def test_cbm_zero_runs_what_it_can_and_resumes(tmp_path, encoder, monkeypatch):
    data, out = tmp_path / "data", tmp_path / "out"
    cub = data / "cub"
    photos = sorted(toys.write_photos(cub / "images", count=20).glob("*/*.png"))
    names = [f"{path.parent.name}/{path.name}" for path in photos]
    has = np.arange(12) % 3 == np.arange(3)[:, None]
    (cub / "attributes").mkdir()
    for file, lines in {
        "classes.txt": [f"{i} {name}" for i, name in enumerate(toys.CLASSES, 1)],
        "attributes.txt": [f"{i} has_part::{word}" for i, word in enumerate(WORDS, 1)],
        "attributes/class_attribute_labels_continuous.txt": [
            " ".join(map(str, 100 * row)) for row in has
        ],
        "images.txt": [f"{i} {name}" for i, name in enumerate(names, 1)],
        "train_test_split.txt": [f"{i} {int(i % 5 > 0)}" for i in range(1, 61)],
        "attributes/image_attribute_labels.txt": [
            f"{i} {m} {int(present)} 4 1"
            for i, path in enumerate(photos, 1)
            for m, present in enumerate(has[toys.CLASSES.index(path.parent.name)], 1)
        ],
    }.items():
        (cub / file).write_text("\n".join(lines))
    (data / "cifar10").mkdir()
    (data / "cifar10" / "arrays.npz").write_text("not arrays")
    line = f"coe reproduce --paper=cbm-zero --data={data} --workdir={out} --encoders={encoder}"
    with pytest.raises(ValueError, match=r"Some items failed.*CIFAR-10"):
        command(f"{line} --only=table1,table2,fig3,table3,tableA.1,A.3,A.7,A.9")
    found = entries(out, "cbm-zero")
    shown = "Table 1", "Table 2", "Table 3", "Figure A.9", "Figure 4"
    statuses = ["failed", "done in part", "done", "lacks what it needs", "not run"]
    assert [found[number]["status"] for number in shown] == statuses
    rows = {row["Method"]: row for row in found["Table 2"]["tables"][0]["rows"]}
    assert (
        rows["CBM-zero"]["Accuracy"] == rows["coe-jax"]["Accuracy"] == rows["Black box"]["Accuracy"]
    )
    assert rows["CBM-zero"]["X-Factuality@10, paper"] == "0.598 ± 0.120"
    assert any("3 of its 200 classes" in text for text in found["Table 2"]["departures"])
    assert found["Figure 3"]["plots"][0]["spreads"] and len(found["Figure A.7"]["examples"]) == 3

    kept = out / "evaluation" / "cbm-zero"
    head = np.load(kept / "cub-black-box.npz")["head"]
    np.testing.assert_array_equal(coe_jax.load(kept / "cub-fit.npz").head_weight, head)
    assert str(tmp_path) not in (kept / "results.html").read_text()

    (data / "cifar10" / "arrays.npz").unlink()
    for module, name in ((bottlenecks, "fit_rivals"), (sweeps, "swept")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("it was computed again"))
    command(f"{line} --only=table2,A.3")
    again = entries(out, "cbm-zero")
    assert all(
        again[n]["tables"] == found[n]["tables"] for n in ("Table 2", "Table 3", "Figure A.3")
    )


def test_coe_from_channels_to_ratings(run, tmp_path, encoder, server, monkeypatch):
    def toy(name, tuning):
        if name == "absent":
            raise OSError("It cannot be downloaded.")
        built = catalog._made(toys.classifier, tuning)
        built.labels = toys.CLASSES
        return built

    monkeypatch.setitem(catalog._BUILDERS, "timm", toy)
    monkeypatch.setattr(resolving, "DEFAULT_ENCODER", encoder)
    photos = toys.write_photos(tmp_path / "data" / "imagenet" / "val")
    for seed in (200, 201):
        toys.photo(2, seed).save(photos / "red" / f"mislabelled{seed}.png")
    out = tmp_path / "out"
    line = (
        f"coe reproduce --paper=coe --data={tmp_path}/data --workdir={out} --channels=3 --pairs=2 "
        "--rated=4 --models=timm:toy,timm:absent --clip_model=timm:toy"
    )
    command(line)
    found = entries(out, "coe")
    assert found["Figure S4"]["status"] == "done in part"
    assert [need["what"] for need in found["Figure S2"]["lacks"]] == ["timm:absent"]
    for row in found["Figure S2"]["tables"][0]["rows"]:
        assert 1 <= row["After clustering"] <= row["Atoms"] <= 45
    waiting = {n for n, entry in found.items() if entry["status"] == "lacks what it needs"}
    assert waiting == {"Table 2", "Table 4", "Table S6", "Table S7"}

    key = json.loads((out / "evaluation" / "ratings" / "key.json").read_text())
    answers = {f"{name}.{c}": 1 for name in key["items"] if "case" in name for c in CRITERIA}
    saved = tmp_path / "ratings.json"
    saved.write_text(json.dumps({"format_version": 1, "study": key["study"], "answers": answers}))
    command(f"{line} --only=table4,tableS7 --ratings={saved} --backend=openai --llm_model=m")
    found = entries(out, "coe")
    assert [row["Total"] for row in found["Table 4"]["tables"][0]["rows"]] == [3] * 3
    assert "by the m judge" in found["Table S7"]["tables"][0]["note"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("reproduce --paper=coe --list --encoders=a", "--encoders does nothing"),
        ("reproduce --paper=cbm-zero --list --full", "--full does nothing"),
        ("reproduce --paper=cbm-zero --list --only=A.1", "one of Figure A.1, Table A.1"),
        ("evaluate --experiment=sweeps --dataset=cub --encoders=a", "--encoders does nothing"),
        ("evaluate --model=timm:a --mlp_hidden=8", "--model does nothing"),
        ("evaluate --experiment=cpe --samples=3", "--samples does nothing"),
        ("evaluate --circuit=paper", "--circuit does nothing"),
        ("evaluate --arrays=a.npz --encoder=hf:a", "--encoder does nothing"),
        ("fit --arrays=a.npz --encoder=hf:a", "--encoder does nothing"),
        ("concepts --source=cub --size=3", "--size does nothing"),
        ("explain --image=a.jpg --nochain --circuit=paper", "--circuit does nothing"),
    ],
)
def test_a_flag_without_effect_is_refused(tmp_path, line, cause):
    with pytest.raises(ValueError, match=cause):
        command(f"coe {line} --workdir={tmp_path}")
