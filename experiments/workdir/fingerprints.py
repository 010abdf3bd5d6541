"""Telling whether a model is still the one whose results were cached."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bridge.models.names import Choice
from bridge.photos.decoding import sample_photos
from bridge.relevance.custom import LAYER_RULES

from .hashing import digest

if TYPE_CHECKING:
    from bridge.encoders.base import Encoder
    from bridge.models.classifier import Classifier

_SAMPLE_TEXT = "The Quick fox's 12 naïve, red-brown cubs."


def _summary(tensor: Any) -> list[Any]:
    """Its shape and two weighted sums, rounded so that another processor's last bits agree."""
    values = tensor.detach().cpu().double().numpy().ravel()
    mix = np.random.RandomState(0).rand(2, values.size) ** 4
    sums = (mix * np.abs(values)).sum(axis=1)
    return [tuple(tensor.shape), *(f"{total:.3e}" for total in sums)]


def _weight_keys(module: Any) -> dict[str, str]:
    import torch

    return {
        name: digest(name, value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
        for name, value in module.state_dict().items()
        if isinstance(value, torch.Tensor)
    }


def _fingerprint(weights: Iterable[str], *behaviour: Any) -> str:
    """A key for weights, and for what the code around them did with `sample_photos`."""
    return digest(list(weights), [_summary(tensor) for tensor in behaviour])


class ClassifierFacts(NamedTuple):
    fingerprint: str
    view_key: str  # the same for models that crop alike, which share all that comes from views
    aliases: list[list[str]]
    # The rest are missing from a record of version 1.
    backbone_key: str | None = None  # the same for any head
    relevance_version: int | None = None
    multi_label: bool = False


def classifier_facts(model: "Classifier", choice: Choice) -> ClassifierFacts:
    from torch import nn

    weights, behaviour = _weight_keys(model.module), (model.sample, model.sample_features)
    chosen = [digest(choice)] if any(choice) else []
    below = [k for name, k in weights.items() if not name.startswith(f"{model.head.module_name}.")]
    # Raise the version only for the models whose relevance a change of the rules alters: their
    # patches change, and descriptions of those may have been paid for.
    packed = any(isinstance(part, nn.MultiheadAttention) for part in model.module.modules())
    return ClassifierFacts(
        fingerprint=_fingerprint([*weights.values(), *chosen], *behaviour),
        view_key=digest([np.asarray(model.view(inputs)) for inputs in model.sample]),
        aliases=model.aliases,
        backbone_key=_fingerprint(below, *behaviour),
        relevance_version=2 if packed else 1,
        multi_label=model.multi_label,
    )


class EncoderKeys(NamedTuple):
    weights: str
    behaviour: str  # one file of weights can load into several architectures


def encoder_keys(model: "Encoder") -> EncoderKeys:
    photo = model.preprocess(sample_photos()[0])
    weights = _fingerprint(_weight_keys(model.module).values(), photo)
    outputs = [_summary(model.images(photo[None])), _summary(model.texts([_SAMPLE_TEXT]))]
    # Two activations can differ by less than the rounding of those summaries.
    kinds = {type(layer).__name__ for layer in model.module.modules()}
    activations = sorted(kind for kind in kinds if "LU" in kind)
    tokens = model.tokenize([_SAMPLE_TEXT]).tolist()
    return EncoderKeys(weights, digest(weights, outputs, activations, tokens, model.vocabulary()))


def rules_key() -> str | None:
    """Changes with the code of users' rules, so that results of other rules are not reused."""
    parts = []
    for layer, rule in LAYER_RULES.items():
        code = getattr(rule, "__code__", None)
        numbers = code and [value for value in code.co_consts if isinstance(value, int | float)]
        parts.append([layer.__qualname__, code and [code.co_code, code.co_names, numbers]])
    return digest(parts) if parts else None
