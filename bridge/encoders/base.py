"""Defines the interface that every image-text encoder offers."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image

from bridge.models.execution import ordinary, to_numpy, to_tensor, weight_bytes
from bridge.models.hardware import default_batch_size, device, reduces_precision


class Pooling(Protocol):
    """Embeds parts of an image without encoding it again."""

    def tokens(self, batch: torch.Tensor) -> torch.Tensor:
        """Encodes preprocessed images as patch tokens, (images, patches, width)."""

    def pool(self, tokens: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Embeds regions of one image: `tokens` (patches, width), `weights` (regions, patches)."""


class Encoder(abc.ABC):
    """Embeds images and texts in one space, with the preprocessing that it was trained with.

    A source implements the abstract methods, on tensors and in full precision. Its users call the
    others, on NumPy arrays and at the chosen precision.
    """

    pooling: Pooling | None = None

    def __init__(self, module: Any, preprocess: Callable[[Image.Image], torch.Tensor]):
        self.preprocess = preprocess
        module.eval().requires_grad_(False)
        self.device = device()
        self.batch_size = default_batch_size(self.device)
        self.module = module.to(self.device)
        self._reduced = reduces_precision(sum(weight.numel() for weight in module.parameters()))

    @ordinary(False)
    def _run(self, step: Callable[[Any], torch.Tensor], inputs: Any) -> np.ndarray:
        """Runs one encoding step at the chosen precision, and returns a NumPy array."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._reduced):
            return to_numpy(step(inputs))

    def inputs(self, photo: Image.Image) -> np.ndarray:
        """Preprocesses a photo for this encoder."""
        return to_numpy(self.preprocess(photo if photo.mode == "RGB" else photo.convert("RGB")))

    def embed_images(self, batch: np.ndarray) -> np.ndarray:
        return self._run(self.images, to_tensor(batch))

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        return self._run(self.texts, texts)

    def image_tokens(self, batch: np.ndarray) -> np.ndarray:
        """Encodes preprocessed images as (images, patches, width), for `embed_regions`."""
        assert self.pooling is not None
        return self._run(self.pooling.tokens, to_tensor(batch))

    @ordinary(False)
    def embed_regions(self, tokens: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Embeds regions of one image: `tokens` (patches, width), `weights` (regions, patches)."""
        assert self.pooling is not None
        return to_numpy(self.pooling.pool(to_tensor(tokens), to_tensor(weights)))

    def weights(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the name and the raw bytes of each of the model's tensors."""
        return weight_bytes(self.module)

    @ordinary(False)
    def behaviour(self, inputs: np.ndarray, text: str) -> tuple[list[np.ndarray], list[Any]]:
        """Returns what tells apart the architectures that one file of weights can load into.

        The first list has the full-precision embeddings of a photo and a text. The second has what
        might change those by less than their rounding: the kinds of activation, the text's tokens
        and the vocabulary.
        """
        outputs = self.images(to_tensor(inputs[None])), self.texts([text])
        kinds = {type(layer).__name__ for layer in self.module.modules()}
        activations = sorted(kind for kind in kinds if "LU" in kind)
        tokens = self.tokenize([text]).tolist()
        return [*map(to_numpy, outputs)], [activations, tokens, self.vocabulary()]

    @abc.abstractmethod
    def images(self, batch: torch.Tensor) -> torch.Tensor:
        """Embeds preprocessed images, as (images, width)."""

    @abc.abstractmethod
    def texts(self, texts: Sequence[str]) -> torch.Tensor:
        """Embeds texts, as (texts, width)."""

    @abc.abstractmethod
    def tokenize(self, texts: Sequence[str]) -> torch.Tensor:
        """Returns the texts' token ids, as (texts, positions)."""

    @abc.abstractmethod
    def vocabulary(self) -> dict[str, int]:
        """Returns the tokenizer's ids by token."""
