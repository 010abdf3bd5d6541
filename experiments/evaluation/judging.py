"""Has a judge score three ways of naming a circuit's nodes (CoE, S5.1)."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from bridge.progress import progress

from ..inputs.classes import UNLABELLED, Classes
from ..inputs.dataset import PhotoSet
from ..language.protocols import CRITERIA, Verdict
from ..pipelines.cause.examining import Examiner
from ..pipelines.chain.explainer import ChainExplainer, PhotoToExplain
from ..pipelines.chain.narration import Narration
from ..workdir.cached import CachedModels
from .results import Plot, Results, ResultTable

METHODS = ("Single labels", "CoE without filtering", "CoE")
_RIGHT_SHARE = 0.7


class JudgedCase(NamedTuple):
    """One image, explained by every method."""

    picture: Image.Image
    prediction: str
    label: str
    texts: dict[str, str]
    verdicts: dict[str, Verdict | None]


def seven_to_three(right: np.ndarray, count: int) -> list[int]:
    """Draws a seeded sample of rows, with seven right predictions for every three wrong ones.

    The sample is smaller than `count` if either kind runs short.
    """
    random = np.random.default_rng(0)
    kinds = [random.permutation(np.flatnonzero(kind)) for kind in (right, ~right)]
    size = min(
        count,
        int(len(kinds[0]) / _RIGHT_SHARE + 1e-6),
        int(len(kinds[1]) / (1 - _RIGHT_SHARE) + 1e-6),
    )
    if size == 0:
        raise ValueError(
            "The judge needs labelled test images with both right and wrong predictions."
        )
    wanted = round(size * _RIGHT_SHARE)
    return [*kinds[0][:wanted].tolist(), *kinds[1][: size - wanted].tolist()]


def sample_photos(dataset: PhotoSet, count: int, models: CachedModels) -> list[PhotoToExplain]:
    """Samples labelled photos, of which the model gets seven right for every three wrong."""
    dataset = dataset.take(np.flatnonzero(dataset.labels != UNLABELLED))
    rows, keys = models.extract(dataset.paths)
    if not rows:
        raise ValueError("The judge needs test images in class folders.")
    dataset = dataset.take(rows)
    right = models.logits(keys).argmax(axis=1) == dataset.labels
    chosen = seven_to_three(right, count)
    return [PhotoToExplain(keys[i], dataset.photos[i].name, int(dataset.labels[i])) for i in chosen]


def _random_atoms(narration: Narration, seed: int) -> list[str | None]:
    """Picks a random atom for each node of a circuit, for the method without filtering."""
    random = np.random.default_rng(seed)
    atoms: list[str | None] = []
    for channel in narration.channels:
        meanings = channel.meanings if channel else []
        atoms.append(meanings[random.integers(len(meanings))].atom if meanings else None)
    return atoms


def judged_cases(
    sample: Sequence[PhotoToExplain],
    single_labels: Sequence[str],
    classes: Classes,
    chains: ChainExplainer,
    examiner: Examiner,
) -> list[JudgedCase]:
    """Narrates each photo's circuit by each of `METHODS`, and has the judge score the texts.

    `single_labels` holds the baseline's one word per channel.
    """
    narrations = chains.begin(sample, len(METHODS))
    cases = []
    with progress("Judging", len(sample)) as bar:
        for photo, narration in zip(sample, narrations, strict=True):
            circuit, caption = narration.circuit, narration.caption()
            atoms: list[Sequence[str | None]] = [
                [single_labels[number] for number in circuit.numbers],
                _random_atoms(narration, int(photo.key[:8], 16)),
                narration.filtered_atoms(caption),
            ]
            of_photo = examiner.examine(photo.key, circuit.decision, photo.label).facts
            prediction = of_photo.prediction
            case = JudgedCase(
                chains.views.open(photo.key), prediction, classes.names[photo.label], {}, {}
            )
            for method, chosen in zip(METHODS, atoms, strict=True):
                # The narrator gets only the words under test, so that nothing else differs.
                facts = narration.facts(of_photo, chosen, chosen, caption)
                nodes = [dataclasses.replace(node, elsewhere=[]) for node in facts.nodes]
                facts = facts._replace(nodes=nodes)
                case.texts[method] = narration.narrative(facts).text
                case.verdicts[method] = narration.verdict(facts, case.texts[method])
            cases.append(case)
            bar.update()
    return cases


def judge_results(cases: Sequence[JudgedCase], judge: str) -> Results:
    """Tabulates and plots each method's mean score on each criterion.

    `judge` is the judge's name, for the table's note.
    """
    # Only images that were scored under every method, so that a failed call favours none.
    scored = [case for case in cases if all(case.verdicts.values())]
    if not scored:
        raise ValueError("The judge scored no image under all three methods; run again.")
    columns = (*CRITERIA, "total")
    rows: list[dict[str, Any]] = [
        {"Method": method}
        | {
            c.capitalize(): float(np.mean([getattr(s.verdicts[method], c) for s in scored]))
            for c in columns
        }
        for method in METHODS
    ]
    right = sum(case.prediction == case.label for case in scored)
    note = f"{right} right and {len(scored) - right} wrong predictions, "
    note += f"model-labelled by the {judge} judge."
    if judge == "local":
        note += " It counts by rules, with the filter's own encoder, so it favours filtering."
    points = {
        row["Method"]: (list(CRITERIA), [row[c.capitalize()] for c in CRITERIA]) for row in rows
    }
    return Results(
        "Judge scores",
        [ResultTable("scores", "Each criterion from 0 to 2", rows, note)],
        [Plot("scores", "Criterion", "Mean score", points)],
    )
