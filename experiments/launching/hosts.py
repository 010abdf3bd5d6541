"""Joins a job that spans several hosts, which share the work folder."""

import jax
from absl import flags

from bridge.models.hardware import prefer_accelerator

DISTRIBUTED = flags.DEFINE_bool(
    "distributed", False, "Joins the job that Slurm, MPI or a TPU pod has started."
)
COORDINATOR = flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0, to join by hand.")
PROCESSES = flags.DEFINE_integer("num_processes", None, "With --coordinator.", 1)
PROCESS = flags.DEFINE_integer("process_id", None, "With --coordinator; from 0.", 0)
LOCAL_DEVICES = flags.DEFINE_list(
    "local_devices", None, "This process's GPUs, by number. Under Slurm, JAX otherwise takes one."
)


def join() -> None:
    """Joins the multi-host job that the flags describe, if any. It must run before JAX starts."""
    by_hand = [flag.value is not None for flag in (COORDINATOR, PROCESSES, PROCESS)]
    if any(by_hand) and not all(by_hand):
        raise ValueError("Give all of --coordinator, --num_processes and --process_id, or none.")
    if not (DISTRIBUTED.value or any(by_hand)):
        return
    address, local = COORDINATOR.value, [int(number) for number in LOCAL_DEVICES.value or ()]
    if local:
        prefer_accelerator(local[0])
    jax.distributed.initialize(
        address,
        PROCESSES.value,
        PROCESS.value,
        local_device_ids=local or None,
        cluster_detection_method="deactivate" if address else None,
        coordinator_bind_address=address if address and address.startswith("127.") else None,
    )
