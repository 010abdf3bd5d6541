"""Real kills and real rivals for one work folder."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import coe_experiments as coe
import numpy as np
import pytest
from coe_experiments.language import entailment
from coe_experiments.pipelines.hosts import turn_in
from coe_experiments.workdir import cache

from tests import toys

# The jobs are forked from one process that has imported all that they need, and has run nothing.
JOBS = multiprocessing.get_context("forkserver")
JOBS.set_forkserver_preload(
    [
        "tests.conftest",
        __name__,
        "bridge.torch_classifier",
        "transformers.models.siglip.modeling_siglip",
    ]
)


def everything(workdir, photos, encoder):
    run = coe.Run(workdir, toys.classifier, encoder=encoder, class_names=toys.CLASSES)
    run.extract(photos)
    fit = run.fit(photos, toys.CONCEPTS)
    return fit.importance, [channel.patch_atoms for channel in run.atlas(photos).describe()]


def job(workdir, photos, encoder, victim="", survivors=0):
    """Kills itself while it writes a file whose path holds `victim`, after some such files."""
    entailment.pretrained_entailment = lambda _: toys.entailment_of([])
    cache._FLUSH_SECONDS = 0
    remaining, replace = survivors, os.replace

    def fatal(source, target):
        nonlocal remaining
        if victim and victim in os.path.relpath(target, workdir):
            remaining -= 1
            if remaining < 0:
                os.truncate(source, 10)
                os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    os.replace = fatal
    everything(workdir, photos, encoder)


def start(*arguments):
    process = JOBS.Process(target=job, args=arguments)
    process.start()
    return process


def status_of(process):
    process.join(300)
    return process.exitcode


@pytest.fixture
def assert_as_if_undisturbed(run, photos, encoder):
    def check(workdir):
        expected, found = (everything(folder, photos, encoder) for folder in (run.workdir, workdir))
        np.testing.assert_allclose(found[0], expected[0], atol=1e-3 * abs(expected[0]).max())
        assert found[1] == expected[1]

    return check


def test_killed_in_extract_fit_and_atlas(tmp_path, photos, encoder, assert_as_if_undisturbed):
    workdir = tmp_path / "killed"
    for victim, survivors in (("regions", 1), ("model.npz", 0), ("channels", 2), ("atoms", 3)):
        assert status_of(start(workdir, photos, encoder, victim, survivors)) == -signal.SIGKILL
    kept = set(workdir.rglob("*.safetensors"))
    assert_as_if_undisturbed(workdir)
    assert set(workdir.rglob("*.safetensors")) == kept


def test_two_runs_at_once(tmp_path, photos, encoder, assert_as_if_undisturbed):
    jobs = [start(tmp_path / "shared", photos, encoder) for _ in range(2)]
    assert [*map(status_of, jobs)] == [0, 0]
    assert_as_if_undisturbed(tmp_path / "shared")


def test_runs_take_turns_and_shards_do_not_wait(run, photos, encoder):
    run.extract(photos)
    other = coe.Run(run.workdir, toys.classifier, encoder=encoder, class_names=toys.CLASSES)
    with ThreadPoolExecutor(1) as pool:
        with turn_in(run.workdir):
            assert pool.submit(other.extract, shard=(0, 2)).result(60) == 12
            waiting = pool.submit(other.extract)
            assert not wait([waiting], 1).done
        assert waiting.result(60) == 24


def test_a_run_that_began_earlier_marks_what_another_model_has_left(run, photos, encoder):
    other = coe.Run(run.workdir, toys.Net(), preprocess=toys.preprocess, encoder=encoder)
    run.fit(photos, toys.CONCEPTS)
    other.extract(photos)
    assert "stale" in json.loads((run.workdir / "metrics.json").read_text())


INTERRUPTED_WHILE_COLLECTING = """
import gc, signal, time
from coe_experiments.launching.app import launch

def command():
    gc.callbacks.append(lambda phase, _: phase == "start" and signal.raise_signal(signal.SIGINT))
    gc.collect()
    gc.callbacks.pop()
    time.sleep(0.5)

signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit "ignore"
launch(command)
"""


def test_ctrl_c_during_a_garbage_collection_is_not_lost():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED_WHILE_COLLECTING], capture_output=True)
    assert done.returncode == 130 and b"Traceback" not in done.stderr
