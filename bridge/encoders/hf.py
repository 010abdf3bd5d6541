"""`hf:NAME_OR_FOLDER`: SigLIP and CLIP through transformers."""

from collections.abc import Sequence
from typing import Any

import torch

from bridge.encoders.base import Encoder
from bridge.models.hub import from_hub, image_processor


class TransformersEncoder(Encoder):
    def __init__(self, name: str):
        from transformers import AutoModel, AutoTokenizer

        module = from_hub(AutoModel, name)
        if not hasattr(module, "get_text_features"):
            raise ValueError(f"{name} is not an image-text model such as SigLIP or CLIP.")
        self._tokenizer = from_hub(AutoTokenizer, name)
        super().__init__(module, image_processor(name))
        if module.config.model_type == "siglip":
            self.pooling = TokenPooling(self.module.vision_model, self.device)

    def images(self, batch: torch.Tensor) -> torch.Tensor:
        return _pooled(self.module.get_image_features(pixel_values=batch.to(self.device)))

    def tokenize(self, texts: Sequence[str]) -> torch.Tensor:
        # SigLIP reads its last position, so it needs the full padding that it was trained with.
        length = self.module.config.text_config.max_position_embeddings
        tokens = self._tokenizer(
            list(texts), padding="max_length", max_length=length, truncation=True
        )
        return torch.tensor(tokens["input_ids"])

    def texts(self, texts: Sequence[str]) -> torch.Tensor:
        ids = self.tokenize(texts).to(self.device)
        return _pooled(self.module.get_text_features(input_ids=ids))

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()


class TokenPooling:
    """SigLIP's vision tower, split before its attention-pooling head."""

    def __init__(self, tower: Any, device: torch.device):
        self.tower, self.device = tower, device

    def tokens(self, batch: torch.Tensor) -> torch.Tensor:
        """(images, patches, width): what the attention-pooling head reads."""
        return self.tower(pixel_values=batch.to(self.device)).last_hidden_state

    def pool(self, tokens: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Embeds regions of one image: `tokens` (patches, width), `weights` (regions, patches)."""
        head = self.tower.head
        tokens = tokens.to(self.device, torch.float32)[None]
        probes = head.probe.expand(1, len(weights), -1)
        bias = weights.to(self.device).log()
        pooled = head.attention(probes, tokens, tokens, attn_mask=bias, need_weights=False)[0][0]
        return pooled + head.mlp(head.layernorm(pooled))


def _pooled(output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output.pooler_output


load = TransformersEncoder
