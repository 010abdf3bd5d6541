"""What every image-text encoder offers."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from PIL import Image

from bridge.models.hardware import device, reduces_precision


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
        self.device = device()
        self.module = module.to(self.device)
        self._reduced = reduces_precision(sum(weight.numel() for weight in module.parameters()))

    def run(self, step: Callable[[Any], torch.Tensor], inputs: Any) -> torch.Tensor:
        """`images`, `texts` or `pooling.tokens`, at the chosen precision. Those are exact."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._reduced):
            return step(inputs).float()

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
