"""Launches a command, and handles its flags, logging, compilation cache and errors."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Callable, Mapping

import jax
from absl import app, flags

from bridge.assumptions import noting
from bridge.models.hardware import use_hardware
from bridge.progress import logger

from ..language.errors import BackendError
from ..options import shared
from ..workdir.cache import user_cache_folder
from .interrupts import exit_on_interrupt
from .progress import command_progress

# Failures whose message says what to do. Anything else is a bug, and keeps its traceback.
_MISTAKES = (ValueError, OSError, ModuleNotFoundError, BackendError)


class _Formatter(logging.Formatter):
    """A log formatter that prints the bare message, after "warning: " for a warning or worse."""

    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def _configure_logging() -> None:
    """Sends our log messages to stderr, and quietens other libraries' unless verbose."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a finished run must not die printing a name
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    if flags.FLAGS.verbosity <= 0:
        logging.getLogger().setLevel(logging.WARNING)  # HTTP clients log every request at INFO


def _choose_hardware() -> None:
    """Applies --device and --precision. It must run before JAX starts."""
    # JAX would otherwise take three quarters of a GPU that it shares with torch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    use_hardware(shared.DEVICE.value, shared.PRECISION.value)
    kind, _, number = shared.DEVICE.value.partition(":")
    if kind == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif kind == "cuda" and number:
        jax.config.update("jax_cuda_visible_devices", number)


def _cache_compilations() -> None:
    """Turns on JAX's persistent compilation cache, unless it has a folder already."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        # JAX runs what it finds there, so it is the user's own folder, not a shared work folder.
        jax.config.update("jax_compilation_cache_dir", str(user_cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def launch(command: Callable[[], None], stages: Mapping[str, float] | None = None) -> None:
    """Runs `command` as an absl app. `stages` are those of `command_progress`."""

    def main(arguments: list[str]) -> None:
        """Sets up the process and runs the command, turning a user's mistake into one line."""
        if len(arguments) > 1:
            sys.exit(
                f"error: unexpected argument {arguments[1]!r}; flags are written --name=value."
            )
        gc.set_threshold(100_000)  # or a quarter of the time to import torch goes to collections
        atexit.register(gc.freeze)  # or Python spends a second collecting, on its way out
        _configure_logging()
        _cache_compilations()
        try:
            shared.refuse_others(sys.argv[0])  # which is what absl calls the main module
            _choose_hardware()
            with exit_on_interrupt(), command_progress(stages), noting():
                command()
        except _MISTAKES as error:
            if flags.FLAGS.verbosity > 0:
                raise
            sys.exit("error: " + " ".join(str(error).split()))

    app.run(main)
