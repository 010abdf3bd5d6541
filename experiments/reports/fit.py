"""Draws the report of a CBM-zero fit, and the pages of its concepts."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import coe_jax
from coe_jax.bottleneck import EXCLUSIVE

from ..language.template import listed
from ..pipelines.concepts.assessment import concerns
from ..pipelines.concepts.evidence import Gallery, ScoredPhoto
from ..pipelines.concepts.named import ConceptFit, terms_of
from ..pipelines.concepts.reasons import Reason, Reasons
from ..pipelines.concepts.terms import Decomposition
from ..workdir.paths import without_folders
from . import earlier_pages
from .canvas import Canvas
from .pages import ClassPart, concept_page
from .pictures import Shot, shade
from .stored import Stored

PAGE = "report.html"
_CONTRASTS = 6
_IN_FULL = 100  # classes on the report itself; every class has a page of its own
_LARGEST, _AGAINST = 12, 3
_CLASSES_PRINTED, _WORDS_PRINTED = 10, 3


def summary(fit: ConceptFit) -> str:
    """Sums a fit up for the terminal: its exactness, its scores and the first classes' words."""
    metrics = fit.metrics
    exactness, r2 = metrics["exactness"], metrics["r2"]
    rows, a_row = "classes", "a class"
    if fit.cbm.outputs != EXCLUSIVE:
        rows, a_row = "output" if metrics["classes"] == 1 else "outputs", "an output"
    lines = [
        f"{metrics['classes']} {rows} over {metrics['concepts']} concepts: "
        f"{exactness['changed_predictions']} of {exactness['images']} predictions changed, "
        f"logits agree to {exactness['relative_difference']:.1e} of the largest."
    ]
    if r2["median"] is not None:
        lines.append(
            f"Median {r2['measured_on'].replace('_', '-')} R² {r2['median']:.3f}; "
            f"{r2['poor_concepts']} concepts are below {r2['poor_below']}."
        )
    if short := metrics.get("summary"):
        lines.append(
            f"{short['concepts_for']:.1f} concepts speak for {a_row} on average, and leave "
            f"{short['median_remainder']:.0%} of a typical decision unexplained."
        )
    if cost := metrics.get("sparsity_cost"):
        lines.append(
            f"Keeping to {fit.settings['concepts_per_class']} concepts a class took their R² "
            f"from {cost['dense_r2']:.2f} to {cost['r2']:.2f}."
        )
    if score := metrics["x_factuality"]:
        lines.append(
            f"X-Factuality@{score['k']} {score['mean']:.3f} over {score['classes_scored']} "
            f"classes (chance {score['chance']:.3f})."
        )
    for index, name in enumerate(fit.class_names[:_CLASSES_PRINTED]):
        words = [reason.concept for reason in fit.reasons(index) if reason.value > 0]
        lines.append(f"  {name}: {', '.join(words[:_WORDS_PRINTED]) or 'no reliable concept'}")
    if Gallery(fit.gallery).has_photos():
        lines.append("Believe a word only if its pictures in the report show it.")
    else:
        lines.append("There are no pictures to check the words against, so take them as guesses.")
    return "\n".join(lines)


def brief(fit: ConceptFit, index: int) -> str:
    """Sums a class up in a sentence."""
    words = [f'"{reason.concept}"' for reason in fit.reasons(index) if reason.value > 0][:3]
    return f"Its leading words: {listed(words)}." if words else "No word sums it up."


def _largest(weights: np.ndarray) -> np.ndarray:
    """Finds the concepts of the largest weights by size, along the last axis."""
    return np.argsort(-np.abs(weights), axis=-1)[..., :_LARGEST]


def shown_concepts(fit: ConceptFit) -> set[str]:
    """Lists the concepts that the report or a class's page gives a bar. Only those get a page."""
    in_summaries = np.flatnonzero(np.asarray(fit.summary.weight).any(axis=0))
    shown = {fit.concept_names[m] for m in (*in_summaries, *_largest(fit.importance).ravel())}
    for example in fit.examples:
        terms = (example.get("reasons") or example["decomposition"])["terms"]
        shown.update(term["concept"] for term in terms)
    return shown


class _PicturedFit:
    """Prepares a fit's classes, concepts and examples for the templates, with their pictures."""

    def __init__(self, fit: ConceptFit, canvas: Canvas):
        self._fit, self._canvas = fit, canvas

    @functools.cached_property
    def _earlier_pictures(self) -> dict[str, str]:
        """Returns the pictures in an earlier release's pages of this fit, by photo name."""
        is_earlier = "request" not in self._fit.settings
        return earlier_pages.report_pictures(self._canvas.workdir) if is_earlier else {}

    def _photo(self, path: str | None, name: str) -> str | None:
        """Puts a whole photo into the site, as it was when the fit's pages were first drawn."""

        def candidates() -> Iterator[Path]:
            """Yields the files that may hold the photo: an earlier copy, then the original."""
            if earlier := self._earlier_pictures.get(name):
                yield self._canvas.workdir / earlier
            yield Path(str(path))

        return path and self._canvas.picture(
            f"{self._fit.settings.get('data')} {path}", candidates()
        )

    def example(self, example: dict[str, Any]) -> dict[str, Any]:
        """Returns a stored example with its photo, and its decomposition and reasons parsed."""
        name = without_folders(example["name"])
        source = self._photo(example["path"], name)
        return {
            **example,
            "shot": Shot(source, name, name),
            "decomposition": Decomposition.from_json(example["decomposition"]),
            "reasons": example.get("reasons") and Reasons.from_json(example["reasons"]),
        }

    def _shots(self, concept: str, examples: Sequence[ScoredPhoto]) -> list[tuple[Shot, float]]:
        """Returns a picture and a score for each of a concept's examples that can still be read.

        A photo whose score is not positive is shaded on the scale of all the examples, and so looks
        dark.
        """
        peak = max((float(e.map.max()) for e in examples if e.map is not None), default=None)
        shots = []
        for photo, score, values, path, view, answer in examples:
            name = without_folders(photo)
            source, over = view and self._canvas.view(view), None
            if source and values is not None:
                over = shade(values, None if score > 0 else peak)
            if source := source or self._photo(path, name):
                alt = f'{name}, where "{concept}" scores {score:+.2f}'
                alt += f'. Of the fitted classes, the model says "{answer}"' if answer else ""
                shots.append((Shot(source, alt, name, over), score))
        return shots

    def of_class(self, index: int) -> dict[str, Any]:
        """Gathers what is shown of a class: its summary, example photos and largest weights."""
        fit, pictured = self._fit, []
        reasons, weights = fit.reasons(index), fit.importance[index]
        for reason in reasons:
            examples = Gallery(fit.gallery).in_class(index, fit.concept_index(reason.concept))
            if not (shots := self._shots(reason.concept, examples)):
                break
            pictured.append((reason, [shot for shot, _ in shots]))
        largest = sorted(_largest(weights), key=lambda m: -weights[m])
        full = terms_of(fit, weights, np.array(largest))
        return {
            "name": fit.class_names[index],
            "brief": brief(fit, index),
            "reasons": reasons,
            "pictured": pictured,
            "full": full,
            "intervals": fit.intervals(index),
            "against": [term for term in full[::-1] if term.value < 0 and not term.poor][:_AGAINST],
        }

    def of_concept(self, name: str) -> dict[str, Any]:
        """Gathers a concept's R², its highest and lowest photos, and the classes that use it."""
        fit = self._fit
        evidence, position = fit.evidence(name), fit.concept_index(name)
        shots = self._shots(name, evidence.highest + evidence.lowest)
        lowest = {without_folders(example.name) for example in evidence.lowest}
        weights = np.asarray(fit.summary.weight)[:, position]
        users = sorted(np.flatnonzero(weights), key=lambda index: -weights[index])
        return {
            "it": evidence,
            "r2": fit.r2[position],
            "highest": [pair for pair in shots if pair[0].photo not in lowest],
            "lowest": [pair for pair in shots if pair[0].photo in lowest],
            "uses": [(fit.class_names[index], float(weights[index])) for index in users],
        }


def _contrasts(fit: ConceptFit) -> list[tuple[str, str, list[Reason]]]:
    """Lists the most alike pairs of classes, each with the differences between their summaries.

    It takes at most six pairs, and no more than a third of all pairs, but always one.
    """
    if fit.cbm.outputs != EXCLUSIVE:
        return []
    firsts, seconds = np.triu_indices(len(fit.class_names), k=1)
    alike = np.asarray(coe_jax.cosine_similarity(fit.importance, fit.importance))[firsts, seconds]
    contrasts = []
    for pair in np.argsort(-alike, kind="stable")[: min(_CONTRASTS, max(len(alike) // 3, 1))]:
        first, second = firsts[pair], seconds[pair]
        difference = np.asarray(fit.summary.weight[first] - fit.summary.weight[second])
        order = np.argsort(-difference, kind="stable")
        terms = [Reason(fit.concept_names[m], float(difference[m])) for m in order if difference[m]]
        contrasts.append((fit.class_names[first], fit.class_names[second], terms))
    return contrasts


def draw_concepts(canvas: Canvas, stored: Stored[ConceptFit], names: Iterable[str]) -> None:
    """Draws a page for each of some concepts."""
    pictured = _PicturedFit(stored.value, canvas)
    for name in names:
        canvas.page(concept_page(name), "concept.html", stored, **pictured.of_concept(name))


def draw(canvas: Canvas, stored: Stored[ConceptFit]) -> None:
    """Draws `report.html`, and the pages of the concepts that it shows."""
    fit, shown = stored.value, shown_concepts(stored.value)
    pictured, names = _PicturedFit(fit, canvas), np.array(fit.concept_names, object)
    draw_concepts(canvas, stored, sorted(shown))
    canvas.page(
        PAGE,
        "fit.html",
        stored,
        metrics=fit.metrics,
        settings=fit.settings,
        concerns=concerns(fit.metrics),
        classes=[pictured.of_class(index) for index in range(len(fit.class_names))],
        in_full=_IN_FULL,
        contrasts=_contrasts(fit),
        examples=[pictured.example(example) for example in fit.examples],
        reliable=sorted(names[fit.reliable]),
        unreliable=sorted(names[~fit.reliable]),
        shown=shown,
    )


def class_parts(canvas: Canvas, fit: ConceptFit) -> dict[str, ClassPart]:
    """Renders each class's words."""
    pictured = _PicturedFit(fit, canvas)
    return {
        name: ClassPart(canvas.markup("fit_class.html", "../", **{"class": pictured.of_class(i)}))
        for i, name in enumerate(fit.class_names)
    }
