"""Splits work into batches, and reports its progress."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")

# The whole product reports under this one name, so one setting controls it.
logger = logging.getLogger("bridge")


def batched(items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    """Yields consecutive slices of `size` items. The last may be shorter."""
    return (items[start : start + size] for start in range(0, len(items), size))


def spread(items: Sequence[Item], limit: int | None) -> list[Item]:
    """Returns at most `limit` of the items, evenly spaced."""
    count = min(limit or len(items), len(items))
    return [items[i * len(items) // count] for i in range(count)]


def progress_bar(description: str, total: float, **options: Any) -> tqdm:
    """Returns a bar that appears only after two seconds, and seldom redraws in a log file."""
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    # Without `miniters`, tqdm learns to ignore an `update(0)`, which says that work goes on.
    interval = 0.2 if live else 30
    return tqdm(desc=description, total=total, delay=2, mininterval=interval, miniters=0, **options)


REPORTER: ContextVar[Callable[[str, int], Any]] = ContextVar("reporter", default=progress_bar)


def progress(description: str, total: int) -> Any:
    """Returns a context manager whose `update(count=1)` reports progress.

    It is a progress bar, unless a command has set another `REPORTER`.
    """
    return REPORTER.get()(description, total)
