"""Sends each of a model's operations to its rule in `rulebook`, and refuses those without one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from bridge.errors import UnsupportedArchitectureError
from bridge.relevance.rulebook import RULES, Call, pass_through, refuse_floats, tensors_in


class OperationRules(TorchFunctionMode):
    """While active, applies the rules to every operation on a tensor that depends on the image."""

    def __init__(self, model: nn.Module, head: nn.Module, merged_norms: set[nn.Module]):
        super().__init__()
        self._model, self._head, self._merged = model, head, merged_norms
        self._names = {module: name for name, module in model.named_modules()}
        self._running: list[nn.Module] = []
        self._paused = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Covers one forward pass."""
        self._running, self._paused = [], False
        with contextlib.ExitStack() as stack:
            for module in self._names:
                stack.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
                stack.enter_context(module.register_forward_hook(self._leave))
            with self:
                yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For our own hooks, whose operations are not the model's."""
        previous, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = previous

    def _enter(self, module: nn.Module, _: Any) -> None:
        self._running.append(module)

    def _leave(self, module: nn.Module, inputs: Any, outputs: Any) -> Any:
        if _spells_out_gelu(module) and inputs[0].requires_grad:
            outputs = pass_through(inputs[0], outputs)
        self._running.pop()
        self._paused |= module is self._head  # a final softmax is not explained
        return outputs

    def _refuse(self, operation: str) -> UnsupportedArchitectureError:
        module = self._running[-1]
        where = f"{self._names[module]} ({type(module).__name__})".strip()
        return UnsupportedArchitectureError(
            f"{where} in {type(self._model).__name__} uses {operation}"
        )

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        live = sum(tensor.requires_grad for tensor in tensors_in([args, list(kwargs.values())]))
        if not live or self._paused or not self._running or _spells_out_gelu(self._running[-1]):
            return func(*args, **kwargs)
        name, module = func.__name__.strip("_"), self._running[-1]
        call = Call(name, func, args, kwargs, module, live, module in self._merged, self._refuse)
        if name in RULES:
            return RULES[name](call)
        return refuse_floats(call, call.run())


def _spells_out_gelu(module: nn.Module) -> bool:
    """CLIP's QuickGELU and the like: an activation written as several operations."""
    return "GELU" in type(module).__name__ and next(module.parameters(), None) is None
