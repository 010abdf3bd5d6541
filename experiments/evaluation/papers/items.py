"""Represents a paper's table or figure: what it needs, and what came of running it."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from bridge.progress import logger

from ..results import Need, Results


class PaperItem(NamedTuple):
    """One of a paper's tables or figures."""

    number: str  # as in "Table 1"
    title: str
    claim: str  # what the paper finds there, or why there is nothing to run
    needs: Sequence[Need] = ()
    fill_in: Callable[[Results], None] | None = None  # with all that the present needs allow

    def run(self) -> Results:
        """Runs what can be run of it. A failure is noted in the results, and not raised."""
        results, fill_in = Results(self.title), self.fill_in
        if fill_in is not None:
            logger.info("%s: %s", self.number, self.title)
            results.attempt(self.number, lambda: fill_in(results))
        return results

    def lacks(self, results: Results) -> list[Need]:
        """Lists what it needs and did not have."""
        latest = {need.what: need for need in (*self.needs, *results.needs)}
        return [need for need in latest.values() if need.present is False]

    def status(self, results: Results) -> str:
        """Says how far it got, in a few words."""
        if results.failures:
            return "failed"
        if results.tables or results.plots or results.examples:
            return "done in part" if self.lacks(results) else "done"
        return "lacks what it needs" if self.lacks(results) else "nothing to run"


def _spellings(number: str) -> set[str]:
    """Returns the short names that select an item: "4", "figure4" and "fig4" for "Figure 4"."""
    kind, _, label = number.lower().replace(".", "").partition(" ")
    return {label, kind + label, kind[:3] + label}


def chosen(items: Sequence[PaperItem], names: Iterable[str] | None) -> list[PaperItem]:
    """Selects items by names such as "Table A.1", "fig4" or "S8", in the paper's order.

    Without names, it returns all the items.
    """
    wanted = set()
    for name in names or ():
        key = re.sub(r"[\W_]", "", name.lower())
        matches = [item.number for item in items if key in _spellings(item.number)]
        if len(matches) != 1:
            options = ", ".join(matches or (item.number for item in items))
            raise ValueError(f"--only={name} must name one of {options}.")
        wanted.update(matches)
    return [item for item in items if item.number in wanted or not wanted]


def tried(what: str, how: str, load: Callable[[], object]) -> Need:
    """Tries to load a pretrained model, and returns a `Need` that says whether that worked."""
    try:
        load()
    except (OSError, ValueError) as error:
        logger.warning("%s cannot be loaded: %s", what, " ".join(str(error).split())[:200])
        return Need(what, False, how)
    return Need(what, True, how)
