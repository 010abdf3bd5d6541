"""Runs a command on the source of any checkout."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub.constants import HF_HOME

HERE = Path(__file__).parents[1]
_PACKAGES = {"coe_jax": "coe_jax", "bridge": "bridge", "coe_experiments": "experiments"}


def run_on(checkout, *arguments):
    """Runs Python in an empty folder, with no compiled programs, and returns what it prints."""
    with tempfile.TemporaryDirectory() as folder:
        for name, source in _PACKAGES.items():
            Path(folder, name).symlink_to(Path(checkout, source).resolve())
        Path(folder, "benchmarks").symlink_to(HERE / "benchmarks")
        settings = os.environ | {"XDG_CACHE_HOME": folder, "HF_HOME": HF_HOME}
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=folder, env=settings, text=True)
