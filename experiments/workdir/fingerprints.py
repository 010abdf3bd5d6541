"""Tells whether a model is still the one whose results were cached."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bridge.models.names import ModelChoice
from bridge.photos.charts import patterns
from bridge.protocols import Classifier
from bridge.relevance.custom import LAYER_RULES
from coe_jax.files import ReadOnlyError

from .cache import Cache
from .hashing import digest
from .names import SETTINGS_FILE

if TYPE_CHECKING:
    from bridge.encoders.base import Encoder

_SAMPLE_TEXT = "The Quick fox's 12 naïve, red-brown cubs."
_SKETCH_LENGTH = 64
_INPUT_ROUNDING = 1e-4


def _summary(array: np.ndarray) -> list[Any]:
    """Summarises an array by its shape and two weighted sums.

    The sums are rounded, so that they mostly agree on a processor whose last bits differ.
    """
    values = array.astype(np.float64).ravel()
    mix = np.random.RandomState(0).rand(2, values.size) ** 4
    sums = (mix * np.abs(values)).sum(axis=1)
    return [array.shape, *(f"{total:.3e}" for total in sums)]


def _sketch(array: np.ndarray) -> list[float]:
    """Shortens an array to a few signed sums that keep its distance to others: a count sketch."""
    signs = np.random.RandomState(0).choice([-1.0, 1.0], array.size)
    slots = np.arange(array.size) % _SKETCH_LENGTH
    return np.bincount(slots, signs * np.nan_to_num(array.ravel()), _SKETCH_LENGTH).tolist()


def _fingerprint(weights: Iterable[str], *behaviour: np.ndarray) -> str:
    """Digests a model's weights, and what the code around them did with the test patterns."""
    return digest(list(weights), [*map(_summary, behaviour)])


class ClassifierFacts(NamedTuple):
    """The cached record of a classifier, which spares later commands from loading it."""

    fingerprint: str
    view_key: str  # the same for models that crop alike, which share all that comes from views
    backbone_key: str  # the same for any head
    aliases: list[list[str]]
    relevance_version: int
    multi_label: bool
    account: dict[str, Any]


class _Keys(NamedTuple):
    """The keys under which a classifier's results are filed."""

    fingerprint: str
    view_key: str
    backbone_key: str


class _Sighting(NamedTuple):
    """What a work folder keeps of a model, to know it again whatever the processor's rounding."""

    keys: list[str]
    sketches: list[list[float]]  # of its inputs, its features and its head


class _Behaviour:
    """A classifier's weights, and its inputs and features for the test patterns.

    The code around the weights, and the preprocessing, show only in the latter.
    """

    def __init__(self, model: Classifier, choice: ModelChoice):
        self.identity, self._model = model.identity(), model
        self._weights = {name: digest(name, value) for name, value in self.identity.weights}
        self._chosen = [digest(choice.of_outputs)] if any(choice.of_outputs) else []
        self._settings = [*map(digest, self.identity.settings)]
        self._head = np.column_stack(model.head)
        try:
            self._run_on(patterns())
        except Exception:  # it takes only photos of the user's size
            self._run_on(patterns(model.preprocessing.size))

    def _run_on(self, pictures: list[Any]) -> None:
        preprocessing = self._model.preprocessing
        self._inputs = np.stack([*map(preprocessing, pictures)])
        self._features = self._model.features(self._inputs)
        self._view_key = digest([np.asarray(preprocessing.view_of(one)) for one in pictures])

    @property
    def _effective(self) -> dict[str, str]:
        """Gives the digests of the weights that have an effect, by name."""
        return {name: key for name, key in self._weights.items() if name not in self.identity.idle}

    @property
    def exact(self) -> str:
        """Gives the digest of all that no processor's rounding can change."""
        return digest(list(self._effective.values()), self._settings, self._chosen)

    def _keys(self, weights: dict[str, str], settings: list[str], *head: np.ndarray) -> _Keys:
        behaviour, prefix = (self._inputs, self._features), self.identity.head_prefix
        below = [key for name, key in weights.items() if not name.startswith(prefix)]
        return _Keys(
            _fingerprint([*weights.values(), *settings, *self._chosen], *behaviour, *head),
            self._view_key,
            _fingerprint([*below, *settings], *behaviour),
        )

    def keys(self) -> _Keys:
        """Makes the keys of a model that a work folder has not seen."""
        return self._keys(self._effective, self._settings, self._head)

    def earlier_keys(self) -> _Keys:
        """Makes the keys as releases up to e1f7524 did, from every tensor."""
        return self._keys(self._weights, [])

    def sketches(self) -> list[list[float]]:
        return [*map(_sketch, (self._inputs, self._features, self._head))]

    def matches(self, sighting: _Sighting) -> bool:
        """Says whether a model with the same weights behaved as this does, but for rounding."""
        tolerances = _INPUT_ROUNDING, self.identity.rounding, _INPUT_ROUNDING
        return all(
            np.linalg.norm(np.subtract(now, then)) <= tolerance * np.linalg.norm(then)
            for now, then, tolerance in zip(
                self.sketches(), sighting.sketches, tolerances, strict=True
            )
        )


def _has_results_of(cache: Cache, fingerprint: str) -> bool:
    """Says whether a work folder has used a model with this fingerprint."""
    settings = cache.owner.root / SETTINGS_FILE
    is_remembered = settings.is_file() and fingerprint.encode() in settings.read_bytes()
    return is_remembered or not cache.arrays("head", fingerprint).missing(["head"])


def _keys_in(cache: Cache, evidence: _Behaviour) -> _Keys:
    """Returns the keys by which a work folder knows a model, and records them if it is new."""
    records = cache.records("sightings", evidence.exact)
    sightings = [_Sighting(*stored) for stored in records.values()]
    if known := sorted(sighting.keys for sighting in sightings if evidence.matches(sighting)):
        return _Keys(*known[0])
    earlier = evidence.earlier_keys()
    is_taken = any(sighting.keys[0] == earlier.fingerprint for sighting in sightings)
    is_earlier = not is_taken and _has_results_of(cache, earlier.fingerprint)
    keys = earlier if is_earlier else evidence.keys()
    with contextlib.suppress(ReadOnlyError):
        records.put(keys.fingerprint, _Sighting(list(keys), evidence.sketches()))
    return keys


def classifier_facts(
    model: Classifier, choice: ModelChoice, cache: Cache | None = None
) -> ClassifierFacts:
    """Computes a loaded classifier's keys, and gathers its facts.

    A model that the `cache` has seen keeps the keys that it had there.
    """
    evidence = _Behaviour(model, choice)
    return ClassifierFacts(
        *(evidence.keys() if cache is None else _keys_in(cache, evidence)),
        aliases=model.aliases,
        relevance_version=evidence.identity.relevance_version,
        multi_label=model.multi_label,
        account=dataclasses.asdict(model.account),
    )


class EncoderKeys(NamedTuple):
    """Two digests of an encoder: of its weights, and of those together with its outputs."""

    weights: str
    behaviour: str  # one file of weights can load into several architectures


def encoder_keys(model: "Encoder") -> EncoderKeys:
    """Digests an encoder's weights, and its outputs for a sample photo and text."""
    photo = model.inputs(patterns()[0])
    weights = _fingerprint((digest(*named) for named in model.weights()), photo)
    outputs, exact = model.behaviour(photo, _SAMPLE_TEXT)
    return EncoderKeys(weights, digest(weights, [*map(_summary, outputs)], *exact))


def rules_key() -> str | None:
    """Digests the code of users' relevance rules, or returns `None` if there are none.

    It keeps results that were computed with other rules from being reused.
    """
    parts = []
    for layer, rule in LAYER_RULES.items():
        code = getattr(rule, "__code__", None)
        numbers = code and [value for value in code.co_consts if isinstance(value, int | float)]
        parts.append([layer.__qualname__, code and [code.co_code, code.co_names, numbers]])
    return digest(parts) if parts else None
