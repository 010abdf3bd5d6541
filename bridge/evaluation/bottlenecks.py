"""The CBM-zero paper's tables and sweeps, and the checks that it lacks."""

import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import coe_jax
from bridge.bottleneck.assessment import factuality
from bridge.evaluation.benchmark import Benchmark
from bridge.evaluation.results import Plot, Results, Table
from coe_jax.bottleneck.model import decide
from coe_jax.rivals import methods, sparse
from coe_jax.rivals.methods import Explainer, Images, Trainer

logger = logging.getLogger(__name__)

_TOP = 10
_KS = (1, 2, 3, 5, 10, 15, 20, 30)
_NECS = (5, 10, 15, 20, 25, 30)
_RESAMPLES = 3
_MARKS = {
    "present, definitely": (4,),
    "present, probably": (3,),
    "present, guessing": (2,),
    "absent, definitely": (-4,),
    "absent, probably": (-3,),
    "absent, guessing": (-2,),
    "not visible": (1, -1),
}


def _accuracy(model: Explainer, images: Images) -> float:
    return float(np.mean(np.asarray(model.logits(images)).argmax(axis=1) == images.labels))


def _factuality(model: Explainer, benchmark: Benchmark, k: int = _TOP) -> dict[str, Any]:
    scores = factuality(model.importance(), benchmark.validity, k)
    if scores is None:
        raise ValueError("No class has the five listed concepts that X-Factuality needs.")
    return scores


def _against_k(name: str, models: Mapping[str, Explainer], benchmark: Benchmark) -> Plot:
    ks = [k for k in _KS if k <= len(benchmark.task.texts)]
    curves = {
        label: (ks, [_factuality(m, benchmark, k)["mean"] for k in ks])
        for label, m in models.items()
    }
    return Plot(name, "k", "X-Factuality@k", curves)


def _median_r2(model: Explainer, benchmark: Benchmark, power: float) -> float:
    targets = methods.zero_targets(benchmark.task, benchmark.test, benchmark.task.train, power)
    errors = np.mean((np.asarray(model.scores(benchmark.test)) - targets) ** 2, axis=0)
    variance = np.var(targets, axis=0)
    return float(np.median(1 - errors[variance > 0] / variance[variance > 0]))


def _pruned_accuracy(model: Explainer, benchmark: Benchmark, nec: int) -> float:
    """Without retraining: the smallest weights go, and the bias takes over their mean effect."""
    centred = model.weight - model.weight.mean(axis=0)
    weight = model.weight if np.mean(model.weight == 0) > 0.5 else centred
    kept = sparse.prune(weight, nec)
    mean = np.asarray(model.scores(benchmark.task.train)).mean(axis=0)
    bias = model.bias + np.asarray(weight - kept) @ mean
    return _accuracy(Explainer(model.scores, kept, bias), benchmark.test)


def _top(values: Any) -> np.ndarray:
    return np.argsort(-np.asarray(values), axis=1, kind="stable")[:, :_TOP]


def _stability(trainer: Trainer, train: Images) -> float:
    """The overlap of each class's top concepts between fits on random halves of every class."""
    random, tops = np.random.default_rng(0), []
    for _ in range(_RESAMPLES):
        half = np.lexsort((random.random(len(train.labels)), train.labels))[::2]
        tops.append(_top(trainer.train(train.take(half)).importance()))
    pairs = itertools.combinations(tops, 2)
    return float(np.mean([(a[:, :, None] == b[:, None]).any(axis=2) for a, b in pairs]))


def composition(values: Any, certainty: np.ndarray) -> dict[str, str]:
    """How each image's ten highest concepts were annotated, in percent, as mean ± spread."""
    marks = np.take_along_axis(certainty, _top(values), axis=1)
    shares = {name: 100 * np.isin(marks, codes).mean(axis=1) for name, codes in _MARKS.items()}
    return {name: f"{share.mean():.1f} ± {share.std():.1f}" for name, share in shares.items()}


def _local_table(models: Mapping[str, Explainer], benchmark: Benchmark) -> list[Table]:
    if benchmark.certainty is None:
        return []
    values = {"Encoder's cosines (Table A.1)": benchmark.task.cosines(benchmark.test)}
    for name, model in models.items():
        rows = model.importance()[model.logits(benchmark.test).argmax(axis=1)]
        values[name] = np.where(np.isfinite(rows), rows * model.scores(benchmark.test), -np.inf)  # type: ignore[assignment]
    table = [{"Method": name, **composition(v, benchmark.certainty)} for name, v in values.items()]
    return [Table("local", "How each test image's top ten concepts were annotated (%)", table)]


def class_mean_factuality(benchmark: Benchmark) -> float:
    """What the targets alone score, ranked by their mean in each class, with no classifier."""
    task = benchmark.task
    targets = np.asarray(methods.zero_targets(task, task.train, task.train, 5))
    means = np.array([targets[task.train.labels == k].mean(axis=0) for k in range(task.classes)])
    scores = coe_jax.x_factuality(means, benchmark.validity.valid, min(_TOP, targets.shape[1]))
    return float(scores[benchmark.validity.scored].mean())


def _trainers(benchmark: Benchmark) -> dict[str, Trainer]:
    task = benchmark.task
    trainers: dict[str, Trainer] = {}
    searches: dict[str, Callable[[], Trainer]] = {
        "PCBM": lambda: methods.pcbm(task),
        "PCBM-h": lambda: methods.pcbm_hybrid(task, trainers["PCBM"]),
        "LaBo": lambda: methods.labo(task),
        "Label-free CBM": lambda: methods.label_free(task),
        "CBM-zero": lambda: methods.cbm_zero(task),
        "CBM-zero, paper preset": lambda: methods.cbm_zero(task, preset="paper"),
        "CBM-zero, shuffled concepts": lambda: methods.cbm_zero(task, shuffled=True),
    }
    for name, search in searches.items():
        logger.info("Searching the settings of %s", name)
        trainers[name] = search()
    return trainers


def compare_methods(benchmark: Benchmark, stability: bool = True) -> Results:
    """Tables 1 to 3 and A.1, and Figure A.1."""
    task, test = benchmark.task, benchmark.test
    own = np.asarray(decide(test.features @ task.head[0].T + task.head[1]))
    main: list[dict[str, Any]] = [
        {"Method": "Black box", "Accuracy": float(np.mean(own == test.labels))}
    ]
    models, trust = {}, []
    for name, trainer in _trainers(benchmark).items():
        logger.info("Fitting %s", name)
        model = trainer.train(task.train)
        scores = _factuality(model, benchmark)
        kept = float(np.mean(np.asarray(model.logits(test)).argmax(axis=1) == own))
        main.append(
            {
                "Method": name,
                "Accuracy": _accuracy(model, test),
                "X-Factuality@10": scores["mean"],
                "Spread": scores["std"],
                "Predictions kept": kept,
                "Settings": ", ".join(
                    f"{key} {value:.3g}" for key, value in trainer.settings.items()
                ),
            }
        )
        if model.residual is None:  # the hybrid's concepts are PCBM's
            models[name] = model
            pruned = [_pruned_accuracy(model, benchmark, nec) for nec in _NECS]
            power = trainer.settings.get("power")
            trust.append(
                {
                    "Method": name,
                    "Median test R²": power and _median_r2(model, benchmark, power),
                    "NEC": round(float(sparse.effective_concepts(model.weight))),
                    "Accuracy at NEC 5": pruned[0],
                    "Mean over NEC 5 to 30": float(np.mean(pruned)),
                    "Stability": _stability(trainer, task.train) if stability else None,
                }
            )
    note = (
        f"{len(task.train.labels)} training and {len(test.labels)} test images, {len(task.texts)} "
        f"concepts. {scores['classes_scored']} of {task.classes} classes are scored; a random "
        f"ranking gets {scores['chance']:.3f}, and one by each class's mean target "
        f"{class_mean_factuality(benchmark):.3f}."
    )
    explained = (
        "NEC is the mean number of weights above 1e-5 per class; accuracy at a lower NEC drops the "
        "smallest weights without retraining. Stability is the overlap of the top ten concepts "
        "between fits on random halves of the training images."
    )
    # The hybrid comes last, so that the other methods have the same colours in both plots.
    plotted = sorted(main[1:-1], key=lambda row: row["Method"] not in models)
    points = {row["Method"]: ([row["X-Factuality@10"]], [row["Accuracy"]]) for row in plotted}
    return Results(
        "CBM-zero and its rivals",
        [
            Table("accuracy", "Accuracy and X-Factuality", main, note),
            Table("trust", "Concept error, sparsity and stability", trust, explained),
            *_local_table(models, benchmark),
        ],
        [
            Plot("accuracy", "X-Factuality@10", "Accuracy", points),
            _against_k("k", models, benchmark),
        ],
    )


def sweep_settings(benchmark: Benchmark, encoders: Mapping[str, Benchmark]) -> Results:
    """Figures A.2 to A.4: the power t, the penalty λ and the encoder."""
    width = benchmark.task.head[0].shape[1]
    variants: dict[str, dict[str, tuple[Benchmark, dict[str, Any]]]] = {
        "power": {
            f"{preset}, t = {power}": (benchmark, {"power": power, "preset": preset})
            for preset in ("default", "paper")
            for power in (1, 3, 5)
            if benchmark.task.train.annotations is None
        },
        "penalty": {
            f"paper, λ = {factor:g}/d": (benchmark, {"preset": "paper", "penalty": factor / width})
            for factor in (0.125, 0.5, 2, 8, 32)
        },
        "encoder": {name: (other, {}) for name, other in encoders.items()},
    }
    tables, plots = [], []
    for name, settings in variants.items():
        models, rows = {}, []
        for label, (data, options) in settings.items():
            trainer = methods.cbm_zero(data.task, **options)
            model = models[label] = trainer.train(data.task.train)
            r2 = _median_r2(model, data, trainer.settings["power"])
            rows.append(
                {
                    "Setting": label,
                    "X-Factuality@10": _factuality(model, data)["mean"],
                    "Median test R²": r2,
                }
            )
        if rows:
            note = "Scored on the validity table: a setting picked from here has been tuned on it."
            tables.append(Table(name, f"Sweep over the {name}", rows, note))
            plots.append(_against_k(name, models, benchmark))
    return Results("CBM-zero's sensitivity", tables, plots)
