"""Marks a work folder's out-of-date files for programs, as banners mark pages for readers."""

import contextlib
import json

from ..workdir import upgrades
from ..workdir.names import BANK_FILE, BANK_MARK, METRICS_FILE, MODEL_FILE, REPAIR_FILE
from ..workdir.owner import Owner
from ..workdir.settings import Remembered
from ..workdir.staleness import changed_inputs, notice
from .stored import StoredResults

_BANK_NOTICE = "Out of date: the work folder now uses other concepts than those in this folder.\n"


def _mark(owner: Owner, name: str, text: str | None) -> None:
    """Gives a JSON file its `stale` key, or takes that away."""
    if not owner.wrote(name):
        return
    with contextlib.suppress(ValueError):  # nobody can mistake a damaged file for a result
        stored = json.loads((owner.root / name).read_bytes())
        if (stored.pop("stale", None) is None) != (text is None):
            owner.write_json(name, {"stale": text, **stored} if text else stored)


def _repair_notice(owner: Owner, remembered: Remembered) -> str | None:
    """Returns the notice that the stored repair is out of date, or `None` if there is no need."""
    with contextlib.suppress(OSError, ValueError):
        stored = upgrades.result(json.loads((owner.root / REPAIR_FILE).read_bytes()))
        return notice(changed_inputs(stored["made_from"], remembered))
    return None


def mark_files(owner: Owner, results: StoredResults) -> None:
    """Marks the results that are out of date, and a bank that is no longer in use."""
    for stored in (*results.with_pages, *filter(None, [results.receipt])):
        _mark(owner, METRICS_FILE if stored.name == MODEL_FILE else stored.name, stored.notice)
    _mark(owner, REPAIR_FILE, _repair_notice(owner, results.remembered))
    # A mark cannot go inside a CSV file, so it lies beside the bank's tables.
    if results.remembered.uses_bank(str(owner.root / BANK_FILE)):
        owner.remove(BANK_MARK)
    elif owner.wrote("bank/bank.json"):
        owner.write(BANK_MARK, _BANK_NOTICE.encode())
