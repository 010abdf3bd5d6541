"""Chooses the models' device and the encoder's precision. Importing this needs no torch."""

import dataclasses
import os
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

PRECISIONS = ("auto", "float32", "bfloat16")
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
_WORTH_REDUCING = 10_000_000  # weights


@dataclasses.dataclass
class _Hardware:
    """The device and the precision that the user has chosen."""

    device: str = "auto"
    precision: str = "auto"
    accelerator: int | None = None  # the number of the one that "auto" is to take


_CHOSEN = _Hardware()


def use_hardware(device: str | None, precision: str | None) -> None:
    """Sets the device and precision for every model that this process loads from now on.

    `None` keeps the current choice.
    """
    if device is not None and not re.fullmatch(r"auto|cpu|mps|(cuda|xpu)(:\d+)?", device):
        raise ValueError(f"device must be auto, cpu, cuda, cuda:N, mps or xpu, not {device!r}.")
    if precision not in (None, *PRECISIONS):
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}.")
    _CHOSEN.device, _CHOSEN.precision = device or _CHOSEN.device, precision or _CHOSEN.precision


def prefer_accelerator(number: int) -> None:
    """Makes the device "auto" take this accelerator, of several on the machine."""
    _CHOSEN.accelerator = number


def device() -> "torch.device":
    """Returns the chosen device: by default the accelerator that torch sees, or else the CPU."""
    import torch

    available = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    wanted = available if _CHOSEN.device == "auto" else torch.device(_CHOSEN.device)
    if wanted.type == "cpu":
        return wanted
    if _CHOSEN.device == "auto" and torch.accelerator.device_count() > 1:
        ranks = (int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ)
        rank = next(ranks, None) if _CHOSEN.accelerator is None else _CHOSEN.accelerator
        if rank is not None:  # each task on a machine gets its own device
            return torch.device(wanted.type, rank % torch.accelerator.device_count())
    if wanted.type != available.type or (wanted.index or 0) >= torch.accelerator.device_count():
        raise ValueError(f"torch sees no device {wanted}; it would use {available}.")
    return wanted


def reduces_precision(weights: float) -> bool:
    """Says whether an encoder with this number of weights should run in bfloat16.

    By default it should if it is large and the hardware multiplies bfloat16 natively.
    """
    import torch

    if _CHOSEN.precision != "auto":
        return _CHOSEN.precision == "bfloat16"
    if device().type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device().type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return native and weights > _WORTH_REDUCING


def default_batch_size(on: "torch.device") -> int:
    """Returns the batch size for a device. On a CPU, batches that outgrow its caches are slower."""
    return 8 if on.type == "cpu" else 64
