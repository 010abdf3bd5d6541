"""We replace and delete only what we wrote."""

import ast
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import coe_experiments as coe
import numpy as np
import pytest
from coe_experiments import cli
from coe_experiments.evaluation.ratings import RatingStudy, agreement
from coe_experiments.inputs.banks.bank import Bank
from coe_experiments.inputs.folders import list_photos
from coe_experiments.inputs.lists import read_concepts
from coe_experiments.reports.experiments import write_study
from coe_experiments.workdir import names, owner
from coe_experiments.workdir.models import LazyClassifier
from coe_experiments.workdir.owner import Owner

from tests import toys
from tests.commands.shell import command
from tests.conftest import ROOT
from tests.core import problems

MODEL = "--model=python:tests.toys:classifier"
MINE = b'{"mine": true}'


def instance(pattern):
    return re.sub(r"\[[^]]+\]", "0", pattern).replace("*", "0")


RESERVED = [instance(kind.pattern) for kind in names.KINDS if kind.reserved]
CACHED = f"cache/v1/features-{'0' * 32}/1-{'0' * 12}.safetensors"
OTHERS = [
    *("cache/val/features/a.npy", "cache/v1/features/notes.txt", "site/pictures/logo.jpg"),
    *("site/class-notes.html", "explanations/notes.json", "evaluation/methods/mine.csv"),
    *("bank/earlier/concepts.csv", "fits/notes.txt", "run.json.damaged", "photos/notes.txt"),
]


def fill(folder, files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(MINE)
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def lines(run, photos, encoder, tmp_path):
    """Every command, in an order in which each can run."""
    np.savez(tmp_path / "a.npz", **problems.make()._asdict())
    given = f"{MODEL} --encoder={encoder} --images={photos}"
    lines = [
        f"extract {given}",
        f"concepts {given} --size=12",
        f"fit {given}",
        f"fit --arrays={tmp_path}/a.npz --penalty=0.1,0.2",
        f"audit {given}",
        f"ask {given} --phrase=water",
        "repair --channel=0",
        f"atlas {given} --layers=layer2",
        f"explain {given} --image={photos}/red/000.png",
        f"evaluate {given} --experiment=cpe --layers=layer2",
        f"export --output={tmp_path}/report.zip",
        f'reproduce --paper=coe --data={tmp_path} --only="Table S5"',
        "cache --prune=all",
        "demo",
    ]
    assert {line.split()[0] for line in lines} == set(cli.COMMANDS)
    return lines


def test_every_command_stops_at_a_users_files_under_our_names(lines, tmp_path, monkeypatch):
    files = [instance(kind.pattern) for kind in names.KINDS] + [CACHED, "repaired.safetensors"]
    project = fill(tmp_path / "project", files + OTHERS)
    before = contents(project)
    monkeypatch.setattr(LazyClassifier, "_opened", property(lambda _: pytest.fail("it loaded")))
    for line in lines:
        with pytest.raises(OSError, match=r"run\.json|no work folder|no current pages"):
            command(f"coe {line} --workdir={project}")
        assert contents(project) == before, line


@pytest.mark.usefixtures("no_bgr_check")
def test_every_command_works_beside_a_users_other_files(lines, tmp_path):
    project = fill(tmp_path / "project", OTHERS)
    before = contents(project)
    for line in lines[:-1]:
        command(f"coe {line} --workdir={project}")
    assert before.items() < contents(project).items()
    assert not list(project.glob("cache/v1/features-*")) and list(project.glob("cache/v1/atoms-*"))

    # A copy that has lost its ledger is still recognised, file by file.
    shutil.rmtree(project / "coe-ledger")
    Owner(project).check()


@pytest.mark.parametrize("claimed", [False, True])
def test_any_one_name_stops_the_work_and_is_named(tmp_path, claimed):
    for number, name in enumerate([*RESERVED, "site", *[CACHED] * (not claimed)]):
        folder = tmp_path / str(number)
        if claimed:
            Owner(folder).write(f"cache/v1/models/{'0' * 32}.json", b"{}")
        fill(folder, [name])
        with pytest.raises(FileExistsError, match=re.escape(name)):
            coe.Run(folder, toys.classifier).extract("nowhere")
        if name != "site":
            for act in (Owner(folder).remove, lambda name: Owner(folder).write(name, b"ours")):  # noqa: B023
                with pytest.raises(FileExistsError):
                    act(name)
        assert (folder / name).read_bytes() == MINE


def test_a_page_of_the_users_in_the_place_of_ours_stays(tmp_path):
    fit = coe.Run(tmp_path).fit_arrays(problems.make()._asdict())
    page = coe.write_report(fit, tmp_path)
    edited = page.read_text("utf-8").replace("<h1>", "<h1>Checked: ")
    page.write_text(edited, "utf-8")
    coe.write_report(fit, tmp_path)
    assert (tmp_path / "earlier" / "report.html").read_text("utf-8") == edited
    page.write_text("<h1>Mine</h1>")
    with pytest.raises(FileExistsError, match=r"report\.html"):
        coe.write_report(fit, tmp_path)
    assert page.read_text() == "<h1>Mine</h1>" and coe.Run(tmp_path).load_fit().metrics


def test_every_earlier_bank_is_kept(tmp_path):
    for number in range(3):
        table = {"validity.csv": [["class", "concept"], ["red", f"valid {number}"]]}
        concepts, _ = Bank(["fur"], "test", tables=table).write(tmp_path)
        concepts.write_text(f"concept\nedit {number}\n")
        Bank(["tail"], "test").write(tmp_path)
    kept = [read_concepts(path) for path in tmp_path.glob("bank/earlier/*.csv")]
    assert sorted(kept) == [[f"edit {n}"] for n in range(3)] + [["tail"]] + [
        [f"valid {n}"] for n in range(3)
    ]


def test_ratings_of_an_earlier_study_still_count(tmp_path):
    for study, cpe in (("first", [0.9, 0.1]), ("second", [0.1, 0.9]), ("third", [0.1, 0.9])):
        header = {"format_version": 1, "study": study}
        write_study(RatingStudy([], [], header | {"items": {"pair0": {"cpe": cpe}}}), tmp_path)
        (tmp_path / f"{study}.json").write_text(json.dumps(header | {"answers": {"pair0": 2}}))
    key = tmp_path / "evaluation" / "ratings" / "key.json"
    (alone,) = agreement(key, [tmp_path / "first.json"]).tables[0].rows
    (both,) = agreement(key, [tmp_path / "first.json", tmp_path / "second.json"]).tables[0].rows
    assert (alone["Agreement with CPE"], both["Pairs"], both["Agreement with CPE"]) == (1, 2, 0.5)


@pytest.mark.parametrize("inside", ["run", "."])
def test_our_pictures_are_never_read_back(run, photos, encoder, inside):
    (photos / "photos").mkdir()
    toys.photo(0, 50).save(photos / "photos" / f"{'0' * 16}.png")  # named as ours are
    run = coe.Run(photos / inside, toys.classifier, encoder=encoder, class_names=toys.CLASSES)
    expected = list_photos(photos)
    coe.write_report(run.fit(photos, toys.CONCEPTS), run.workdir)
    coe.write_explanations([run.explain(toys.photo(1, 60), chain=False)], run.workdir)
    assert list_photos(photos) == expected and run.fit().metrics["images"] == {"train": 25}


def test_a_kill_at_any_point_leaves_the_file_ours(tmp_path, monkeypatch):
    name = "evaluation/cpe/tables.md"
    Owner(tmp_path).write(name, b"first")
    write = owner.atomic_write
    for content, reaches_its_place in ((b"second", False), (b"third", True)):

        def killed(path, content=content, reaches_its_place=reaches_its_place):
            if reaches_its_place:
                with write(path) as file:
                    file.write(content)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, "atomic_write", killed)
            Owner(tmp_path).write(name, content)
        Owner(tmp_path).check()
    Owner(tmp_path).write(name, b"last")
    assert [path.name for path in (tmp_path / name).parent.iterdir()] == ["tables.md"]


def test_jobs_that_write_at_once_take_nothing_for_a_users(tmp_path):
    def job(number):
        for step in range(20):
            Owner(tmp_path).check()
            Owner(tmp_path).write(f"cache/v1/texts/{step}-{number:012}.safetensors", b"rows")
            Owner(tmp_path).write("evaluation/cpe/tables.md", f"{number} {step}".encode())

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(job, range(6)))
    assert not list(tmp_path.rglob("earlier"))


def test_nothing_writes_or_deletes_round_the_owner():
    acts = {"atomic_write", "unlink", "rmdir", "rmtree", "rename", "write_bytes", "write_text"}
    users = set()
    for path in [*(ROOT / "experiments").rglob("*.py"), *(ROOT / "bridge").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if {getattr(node, "id", None), getattr(node, "attr", None)} & acts:
                users.add(path.name)
    # The other two write a file that their caller names: a result's `save`, and the export.
    assert users == {"owner.py", "formats.py", "export.py"}
