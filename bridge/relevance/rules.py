"""zennit's EpsilonPlusFlat on a model's convolutions, with batch norms merged into them."""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from zennit.canonizers import NamedMergeBatchNorm
from zennit.composites import NameMapComposite
from zennit.rules import Flat, ZPlus

from bridge.errors import UnsupportedArchitectureError
from bridge.relevance.operations import OperationRules
from bridge.relevance.rulebook import safe_ratio, scale_gradient


def _merge_batch_norms(model: nn.Module, sample: Tensor) -> tuple[list[str], set[nn.Module]]:
    """Returns the convolutions' names in running order, and the batch norms merged into them.

    Pairs are found by following tensors. zennit's canonizers go by the order of attributes,
    and miss norms that have children, as timm's do.
    """
    names = {module: name for name, module in model.named_modules()}
    made: list[tuple[nn.Module, Tensor]] = []
    pairs: list[tuple[nn.Module, Any]] = []

    def pair(norm: nn.Module, inputs: Any) -> None:
        pairs.extend((convolution, norm) for convolution, output in made if output is inputs[0])

    with contextlib.ExitStack() as stack, torch.no_grad():
        for module in names:
            if isinstance(module, nn.Conv2d):
                stack.enter_context(
                    module.register_forward_hook(lambda m, _, y: made.append((m, y)))
                )
            elif (
                isinstance(module, nn.BatchNorm2d) and module.affine and module.track_running_stats
            ):
                stack.enter_context(module.register_forward_pre_hook(pair))
        model(sample)
    for module, calls in Counter(module for module, _ in made).items():
        if calls > 1:
            raise UnsupportedArchitectureError(f"{names[module]} runs {calls} times per image")
    NamedMergeBatchNorm([([names[conv]], names[norm]) for conv, norm in pairs]).apply(model)
    model.requires_grad_(False)
    return [names[module] for module, _ in made], {norm for _, norm in pairs}


class RuledModel:
    """A copy of a model in which value × gradient is relevance.

    The first convolution follows the flat rule, the others z+; `rulebook` has the rest.
    """

    def __init__(self, model: nn.Module, head_name: str, sample: Tensor):
        self.module = copy.deepcopy(model)
        self.head = self.module.get_submodule(head_name)
        self._convolutions, merged = _merge_batch_norms(self.module, sample.clone())
        if not self._convolutions:
            raise UnsupportedArchitectureError("it has no convolution that reads the pixels")
        self._operations = OperationRules(self.module, self.head, merged)
        self.pixels = sample  # after a forward pass: the tensor whose gradient is the heatmap

    @contextlib.contextmanager
    def ruled(self) -> Iterator[None]:
        """Must enclose both `forward` and the backward passes."""
        first, *others = self._convolutions
        composite = NameMapComposite([([first], Flat()), (others, ZPlus())])
        with composite.context(self.module), contextlib.ExitStack() as stack:
            # In zennit's rules the gradient itself is relevance, so convert on both sides.
            for name in self._convolutions:
                module = self.module.get_submodule(name)
                before = self._keep_pixels if name == first else self._from_relevance
                stack.enter_context(module.register_forward_pre_hook(before, prepend=True))
                stack.enter_context(module.register_forward_hook(self._to_relevance))
            yield

    def forward(self, batch: Tensor) -> None:
        with self._operations.watching():
            self.module(batch)

    def _keep_pixels(self, _: nn.Module, inputs: Any) -> None:
        self.pixels = inputs[0]

    def _from_relevance(self, _: nn.Module, inputs: Any) -> Tensor:
        with self._operations.paused():
            return scale_gradient(inputs[0], safe_ratio(1, inputs[0].detach()))

    def _to_relevance(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        with self._operations.paused():
            return scale_gradient(output, output.detach())
