"""One progress estimate for a whole command, in place of a bar for each step."""

import contextlib
import sys
from collections.abc import Iterator, Mapping

from tqdm.contrib.logging import logging_redirect_tqdm

from bridge.progress import REPORTER, logger, progress_bar

_FORMAT = "{percentage:3.0f}%|{bar}| {elapsed} so far, about {remaining} left. {desc}"


class CommandProgress:
    """`stages` are steps' descriptions in their usual order, each with its usual cost.

    A stage that is passed over, because its results are cached, leaves the estimate.
    """

    def __init__(self, stages: Mapping[str, float]):
        self._waiting = dict(stages)
        self.bar = progress_bar(
            "", sum(stages.values()), bar_format=_FORMAT, smoothing=0, leave=False
        )

    def _begin(self, description: str) -> float:
        if description not in self._waiting:
            return 0
        while (first := next(iter(self._waiting))) != description:
            self.bar.total -= self._waiting.pop(first)
        return self._waiting.pop(description)

    @contextlib.contextmanager
    def step(self, description: str, total: int) -> Iterator["_StageProgress"]:
        cost = self._begin(description) if total else 0
        yield _StageProgress(self, description, total, cost)


class _StageProgress:
    def __init__(self, overall: CommandProgress, description: str, total: int, cost: float):
        self._bar, self._description, self._total, self._cost = (
            overall.bar,
            description,
            total,
            cost,
        )
        self._done = 0

    def update(self, count: int = 1) -> None:
        self._done += count
        self._bar.set_description_str(f"{self._description} {self._done}/{self._total}", False)
        share = self._cost * count / max(self._total, 1)
        self._bar.update(min(share, self._bar.total - self._bar.n))


@contextlib.contextmanager
def command_progress(stages: Mapping[str, float] | None) -> Iterator[None]:
    if not stages:
        yield
        return
    overall = CommandProgress(stages)
    token = REPORTER.set(overall.step)
    try:
        on_screen = sys.stderr.isatty()  # where a message would run into the bar
        with overall.bar, logging_redirect_tqdm([logger] * on_screen):
            yield
    finally:
        REPORTER.reset(token)
