import json

import numpy as np
import pytest
from coe_experiments import cli

from tests import toys
from tests.commands.shell import coe, python
from tests.core import problems

MODEL = "python:tests.toys:classifier"


def test_fit_then_explain_with_only_the_work_folder(tmp_path, photos, encoder):
    (tmp_path / "bank.txt").write_text("\n".join(toys.CONCEPTS))
    (tmp_path / "classes.txt").write_text("\n".join(toys.CLASSES))
    files = {"concepts": tmp_path / "bank.txt", "class_names": tmp_path / "classes.txt"}
    workdir = tmp_path / "run"
    done = coe("fit", model=MODEL, encoder=encoder, images=photos, workdir=workdir, **files)
    assert "0 of 24 predictions changed" in done.stdout
    report = (workdir / "report.html").read_text()
    assert 'src="site/pictures/' in report and 'src="http' not in report
    done = coe("explain", workdir=workdir, image=photos / "blue" / "000.png", chain=False)
    (result,) = (workdir / "explanations").glob("*.json")
    assert json.loads(result.read_text())["correct"] and 'It rightly said "blue"' in done.stdout


WITHOUT_TORCH = """
import runpy, sys
sys.modules.update(torch=None, timm=None, transformers=None, openai=None, matplotlib=None)
sys.modules.update(skimage=None)
from coe_experiments.cli import main
sys.argv = {}
try:
    main()
except SystemExit as stop:
    print("exit:", stop.code)
"""


def test_the_core_alone_fits_arrays_and_names_the_extra(tmp_path, photos):
    np.savez(tmp_path / "a.npz", **problems.make()._asdict())
    command = ["coe", "fit", f"--workdir={tmp_path}"]
    output = python(WITHOUT_TORCH.format([*command, f"--arrays={tmp_path / 'a.npz'}"]))
    assert "0 of 200 predictions changed" in output and (tmp_path / "report.html").exists()
    command = [
        "coe",
        "extract",
        f"--workdir={tmp_path}",
        "--model=timm:resnet18",
        f"--images={photos}",
    ]
    assert '".[bridge]"' in python(WITHOUT_TORCH.format(command))


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("fit", {"images": "nowhere"}, "no image or folder at nowhere"),
        ("fit", {"concepts": "nothing.txt"}, "nothing.txt"),
        ("fit", {"model": "resnet18"}, "must start with one of timm:"),
        ("fit", {"power": 0}, "power must be"),
        ("extract", {"shard_index": 2, "num_shards": 2}, "from 0 to 1"),
        ("atlas", {"llm_model": "m"}, "--backend=openai"),
        ("explain", {"image": "gone.jpg"}, "gone.jpg"),
    ],
)
def test_a_mistake_is_one_line_before_any_model_loads(tmp_path, photos, command, flags, message):
    defaults = {"model": MODEL, "images": photos, "workdir": tmp_path / "run"}
    (line,) = coe(command, fails=True, **defaults | flags).stderr.splitlines()
    assert line.startswith("error: ") and message in line


def test_help_lists_the_commands(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["coe"])
    cli.main()
    listing = capsys.readouterr().out
    assert all(f"  {name} " in listing for name in cli.COMMANDS)
    monkeypatch.setattr("sys.argv", ["coe", "fitt"])
    with pytest.raises(SystemExit, match="no command 'fitt'"):
        cli.main()
