"""Where the work runs. Every command has these."""

import os

import jax
from absl import flags

from bridge.models.hardware import PRECISIONS, use_hardware

DEVICE = flags.DEFINE_string("device", "auto", "auto, cpu, cuda or cuda:N, for torch and JAX.")
PRECISION = flags.DEFINE_enum(
    "precision", "auto", PRECISIONS, "Of encoder and captioner. auto takes the faster one."
)


def apply() -> None:
    """Before JAX starts."""
    # JAX would otherwise take three quarters of a GPU that it shares with torch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    use_hardware(DEVICE.value, PRECISION.value)
    kind, _, number = DEVICE.value.partition(":")
    if kind == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif kind == "cuda" and number:
        jax.config.update("jax_cuda_visible_devices", number)
