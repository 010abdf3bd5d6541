"""Running the commands as a user does."""

import importlib
import shlex
import subprocess
import sys

from absl import flags as absl_flags
from absl.testing import flagsaver

from bridge.assumptions import noting
from tests.conftest import ROOT


def arguments(command, **flags):
    return [
        sys.executable,
        "-m",
        f"coe_experiments.{command}",
        *(f"--{k}={v}" for k, v in flags.items()),
    ]


def coe(command, fails=False, **flags):
    done = subprocess.run(arguments(command, **flags), cwd=ROOT, capture_output=True, text=True)
    assert bool(done.returncode) == fails, done.stderr
    return done


def python(code, **options):
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, **{"cwd": ROOT} | options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def command(line, execute=True):
    """In this process, where stand-ins for the pretrained models hold."""
    _, name, *words = shlex.split(line, comments=True)
    module = importlib.import_module(f"coe_experiments.{name}")
    with flagsaver.flagsaver(), noting():
        assert absl_flags.FLAGS(["coe", *words]) == ["coe"]
        if execute:
            module.main()
