"""Image-text encoders, through transformers and open_clip."""

import abc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from bridge.models.fingerprints import fingerprint, sample_photos
from bridge.models.hub import device, from_hub, image_processor


class Encoder(abc.ABC):
    """Embeds images and texts in one space, with the preprocessing that it was trained with."""

    # Set if part of an image can be embedded without encoding it again.
    pooling: "TokenPooling | None" = None

    def __init__(self, module: Any, preprocess: Callable[[Image.Image], torch.Tensor]):
        self.preprocess = preprocess
        module.eval().requires_grad_(False)
        self.fingerprint = fingerprint(module, preprocess(sample_photos()[0]))
        self.device = device()
        self.module = module.to(self.device)

    @abc.abstractmethod
    def images(self, batch: torch.Tensor) -> torch.Tensor:
        """(images, width), from preprocessed images."""

    @abc.abstractmethod
    def texts(self, texts: Sequence[str]) -> torch.Tensor:
        """(texts, width)."""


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

    def texts(self, texts: Sequence[str]) -> torch.Tensor:
        # SigLIP reads its last position, so it needs the full padding that it was trained with.
        length = self.module.config.text_config.max_position_embeddings
        tokens = self._tokenizer(
            list(texts), padding="max_length", max_length=length, truncation=True
        )
        ids = torch.tensor(tokens["input_ids"], device=self.device)
        return _pooled(self.module.get_text_features(input_ids=ids))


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


class OpenClipEncoder(Encoder):
    def __init__(self, name: str):
        import open_clip

        hosted = name.startswith(("hf-hub:", "local-dir:"))
        architecture, _, tag = (name, "", "") if hosted else name.partition(":")
        if not hosted and not Path(tag).is_file():
            tags = open_clip.list_pretrained_tags_by_model(architecture)
            if tag not in tags:
                raise ValueError(
                    f"open_clip:{name} names no weights. Write open_clip:ARCHITECTURE:WEIGHTS, "
                    f"with a checkpoint file or one of {architecture}'s tags: {tags}."
                )
        # OpenAI's weights load into a GELU architecture without complaint, and are then wrong.
        quick_gelu = open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu", False)
        try:
            module, _, preprocess = open_clip.create_model_and_transforms(
                architecture, tag or None, force_quick_gelu=quick_gelu
            )
        except RuntimeError as error:
            raise ValueError(f"open_clip cannot load {name}: {error}") from error
        self._tokenizer = open_clip.get_tokenizer(architecture)
        super().__init__(module, preprocess)

    def images(self, batch: torch.Tensor) -> torch.Tensor:
        return self.module.encode_image(batch.to(self.device))

    def texts(self, texts: Sequence[str]) -> torch.Tensor:
        return self.module.encode_text(self._tokenizer(list(texts)).to(self.device))


def load_encoder(spec: str) -> Encoder:
    source, _, name = spec.partition(":")
    return {"hf": TransformersEncoder, "open_clip": OpenClipEncoder}[source](name)
