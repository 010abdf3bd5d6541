"""Clocks and memory."""

import os
import resource
import statistics
import time

import jax

# The baselines run in torch, on the same device.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def timed(work):
    """The seconds that `work` takes, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(work())
    return time.perf_counter() - start, result


def medians(*works, repeats=5):
    """The median seconds of each, taking turns so that a busy moment hits all alike."""
    rounds = [[timed(work)[0] for work in works] for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
