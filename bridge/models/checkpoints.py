"""Fine-tuned weights, as training scripts save them. No pickled code is ever run."""

import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from bridge.assumptions import assume
from coe_jax.files import PathLike

Weights = dict[str, torch.Tensor]

_AVERAGED = ("state_dict_ema", "model_ema", "ema_state_dict", "ema_model", "ema")
_NESTS = ("state_dict", "model_state_dict", "model_state", "model", "net", "module", "weights")
# What only training uses, or the model computes for itself. It may be on one side alone.
_DISPENSABLE = re.compile(
    r"(^|\.)(aux|criterion|loss|\w*metric|n_averaged|num_batches_tracked|mask_token|total_ops"
    r"|total_params|position_ids|relative_position_index|attn_mask)",
    re.IGNORECASE,
)


def _unnest(stored: Any, path: PathLike) -> Weights | None:
    """Averaged weights come first, as timm takes them."""
    if not isinstance(stored, Mapping):
        return None
    nests = {
        key: found for key in (*_AVERAGED, *_NESTS) if (found := _unnest(stored.get(key), path))
    }
    if not nests:
        return {str(k): v for k, v in stored.items() if isinstance(v, torch.Tensor)} or None
    largest = max(map(len, nests.values()))
    first, *others = (key for key in nests if len(nests[key]) >= largest / 2)
    if others:
        assume(
            f"{Path(path).name} holds several sets of weights; {first!r} is used, not "
            f"{others[0]!r}. To explain another, save it in a file of its own."
        )
    return nests[first]


def _stand_in(name: str) -> type:
    """Takes the place of a pickled class or function, which is neither imported nor called."""
    kind = name.rpartition(".")[2].lower()

    class Ignored:
        def __new__(cls, *_: Any) -> Any:
            if "dict" in kind and "config" not in kind:
                return OrderedDict()
            return [] if kind in ("deque", "list") else object.__new__(cls)

        def __setstate__(self, _: Any) -> None:
            pass

    return Ignored


def _unpickled(path: PathLike) -> Any:
    foreign = ["argparse.Namespace"]
    if zipfile.is_zipfile(path):
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_stand_in(name), name) for name in foreign]):
        return torch.load(path, map_location="cpu", weights_only=True)


def read_weights(path: PathLike) -> Weights:
    advice = (
        "and loading pickled objects could run code. Save it with "
        "torch.save(model.state_dict(), path)."
    )
    try:
        if Path(path).suffix.lower() == ".safetensors":
            stored = safetensors.torch.load_file(path)
        else:
            stored = _unpickled(path)
    except pickle.UnpicklingError as error:
        raise ValueError(f"{path} is not a checkpoint of plain tensors, {advice}") from error
    except Exception as error:
        raise ValueError(f"{path} is damaged or not a checkpoint: {error}") from error
    weights = _unnest(stored, path)
    if weights is None:
        raise ValueError(f"{path} has no state dict at its top or under any of {_NESTS}, {advice}")
    return weights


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


def _unpruned(weights: Weights, expected: Mapping[str, Any]) -> Weights:
    """Pruning stores a weight as its original and a mask."""
    weights = dict(weights)
    for name in expected:
        if f"{name}_orig" in weights and f"{name}_mask" in weights:
            weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")
    return weights


def _resize_outputs(module: nn.Module, weights: Weights) -> None:
    for name, layer in list(module.named_modules()):
        stored, biased = weights.get(f"{name}.weight"), f"{name}.bias" in weights
        if not isinstance(layer, nn.Linear | nn.Conv2d) or stored is None:
            continue
        if len(stored) != len(layer.weight) and isinstance(layer, nn.Linear):
            module.set_submodule(name, nn.Linear(layer.in_features, len(stored), biased))
        elif len(stored) != len(layer.weight) and layer.kernel_size == (1, 1):
            module.set_submodule(
                name, nn.Conv2d(layer.weight.shape[1], len(stored), 1, bias=biased)
            )


def load_weights(module: nn.Module, weights: Weights, path: PathLike) -> None:
    """Loads every weight, resizing the layers whose output count the checkpoint changed."""
    weights = _unpruned(without_prefix(weights, module.state_dict()), module.state_dict())
    _resize_outputs(module, weights)
    expected = module.state_dict()
    weights = {k: v for k, v in weights.items() if k in expected or not _DISPENSABLE.search(k)}
    for name, parameter in module.named_parameters():
        if name not in weights and _DISPENSABLE.search(name):
            weights[name] = torch.zeros_like(parameter)  # random ones would change its fingerprint
    problems = [
        *(f"{k} is missing" for k in expected if k not in weights and not _DISPENSABLE.search(k)),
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
