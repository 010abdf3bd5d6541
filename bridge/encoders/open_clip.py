"""Loads the encoders named `open_clip:ARCHITECTURE:WEIGHTS`."""

from collections.abc import Sequence

import torch

from bridge.encoders.base import Encoder
from bridge.models.clip import load_clip


class OpenClipEncoder(Encoder):
    """An image-text model from open_clip."""

    def __init__(self, name: str):
        module, preprocess, self._tokenizer = load_clip(name)
        super().__init__(module, preprocess)

    def images(self, batch: torch.Tensor) -> torch.Tensor:
        return self.module.encode_image(batch.to(self.device))

    def tokenize(self, texts: Sequence[str]) -> torch.Tensor:
        return self._tokenizer(list(texts))

    def texts(self, texts: Sequence[str]) -> torch.Tensor:
        return self.module.encode_text(self.tokenize(texts).to(self.device))

    def vocabulary(self) -> dict[str, int]:
        return getattr(self._tokenizer, "encoder", {})


load = OpenClipEncoder
