"""Draws the page of one explained photo, and the list of them all."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coe_jax.bottleneck import EXCLUSIVE

from ..language.boxes import WHOLE
from ..pipelines.concepts.reasons import Reasons
from ..pipelines.concepts.terms import Decomposition
from ..pipelines.display import page_of
from ..pipelines.explanation import Explanation
from ..workdir.paths import without_folders
from . import earlier_pages
from .canvas import Canvas
from .explained_pictures import ExplainedPictures, NodePictures
from .graph import LEAST_SHARE, circuit_graph
from .pages import concept_page
from .pictures import Shot, trial_shots
from .stored import Json, Stored

LIST = "explanations/index.html"


def page_name(stored: Stored[Json]) -> str:
    """Returns the name of a stored explanation's page, which lies beside its JSON file."""
    return stored.name.removesuffix(".json") + ".html"


def pictures_of(stored: Stored[Json], workdir: Path) -> ExplainedPictures | None:
    """Reads an explanation's pictures. An earlier release kept them only in its page."""
    pictures = ExplainedPictures.load(workdir, stored.name)
    return pictures or earlier_pages.explained_pictures(workdir / page_name(stored), stored.value)


def _nodes(explanation: Json) -> list[Json]:
    """Returns the nodes of an explanation's circuit, or none if it has no chain."""
    return explanation["chain"]["nodes"] if explanation["chain"] else []


def _own_reasons(explanation: Json) -> Json | None:
    """Returns an explanation's reasons if they are about the predicted class, and else `None`.

    They may be about the best of the fitted classes instead.
    """
    reasons = explanation["reasons"]
    return reasons if reasons and reasons["class_name"] == explanation["prediction"] else None


def classes_of(explanation: Json) -> list[str]:
    """Lists an explanation's prediction, and its label if that is another class."""
    return list(dict.fromkeys(filter(None, [explanation["prediction"], explanation["label"]])))


def concepts_of(explanation: Json) -> set[str]:
    """Lists the concepts that an explanation's page names."""
    sums = filter(None, (explanation[key] for key in ("reasons", "contrast", "decomposition")))
    return {term["concept"] for total in sums for term in total["terms"]}


def _node_card(node: Json, pictures: NodePictures, photo: str) -> dict[str, Any]:
    """Gathers one node's captioned pictures: its heatmap, its box in the photo and its patches."""
    name = f"{node['layer']} channel {node['channel']}"
    part = f"The part of this photo that {name} fires on"
    return {
        "node": node,
        "heatmap": Shot(pictures.heatmap, f"Where {name} acts in this photo"),
        "part": Shot(photo, part, box=node["box"]) if node["box"] else None,
        "icon": pictures.icon,
        "patches": [
            Shot(source, f"What {name} responds to in {other or 'another photo'}", other, shade)
            for source, other, shade in pictures.patches
        ],
    }


def _shots(explanation: Json, pictures: ExplainedPictures) -> dict[str, Any]:
    """Gives the page's pictures their captions."""
    name, label = without_folders(explanation["image"]), explanation["label"]
    focus, trial = explanation["focus"] or {}, explanation["trial"]
    outline, box = focus.get("outline"), focus["box"] if focus.get("decisive") else WHOLE
    rival = "the other classes" if label in (None, explanation["prediction"]) else f'"{label}"'
    speaks_for = f'What speaks for "{explanation["prediction"]}" rather than {rival}'
    if explanation["outputs"] != EXCLUSIVE:
        speaks_for = f'What raises "{explanation["prediction"]}"'
    small, trials = pictures.small_photo, []
    for what_if, sources in zip(explanation["what_ifs"], pictures.trials, strict=False):
        if sources:
            answers = what_if["answers"], what_if["probabilities"]
            trials.append((what_if["finding"], trial_shots(name, sources, False, *answers)))
    alike = [(without_folders(one["image"]), one["outline"]) for one in explanation["look_alikes"]]
    return {
        "picture": Shot(pictures.photo, name, box=box, outline=outline),
        "region": Shot(small, f"The outlined part of {name}", outline=outline),
        "look_alikes": [
            Shot(source, f"A part of {other} that the model finds alike", other, outline=path)
            for source, (other, path) in zip(pictures.look_alikes, alike, strict=False)
        ],
        "occlusion": pictures.focus_trial
        and trial_shots(
            name, pictures.focus_trial, False, trial["answers"], trial["probabilities"]
        ),
        "heatmap": Shot(pictures.heatmap, speaks_for) if pictures.heatmap else None,
        "nodes": [
            _node_card(node, node_pictures, small)
            for node, node_pictures in zip(_nodes(explanation), pictures.nodes, strict=False)
        ],
        "trials": trials,
        "lit": {
            concept: Shot(small, f'Where "{concept}" acts in {name}', shade=shade)
            for concept, shade in pictures.concepts.items()
        },
    }


def _missing(explanation: Json) -> list[str]:
    """Lists the results that would add to an explanation. An earlier release's does not say."""
    if explanation["built_on"] is None:
        return []
    useful = ["fit", "atlas", "audit"] if explanation["chain"] else ["fit", "audit"]
    useful = useful if explanation["outputs"] == EXCLUSIVE else ["fit"]
    return [name for name in useful if name not in explanation["built_on"]]


def _values(explanation: Json, pictures: ExplainedPictures | None) -> dict[str, Any]:
    """Gives the template all that it shows. Pictures that are lost leave their places empty."""
    no_nodes = [NodePictures("", "", [])] * len(_nodes(explanation))
    reasons, full_sum = _own_reasons(explanation), explanation["decomposition"]
    is_the_predictions = full_sum and full_sum["class_name"] == explanation["prediction"]
    return {
        "it": explanation,
        "reasons": reasons and Reasons.from_json(reasons),
        "contrast": reasons
        and explanation["contrast"]
        and Reasons.from_json(explanation["contrast"]),
        "decomposition": Decomposition.from_json(full_sum) if is_the_predictions else None,
        "beliefs": {belief["concept"]: belief for belief in explanation["beliefs"]},
        "missing": _missing(explanation),
        "graph": circuit_graph(explanation),
        **_shots(explanation, pictures or ExplainedPictures("", "", None, no_nodes, {}, [])),
    }


def draw(canvas: Canvas, stored: Stored[Json]) -> None:
    """Draws an explanation's page, which holds its pictures."""
    values = _values(stored.value, pictures_of(stored, canvas.workdir))
    canvas.page(page_name(stored), "explanation.html", stored, **values)


@page_of.register
def _in_notebook(explanation: Explanation) -> str:
    """Renders an explanation's page as HTML, for display in a notebook."""
    stored = Stored("", explanation.to_json(), explanation.made_from, None, "")
    values = _values(stored.value, ExplainedPictures.of(explanation))
    return Canvas(Path()).markup("explanation.html", "../", stored, **values)


def _entry(canvas: Canvas, stored: Stored[Json]) -> dict[str, Any]:
    """Describes an explained photo for the pages that list it."""
    explanation, pictures = stored.value, pictures_of(stored, canvas.workdir)
    prediction, label = explanation["prediction"], explanation["label"]
    terms = (_own_reasons(explanation) or {}).get("terms", [])
    nodes = {f"{node['layer']}:{node['channel']}": node for node in _nodes(explanation)}
    return {
        "name": without_folders(explanation["image"]),
        "page": page_name(stored),
        "picture": canvas.from_data_url(pictures.photo) if pictures else None,
        "caption": prediction if label in (None, prediction) else f"{prediction}, but is {label}",
        "prediction": prediction,
        "label": label,
        "classes": classes_of(explanation),
        "concepts": [term["concept"] for term in terms if term["value"] > 0 and not term["absent"]],
        "channels": list(nodes),
        "feeds": [
            [channel, concept, concept_page(concept)]
            for channel, node in nodes.items()
            for concept, share in node["concepts"].items()
            if share >= LEAST_SHARE and canvas.has(concept_page(concept))
        ],
    }


def draw_list(canvas: Canvas, explanations: Sequence[Stored[Json]]) -> list[dict[str, Any]]:
    """Draws the list of explained photos. Returns the current ones, the wrong answers first."""
    current = [stored for stored in explanations if not stored.notice]
    entries = [_entry(canvas, stored) for stored in current]
    # A wrong answer has two classes: its prediction and its label.
    photos = sorted(entries, key=lambda entry: -len(entry["classes"]))
    outdated = [(stored, page_name(stored)) for stored in explanations if stored.notice]
    if explanations:
        canvas.page(LIST, "photos.html", *current, photos=photos, outdated=outdated)
    return photos
