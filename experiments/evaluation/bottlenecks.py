"""Compares CBM-zero with its rivals, by the paper's tables and by checks that it lacks."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import coe_jax
from bridge.progress import logger, spread
from coe_jax.bottleneck import Factuality, decide, suits_a_power
from coe_jax.rivals import Explainer, Images, Trainer, cbm_zero, registry, sparse

from .benchmark import Benchmark
from .factuality import TOP, accuracy_plot, against_k, curve, scored
from .results import Results, ResultTable

_NECS = (5, 10, 15, 20, 25, 30)
_RESAMPLES = 3
_SAMPLE_ROWS = 1000
_SEARCHED = (
    "The rivals are our own versions, with settings chosen on a fifth of the training images."
)
MARKS = {
    "present, definitely": (4,),
    "present, probably": (3,),
    "present, guessing": (2,),
    "absent, definitely": (-4,),
    "absent, probably": (-3,),
    "absent, guessing": (-2,),
    "not visible": (1, -1),
}


class Fitted(NamedTuple):
    """A rival after training, with its scores on the test images."""

    rival: registry.Rival
    trainer: Trainer
    model: Explainer
    accuracy: float
    factuality: Factuality


def _predictions(model: Explainer, images: Images) -> np.ndarray:
    """Returns the class that the model predicts for each image."""
    return np.asarray(model.logits(images)).argmax(axis=1)


def _accuracy(model: Explainer, images: Images) -> float:
    return float(np.mean(_predictions(model, images) == images.labels))


def _median_r2(trainer: Trainer, model: Explainer, benchmark: Benchmark) -> float | None:
    """Returns the median over concepts of the test R², or `None` if a method has no targets."""
    if trainer.targets is None:
        return None
    targets = trainer.targets(benchmark.test)
    errors = np.mean((np.asarray(model.scores(benchmark.test)) - targets) ** 2, axis=0)
    variance = np.var(targets, axis=0)
    return float(np.median(1 - errors[variance > 0] / variance[variance > 0]))


def _pruned_accuracy(model: Explainer, benchmark: Benchmark, nec: int) -> float:
    """Returns the test accuracy after pruning to `nec` weights per class on average.

    Nothing is retrained: the smallest weights go, and the bias takes over their mean effect.
    """
    centred = model.weight - model.weight.mean(axis=0)
    weight = model.weight if np.mean(model.weight == 0) > 0.5 else centred
    kept = sparse.prune(weight, nec)
    mean = np.asarray(model.scores(benchmark.task.train)).mean(axis=0)
    bias = model.bias + np.asarray(weight - kept) @ mean
    return _accuracy(Explainer(model.scores, kept, bias), benchmark.test)


def _top(values: Any) -> np.ndarray:
    """Returns the column indices of each row's ten highest values, highest first."""
    return np.argsort(-np.asarray(values), axis=1, kind="stable")[:, :TOP]


def _stability(trainer: Trainer, train: Images) -> float:
    """Measures how much each class's top concepts overlap between fits on random halves.

    Each half holds half of the training images of every class.
    """
    random, tops = np.random.default_rng(0), []
    for _ in range(_RESAMPLES):
        half = np.lexsort((random.random(len(train.labels)), train.labels))[::2]
        tops.append(_top(trainer.train(train.take(half)).importance()))
    pairs = itertools.combinations(tops, 2)
    return float(np.mean([(a[:, :, None] == b[:, None]).any(axis=2) for a, b in pairs]))


def composition(values: Any, certainty: np.ndarray) -> dict[str, str]:
    """Says how each image's ten highest concepts were annotated, in percent, as mean ± spread."""
    marks = np.take_along_axis(certainty, _top(values), axis=1)
    shares = {name: 100 * np.isin(marks, codes).mean(axis=1) for name, codes in MARKS.items()}
    return {name: f"{share.mean():.1f} ± {share.std():.1f}" for name, share in shares.items()}


def local_composition(model: Explainer, benchmark: Benchmark) -> dict[str, str] | None:
    """Returns the `composition` of the concepts that contribute most to each test prediction.

    It returns `None` if the images have no certainty annotations.
    """
    if benchmark.certainty is None:
        return None
    rows = model.importance()[model.logits(benchmark.test).argmax(axis=1)]
    values = np.where(np.isfinite(rows), rows * model.scores(benchmark.test), -np.inf)
    return composition(values, benchmark.certainty)


def _local_table(models: Mapping[str, Explainer], benchmark: Benchmark) -> list[ResultTable]:
    """Tabulates `composition` for the encoder's cosines and for each model.

    The list is empty if the images have no certainty annotations.
    """
    if benchmark.certainty is None:
        return []
    cosines = composition(benchmark.task.cosines(benchmark.test), benchmark.certainty)
    table = [{"Method": "Encoder's cosines", **cosines}]
    for name, model in models.items():
        table.append({"Method": name, **(local_composition(model, benchmark) or {})})
    return [
        ResultTable("local", "How each test image's top ten concepts were annotated (%)", table)
    ]


def class_mean_factuality(benchmark: Benchmark) -> float:
    """Returns the X-Factuality of ranking concepts by their mean target in each class.

    This baseline shows what the targets alone score, with no classifier.
    """
    task = benchmark.task
    targets = np.asarray(cbm_zero.zero_targets(task, task.train, task.train, None))
    means = np.array([targets[task.train.labels == k].mean(axis=0) for k in range(task.classes)])
    scores = coe_jax.x_factuality(means, benchmark.validity.valid, min(TOP, targets.shape[1]))
    return float(scores[benchmark.validity.scored].mean())


def fit_rivals(benchmark: Benchmark, names: Sequence[str] | None = None) -> list[Fitted]:
    """Tunes, trains and scores each registered rival that applies, or only those in `names`."""
    searches = registry.Searches(benchmark.task)
    fits = []
    for rival in registry.registered():
        if names is not None and rival.name not in names:
            continue
        logger.info("Searching the settings of %s", rival.name)
        trainer = searches.trainer(rival.name)
        if trainer is None:
            continue
        logger.info("Fitting %s", rival.name)
        model = trainer.train(benchmark.task.train)
        accuracy = _accuracy(model, benchmark.test)
        factuality = scored(model.importance(), benchmark.validity)
        fits.append(Fitted(rival, trainer, model, accuracy, factuality))
    return fits


def departures(rivals: Sequence[registry.Rival]) -> list[str]:
    """Lists how our versions of these rivals depart from their papers."""
    return [_SEARCHED, *(rival.departure for rival in rivals if rival.departure)]


def suits_the_paper(benchmark: Benchmark) -> bool:
    """Says whether the paper's targets suit this benchmark.

    They do if a power of the cosines has the effect that the paper intends, or if the images have
    annotations, which need no power.
    """
    task = benchmark.task
    sample = task.train.take(np.array(spread(range(len(task.train.labels)), _SAMPLE_ROWS)))
    return sample.annotations is not None or suits_a_power(task.cosines(sample))


def black_box_answers(benchmark: Benchmark) -> np.ndarray:
    """Returns the class that the black box predicts for each test image."""
    weight, bias = benchmark.task.head
    return np.asarray(decide(benchmark.test.features @ weight.T + bias))


def accuracy_note(scores: Factuality, benchmark: Benchmark) -> str:
    """Writes the accuracy table's note: the data's sizes, and two X-Factuality baselines.

    `scores` may be any method's, since what is taken from it is the same for all.
    """
    task, test = benchmark.task, benchmark.test
    return (
        f"{len(task.train.labels)} training and {len(test.labels)} test images, {len(task.texts)} "
        f"concepts. {scores.classes_scored} of {task.classes} classes are scored; a random "
        f"ranking gets {scores.chance:.3f}, and one by each class's mean target "
        f"{class_mean_factuality(benchmark):.3f}. {benchmark.note}"
    ).strip()


def _accuracy_table(fits: Sequence[Fitted], benchmark: Benchmark) -> ResultTable:
    """Tabulates each method's accuracy, X-Factuality and agreement with the black box."""
    test, black_box = benchmark.test, black_box_answers(benchmark)
    rows: list[dict[str, Any]] = [
        {"Method": "Black box", "Accuracy": float(np.mean(black_box == test.labels))}
    ]
    for fit in fits:
        settings = [f"{name} {value:.3g}" for name, value in fit.trainer.settings.items()]
        rows.append(
            {
                "Method": fit.rival.name,
                "Accuracy": fit.accuracy,
                "X-Factuality@10": fit.factuality.mean,
                "Spread": fit.factuality.std,
                "Predictions kept": float(np.mean(_predictions(fit.model, test) == black_box)),
                "Settings": ", ".join(settings),
            }
        )
    notes = accuracy_note(fits[0].factuality, benchmark), *departures([fit.rival for fit in fits])
    return ResultTable("accuracy", "Accuracy and X-Factuality", rows, " ".join(notes))


def _trust_table(fits: Sequence[Fitted], benchmark: Benchmark, stability: bool) -> ResultTable:
    """Tabulates each method's concept R², sparsity, pruned accuracy and, if asked, stability."""
    rows = []
    for fit in fits:
        pruned = [_pruned_accuracy(fit.model, benchmark, nec) for nec in _NECS]
        rows.append(
            {
                "Method": fit.rival.name,
                "Median test R²": _median_r2(fit.trainer, fit.model, benchmark),
                "NEC": round(float(sparse.effective_concepts(fit.model.weight))),
                "Accuracy at NEC 5": pruned[0],
                "Mean over NEC 5 to 30": float(np.mean(pruned)),
                "Stability": _stability(fit.trainer, benchmark.task.train) if stability else None,
            }
        )
    note = (
        "NEC is the mean number of weights above 1e-5 per class; accuracy at a lower NEC drops the "
        "smallest weights without retraining. Stability is the overlap of the top ten concepts "
        "between fits on random halves of the training images."
    )
    return ResultTable("trust", "Concept error, sparsity and stability", rows, note)


def compare_methods(benchmark: Benchmark, stability: bool = True) -> Results:
    """Fits every registered rival, and makes the paper's Tables 1 to 3 and A.1, and Figure A.1."""
    fits = fit_rivals(benchmark)
    # A method that takes over another's concepts would repeat every measure of those concepts.
    own_concepts = [fit for fit in fits if fit.rival.builds_on is None]
    borrowed_concepts = [fit for fit in fits if fit.rival.builds_on is not None]
    models = {fit.rival.name: fit.model for fit in own_concepts}
    tables = [
        _accuracy_table(fits, benchmark),
        _trust_table(own_concepts, benchmark, stability),
        *_local_table(models, benchmark),
    ]
    scores = {
        fit.rival.name: (fit.accuracy, fit.factuality.mean, fit.factuality.std)
        # In this order, a method that is in both plots has the same colour in both.
        for fit in own_concepts + borrowed_concepts
        if not fit.rival.is_control
    }
    curves = {name: curve(model.importance(), benchmark.validity) for name, model in models.items()}
    plots = [accuracy_plot("accuracy", scores), against_k("k", curves, spread=True)]
    return Results("CBM-zero and its rivals", tables, plots)
