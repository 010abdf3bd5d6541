"""Fine-tuned weights, as training scripts save them. No pickled code is ever run."""

import argparse
import pickle
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from bridge.models.names import check_new_checkpoint
from coe_jax.files import PathLike, atomic_write

Weights = dict[str, torch.Tensor]

_NESTS = ("state_dict", "model_state_dict", "model_state", "model", "net", "module", "weights")


def _unnest(stored: Any) -> Weights | None:
    if not isinstance(stored, Mapping):
        return None
    for key in _NESTS:
        if nested := _unnest(stored.get(key)):
            return nested
    return {str(k): v for k, v in stored.items() if isinstance(v, torch.Tensor)} or None


def read_weights(path: PathLike) -> Weights:
    try:
        if Path(path).suffix.lower() == ".safetensors":
            stored = safetensors.torch.load_file(path)
        else:
            # timm's training script stores its arguments, which are plain data.
            with torch.serialization.safe_globals([argparse.Namespace]):
                stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} is not a checkpoint of plain tensors, and loading pickled objects could run "
            "code. Save it with torch.save(model.state_dict(), path)."
        ) from error
    except (RuntimeError, EOFError, safetensors.SafetensorError) as error:
        raise ValueError(f"{path} is damaged or not a checkpoint: {error}") from error
    weights = _unnest(stored)
    if weights is None:
        raise ValueError(f"{path} holds no state dict, at the top or under any of {_NESTS}.")
    return weights


def write_weights(path: str, weights: Weights) -> None:
    """As safetensors if the name ends so, and otherwise as `torch.save` writes a state dict."""
    check_new_checkpoint(path)
    with atomic_write(path) as file:
        if Path(path).suffix.lower() == ".safetensors":
            file.write(safetensors.torch.save(weights, {"format": "pt"}))
        else:
            torch.save(weights, file)


def without_prefix(weights: Weights, expected: Mapping[str, Any]) -> Weights:
    """Drops what wrappers put in front: `module.`, `model.`, `_orig_mod.` and the like."""
    votes = Counter(
        name[:cut]
        for name in weights
        for cut in [0, *(i + 1 for i, letter in enumerate(name) if letter == ".")]
        if name[cut:] in expected
    )
    prefix = votes.most_common(1)[0][0] if votes else ""
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def load_weights(module: nn.Module, weights: Weights, path: PathLike) -> None:
    """Loads every weight, resizing linear layers whose output count the checkpoint changed."""
    weights = without_prefix(weights, module.state_dict())
    for name, layer in list(module.named_modules()):
        stored = weights.get(f"{name}.weight")
        if isinstance(layer, nn.Linear) and stored is not None and len(stored) != len(layer.weight):
            resized = nn.Linear(layer.in_features, len(stored), f"{name}.bias" in weights)
            module.set_submodule(name, resized)
    expected = module.state_dict()
    problems = [
        *(f"{k} is missing" for k in expected if k not in weights and "num_batches" not in k),
        *(f"{k} is not in the model" for k in weights if k not in expected),
        *(
            f"{k} has shape {tuple(v.shape)}, not {tuple(expected[k].shape)}"
            for k, v in weights.items()
            if k in expected and v.shape != expected[k].shape
        ),
    ]
    if problems:
        raise ValueError(
            f"{path} does not fit this architecture ({len(problems)} differences): "
            f"{'; '.join(problems[:3])}. For a custom head, give a python: factory as the model."
        )
    module.load_state_dict(weights, strict=False)
