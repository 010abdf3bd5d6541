"""Wraps models so that they load only when a result is not in the cache.

Importing this module needs no torch.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from bridge.assumptions import assumptions, note, noting
from bridge.classifiers import load_classifier
from bridge.encoders import check_encoder, load_encoder
from bridge.errors import require_bridge
from bridge.models.names import ModelChoice, check_model, local_path
from bridge.progress import logger
from bridge.protocols import Account, Classifier, Head
from coe_jax.bottleneck import class_logits
from coe_jax.files import ReadOnlyError

from .cache import Cache
from .files import path_key
from .fingerprints import ClassifierFacts, EncoderKeys, classifier_facts, encoder_keys, rules_key
from .hashing import digest

if TYPE_CHECKING:
    from bridge.encoders.base import Encoder


# Raise it when a classifier would load as another model, or with other facts.
_LOADING_VERSION = 4


def _record_key(cache: Cache, spec: str, checkpoint: str | None = None, *choices: Any) -> str:
    """Makes the key of the record of what a named model was like when it was last loaded.

    It depends on the name, on the content of the model's local files, and on the choices.
    """
    files = path_key(cache, local_path(spec)[1]) + path_key(cache, checkpoint or "")
    return digest(spec, files, *choices)


def _keep_assumptions(cache: Cache, key: str, assumed: list[str]) -> None:
    """Notes what was assumed while a model loaded, and stores it in the cache.

    The assumptions hold as well for later results that come from the cache.
    """
    if assumed != _kept_assumptions(cache, key):
        with contextlib.suppress(ReadOnlyError):
            cache.records("assumptions").put(key, assumed)
    note(assumed)


def _kept_assumptions(cache: Cache, key: str) -> list[str]:
    """Reads what was assumed when a model was last loaded."""
    return cache.records("assumptions").get(key) or []


def _changed_error(spec: str) -> ValueError:
    """Builds the error for a model that is no longer the one whose results were cached."""
    return ValueError(
        f"The weights or preprocessing behind {spec} have changed since this work folder "
        "cached its results. Run the command again to compute them afresh."
    )


class LazyClassifier:
    """A classifier that loads on demand; its fingerprint, head and classes come from the cache.

    `photos` opens a few of the user's, on which the model is tried as it loads.
    """

    def __init__(
        self,
        cache: Cache,
        model: Any,
        checkpoint: str | None,
        preprocess: Any,
        choice: ModelChoice | None = None,
        photos: Callable[[], Sequence[Image.Image]] = list,
    ):
        check_model(model, checkpoint, choice or ModelChoice())
        named = isinstance(model, str)
        self.name = model if named else getattr(model, "__name__", type(model).__name__)
        self.checkpoint, self._choice = checkpoint, choice or ModelChoice()
        self._cache, self._model, self._preprocess = cache, model, preprocess
        self._records, self._photos = cache.records("models"), photos
        # Code can build anything, so only loading it shows whether it has changed.
        by_name = named and not model.startswith("python:") and not preprocess
        loading = self._choice, _LOADING_VERSION
        self._record = _record_key(cache, model, checkpoint, *loading) if by_name else None

    def changed(self, changes: Mapping[str, Any]) -> "LazyClassifier":
        """Returns a copy that takes `changes` for the fields that its `ModelChoice` leaves open."""
        choice = self._choice._replace(
            **{name: value for name, value in changes.items() if not getattr(self._choice, name)}
        )
        return LazyClassifier(
            self._cache, self._model, self.checkpoint, self._preprocess, choice, self._photos
        )

    def of_output(self, row: int, baseline: float, scale: float) -> "LazyClassifier":
        """Returns the classifier whose single logit is `scale`·(this output − `baseline`)."""
        view, (weight, bias) = copy.copy(self), self.head
        fingerprint = digest(self.fingerprint, row, baseline, scale)
        view._opened = self._opened
        view._facts = self._facts._replace(fingerprint=fingerprint, multi_label=False)
        view.head = scale * weight[row : row + 1], scale * (bias[row : row + 1] - baseline)
        return view

    def _load(self) -> Classifier:
        given = self._model, self.checkpoint, self._preprocess, self._choice
        return load_classifier(*given, self._photos())

    def quietly_loaded(self) -> Classifier:
        """Loads the classifier to try it out, without caching anything or noting assumptions."""
        with noting():
            return self._load()

    def _remembered(self) -> ClassifierFacts | None:
        """Reads the facts that were recorded when this model was last loaded, if any were."""
        stored = self._record and self._records.get(self._record)
        return ClassifierFacts(**stored) if stored else None

    @functools.cached_property
    def _opened(self) -> tuple[Classifier, ClassifierFacts]:
        """Loads the classifier, and caches its facts, head and assumptions.

        It raises if the model has changed since its facts were last recorded.
        """
        logger.info("Loading %s", self.name)
        with noting():
            classifier = self._load()
            assumed = assumptions()
        facts = classifier_facts(classifier, self._choice, self._cache)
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
            raise _changed_error(self.name)
        return classifier, facts

    @property
    def loaded(self) -> Classifier:
        """Gives the classifier itself, which loads on first use."""
        return self._opened[0]

    @functools.cached_property
    def _facts(self) -> ClassifierFacts:
        """Gives the recorded facts, and loads the model only if there are none."""
        return self._remembered() or self._opened[1]

    @property
    def fingerprint(self) -> str:
        """Gives the digest of the model's weights and behaviour, which keys its cached results."""
        return self._facts.fingerprint

    @property
    def origin(self) -> dict[str, Any]:
        """Gives the model's name, checkpoint and fingerprint, for a result to record.

        This also notes what was assumed of the model.
        """
        note(self.assumptions)
        return {"model": self.name, "checkpoint": self.checkpoint, "fingerprint": self.fingerprint}

    @property
    def assumptions(self) -> list[str]:
        """Lists what was assumed when the model was last loaded."""
        return _kept_assumptions(self._cache, self.fingerprint)

    @property
    def account(self) -> Account:
        """Gives the account of how the model was read, and of other ways to read it."""
        return Account(**self._facts.account)

    @property
    def backbone_key(self) -> str:
        """Gives the cache key for results that do not depend on the last layer."""
        return self._facts.backbone_key

    @property
    def relevance_version(self) -> int | str:
        """Gives a value that changes whenever the same photo would get other relevance."""
        return rules_key() or self._facts.relevance_version

    @property
    def multi_label(self) -> bool:
        """Says whether its outputs are independent labels, of which none has been chosen."""
        return self._facts.multi_label

    @property
    def view_key(self) -> str:
        """Gives the cache key of its views, which is the same for models that crop alike."""
        return self._facts.view_key

    @property
    def aliases(self) -> list[list[str]]:
        """Lists the names that the model itself gives to each of its classes."""
        return self._facts.aliases

    @functools.cached_property
    def head(self) -> Head:
        """Gives the last layer's weight and bias, from the cache if it has them."""
        heads = self._cache.arrays("head", self.fingerprint)
        if heads.missing(["head"]):
            return self.loaded.head
        return heads.read(["head"], "weight")[0], heads.read(["head"], "bias")[0]

    def head_of(self, outputs: Sequence[int]) -> Head:
        """Returns the head's rows for some classes. A single logit stands for both classes."""
        weight, bias = self.head
        return self.head if len(weight) == 1 else (weight[list(outputs)], bias[list(outputs)])

    def logits(self, features: np.ndarray) -> np.ndarray:
        """Applies the head to features, and returns logits of shape (..., classes)."""
        return class_logits(features, self.head)


class _EncoderFacts(NamedTuple):
    """The record of an encoder that is stored when it loads."""

    fingerprint: str  # what its cached results are filed under
    behaviour: str | None = None  # None in a record of version 1, which knew only the weights


class LazyEncoder:
    """An image-text encoder that loads on demand; its fingerprint comes from the cache."""

    def __init__(self, cache: Cache, spec: str, trusted: bool = False):
        """Checks the encoder's name. `trusted` is the user's word that it knows their photos."""
        check_encoder(spec)
        self.trusted = trusted
        self.name, self._cache = spec, cache
        self._records = cache.records("models")

    @functools.cached_property
    def _record(self) -> str:
        """Gives the key under which this encoder's facts are stored."""
        return _record_key(self._cache, self.name)

    def _remembered(self) -> _EncoderFacts | None:
        """Reads the encoder's stored facts; `None` if there are none that can be trusted."""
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
        """Loads the encoder and records its facts. Raises if it differs from an earlier record."""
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
                raise _changed_error(self.name)
        return encoder, keys

    @property
    def origin(self) -> dict[str, Any]:
        """Gives the encoder's name, for a result to record, and notes what was assumed of it."""
        note(_kept_assumptions(self._cache, self._record))
        return {"encoder": self.name}

    @property
    def loaded(self) -> "Encoder":
        """Gives the encoder itself, which loads on first use."""
        return self._opened[0]

    def _replace_record(self, facts: _EncoderFacts) -> None:
        """Stores the encoder's facts, and keeps a record of version 1 under another key."""
        old = self._records.get(self._record)
        # It is kept so that another encoder with the same weights sees that they were shared.
        if old is not None and "behaviour" not in old:
            self._records.put(digest("replaced", self._record), old)
        self._records.put(self._record, facts._asdict())

    @functools.cached_property
    def fingerprint(self) -> str:
        """Gives the key of the encoder's cached results, and loads it only if that is unknown."""
        facts = self._remembered()
        return self._opened[1].behaviour if facts is None else facts.fingerprint

    @functools.cached_property
    def pools(self) -> bool:
        """Says whether it can embed any region of a photo from one pass over the whole."""

        def has_pooling_head() -> bool:
            return self.loaded.pooling is not None

        return self._cache.memoised(has_pooling_head, "pooling", self.fingerprint)()


def _is_same(facts: _EncoderFacts, keys: EncoderKeys) -> bool:
    """Says whether a loaded encoder matches its record; by weights alone for one of version 1."""
    if facts.behaviour is None:
        return facts.fingerprint == keys.weights
    return facts.behaviour == keys.behaviour


def absolute_spec(spec: str) -> str:
    """Makes a local path in a model's name absolute, so that the name works from any folder."""
    prefix, location = local_path(spec)
    path = Path(location).expanduser()
    if prefix.startswith(("hf", "open_clip:")) and location and path.exists():
        return f"{prefix}:{path.absolute()}"
    return spec
