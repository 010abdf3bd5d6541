"""Several devices and several hosts. Each needs a fresh process, which runs this file."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys

import jax
import numpy as np

import coe_jax
from tests.conftest import ROOT
from tests.core import problems
from tests.core.test_moments import assert_moments

CASE = problems.make()


def batches(*cuts):
    return [(CASE.features[a:b], CASE.targets[a:b]) for a, b in itertools.pairwise(cuts)]


def four_devices():
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    uneven = batches(0, 3, 70, 71, 160, 200)
    sharded = coe_jax.stream_moments(uneven, mesh=mesh)
    assert_moments(sharded, *CASE[:2])
    single = coe_jax.stream_moments(uneven)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), sharded, single)
    options = {"preset": "paper", "penalty": [0.01, 0.03, 0.1, 0.3, 1]}
    spread = coe_jax.sweep(sharded, single, *CASE[2:], **options, mesh=mesh)
    for one, other in zip(
        spread, coe_jax.sweep(sharded, single, *CASE[2:], **options), strict=True
    ):
        np.testing.assert_allclose(one.weight, other.weight, atol=1e-4)

    rows = jax.NamedSharding(mesh, jax.P("data"))
    placed, expected = jax.device_put(CASE[:2], rows), coe_jax.fit(*CASE, preset="paper")
    for context in (contextlib.nullcontext, lambda: jax.set_mesh(mesh)):
        with context():
            found = [
                coe_jax.Moments.of(*placed),
                coe_jax.stream_moments([placed]),
                coe_jax.stream_moments([placed], mesh=mesh),
                coe_jax.stream_moments(uneven),
                jax.jit(coe_jax.Moments.of)(*placed),
            ]
            cbm = coe_jax.fit(*placed, *CASE[2:], preset="paper")
        for moments in found:
            assert_moments(moments, *CASE[:2])
        np.testing.assert_allclose(cbm.weight, expected.weight, atol=1e-3)


def one_of_two_hosts(rank, port):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
    assert mesh.size == 4
    own = batches(0, 7, 50, 131) if rank == "0" else batches(131, 200)
    assert_moments(coe_jax.stream_moments(own, mesh=mesh), *CASE[:2])
    own = batches(0, 200) if rank == "0" else batches(0, 0)
    assert_moments(coe_jax.stream_moments(own, mesh=mesh), *CASE[:2])


def start(devices, *arguments):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.Popen(
        [sys.executable, "-m", __name__, *map(str, arguments)], cwd=ROOT, env=environment
    )


def finish(*processes):
    try:
        return [process.wait(timeout=180) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_four_devices_with_uneven_batches():
    assert finish(start(4, "four_devices")) == [0]


def test_two_hosts_over_loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    assert finish(*(start(2, "one_of_two_hosts", rank, port) for rank in range(2))) == [0, 0]


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
