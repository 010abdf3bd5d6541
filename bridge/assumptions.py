"""Collects what had to be assumed or left out, for results to store and pages to show."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from bridge.progress import logger

_NOTED: ContextVar[dict[str, None] | None] = ContextVar("assumptions", default=None)


@contextlib.contextmanager
def noting() -> Iterator[None]:
    """Collects the assumptions of one result in a new, empty list while the context lasts."""
    token = _NOTED.set({})
    try:
        yield
    finally:
        _NOTED.reset(token)


def note(texts: Iterable[str]) -> None:
    """Adds texts to the current list of assumptions, if there is one, without a warning."""
    if (noted := _NOTED.get()) is not None:
        noted.update(dict.fromkeys(texts))


def assume(text: str, detail: object = None) -> None:
    """Logs a warning, and adds the text to the current list of assumptions.

    The text is shown on pages, so paths belong in `detail`, which is only logged.
    """
    logger.warning("%s", text if detail is None else f"{text} ({detail})")
    note([text])


def assumptions() -> list[str]:
    """Returns the assumptions noted so far, sorted because threads note them in any order."""
    return sorted(_NOTED.get() or ())
