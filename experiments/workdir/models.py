"""Models that load only when a result is not in the cache. Importing this needs no torch."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bridge.assumptions import assumptions, note, noting
from bridge.classifiers import load_classifier
from bridge.encoders import check_encoder, load_encoder
from bridge.errors import require_bridge
from bridge.models.names import ModelChoice, check_model, local_path
from bridge.progress import logger
from bridge.protocols import Account, Classifier, Head
from coe_jax.bottleneck import class_logits
from coe_jax.files import ReadOnlyError

from .cache import Cache, versioned
from .files import path_key
from .fingerprints import ClassifierFacts, EncoderKeys, classifier_facts, encoder_keys, rules_key
from .hashing import digest

if TYPE_CHECKING:
    from bridge.encoders.base import Encoder


# Raise it when a checkpoint would load as another model.
_LOADING_VERSION = 3


def _record_key(cache: Cache, spec: str, checkpoint: str | None = None, *choices: Any) -> str:
    """For what was known of a named model when it was last loaded."""
    files = path_key(cache, local_path(spec)[1]) + path_key(cache, checkpoint or "")
    return digest(spec, files, *choices, *versioned(_LOADING_VERSION if checkpoint else 1))


def _keep_assumptions(cache: Cache, key: str, assumed: list[str]) -> None:
    """What loading a model took for granted holds as well for results that come from the cache."""
    if assumed != _kept_assumptions(cache, key):
        with contextlib.suppress(ReadOnlyError):
            cache.records("assumptions").put(key, assumed)
    note(assumed)


def _kept_assumptions(cache: Cache, key: str) -> list[str]:
    return cache.records("assumptions").get(key) or []


def _changed(spec: str) -> ValueError:
    return ValueError(
        f"The weights or preprocessing behind {spec} have changed since this work folder "
        "cached its results. Run the command again to compute them afresh."
    )


class LazyClassifier:
    """A classifier's fingerprint, head and classes, and on demand the classifier itself."""

    def __init__(
        self,
        cache: Cache,
        model: Any,
        checkpoint: str | None,
        preprocess: Any,
        choice: ModelChoice | None = None,
    ):
        check_model(model, checkpoint, choice or ModelChoice())
        named = isinstance(model, str)
        self.name = model if named else getattr(model, "__name__", type(model).__name__)
        self.checkpoint, self._choice = checkpoint, choice or ModelChoice()
        self._cache, self._model, self._preprocess = cache, model, preprocess
        self._records = cache.records("models")
        # Code can build anything, so only loading it shows whether it has changed.
        by_name = named and not model.startswith("python:") and not preprocess
        chosen = [self._choice] if any(self._choice) else []
        self._record = _record_key(cache, model, checkpoint, *chosen) if by_name else None

    def changed(self, changes: Mapping[str, Any]) -> "LazyClassifier":
        """With other values for what its `ModelChoice` leaves open."""
        choice = self._choice._replace(
            **{name: value for name, value in changes.items() if not getattr(self._choice, name)}
        )
        return LazyClassifier(self._cache, self._model, self.checkpoint, self._preprocess, choice)

    def quietly_loaded(self) -> Classifier:
        """For a trial: nothing of it is kept."""
        with noting():
            return load_classifier(self._model, self.checkpoint, self._preprocess, self._choice)

    def _remembered(self) -> ClassifierFacts | None:
        stored = self._record and self._records.get(self._record)
        return ClassifierFacts(**stored) if stored else None

    @functools.cached_property
    def _opened(self) -> tuple[Classifier, ClassifierFacts]:
        logger.info("Loading %s", self.name)
        with noting():
            classifier = load_classifier(
                self._model, self.checkpoint, self._preprocess, self._choice
            )
            assumed = assumptions()
        facts = classifier_facts(classifier, self._choice)
        _keep_assumptions(self._cache, facts.fingerprint, assumed)
        heads = self._cache.arrays("head", facts.fingerprint)
        if heads.missing(["head"]):
            weight, bias = classifier.head
            heads.add(["head"], {"weight": weight[None], "bias": bias[None]})
        previous = self._remembered()
        if self._record is not None:
            with contextlib.suppress(ReadOnlyError):
                self._records.put(self._record, facts._asdict())
        if previous is not None and previous.fingerprint != facts.fingerprint:
            raise _changed(self.name)
        return classifier, facts

    @property
    def loaded(self) -> Classifier:
        return self._opened[0]

    @functools.cached_property
    def _facts(self) -> ClassifierFacts:
        return self._remembered() or self._opened[1]

    def _newer(self, fact: str) -> Any:
        """One that an old record may lack."""
        return getattr(self._facts, fact) or getattr(self._opened[1], fact)

    @property
    def fingerprint(self) -> str:
        return self._facts.fingerprint

    @property
    def origin(self) -> dict[str, Any]:
        """For results to say what made them. This also notes what was assumed of the model."""
        note(self.assumptions)
        return {"model": self.name, "checkpoint": self.checkpoint, "fingerprint": self.fingerprint}

    @property
    def assumptions(self) -> list[str]:
        return _kept_assumptions(self._cache, self.fingerprint)

    @property
    def account(self) -> Account:
        return Account(**self._newer("account"))

    @property
    def backbone_key(self) -> str:
        """For what does not depend on the last layer."""
        return self._newer("backbone_key")

    @property
    def relevance_version(self) -> int | str:
        """Changes when the same photo would get other relevance."""
        return rules_key() or self._newer("relevance_version")

    @property
    def multi_label(self) -> bool:
        """Whether its outputs are independent labels, of which none has been chosen."""
        return self._facts.multi_label

    @property
    def view_key(self) -> str:
        return self._facts.view_key

    @property
    def aliases(self) -> list[list[str]]:
        return self._facts.aliases

    @functools.cached_property
    def head(self) -> Head:
        heads = self._cache.arrays("head", self.fingerprint)
        if heads.missing(["head"]):
            return self.loaded.head
        return heads.read(["head"], "weight")[0], heads.read(["head"], "bias")[0]

    def head_of(self, outputs: Sequence[int]) -> Head:
        """The rows of some classes. A single logit stands for both of its classes."""
        weight, bias = self.head
        return self.head if len(weight) == 1 else (weight[list(outputs)], bias[list(outputs)])

    def logits(self, features: np.ndarray) -> np.ndarray:
        """(..., classes)."""
        return class_logits(features, self.head)


class _EncoderFacts(NamedTuple):
    fingerprint: str  # what its cached results are filed under
    behaviour: str | None = None  # None in a record of version 1, which knew only the weights


class LazyEncoder:
    """An image-text encoder's fingerprint, and on demand the encoder itself."""

    def __init__(self, cache: Cache, spec: str, trusted: bool = False):
        """`trusted` is the user's word that it knows their photos."""
        check_encoder(spec)
        self.trusted = trusted
        self.name, self._cache = spec, cache
        self._records = cache.records("models")

    @functools.cached_property
    def _record(self) -> str:
        return _record_key(self._cache, self.name)

    def _remembered(self) -> _EncoderFacts | None:
        stored = self._records.get(self._record)
        if stored is None:
            return None
        facts = _EncoderFacts(**stored)
        if facts.behaviour is None:
            # Results filed under the weights alone are this encoder's if no other shared them.
            keys = [record["fingerprint"] for record in self._records.values()]
            # Version 1 also gave SigLIP 2 text in upper case, which it was not trained on.
            if keys.count(facts.fingerprint) > 1 or "siglip2" in self.name:
                return None
        return facts

    @functools.cached_property
    def _opened(self) -> tuple["Encoder", EncoderKeys]:
        require_bridge()
        logger.info("Loading %s", self.name)
        with noting():
            encoder = load_encoder(self.name)
            assumed = assumptions()
        _keep_assumptions(self._cache, self._record, assumed)
        keys, previous = encoder_keys(encoder), self._remembered()
        if previous is None or not _is_same(previous, keys):
            self._replace_record(_EncoderFacts(keys.behaviour, keys.behaviour))
            if previous is not None:
                raise _changed(self.name)
        return encoder, keys

    @property
    def origin(self) -> dict[str, Any]:
        """As a classifier's."""
        note(_kept_assumptions(self._cache, self._record))
        return {"encoder": self.name}

    @property
    def loaded(self) -> "Encoder":
        return self._opened[0]

    def _replace_record(self, facts: _EncoderFacts) -> None:
        old = self._records.get(self._record)
        if old is not None and "behaviour" not in old:  # it stays, to warn off the other sharer
            self._records.put(digest("replaced", self._record), old)
        self._records.put(self._record, facts._asdict())

    @functools.cached_property
    def fingerprint(self) -> str:
        facts = self._remembered()
        return self._opened[1].behaviour if facts is None else facts.fingerprint

    @functools.cached_property
    def pools(self) -> bool:
        """Whether it can embed any region of a photo from one pass over the whole."""

        def has_pooling_head() -> bool:
            return self.loaded.pooling is not None

        return self._cache.memoised(has_pooling_head, "pooling", self.fingerprint)()


def _is_same(facts: _EncoderFacts, keys: EncoderKeys) -> bool:
    if facts.behaviour is None:
        return facts.fingerprint == keys.weights
    return facts.behaviour == keys.behaviour


def absolute_spec(spec: str) -> str:
    """The same model name, with a local path made absolute so that it works from any folder."""
    prefix, location = local_path(spec)
    path = Path(location).expanduser()
    if prefix.startswith(("hf", "open_clip:")) and location and path.exists():
        return f"{prefix}:{path.absolute()}"
    return spec
