"""Loads the encoders named `hf:NAME_OR_FOLDER`: SigLIP and CLIP, through transformers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torchvision import transforms

from bridge.encoders.base import Encoder
from bridge.models.hub import encoder_processor, from_hub


class TransformersEncoder(Encoder):
    """A SigLIP or CLIP model from transformers. Only SigLIP has a `pooling` for regions."""

    def __init__(self, name: str):
        from transformers import AutoModel, AutoTokenizer

        module = from_hub(AutoModel, name)
        if not hasattr(module, "get_text_features"):
            raise ValueError(f"{name} is not an image-text model such as SigLIP or CLIP.")
        self._tokenizer = from_hub(AutoTokenizer, name)
        self._is_siglip = module.config.model_type.startswith("siglip")
        self._is_flexible = module.config.model_type == "siglip2"  # NaFlex
        if self._is_flexible:
            tower = module.config.vision_config
            side = math.isqrt(tower.num_patches) * tower.patch_size
            steps = [transforms.Resize((side, side)), transforms.ToTensor()]
            super().__init__(module, transforms.Compose([*steps, transforms.Normalize(0.5, 0.5)]))
        else:
            super().__init__(module, encoder_processor(name))
        if self._is_siglip:
            self.module.vision_model.head.register_forward_pre_hook(_patches_first)
            self.pooling = TokenPooling(self.module.vision_model, self._tower_output)

    def _tower_output(self, batch: torch.Tensor) -> Any:
        """Runs SigLIP's vision tower, first cutting the images into patches if it is NaFlex."""
        batch, tower = batch.to(self.device), self.module.vision_model
        if not self._is_flexible:
            return tower(pixel_values=batch)
        size = self.module.config.vision_config.patch_size
        grid = batch.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 4, 5, 1)
        patches = grid.flatten(3).flatten(1, 2)
        shapes = torch.tensor([grid.shape[1:3]] * len(batch))
        return tower(patches, torch.ones_like(patches[..., 0], dtype=torch.int32), shapes)

    def images(self, batch: torch.Tensor) -> torch.Tensor:
        if self._is_siglip:
            return self._tower_output(batch).pooler_output
        return _pooled(self.module.get_image_features(pixel_values=batch.to(self.device)))

    def _tokens(self, texts: Sequence[str]) -> Any:
        """Tokenises texts, padded or truncated to the model's full length."""
        # SigLIP was trained on lower case, and reads the last position of the full padding.
        given = [text.lower() if self._is_siglip else text for text in texts]
        positions = self.module.config.text_config.max_position_embeddings
        length = min(positions, self._tokenizer.model_max_length)
        options = {"padding": "max_length", "max_length": length, "truncation": True}
        return self._tokenizer(given, **options, return_tensors="pt")

    def tokenize(self, texts: Sequence[str]) -> torch.Tensor:
        return self._tokens(texts)["input_ids"]

    def texts(self, texts: Sequence[str]) -> torch.Tensor:
        tokens = self._tokens(texts).to(self.device)
        mask = None if self._is_siglip else tokens.get("attention_mask")
        return _pooled(self.module.get_text_features(tokens["input_ids"], attention_mask=mask))

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()


class TokenPooling:
    """SigLIP's vision tower, split before its attention-pooling head."""

    def __init__(self, tower: Any, run: Callable[[torch.Tensor], Any]):
        self.tower, self._run, self.device = tower, run, next(tower.parameters()).device

    def tokens(self, batch: torch.Tensor) -> torch.Tensor:
        """Returns what the attention-pooling head reads, as (images, patches, width)."""
        return self._run(batch).last_hidden_state

    def pool(self, tokens: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Embeds regions of one image: `tokens` (patches, width), `weights` (regions, patches)."""
        head = self.tower.head
        tokens = tokens.to(self.device, torch.float32)[None]
        probes = head.probe.expand(1, len(weights), -1)
        bias = weights.to(self.device).log()
        pooled = head.attention(probes, tokens, tokens, attn_mask=bias, need_weights=False)[0][0]
        return pooled + head.mlp(head.layernorm(pooled))


def _patches_first(_: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Lays the pooling head's tokens out in memory as torch's attention reads them.

    This forward pre-hook changes no value. With frozen weights, attention would otherwise multiply
    each patch separately, which adds a quarter or more to a pass on a CPU.
    """
    tokens, *others = inputs
    return tokens.transpose(0, 1).contiguous().transpose(0, 1), *others


def _pooled(output: Any) -> torch.Tensor:
    """Returns the embedding from transformers' output, which is a tensor or holds one."""
    return output if isinstance(output, torch.Tensor) else output.pooler_output


load = TransformersEncoder
