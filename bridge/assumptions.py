"""What had to be taken for granted or left out, for results to store and pages to show."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from bridge.progress import logger

_NOTED: ContextVar[dict[str, None] | None] = ContextVar("assumptions", default=None)


@contextlib.contextmanager
def noting() -> Iterator[None]:
    """Starts an empty list, for one result."""
    token = _NOTED.set({})
    try:
        yield
    finally:
        _NOTED.reset(token)


def note(texts: Iterable[str]) -> None:
    if (noted := _NOTED.get()) is not None:
        noted.update(dict.fromkeys(texts))


def assume(text: str, detail: object = None) -> None:
    """Warns, and notes the text. That goes on pages, so paths belong in the `detail`."""
    logger.warning("%s", text if detail is None else f"{text} ({detail})")
    note([text])


def assumptions() -> list[str]:
    """Those noted so far. They are sorted, because threads note them in any order."""
    return sorted(_NOTED.get() or ())
