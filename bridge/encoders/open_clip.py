"""`open_clip:ARCHITECTURE:WEIGHTS`."""

from collections.abc import Sequence
from pathlib import Path

import torch

from bridge.assumptions import assume
from bridge.encoders.base import Encoder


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
        if Path(tag).is_file() and f"{architecture}-quickgelu" in open_clip.list_models():
            assume(
                f"{Path(tag).name} is loaded with GELU. A file does not say which activation it "
                "was trained with: if it comes from OpenAI's or MetaCLIP's weights, name "
                f"{architecture}-quickgelu."
            )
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

    def tokenize(self, texts: Sequence[str]) -> torch.Tensor:
        return self._tokenizer(list(texts))

    def texts(self, texts: Sequence[str]) -> torch.Tensor:
        return self.module.encode_text(self.tokenize(texts).to(self.device))

    def vocabulary(self) -> dict[str, int]:
        return getattr(self._tokenizer, "encoder", {})


load = OpenClipEncoder
