"""Makes blinded questions for human raters, and scores their answers (CoE, S4.4 and S5.1)."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coe_jax.files import PathLike, check_version

from ..inputs.tables import read_json
from ..language.protocols import CRITERIA
from ..pipelines.chain.atlas import Atlas
from ..pipelines.chain.clustering import Channel
from ..workdir.formats import read_stored
from ..workdir.hashing import digest
from .judging import METHODS, JudgedCase
from .results import Results, ResultTable

FORMAT_VERSION = 1


class RatingStudy(NamedTuple):
    """The questions of a blinded rating study, and the key to them.

    `pairs` and `cases` are what raters see. `key` holds what they must not see: each pair's CPEs,
    and each text's method and judge's score.
    """

    pairs: list[dict[str, Any]]
    cases: list[dict[str, Any]]
    key: dict[str, Any]


def blinded_study(
    atlas: Atlas, channels: Sequence[Channel], cases: Sequence[JudgedCase], pairs: int
) -> RatingStudy:
    """Makes a study of `pairs` random pairs of channels, and of the cases' shuffled texts."""
    random = np.random.default_rng(0)
    shown_pairs, shown_cases = [], []
    truth: dict[str, Any] = {}
    for index in range(pairs):
        chosen = [channels[i] for i in random.choice(len(channels), 2, replace=False)]
        units = [(channel.layer, channel.channel) for channel in chosen]
        truth[f"pair{index}"] = {"channels": units, "cpe": [channel.cpe for channel in chosen]}
        rows = [[patch.masked() for patch in atlas.patches(*unit)] for unit in units]
        shown_pairs.append({"id": f"pair{index}", "rows": rows})
    for index, position in enumerate(random.permutation(len(cases))):
        case, texts = cases[position], {}
        for place, method in enumerate(random.permutation(METHODS).tolist()):
            verdict, name = case.verdicts[method], f"case{index}-{place}"
            truth[name] = {"method": method, "judge": verdict and verdict.total}
            texts[name] = case.texts[method]
        shown_cases.append(
            {
                "picture": case.picture,
                "prediction": case.prediction,
                "label": case.label,
                "texts": texts,
            }
        )
    study = digest(truth, [case["texts"] for case in shown_cases])
    return RatingStudy(
        shown_pairs, shown_cases, {"format_version": FORMAT_VERSION, "study": study, "items": truth}
    )


def _studies(key_path: Path) -> dict[str, dict[str, Any]]:
    """Reads the items of the present study and of each earlier one, by the study's digest.

    The keys of earlier studies are kept in `earlier/`, beside the present key.
    """
    paths = [key_path, *sorted(key_path.parent.glob("earlier/key*.json"))]
    keys = [read_stored(path, FORMAT_VERSION) for path in paths]
    return {key["study"]: key["items"] for key in keys}


def _answers(studies: dict[str, dict[str, Any]], paths: Sequence[PathLike]) -> dict[str, list[int]]:
    """Reads and validates raters' files, and returns all answers under "study/question"."""
    answers = defaultdict(list)
    for path in paths:
        stored = read_json(path)
        if not isinstance(stored, dict) or str(stored.get("study")) not in studies:
            raise ValueError(f"{path} was not saved from this work folder's rating pages.")
        check_version(path, stored.get("format_version"), FORMAT_VERSION)
        questions = {
            f"{name}.{criterion}" if "method" in item else name
            for name, item in studies[stored["study"]].items()
            for criterion in CRITERIA
        }
        for question, answer in stored["answers"].items():
            if question not in questions or answer not in (0, 1, 2):
                raise ValueError(f"{path} has the answer {answer!r} to {question!r}.")
            answers[f"{stored['study']}/{question}"].append(answer)
    return answers


def _pair_table(items: dict[str, Any], answers: dict[str, list[int]]) -> list[ResultTable]:
    """Tabulates how often raters agree with CPE on which of two channels is more polysemantic.

    The list is empty if no pair was rated.
    """
    pairs = [
        (item["cpe"], np.mean(answers[name])) for name, item in items.items() if name in answers
    ]
    if not pairs:
        return []
    agrees = [(mean > 1) == (cpe[0] > cpe[1]) for cpe, mean in pairs]
    decided = [agree for agree, (_, mean) in zip(agrees, pairs, strict=True) if mean != 1]
    row = {
        "Pairs": len(pairs),
        "Agreement with CPE": float(np.mean(agrees)),
        "Pairs without a tie": len(decided),
        "Agreement on those": float(np.mean(decided)) if decided else None,
    }
    note = "As in the paper, a mean rating above 1 makes the upper channel the more polysemantic."
    return [ResultTable("pairs", "People and CPE", [row], note)]


def _case_table(items: dict[str, Any], answers: dict[str, list[int]]) -> list[ResultTable]:
    """Tabulates the raters' mean scores for each method's explanations.

    The list is empty if no explanation was rated on every criterion.
    """
    rated = [
        (item, [float(np.mean(answers[f"{name}.{criterion}"])) for criterion in CRITERIA])
        for name, item in items.items()
        if all(f"{name}.{criterion}" in answers for criterion in CRITERIA)
    ]
    rows = []
    for method in METHODS:
        if method_means := [means for item, means in rated if item["method"] == method]:
            means = dict(
                zip(
                    map(str.capitalize, CRITERIA),
                    np.mean(method_means, axis=0).tolist(),
                    strict=True,
                )
            )
            rows.append(
                {
                    "Method": method,
                    "Explanations": len(method_means),
                    **means,
                    "Total": sum(means.values()),
                }
            )
    totals = np.array(
        [(item["judge"], sum(means)) for item, means in rated if item["judge"] is not None]
    )
    note = ""
    if len(totals) > 2 and totals.std(axis=0).all():
        note = f"People's totals correlate with the judge's at {np.corrcoef(totals.T)[0, 1]:.2f}."
    return [ResultTable("explanations", "People's scores", rows, note)] if rows else []


def agreement(key_path: PathLike, paths: Sequence[PathLike]) -> Results:
    """Scores the raters' files against a study's key: agreement with CPE, and scores by method."""
    studies = _studies(Path(key_path))
    answers = _answers(studies, paths)
    items = {
        f"{study}/{name}": study_items[name]
        for study, study_items in studies.items()
        for name in study_items
    }
    tables = _pair_table(items, answers) + _case_table(items, answers)
    if not tables:
        raise ValueError("The ratings files hold no complete answer.")
    return Results("Ratings by people", tables, [])
