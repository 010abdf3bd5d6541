"""Tells whether a model is still the one whose results were cached."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bridge.models.names import ModelChoice
from bridge.photos.decoding import sample_photos
from bridge.protocols import Classifier
from bridge.relevance.custom import LAYER_RULES

from .hashing import digest

if TYPE_CHECKING:
    from bridge.encoders.base import Encoder

_SAMPLE_TEXT = "The Quick fox's 12 naïve, red-brown cubs."


def _summary(array: np.ndarray) -> list[Any]:
    """Summarises an array by its shape and two weighted sums.

    The sums are rounded, so that they agree on a processor whose last bits differ.
    """
    values = array.astype(np.float64).ravel()
    mix = np.random.RandomState(0).rand(2, values.size) ** 4
    sums = (mix * np.abs(values)).sum(axis=1)
    return [array.shape, *(f"{total:.3e}" for total in sums)]


def _fingerprint(weights: Iterable[str], *behaviour: np.ndarray) -> str:
    """Digests a model's weights, and what the code around them did with `sample_photos`."""
    return digest(list(weights), [*map(_summary, behaviour)])


class ClassifierFacts(NamedTuple):
    """The cached record of a classifier, which spares later commands from loading it."""

    fingerprint: str
    view_key: str  # the same for models that crop alike, which share all that comes from views
    aliases: list[list[str]]
    # The rest are missing from a record of version 1.
    backbone_key: str | None = None  # the same for any head
    relevance_version: int | None = None
    multi_label: bool = False
    account: dict[str, Any] | None = None


def classifier_facts(model: Classifier, choice: ModelChoice) -> ClassifierFacts:
    """Computes a loaded classifier's fingerprint and other keys, and gathers its facts."""
    identity, sample = model.identity(), model.preprocessing.sample
    weights = {name: digest(name, value) for name, value in identity.weights}
    chosen = [digest(choice.of_outputs)] if any(choice.of_outputs) else []
    below = [key for name, key in weights.items() if not name.startswith(identity.head_prefix)]
    return ClassifierFacts(
        fingerprint=_fingerprint([*weights.values(), *chosen], sample, identity.sample_features),
        view_key=digest([np.asarray(model.preprocessing.view(inputs)) for inputs in sample]),
        aliases=model.aliases,
        backbone_key=_fingerprint(below, sample, identity.sample_features),
        relevance_version=identity.relevance_version,
        multi_label=model.multi_label,
        account=dataclasses.asdict(model.account),
    )


class EncoderKeys(NamedTuple):
    """Two digests of an encoder: of its weights, and of those together with its outputs."""

    weights: str
    behaviour: str  # one file of weights can load into several architectures


def encoder_keys(model: "Encoder") -> EncoderKeys:
    """Digests an encoder's weights, and its outputs for a sample photo and text."""
    photo = model.inputs(sample_photos()[0])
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
