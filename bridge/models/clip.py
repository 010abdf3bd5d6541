"""Loads open_clip's models, and turns their image towers into zero-shot classifiers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bridge.assumptions import assume
from bridge.progress import batched

_PROMPT = "a photo of a {}."
_TEXTS_AT_ONCE = 64


def load_clip(name: str, size: tuple[int, ...] | None = None) -> tuple[Any, Any, Any]:
    """Loads an open_clip model, and returns it with its preprocessing and its tokenizer.

    `size` is the height and width of its inputs, if they are not its own.
    """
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
    sides = size and (size[0] if size[0] == size[1] else size)
    try:
        module, _, preprocess = open_clip.create_model_and_transforms(
            architecture, tag or None, force_quick_gelu=quick_gelu, force_image_size=sides
        )
    except RuntimeError as error:
        raise ValueError(f"open_clip cannot load {name}: {error}") from error
    return module.eval(), preprocess, open_clip.get_tokenizer(architecture)


class ZeroShot(nn.Module):
    """An image tower, with a last layer that holds the embeddings of class names."""

    @torch.no_grad()
    def __init__(self, clip: Any, tokenizer: Any, names: Sequence[str]):
        super().__init__()
        prompts = batched([_PROMPT.format(name) for name in names], _TEXTS_AT_ONCE)
        texts = torch.cat([clip.encode_text(tokenizer(list(chunk))) for chunk in prompts])
        self.visual = clip.visual
        self.head = nn.Linear(texts.shape[1], len(texts))
        self.head.weight.data = clip.logit_scale.exp() * nn.functional.normalize(texts)
        self.head.bias.data.fill_(0 if clip.logit_bias is None else clip.logit_bias.item())

    def forward(self, batch: Tensor) -> Tensor:
        return self.head(nn.functional.normalize(self.visual(batch)))
