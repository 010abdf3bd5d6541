"""Brings what earlier releases stored into today's formats, as it is read.

Each function takes a file's JSON and returns it as this release would have written it, so no other
code knows an earlier format. The files themselves stay as they are.
"""

import re
from typing import Any

from .staleness import REPLACED

Json = dict[str, Any]

EARLIER_DESCRIBER = "earlier local"  # that of an atlas of format version 1 or 2
_STALE_INPUT = re.compile(r"folder's (.+?) (?:has )?changed")
_FOLDERS = re.compile(r"(?<![^\s:'\"(])(?:~|[A-Z]:)?[/\\]\S*[/\\]")
_THINGS = {
    "mark": "a repeated mark",
    "surroundings": "something outside its subject",
    "subject": "a part of its subject",
}


def _without_folders(sentence: str) -> str:
    """Cuts the paths that earlier releases let into their sentences down to names."""
    return _FOLDERS.sub("", sentence)


def made_from(origin: Json, stale: str | None = None) -> Json:
    """Upgrades a result's record of its origin. `stale` is the mark that the result carries."""
    if "digests" in origin:
        return origin
    origin = dict(origin)
    if "assumptions" in origin:
        origin["assumptions"] = [*map(_without_folders, origin["assumptions"])]
    if stale is not None:
        changed = _STALE_INPUT.search(stale)
        origin["digests"] = {changed[1] if changed else "inputs": REPLACED}
    return origin


def result(stored: Json) -> Json:
    """Upgrades what all results have in common: their `made_from`."""
    return stored | {"made_from": made_from(stored.get("made_from", {}), stored.get("stale"))}


def settings(stored: Json) -> Json:
    """Upgrades `run.json`. Until version 4, the test photos were among the fit's inputs."""
    if stored["format_version"] >= 4:
        return stored
    inputs = dict(stored.get("fit_inputs", {}))
    return stored | {"test_images": inputs.pop("test_images", None), "fit_inputs": inputs}


def receipt(stored: Json) -> Json:
    """Upgrades `receipt.json`."""
    if "made_from" in stored:
        return stored
    return result(stored) | {"lines": [*map(_without_folders, stored["lines"])]}


def _title(finding: Json) -> str:
    """Makes a title for a finding that was stored without one."""
    if finding["kind"] == "whole photo":
        return str(finding["name"])
    if finding["name"] == "border":
        return "a border around its photos"
    return " ".join(filter(None, [_THINGS.get(finding["kind"], "a pattern"), finding["where"]]))


def audit(stored: Json) -> Json:
    """Upgrades `audit.json`. Version 1 has no outcome, and version 2 no titles."""
    findings = [
        {
            "examples": [],
            "witness": None,
            **finding,
            "title": finding.get("title") or _title(finding),
        }
        for finding in stored["findings"]
    ]
    if any(finding["suspect"] for finding in findings):
        outcome = "suspect"
    else:
        outcome = "clear" if findings else "no verdict"
    return {"outcome": outcome, **result(stored), "findings": findings}


def _channel(channel: Json) -> Json:
    """Upgrades a channel of an atlas.

    Version 2 does not say which patches have a meaning, and version 1 has no name.
    """
    rows, name = channel["patch_atoms"], channel.get("name")
    meanings = []
    for meaning in channel["meanings"]:
        atoms = {meaning["atom"], *meaning["synonyms"]}
        patches = [patch for patch, row in enumerate(rows) if atoms.intersection(row)]
        meanings.append({"patches": patches, "share": len(patches) / len(rows), **meaning})
    return {"score": None, "name": name, "named": [name], **channel, "meanings": meanings}


def atlas(stored: Json) -> Json:
    """Upgrades `atlas.json`. One that an explanation built had nothing but its index."""
    if stored["format_version"] >= 4:
        return stored
    summary = {"describer": "local", "assumptions": [], **stored.get("summary", {})}
    if summary["describer"] == "local" and stored["format_version"] < 4:
        summary["describer"] = EARLIER_DESCRIBER
    index = {"relevance_version": 1, "checkpoint": None, "assumptions": [], **stored["index"]}
    return stored | {
        "summary": made_from(summary),
        "channels": [*map(_channel, stored.get("channels", ()))],
        "failures": [],
        "index": made_from(index, stored.get("stale")),
    }


def _node(node: Json) -> Json:
    """Upgrades a node of a circuit. Until version 3, its word for the photo was its atom."""
    return {"here": node["atom"], "box": None, "name": None, "share": None, "concepts": {}, **node}


def explanation(stored: Json) -> Json:
    """Upgrades an explanation. Version 1 has only a narrative, nodes and the full sum."""
    if chain := stored["chain"]:
        nodes = [*map(_node, chain["nodes"])]
        chain = {"edges": [], "focus": None, "strength": None, **chain, "nodes": nodes}
    lacking: Json = {"found": None, "reasons": None, "contrast": None, "what_ifs": []}
    # Before version 4, a focus was a box, and only a chain had one.
    focus = chain and chain["focus"] and {"outline": "", **chain["focus"]}
    lacking |= {"focus": focus, "trial": None, "look_alikes": [], "beliefs": [], "built_on": None}
    lacking |= {"outputs": "exclusive"}
    return {
        "text": chain["narrative"] if chain else "",
        **lacking,
        **result(stored),
        "chain": chain,
    }


def _item(item: Json) -> Json:
    """Upgrades one of a paper's tables or figures, by cutting the paths in its notes to names."""
    tables = [table | {"note": _without_folders(table["note"])} for table in item["tables"]]
    return item | {"tables": tables, "departures": [*map(_without_folders, item["departures"])]}


def experiment(stored: Json) -> Json:
    """Upgrades an experiment's `results.json`."""
    if "items" in stored and "digests" not in stored["made_from"]:
        stored = stored | {"items": [*map(_item, stored["items"])]}
    return result(stored)
