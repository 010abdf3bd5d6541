"""Judge scores for three ways of naming a circuit's nodes (CoE, S5.1)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from bridge.chain.circuits import find_circuit
from bridge.chain.descriptions import Descriptions
from bridge.chain.facts import Facts
from bridge.chain.narration import Narration
from bridge.evaluation.results import Plot, Results, Table
from bridge.inputs.folders import Photo
from bridge.language.backend import CRITERIA, Verdict
from bridge.progress import progress
from bridge.workspace import Workspace
from coe_jax.bottleneck.model import decide

METHODS = ("Single labels", "CoE without filtering", "CoE")
_RIGHT_SHARE = 0.7
_CALLS_IN_EXPLANATIONS = 3  # three narratives and three verdicts cost as much as three explanations


class Case(NamedTuple):
    """One image, explained by every method."""

    picture: Image.Image
    prediction: str
    label: str
    texts: dict[str, str]
    verdicts: dict[str, Verdict | None]


def seven_to_three(right: np.ndarray, count: int) -> list[int]:
    """A seeded sample of right and wrong rows; smaller than `count` if either kind runs short."""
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


def _sample(space: Workspace, photos: Sequence[Photo], count: int) -> list[tuple[str, int]]:
    keys = space.extractor.identify(photos)
    store = space.extractor.features(space.classifier, keys)
    labels = space.labels(space.classes(photos), photos)
    known = [
        (key, label) for key, label in zip(keys, labels, strict=True) if key in store and label >= 0
    ]
    if not known:
        raise ValueError("The judge needs test images in class folders.")
    weight, bias = space.classifier.head
    predicted = np.asarray(decide(store.read([key for key, _ in known], "rows") @ weight.T + bias))
    return [known[row] for row in seven_to_three(predicted == [label for _, label in known], count)]


def judged_cases(
    space: Workspace,
    atlas: Descriptions,
    labels: Sequence[str],
    photos: Sequence[Photo],
    count: int,
) -> list[Case]:
    """`labels` holds the baseline's one word per channel."""
    sample, names = _sample(space, photos, count), space.classes(photos).names
    circuits = [find_circuit(atlas.survey, key) for key, _ in sample]
    atlas.describe([n for c in circuits for n in c.numbers], _CALLS_IN_EXPLANATIONS * len(sample))
    cases = []
    with progress("Judging", len(sample)) as bar:
        for (key, label), circuit in zip(sample, circuits, strict=True):
            steps, random = Narration(atlas, key, circuit), np.random.default_rng(int(key[:8], 16))
            caption = steps.caption()
            choices = [[m.atom for m in c.meanings] if c else [] for c in steps.channels]
            atoms: list[Sequence[str | None]] = [
                [labels[number] for number in circuit.numbers],
                [
                    options[random.integers(len(options))] if options else None
                    for options in choices
                ],
                steps.filtered_atoms(caption),
            ]
            case = Case(space.views[key], names[circuit.prediction], names[label], {}, {})
            for method, chosen in zip(METHODS, atoms, strict=True):
                facts = Facts(
                    case.prediction, case.label, caption, steps.nodes(chosen), circuit.ablation
                )
                case.texts[method] = steps.narrative(facts)[0]
                case.verdicts[method] = steps.verdict(facts, case.texts[method])
            cases.append(case)
            bar.update()
    return cases


def judge_results(cases: Sequence[Case], judge: str) -> Results:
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
        [Table("scores", "Each criterion from 0 to 2", rows, note)],
        [Plot("scores", "Criterion", "Mean score", points)],
    )
