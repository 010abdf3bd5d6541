"""The demo's CPU time beside that of another checkout, each with no compiled programs.

python -m benchmarks.demo --other=checkout/
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from absl import app, flags
from huggingface_hub.constants import HF_HOME

OTHER = flags.DEFINE_string("other", None, "A checkout of another commit.", required=True)
_PACKAGES = {"coe_jax": "coe_jax", "bridge": "bridge", "coe_experiments": "experiments"}


def cpu_seconds(checkout):
    with tempfile.TemporaryDirectory() as folder:
        for name, source in _PACKAGES.items():
            Path(folder, name).symlink_to(Path(checkout, source).resolve())
        settings = os.environ | {"XDG_CACHE_HOME": folder, "HF_HOME": HF_HOME}
        command, before = [sys.executable, "-m", "coe_experiments.demo"], os.times()
        subprocess.run(command, cwd=folder, env=settings, check=True, capture_output=True)
        after = os.times()
    return (
        after.children_user + after.children_system - before.children_user - before.children_system
    )


def main(_):
    ours, theirs = cpu_seconds(Path(__file__).parents[1]), cpu_seconds(OTHER.value)
    print(f"{ours:.0f} CPU seconds against {theirs:.0f}: {ours / theirs:.2f}")


if __name__ == "__main__":
    app.run(main)
