"""Models that load only when a result is not in the cache. Importing this needs no torch."""

import functools
import importlib.util
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bridge.cache.files import path_key
from bridge.cache.store import Cache, digest

if TYPE_CHECKING:
    from bridge.models.classifier import Classifier
    from bridge.models.encoders import Encoder

logger = logging.getLogger(__name__)

DEFAULT_ENCODER = "hf:google/siglip-base-patch16-224"


def require_bridge(*packages: str) -> None:
    """Names the extra to install, instead of failing on an import deep inside a run."""
    for package in packages or ("torch", "timm", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"This needs {package}, which comes with the bridge extra: "
                'run pip install ".[bridge]" in the coe-jax checkout.',
                name=package,
            )


def absolute_spec(spec: str) -> str:
    """The same model name, with a local path made absolute so that it works from any folder."""
    prefix, _, location = spec.rpartition(":")
    path = Path(location).expanduser()
    if prefix.startswith(("hf", "open_clip:")) and location and path.exists():
        return f"{prefix}:{path.absolute()}"
    return spec


def _check_source(spec: str, sources: tuple[str, ...], example: str) -> None:
    source, _, name = spec.partition(":")
    if source not in sources or not name:
        options = ", ".join(f"{source}:" for source in sources)
        raise ValueError(f"{spec!r} must start with one of {options} as in {example}.")


class _Remembered:
    """What is known about a named model from the last time that it was loaded."""

    def __init__(self, cache: Cache, spec: str, checkpoint: str | None = None):
        self._spec, self._records = spec, cache.records("models")
        files = path_key(cache, spec.rpartition(":")[2]) + path_key(cache, checkpoint or "")
        self._key = digest(spec, files)
        self.facts = self._records.get(self._key)

    def update(self, facts: dict[str, Any]) -> None:
        previous, self.facts = self.facts, facts
        if previous != facts:
            self._records.put(self._key, facts)
        if previous is not None and previous["fingerprint"] != facts["fingerprint"]:
            raise ValueError(
                f"The weights or preprocessing behind {self._spec} have changed since this work "
                "folder cached its results. Run the command again to compute them afresh."
            )


class LazyClassifier:
    """A classifier's fingerprint, head and classes, and on demand the classifier itself."""

    def __init__(self, cache: Cache, model: Any, checkpoint: str | None, preprocess: Any):
        if isinstance(model, str):
            _check_source(model, ("timm", "torchvision", "hf", "python"), "timm:resnet18.a1_in1k")
        if checkpoint is not None and not Path(checkpoint).is_file():
            raise FileNotFoundError(f"There is no checkpoint file at {checkpoint}.")
        self.name = (
            model if isinstance(model, str) else getattr(model, "__name__", type(model).__name__)
        )
        self._cache, self._arguments = cache, (model, checkpoint, preprocess)
        # Code can build anything, so only loading it shows whether it has changed.
        self._by_name = (
            isinstance(model, str) and not model.startswith("python:") and not preprocess
        )

    @functools.cached_property
    def _remembered(self) -> _Remembered | None:
        return _Remembered(self._cache, *self._arguments[:2]) if self._by_name else None

    @functools.cached_property
    def loaded(self) -> "Classifier":
        require_bridge()
        from bridge.models.classifier import Classifier

        logger.info("Loading %s", self.name)
        classifier = Classifier(*self._arguments)
        heads = self._cache.arrays("head", classifier.fingerprint)
        if heads.missing(["head"]):
            weight, bias = classifier.head_arrays()
            heads.add(["head"], {"weight": weight[None], "bias": bias[None]})
        if self._remembered is not None:
            self._remembered.update(_classifier_facts(classifier))
        return classifier

    @functools.cached_property
    def _facts(self) -> dict[str, Any]:
        return (self._remembered and self._remembered.facts) or _classifier_facts(self.loaded)

    @property
    def fingerprint(self) -> str:
        return self._facts["fingerprint"]

    @property
    def view_key(self) -> str:
        return self._facts["view_key"]

    @property
    def aliases(self) -> list[list[str]]:
        return self._facts["aliases"]

    @functools.cached_property
    def head(self) -> tuple[np.ndarray, np.ndarray]:
        heads = self._cache.arrays("head", self.fingerprint)
        if heads.missing(["head"]):
            return self.loaded.head_arrays()
        return heads.read(["head"], "weight")[0], heads.read(["head"], "bias")[0]


def _classifier_facts(classifier: "Classifier") -> dict[str, Any]:
    return {name: getattr(classifier, name) for name in ("fingerprint", "view_key", "aliases")}


class LazyEncoder:
    """An image-text encoder's fingerprint, and on demand the encoder itself."""

    def __init__(self, cache: Cache, spec: str):
        _check_source(spec, ("hf", "open_clip"), "open_clip:ViT-L-14:openai")
        self.name, self._cache = spec, cache

    @functools.cached_property
    def _remembered(self) -> _Remembered:
        return _Remembered(self._cache, self.name)

    @functools.cached_property
    def loaded(self) -> "Encoder":
        require_bridge()
        from bridge.models.encoders import load_encoder

        logger.info("Loading %s", self.name)
        encoder = load_encoder(self.name)
        self._remembered.update({"fingerprint": encoder.fingerprint})
        return encoder

    @property
    def fingerprint(self) -> str:
        return (self._remembered.facts or {}).get("fingerprint") or self.loaded.fingerprint
