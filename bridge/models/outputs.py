"""Finds which of a model's outputs may hold its class scores."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bridge.models.execution import Interceptor, recording

_USUAL_KEYS = ("logits", "logits_per_image")


def by_key(output: Any) -> dict[str, Tensor]:
    """Returns a model's floating-point outputs by their keys. A tuple's keys are its positions."""
    if isinstance(output, tuple) and hasattr(output, "_asdict"):
        output = output._asdict()
    if not isinstance(output, Mapping | tuple | list):
        output = vars(output) if hasattr(output, "__dataclass_fields__") else [output]
    pairs = output.items() if isinstance(output, Mapping) else enumerate(output)
    tensors = {str(k): v for k, v in pairs if isinstance(v, Tensor) and v.is_floating_point()}
    if not tensors:
        raise ValueError("The model returns no tensor of class scores.")
    return tensors


def _recorded(_: str, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs one torch call so that autograd records it, whatever mode the model has set."""
    with recording():
        return function(*args, **kwargs)


def _feeds(source: Tensor, result: Tensor) -> bool:
    """Says whether `result` is computed from `source`."""
    if source is result or not (source.requires_grad and result.requires_grad):
        return False
    start = torch.ones_like(result)
    (slopes,) = torch.autograd.grad(result, source, start, retain_graph=True, allow_unused=True)
    return slopes is not None


def _candidates(
    module: nn.Module, sample: Tensor, keys: list[str], wanted: str | None
) -> list[str]:
    """Returns the keys of the outputs that may be the class scores.

    That is the wanted key, or else a usual one such as "logits", or else the outputs that no other
    is computed from.
    """
    if wanted is not None:
        if wanted not in keys:
            raise ValueError(f"The model's outputs are {', '.join(keys)}; not logits={wanted!r}.")
        return [wanted]
    if len(keys) == 1 or set(keys) & set(_USUAL_KEYS):
        return [key for key in _USUAL_KEYS if key in keys][:1] or keys
    with Interceptor(_recorded):
        outputs = by_key(module(sample.clone().requires_grad_().clone()))
    rows = {key: value for key, value in outputs.items() if 1 <= value.ndim <= 2} or outputs
    return [key for key in rows if not any(_feeds(rows[key], other) for other in rows.values())]


def candidate_outputs(
    module: nn.Module, sample: Tensor, wanted: str | None
) -> dict[str, torch.Size]:
    """Returns the shapes, by key, of the outputs that may be the class scores.

    An output that another is computed from is taken to be an embedding.
    """
    outputs = by_key(module(sample.clone()))
    return {key: outputs[key].shape for key in _candidates(module, sample, list(outputs), wanted)}
