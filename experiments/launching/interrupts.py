"""Makes Ctrl-C end a command with status 130, whatever code it interrupts."""

import _thread
import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

_RETRY_SECONDS = 0.02


@contextlib.contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Exits with status 130 and a short message if Ctrl-C is pressed within the context.

    Python discards what is raised inside a finaliser or a garbage-collection callback, and JAX
    installs such a callback. An interrupt that is lost there is raised again a moment later.
    """
    previous = sys.unraisablehook
    retries: list[threading.Timer] = []

    def raise_again(unraisable: Any) -> None:
        """Schedules a discarded interrupt to be raised again, and passes other errors on."""
        if unraisable.exc_type is not KeyboardInterrupt:
            previous(unraisable)
            return
        retries.append(threading.Timer(_RETRY_SECONDS, _thread.interrupt_main))
        retries[-1].start()

    sys.unraisablehook = raise_again
    try:
        yield
        for retry in retries:
            retry.join()
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from here.", file=sys.stderr)
        sys.exit(130)
    finally:
        sys.unraisablehook = previous
