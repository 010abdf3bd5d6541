"""Coordinates a shared work folder: the hosts of one job meet there, and other runs take turns."""

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import jax
import numpy as np
from jax.experimental import multihost_utils

from coe_jax.files import PathLike

from ..workdir.owner import Owner


@contextlib.contextmanager
def hosts_together(owner: Owner) -> Iterator[None]:
    """Makes all hosts enter a block together, and leave it only when the slowest has finished.

    They wait in the folder, since a collective gives up on a host that is late. If one dies, JAX
    stops the others.
    """
    if jax.process_count() == 1:
        yield
        return
    meeting = str(multihost_utils.broadcast_one_to_all(np.int32(secrets.randbits(31))))
    yield
    with owner.meeting(meeting, jax.process_index(), jax.process_count()):
        multihost_utils.sync_global_devices(meeting)


def holds_on_all_hosts(votes: Sequence[bool]) -> list[bool]:
    """Says, for each of a host's votes, whether every host has voted yes. All must call it."""
    if jax.process_count() == 1 or not votes:
        return list(votes)
    return multihost_utils.process_allgather(np.array(votes)).all(axis=0).tolist()


def turn_in(workdir: PathLike, shard: tuple[int, int] = (0, 1)) -> AbstractContextManager[None]:
    """Returns a context that waits until no other run works in a folder, and then locks it.

    The hosts and shards of one job work together, and so take no lock. It raises at once if a
    user's file is in the way.
    """
    owner = Owner(workdir)
    owner.check()
    is_share = shard[1] > 1 or jax.distributed.is_initialized()
    return contextlib.nullcontext() if is_share else owner.running()
