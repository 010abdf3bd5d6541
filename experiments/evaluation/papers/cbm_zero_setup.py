"""Makes the measurements behind the CBM-zero paper's items, each once, and caches them."""

import functools
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import coe_jax
from bridge.progress import spread
from coe_jax.bottleneck import to_bytes
from coe_jax.rivals import Explainer

from ...inputs.classes import Classes
from ...workdir.cache import Cache
from ...workdir.extraction import Extractor
from ...workdir.models import LazyEncoder
from ...workdir.settings import DEFAULT_ENCODER
from .. import bottlenecks
from ..benchmark import Benchmark, with_encoder
from ..factuality import TOP, curve
from ..results import Need
from . import cbm_zero_figures as printed
from .data_sets import DataSet
from .items import tried

METHODS = "PCBM", "LaBo", "Label-free CBM", "CBM-zero", "coe-jax"
# The classes whose photos stand for the paper's four kinds of ImageNet example.
KINDS = {
    "furniture": ("rocking chair", "desk", "wardrobe", "bookcase"),
    "animals": ("zebra", "goldfinch", "tiger", "koala"),
    "clothes": ("kimono", "cardigan", "trench coat", "poncho"),
    "locations": ("valley", "library", "cliff", "greenhouse"),
}
FORMAT_VERSION = 1  # of a black box's file
_VERSION = 1  # raise it when the same data would give other measurements
_STAND_INS = DEFAULT_ENCODER, "hf:google/siglip2-base-patch16-224"
_EXAMPLES = 4
_HOW = "Let it download, or name encoders that are at hand with --encoders."

Measured = dict[str, Any]


def _bars(values: np.ndarray, names: Sequence[str], both_ends: bool = False) -> list[Any]:
    """Returns (name, value) for the ten highest values, or the five highest and five lowest."""
    order = np.argsort(-values, kind="stable")
    shown = [*order[: TOP // 2], *order[-TOP // 2 :]] if both_ends else order[:TOP]
    return [(names[concept], float(values[concept])) for concept in dict.fromkeys(shown)]


def _contrast(model: Explainer, benchmark: Benchmark, wanted: Sequence[str]) -> Measured:
    """Makes bar charts of two classes' leading concepts, and of the difference between them.

    The classes are the `wanted` pair if the benchmark has both, and otherwise the most alike.
    """
    importance = np.asarray(model.importance())
    pair = [
        matches[0] for name in wanted if (matches := Classes.named(benchmark.classes).by_name(name))
    ]
    is_wanted = len(pair) == 2
    if not is_wanted:
        alike = np.asarray(coe_jax.cosine_similarity(importance, importance))
        pair = list(np.unravel_index(np.triu(alike + 2, 1).argmax(), alike.shape))
    names = [benchmark.classes[index] for index in pair]
    charts = {
        benchmark.classes[index]: _bars(importance[index], benchmark.concepts) for index in pair
    }
    difference = importance[pair[0]] - importance[pair[1]]
    charts[" against ".join(names)] = _bars(difference, benchmark.concepts, both_ends=True)
    return {"is_wanted": is_wanted, "charts": charts}


def _local(model: Explainer, benchmark: Benchmark, row: int) -> Measured:
    """Explains one test image's prediction by its largest concept contributions.

    They are in percent of the logit's lead over the mean logit.
    """
    image = benchmark.test.take(np.array([row]))
    logits = np.asarray(model.logits(image))[0]
    predicted = logits.argmax()
    scores = np.asarray(model.scores(image))[0]
    parts = np.asarray(model.importance())[predicted] * scores
    names = [
        f"not {name}" if score < 0 else name
        for name, score in zip(benchmark.concepts, scores, strict=True)
    ]
    bars = _bars(100 * parts / ((logits.max() - logits.mean()) or 1), names)
    label, prediction = benchmark.classes[image.labels[0]], benchmark.classes[predicted]
    return {"row": row, "label": label, "prediction": prediction, "bars": bars}


def _example_rows(benchmark: Benchmark, rows: Sequence[int]) -> dict[str, list[int]]:
    """Chooses test rows to show as examples, each the first of its class among `rows`.

    Under "any" are a few evenly spaced ones, and under each of `KINDS` those of its classes.
    """
    first = {benchmark.classes[benchmark.test.labels[row]]: row for row in reversed(rows)}
    by_kind = {kind: [first[n] for n in names if n in first] for kind, names in KINDS.items()}
    return {"any": list(spread(sorted(first.values()), _EXAMPLES)), **by_kind}


class CbmZeroSetup:
    """Opens the paper's data sets as benchmarks, and compares the methods on them."""

    def __init__(self, workdir: Path, encoders: Sequence[str] | None):
        self._workdir, self._given, self.cache = workdir, encoders, Cache(workdir)
        self._extractor = Extractor(self.cache)
        self.encoder_need = functools.cache(self._encoder_need)
        self.benchmark = functools.cache(self._benchmark)

    @property
    def wanted_encoders(self) -> list[Need]:
        """Lists the given encoders, or else the paper's, as needs that have not been tried."""
        return [Need(name, None, _HOW) for name in self._given or printed.ENCODERS]

    def _encoder(self, name: str) -> LazyEncoder:
        return LazyEncoder(self.cache, name)

    def _encoder_need(self, name: str) -> Need:
        """Tries to load an encoder, and returns a `Need` that says whether it is available."""
        return tried(name, _HOW, lambda: self._encoder(name).fingerprint)

    @functools.cached_property
    def encoders(self) -> Sequence[str]:
        """Returns the names of the encoders to use, of which the first is the black box's.

        If none were given and the paper's first cannot be loaded, SigLIP models stand in.
        """
        first = self.wanted_encoders[0].what
        return self._given or (
            [*printed.ENCODERS] if self.encoder_need(first).present else _STAND_INS
        )

    def _benchmark(self, data_set: DataSet) -> Benchmark:
        """Opens a data set as a benchmark, with the black box's encoder."""
        name = DEFAULT_ENCODER if data_set.arrays else self.encoders[0]  # unused for arrays
        return data_set.opened(self._workdir, self._extractor, self._encoder(name))

    def _store_models(self, data_set: DataSet, model: Explainer) -> None:
        """Writes a data set's CBM-zero fit, and its black box if that was trained here."""
        benchmark, stem = self.benchmark(data_set), f"evaluation/cbm-zero/{data_set.name}"
        assert model.bottleneck is not None
        names = {"concepts": list(benchmark.concepts), "classes": list(benchmark.classes)}
        self.cache.owner.write(f"{stem}-fit.npz", to_bytes(model.bottleneck, names))
        if benchmark.black_box is not None:
            file = io.BytesIO()
            np.savez(
                file, format_version=FORMAT_VERSION, encoder=self.encoders[0], **benchmark.black_box
            )
            self.cache.owner.write(f"{stem}-black-box.npz", file.getvalue())

    def compared(self, data_set: DataSet) -> Measured:
        """Returns each method's scores on a data set, and CBM-zero's explanations, cached."""

        def measure() -> Measured:
            """Fits and scores the methods, stores CBM-zero's model, and explains examples by it."""
            benchmark = self.benchmark(data_set)
            names = [
                name for name in METHODS if name in (*printed.SCORES[data_set.name], "coe-jax")
            ]
            fits = {fit.rival.name: fit for fit in bottlenecks.fit_rivals(benchmark, names)}
            methods = {
                name: {
                    "scores": (fit.accuracy, fit.factuality.mean, fit.factuality.std),
                    "curve": curve(fit.model.importance(), benchmark.validity),
                    "local": bottlenecks.local_composition(fit.model, benchmark),
                }
                for name, fit in fits.items()
            }
            paper = fits["CBM-zero"].model
            self._store_models(data_set, paper)
            rows = [*data_set.test_photos(benchmark)] or range(len(benchmark.test.labels))
            return {
                "black_box": float(
                    np.mean(bottlenecks.black_box_answers(benchmark) == benchmark.test.labels)
                ),
                "note": bottlenecks.accuracy_note(fits["CBM-zero"].factuality, benchmark),
                "methods": methods,
                "contrast": _contrast(paper, benchmark, printed.PAIRS.get(data_set.name, ())),
                "examples": {
                    kind: [_local(paper, benchmark, row) for row in example_rows]
                    for kind, example_rows in _example_rows(benchmark, rows).items()
                },
            }

        content = self.benchmark(data_set).key
        return self.cache.memoised(measure, "reproduced", _VERSION, content)()

    def encoded(self, data_set: DataSet, encoder: str) -> Benchmark:
        """Gives a data set's benchmark with its concepts scored by some encoder."""
        if encoder == self.encoders[0]:
            return self.benchmark(data_set)
        return with_encoder(self.benchmark(data_set), self._extractor, self._encoder(encoder))
