"""The measurements behind the CBM-zero paper's items. Each is made once, and kept in the cache."""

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
    order = np.argsort(-values, kind="stable")
    shown = [*order[: TOP // 2], *order[-TOP // 2 :]] if both_ends else order[:TOP]
    return [(names[concept], float(values[concept])) for concept in dict.fromkeys(shown)]


def _contrast(model: Explainer, own: Benchmark, wanted: Sequence[str]) -> Measured:
    """Of the wanted pair of classes, or else of the most alike."""
    importance = np.asarray(model.importance())
    pair = [found[0] for name in wanted if (found := Classes.named(own.classes).by_name(name))]
    is_wanted = len(pair) == 2
    if not is_wanted:
        alike = np.asarray(coe_jax.cosine_similarity(importance, importance))
        pair = list(np.unravel_index(np.triu(alike + 2, 1).argmax(), alike.shape))
    names = [own.classes[index] for index in pair]
    charts = {own.classes[index]: _bars(importance[index], own.concepts) for index in pair}
    difference = importance[pair[0]] - importance[pair[1]]
    charts[" against ".join(names)] = _bars(difference, own.concepts, both_ends=True)
    return {"is_wanted": is_wanted, "charts": charts}


def _local(model: Explainer, own: Benchmark, row: int) -> Measured:
    """The largest contributions, in percent of the logit's lead over the mean."""
    image = own.test.take(np.array([row]))
    logits = np.asarray(model.logits(image))[0]
    predicted = logits.argmax()
    scores = np.asarray(model.scores(image))[0]
    parts = np.asarray(model.importance())[predicted] * scores
    names = [
        "not " * bool(score < 0) + name for name, score in zip(own.concepts, scores, strict=True)
    ]
    bars = _bars(100 * parts / ((logits.max() - logits.mean()) or 1), names)
    label, prediction = own.classes[image.labels[0]], own.classes[predicted]
    return {"row": row, "label": label, "prediction": prediction, "bars": bars}


def _example_rows(own: Benchmark, rows: Sequence[int]) -> dict[str, list[int]]:
    first = {own.classes[own.test.labels[row]]: row for row in reversed(rows)}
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
        return [Need(name, None, _HOW) for name in self._given or printed.ENCODERS]

    def _encoder(self, name: str) -> LazyEncoder:
        return LazyEncoder(self.cache, name)

    def _encoder_need(self, name: str) -> Need:
        return tried(name, _HOW, lambda: self._encoder(name).fingerprint)

    @functools.cached_property
    def encoders(self) -> Sequence[str]:
        """The first is the black box's. If the paper's cannot be had, SigLIP stands in."""
        first = self.wanted_encoders[0].what
        return self._given or (
            [*printed.ENCODERS] if self.encoder_need(first).present else _STAND_INS
        )

    def _benchmark(self, data_set: DataSet) -> Benchmark:
        name = DEFAULT_ENCODER if data_set.arrays else self.encoders[0]  # arrays load none
        return data_set.opened(self._workdir, self._extractor, self._encoder(name))

    def _store_models(self, data_set: DataSet, model: Explainer) -> None:
        own, stem = self.benchmark(data_set), f"evaluation/cbm-zero/{data_set.name}"
        assert model.bottleneck is not None
        names = {"concepts": list(own.concepts), "classes": list(own.classes)}
        self.cache.owner.write(f"{stem}-fit.npz", to_bytes(model.bottleneck, names))
        if own.black_box is not None:
            file = io.BytesIO()
            np.savez(file, format_version=FORMAT_VERSION, encoder=self.encoders[0], **own.black_box)
            self.cache.owner.write(f"{stem}-black-box.npz", file.getvalue())

    def compared(self, data_set: DataSet) -> Measured:
        """Each method's scores, and CBM-zero's explanations."""

        def measure() -> Measured:
            own = self.benchmark(data_set)
            names = [
                name for name in METHODS if name in (*printed.SCORES[data_set.name], "coe-jax")
            ]
            fits = {fit.rival.name: fit for fit in bottlenecks.fit_rivals(own, names)}
            methods = {
                name: {
                    "scores": (fit.accuracy, fit.factuality.mean, fit.factuality.std),
                    "curve": curve(fit.model.importance(), own.validity),
                    "local": bottlenecks.local_composition(fit.model, own),
                }
                for name, fit in fits.items()
            }
            paper = fits["CBM-zero"].model
            self._store_models(data_set, paper)
            rows = [*data_set.test_photos(own)] or range(len(own.test.labels))
            return {
                "black_box": float(np.mean(bottlenecks.black_box_answers(own) == own.test.labels)),
                "note": bottlenecks.accuracy_note(fits["CBM-zero"].factuality, own),
                "methods": methods,
                "contrast": _contrast(paper, own, printed.PAIRS.get(data_set.name, ())),
                "examples": {
                    kind: [_local(paper, own, row) for row in own_rows]
                    for kind, own_rows in _example_rows(own, rows).items()
                },
            }

        content = self.benchmark(data_set).key
        return self.cache.memoised(measure, "reproduced", _VERSION, content)()

    def encoded(self, data_set: DataSet, encoder: str) -> Benchmark:
        """Gives a data set's benchmark with its concepts scored by some encoder."""
        if encoder == self.encoders[0]:
            return self.benchmark(data_set)
        return with_encoder(self.benchmark(data_set), self._extractor, self._encoder(encoder))
