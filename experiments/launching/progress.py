"""Shows one progress estimate for a whole command, in place of a bar for each step."""

import contextlib
import sys
from collections.abc import Iterator, Mapping

from tqdm.contrib.logging import logging_redirect_tqdm

from bridge.progress import REPORTER, logger, progress_bar

_FORMAT = "{percentage:3.0f}%|{bar}| {elapsed} so far, about {remaining} left. {desc}"


class CommandProgress:
    """One progress bar over all the stages of a command.

    `stages` are steps' descriptions in their usual order, each with its usual cost. A stage that is
    skipped, because its results are cached, is taken out of the estimate.
    """

    def __init__(self, stages: Mapping[str, float]):
        self._waiting = dict(stages)
        self.bar = progress_bar(
            "", sum(stages.values()), bar_format=_FORMAT, smoothing=0, leave=False
        )

    def _begin(self, description: str) -> float:
        """Starts a stage and returns its cost, dropping skipped earlier stages from the total.

        A step that is not among the waiting stages costs 0.
        """
        if description not in self._waiting:
            return 0
        while (first := next(iter(self._waiting))) != description:
            self.bar.total -= self._waiting.pop(first)
        return self._waiting.pop(description)

    @contextlib.contextmanager
    def step(self, description: str, total: int) -> Iterator["_StageProgress"]:
        """Starts a step of `total` items, and yields the object that counts them on the bar."""
        cost = self._begin(description) if total else 0
        yield _StageProgress(self, description, total, cost)


class _StageProgress:
    """The counter of one step's items, which advances the command's bar by the step's cost."""

    def __init__(self, overall: CommandProgress, description: str, total: int, cost: float):
        self._bar, self._description, self._total, self._cost = (
            overall.bar,
            description,
            total,
            cost,
        )
        self._done = 0

    def update(self, count: int = 1) -> None:
        """Counts `count` more items as done, and advances the bar by their share of the cost."""
        self._done += count
        self._bar.set_description_str(f"{self._description} {self._done}/{self._total}", False)
        share = self._cost * count / max(self._total, 1)
        self._bar.update(min(share, self._bar.total - self._bar.n))


@contextlib.contextmanager
def command_progress(stages: Mapping[str, float] | None) -> Iterator[None]:
    """Reports all progress within the context on one bar, if the command has `stages`."""
    if not stages:
        yield
        return
    overall = CommandProgress(stages)
    token = REPORTER.set(overall.step)
    try:
        on_screen = sys.stderr.isatty()  # where a message would run into the bar
        redirected = [logger] if on_screen else []
        with overall.bar, logging_redirect_tqdm(redirected):
            yield
    finally:
        REPORTER.reset(token)
