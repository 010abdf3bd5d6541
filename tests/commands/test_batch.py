"""Batches of fits from the command line, arrays on disk, and the cache's upkeep."""

import csv
import os
import socket
import subprocess
import sys
from contextlib import nullcontext

import coe_experiments
import jax
import numpy as np
import pytest
import torch
from coe_experiments.inputs import arrays
from coe_experiments.launching import progress as overall
from coe_experiments.pipelines import hosts
from coe_experiments.pipelines.arguments import FitArguments
from coe_experiments.pipelines.concepts import batch, targets
from coe_experiments.pipelines.resolving import Resolver
from coe_experiments.running.fits import open_job
from coe_experiments.workdir import upkeep

import coe_jax
from bridge.progress import progress
from tests import toys
from tests.commands.shell import arguments, coe, command
from tests.conftest import ROOT
from tests.core import problems

CASE = problems.make()
STORED = dict(zip(("features", "targets", "head_weight", "head_bias"), CASE, strict=True))


def table(workdir):
    with (workdir / "fits" / "comparison.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def kept(workdir, row):
    return coe_experiments.ConceptFit.load(workdir / "fits" / row["folder"] / "model.npz")


def test_two_hosts_share_a_sweep_from_a_flag_file_and_resume(tmp_path):
    np.savez(tmp_path / "a.npz", **STORED)
    (tmp_path / "flags").write_text(
        f"--arrays={tmp_path}/a.npz\n--workdir={tmp_path}\n--preset=paper\n--penalty=0.01,0.1,1\n"
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        joining = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"]
    command = [sys.executable, "-m", "coe_experiments.fit", f"--flagfile={tmp_path}/flags"]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    hosts = [
        subprocess.Popen([*command, *joining, f"--process_id={rank}"], cwd=ROOT, env=environment)
        for rank in range(2)
    ]
    try:
        assert [host.wait(timeout=240) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    rows = table(tmp_path)
    assert [row["penalty"] for row in rows] == ["0.01", "0.1", "1.0"]
    for row in rows:
        alone = coe_jax.fit(*CASE, preset="paper", penalty=float(row["penalty"]))
        np.testing.assert_allclose(kept(tmp_path, row).cbm.weight, alone.weight, atol=2e-3)

    files = [tmp_path / "fits" / row["folder"] / "model.npz" for row in rows]
    files[1].write_bytes(b"cut short by a kill")
    times = [file.stat().st_mtime_ns for file in files[::2]]
    coe("fit", flagfile=tmp_path / "flags")
    assert [file.stat().st_mtime_ns for file in files[::2]] == times
    assert kept(tmp_path, rows[1]).settings["penalty"] == 0.1


@pytest.fixture
def sweep(tmp_path):
    """Flags for three files and two seeds. The second file holds a NaN."""
    holed = CASE.features.copy()
    holed[77, 3] = np.nan
    for name, features in zip("abc", (CASE.features, holed, CASE.features[::-1]), strict=True):
        np.savez(tmp_path / f"{name}.npz", **STORED | {"features": features})
    files = ",".join(f"{tmp_path}/{name}.npz" for name in "abc")
    return {"arrays": files, "seed": "0,1", "workdir": tmp_path / "run"}


def fit_here(**flags):
    command(" ".join(["coe fit", *arguments("fit", **flags)[3:]]))


def assert_four_are_done(workdir):
    rows = table(workdir)
    assert [row["seed"] for row in rows] == ["0", "1"] * 3
    assert [row["status"] == "done" for row in rows] == [True, True, False, False, True, True]
    assert "NaN" in rows[2]["status"] and "NaN" in rows[3]["status"]
    return rows


def test_a_sweep_goes_on_after_a_bad_file_and_a_kill(sweep, tmp_path, monkeypatch, capsys):
    fit_here(**sweep, dry_run=True)
    assert capsys.readouterr().out.count("not started") == 6 and not sweep["workdir"].exists()
    stored, programs, passes = [], [], []

    def spy(module, name, calls, last=None):
        original = getattr(module, name)

        def counted(*given):
            calls.append(given)
            if len(calls) == last:
                raise KeyboardInterrupt
            return original(*given)

        monkeypatch.setattr(module, name, counted)

    spy(batch, "store_fit", stored, last=2)
    spy(batch, "solve_many", programs)
    spy(targets, "_raw_moments", passes)
    with pytest.raises(KeyboardInterrupt):
        fit_here(**sweep)
    assert len(passes) == 4 and [len(fits) for fits, *_ in programs] == [4]
    with pytest.raises(ValueError, match=r"2 of 6 jobs are not done.*b\.npz --seed=0.*NaN"):
        fit_here(**sweep)
    rows = assert_four_are_done(sweep["workdir"])
    assert len(programs[1][0]) == 3 and all(column.isascii() for column in rows[0])
    r2 = [float(row["median_r2"]) for row in rows[:2]]
    assert float(rows[0]["median_r2_mean"]) == pytest.approx(np.mean(r2))
    assert float(rows[0]["median_r2_std"]) == pytest.approx(np.std(r2, ddof=1)) and r2[0] != r2[1]
    alone = coe_jax.fit(CASE.features[::-1], *CASE[1:], seed=1)
    np.testing.assert_allclose(kept(sweep["workdir"], rows[5]).cbm.weight, alone.weight, atol=2e-3)
    assert str(tmp_path) not in (sweep["workdir"] / "fits" / "results.html").read_text()

    np.savez(tmp_path / "b.npz", **STORED | {"features": 2 * CASE.features})
    fit_here(**sweep)
    assert [row["status"] for row in table(sweep["workdir"])] == ["done"] * 6


def test_three_processes_fill_one_table(sweep):
    shards = [
        subprocess.Popen(arguments("fit", **sweep, shard_index=index, num_shards=3), cwd=ROOT)
        for index in range(3)
    ]
    assert [shard.wait(timeout=240) for shard in shards] == [0, 1, 0]
    assert_four_are_done(sweep["workdir"])


def test_the_table_keeps_earlier_sweeps_and_a_bad_setting_stops_no_other(sweep, tmp_path):
    given = {"arrays": tmp_path / "a.npz", "workdir": sweep["workdir"]}
    fit_here(**given, seed="0,1")
    for record in (sweep["workdir"] / "fits" / "jobs").iterdir():  # which releases did not keep
        record.unlink()
    with pytest.raises(ValueError, match="2 of 4 jobs"):
        fit_here(**given, steps="5,0", seed="0,1")
    found = sorted((row["steps"], row["status"][:6]) for row in table(sweep["workdir"]))
    assert found == [
        pair for pair in [("0", "failed"), ("12", "done"), ("5", "done")] for _ in "ab"
    ]


def test_fits_of_arrays_that_have_since_changed_are_out_of_date(sweep, tmp_path):
    given = {"arrays": tmp_path / "a.npz", "workdir": sweep["workdir"]}
    fit_here(**given, seed="0,1")
    np.savez(tmp_path / "a.npz", **STORED | {"features": CASE.features[::-1]})
    fit_here(**given, seed="1,2")
    rows = table(sweep["workdir"])
    old, new = "out of date: arrays changed", "done"
    assert sorted((row["seed"], row["status"]) for row in rows) == [
        ("0", old),
        ("1", new),
        ("1", old),
        ("2", new),
    ]
    assert {row["seeds"] for row in rows} == {"2", ""}
    listed = coe_experiments.Run(sweep["workdir"]).list_jobs(
        [{"arrays": given["arrays"], "seed": 0}]
    )
    assert listed[0]["status"] == old


@pytest.mark.parametrize("failing", ["extract_share", "open"])
def test_a_host_whose_job_fails_takes_the_steps_that_the_others_take(
    tmp_path, monkeypatch, failing
):
    """The other host is played by its votes: it finds nothing wrong, and every fit stored."""
    run, steps = coe_experiments.Run(tmp_path), []
    request = Resolver(run.folder).fit(FitArguments(arrays=STORED))
    opened = open_job(run.folder, request, is_own=False)

    def fail():
        raise OSError("This host cannot read its disk.")

    def vote(votes):
        steps.append(len(votes))
        return np.array([votes, [True] * len(votes)])

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts.multihost_utils, "process_allgather", vote)
    monkeypatch.setattr(batch, "hosts_together", lambda _: steps.append("meet") or nullcontext())
    monkeypatch.setattr(type(opened), "is_stored_in", lambda *_: True)
    steps_of = {"extract_share": lambda: None, "open": lambda: opened}
    jobs = [
        batch.BatchJob({"seed": 0}, "a", **steps_of | {failing: fail}),
        batch.BatchJob({"seed": 1}, "a", **steps_of),
    ]
    batch.Batch(run.folder.owner).run(jobs)
    assert steps == ["meet", 2, 1, "meet"]  # both jobs are voted on, and then the sound one
    statuses = sorted(record.status for record in batch.JobRecords(run.folder.owner).all())
    assert statuses == ["done", "failed: This host cannot read its disk."]


def test_checkpoints_and_banks_are_compared(tmp_path, photos, encoder):
    for name, scale in (("old", 1), ("new", -1)):
        net = toys.classifier()[0]
        net.fc.weight.data *= scale
        torch.save(net.state_dict(), tmp_path / f"{name}.pt")
        (tmp_path / f"{name}.txt").write_text("\n".join(toys.CONCEPTS[::scale]))
    (tmp_path / "classes.txt").write_text("\n".join(toys.CLASSES))
    coe(
        "fit",
        class_names=tmp_path / "classes.txt",
        model="python:tests.toys:classifier",
        checkpoint=f"{tmp_path}/old.pt,{tmp_path}/new.pt",
        concepts=f"{tmp_path}/old.txt,{tmp_path}/new.txt",
        images=photos,
        encoder=encoder,
        workdir=tmp_path,
        device="cpu",
    )
    fits = [kept(tmp_path, row) for row in table(tmp_path)]
    assert [fit.concept_names[0] for fit in fits] == ["word9", "word0"] * 2
    np.testing.assert_array_equal(fits[0].cbm.head_weight, -fits[2].cbm.head_weight)
    assert not (tmp_path / "model.npz").exists()


def test_banks_share_one_pass_and_get_the_moments_that_they_would_alone(run, photos, encoder):
    given = [FitArguments(images=photos, concepts=toys.CONCEPTS[start:]) for start in (0, 3)]
    jobs = [open_job(run.folder, Resolver(run.folder).fit(job), is_own=False) for job in given]
    group = [targets.Targets(job.data, None) for job in jobs]
    targets.Targets.share_a_pass(group)
    for job, shared in zip(jobs, group, strict=True):
        pair = shared.moments(), targets.Targets(job.data, None).moments()
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), *pair)


@pytest.mark.parametrize("layout", ["npz", "npy shards", "npz shards"])
def test_large_arrays_are_read_from_disk_as_they_are_needed(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(arrays, "LARGE", 100)
    source = tmp_path / ("all.npz" if layout == "npz" else "")
    if layout == "npz":
        np.savez(source, **STORED)
    for number, rows in enumerate(np.array_split(np.arange(200), 11) if layout != "npz" else []):
        shard = {"features": CASE.features[rows], "targets": CASE.targets[rows]}
        if layout == "npz shards":
            np.savez(tmp_path / f"part{number}.npz", **STORED | shard)
        for key, values in shard.items() if layout == "npy shards" else ():
            np.save(tmp_path / f"{key}-{number}.npy", values)
            np.savez(tmp_path / "head.npz", head_weight=CASE.head_weight, head_bias=CASE.head_bias)
    features = arrays.Arrays(source).numbers("features", by_image=True)
    order = np.random.default_rng(0).permutation(200)
    assert isinstance(features, arrays.RowsOnDisk)
    np.testing.assert_array_equal(features[order], CASE.features[order])
    fit = coe_experiments.Run(tmp_path / "run").fit_arrays(source, preset="paper")
    np.testing.assert_allclose(fit.cbm.weight, coe_jax.fit(*CASE, preset="paper").weight, atol=1e-4)


def test_bad_arrays_on_disk_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "LARGE", 100)
    holed = CASE.features.copy()
    holed[77, 3] = np.nan
    for features, cause in ((holed, "row 77"), (holed.astype(jax.numpy.bfloat16), "bfloat16")):
        np.savez(tmp_path / "a.npz", **STORED | {"features": features})
        with pytest.raises(ValueError, match=cause):
            coe_experiments.Run(tmp_path / "run").fit_arrays(tmp_path / "a.npz")


def test_pruning_keeps_what_was_paid_for(run, photos, server, encoder):
    def explain():
        fresh = coe_experiments.Run(run.workdir, toys.classifier, encoder=encoder)
        return fresh.explain(
            photos / "red" / "000.png", backend=coe_experiments.Endpoint("m", server.url)
        ).text

    run.fit(photos, toys.CONCEPTS)
    text, asked, before = explain(), len(server.requests), upkeep.cache_sizes(run.workdir)
    with pytest.raises(ValueError, match="'replies' cannot be pruned"):
        upkeep.prune(run.workdir, ["replies"])
    upkeep.prune(run.workdir, ["all"])
    after = upkeep.cache_sizes(run.workdir)
    assert before["regions"] and not after["regions"] and after["replies"] == before["replies"] > 0
    assert explain() == text and len(server.requests) == asked


def test_one_estimate_covers_all_stages():
    estimate = overall.CommandProgress({"cached": 5, "first": 1, "second": 3})
    token = overall.REPORTER.set(estimate.step)
    with progress("first", 4) as outer, progress("unplanned", 9) as inner:
        inner.update(9)
        outer.update(2)
    overall.REPORTER.reset(token)
    assert estimate.bar.n / estimate.bar.total == 0.5 / 4
