import os
import shutil
import subprocess
import sys

import numpy as np

from tests.conftest import ROOT
from tests.core import problems


def test_the_wheel_runs_beside_a_users_own_experiments_folder(tmp_path):
    source, site, desk = (tmp_path / name for name in ("source", "site", "desk"))
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "tests")
    )
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-compile", "--target", site, source], check=True)

    for folder, installed in (("bridge", "bridge"), ("experiments", "coe_experiments")):
        files = [path for path in (ROOT / folder).rglob("*.*") if "__pycache__" not in path.parts]
        assert all((site / installed / path.relative_to(ROOT / folder)).exists() for path in files)
    assert not (site / "experiments").exists()

    (desk / "experiments").mkdir(parents=True)
    (desk / "experiments" / "__init__.py").write_text("raise SystemExit('not ours')")
    np.savez(desk / "a.npz", **problems.make()._asdict())
    command = [sys.executable, site / "bin" / "coe", "fit", "--arrays=a.npz", "--workdir=run"]
    path = os.pathsep.join(map(str, (desk, site)))
    subprocess.run(command, cwd=desk, env={**os.environ, "PYTHONPATH": path}, check=True)
    assert "What the model decides by" in (desk / "run" / "report.html").read_text("utf-8")
