"""Running the commands as a user does."""

import subprocess
import sys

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
