"""What every image-text encoder offers."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from PIL import Image

from bridge.hashing import digest
from bridge.models.fingerprints import fingerprint, sample_photos, summarize, weight_keys
from bridge.models.hardware import device, reduces_precision

_SAMPLE_TEXT = "The Quick fox's 12 naïve, red-brown cubs."


class Pooling(Protocol):
    """Embeds parts of an image without encoding it again."""

    def tokens(self, batch: torch.Tensor) -> torch.Tensor:
        """(images, patches, width), from preprocessed images."""

    def pool(self, tokens: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Embeds regions of one image: `tokens` (patches, width), `weights` (regions, patches)."""


class Encoder(abc.ABC):
    """Embeds images and texts in one space, with the preprocessing that it was trained with."""

    pooling: Pooling | None = None

    def __init__(self, module: Any, preprocess: Callable[[Image.Image], torch.Tensor]):
        self.preprocess = preprocess
        module.eval().requires_grad_(False)
        self.weights_key = fingerprint(weight_keys(module).values(), preprocess(sample_photos()[0]))
        self.device = device()
        self.module, self._reduced = module.to(self.device), reduces_precision(module)

    def run(self, step: Callable[[Any], torch.Tensor], inputs: Any) -> torch.Tensor:
        """`images`, `texts` or `pooling.tokens`, at the chosen precision. Those are exact."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._reduced):
            return step(inputs).float()

    @functools.cached_property
    def fingerprint(self) -> str:
        """A key for what it does: one file of weights can load into several architectures."""
        photo = self.preprocess(sample_photos()[0])[None]
        outputs = [summarize(self.images(photo)), summarize(self.texts([_SAMPLE_TEXT]))]
        # Two activations can differ by less than the rounding of those summaries.
        kinds = {type(layer).__name__ for layer in self.module.modules()}
        activations = sorted(kind for kind in kinds if "LU" in kind)
        tokens = self.tokenize([_SAMPLE_TEXT]).tolist()
        return digest(self.weights_key, outputs, activations, tokens, self.vocabulary())

    @abc.abstractmethod
    def images(self, batch: torch.Tensor) -> torch.Tensor:
        """(images, width), from preprocessed images."""

    @abc.abstractmethod
    def texts(self, texts: Sequence[str]) -> torch.Tensor:
        """(texts, width)."""

    @abc.abstractmethod
    def tokenize(self, texts: Sequence[str]) -> torch.Tensor:
        """(texts, positions) token ids."""

    @abc.abstractmethod
    def vocabulary(self) -> dict[str, int]:
        """The tokenizer's ids by token."""
