"""Describes the end of a model as logits = A·f + b, checked against what the model returns."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bridge.models.execution import hookable

Forward = Callable[[Tensor], Tensor]  # from preprocessed images to the model's class scores

# Functions that a model may apply to its logits, and that keep the order of the classes.
LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda z: z,
    "softmax": lambda z: z.softmax(1),
    "log_softmax": lambda z: z.log_softmax(1),
    "sigmoid": torch.sigmoid,
}


class Source(NamedTuple):
    """The model's own tensors behind some columns of A."""

    width: int
    names: list[str]  # in the state dict, if they are there: the weight, and then the bias
    scale: Tensor  # per class, what their product is multiplied by afterwards


class LastLayer(abc.ABC):
    """A model's head as A and b, with a way to read the features that it takes."""

    weight: Tensor  # (classes, features), on the CPU
    bias: Tensor
    sources: list[Source]
    module_name: str | None = None  # if the head is a single module

    @abc.abstractmethod
    def read(self, forward: Forward, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the model, and returns the features, (images, features), and its scores."""

    def logits(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.weight.to(features), self.bias.to(features))

    def link(self, features: Tensor, scores: Tensor) -> str | None:
        """Returns the name of the function in `LINKS` that turns A·f + b into the scores.

        It returns `None` if none does.
        """
        if features.shape[1] != self.weight.shape[1]:
            return None
        logits = self.logits(features.detach())
        is_by_image = len(logits) in (1, len(torch.atleast_1d(scores)))  # a squeeze may drop a 1
        if logits.numel() != scores.numel() or not is_by_image:
            return None
        scores = scores.detach().reshape(logits.shape)
        misses = {name: (link(logits) - scores).abs().max() for name, link in LINKS.items()}
        return next((n for n, miss in misses.items() if miss <= 1e-4 * scores.abs().max()), None)


class LinearHead(LastLayer):
    """A head that is one `nn.Linear`, as most models have."""

    def __init__(self, name: str, layer: nn.Linear):
        self.module_name, self._layer, self.weight = name, layer, layer.weight.detach().cpu()
        self.bias = (
            torch.zeros(len(self.weight)) if layer.bias is None else layer.bias.detach().cpu()
        )
        names = [f"{name}.{part}" for part in ("weight", "bias") if part in layer.state_dict()]
        self.sources = [Source(layer.in_features, names, torch.ones(len(self.weight)))]

    def read(self, forward: Forward, batch: Tensor) -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []
        with self._layer.register_forward_pre_hook(lambda _, given: seen.append(given[0].clone())):
            scores = forward(batch)
        return seen[-1].reshape(len(batch), -1).float(), scores


def find_linear_head(module: nn.Module, forward: Forward, sample: Tensor) -> LastLayer | None:
    """Finds the last `nn.Linear` that gives the model's scores, or returns `None`."""
    calls: list[tuple[str, nn.Linear, Tensor]] = []
    with contextlib.ExitStack() as stack:
        for name, layer in hookable(module).items():
            if isinstance(layer, nn.Linear):

                def note(layer: Any, given: Any, name: str = name) -> None:
                    calls.append((name, layer, given[0].clone()))

                stack.enter_context(layer.register_forward_pre_hook(note))
        scores = forward(sample.clone())
    if not scores.isfinite().all():
        raise ValueError("The model's output is NaN or infinite; check its weights.")
    for name, layer, features in reversed(calls):
        head = LinearHead(name, layer)
        per_image = features.numel() == len(sample) * layer.in_features
        if per_image and head.link(features.reshape(len(sample), -1).float(), scores):
            return head
    return None
