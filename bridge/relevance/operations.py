"""Sends each of a model's operations to its rule, and refuses relevance through one without."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bridge.errors import UnsupportedArchitectureError
from bridge.models.execution import Interceptor, hookable, recording, tensors_in
from bridge.relevance import rules
from bridge.relevance.custom import LAYER_RULES
from bridge.relevance.rulebook import AS_IS, GATES, RULES, Call, ForwardPass

_IN_PLACE = {"imul": "mul", "idiv": "div", "itruediv": "div", "ipow": "pow"}


def _has_own_rule(module: nn.Module) -> bool:
    """Says whether a module is treated as one operation, rather than by those inside it.

    That holds for a class with a registered rule, and for CLIP's QuickGELU and the like, which are
    one activation written as several operations.
    """
    spelt_out = "GELU" in type(module).__name__ and next(module.parameters(), None) is None
    return spelt_out or isinstance(module, tuple(LAYER_RULES))


def _by_own_rule(module: nn.Module, inputs: Tensor, outputs: Tensor) -> Tensor:
    """Returns a module's outputs, with a gradient that follows the rule registered for it.

    Without a rule, relevance passes through unchanged.
    """
    rule = next((LAYER_RULES[kind] for kind in type(module).__mro__ if kind in LAYER_RULES), None)
    if rule is not None:
        return rules.redistributed(inputs, outputs, functools.partial(rule, module))
    if inputs.shape != outputs.shape:
        raise ValueError(f"{type(module).__name__} changes its input's shape, so give it a rule.")
    return rules.pass_through(inputs, outputs)


def _own_gradient(node: Any) -> type | None:
    """Returns the user's `autograd.Function` behind a node of the graph, if there is one."""
    function = getattr(node, "_forward_cls", None)
    return None if function is rules.Regraded else function


def _is_custom_activation(module: nn.Module, inputs: Any, outputs: Any) -> bool:
    """Says whether a module has just applied an elementwise function with a gradient of its own.

    It is elementwise if moving its input's values moves its output's values alike.
    """
    if not (isinstance(outputs, Tensor) and _own_gradient(outputs.grad_fn)):
        return False
    if len(inputs) != 1 or inputs[0].shape != outputs.shape or [*module.children()]:
        return False
    given, result = inputs[0].data.flatten(), outputs.data.flatten()  # which no rule looks at
    order = torch.randperm(len(given), generator=torch.Generator().manual_seed(0))
    moved = module.forward(given[order].view(outputs.shape))
    return torch.allclose(moved.flatten(), result[order], atol=1e-6)


class Operations:
    """Applies the rules to one forward pass, after which value × gradient is relevance.

    Without `ruled` the gradients are the model's own, recorded whatever modes it sets.
    """

    def __init__(self, model: nn.Module, batch: Tensor, ruled: bool):
        self._model, self._ruled, self.state = model, ruled, ForwardPass(batch)
        self._names = {module: name for name, module in hookable(model).items()}
        self._opaque: tuple[nn.Module, Tensor] | None = None  # with its input

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Intercepts the model's modules and torch calls while the context lasts."""
        with contextlib.ExitStack() as stack:
            for module in self._names if self._ruled else ():
                stack.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
                stack.enter_context(module.register_forward_hook(self._leave, prepend=True))
            with Interceptor(self._see):
                yield

    def _enter(self, module: nn.Module, inputs: Any) -> Any:
        """Notes that a module starts, and detaches its input if it has a rule of its own."""
        self.state.running.append(module)
        if self._opaque is None and _has_own_rule(module) and inputs[0].requires_grad:
            self._opaque = module, inputs[0]
            return inputs[0].detach().clone(), *inputs[1:]
        return None

    def _leave(self, module: nn.Module, inputs: Any, outputs: Any) -> Any:
        """Notes that a module ends, and applies its own rule if it has one."""
        if self._opaque is None and _is_custom_activation(module, inputs, outputs):
            self._opaque = module, inputs[0]
        if self._opaque is not None and self._opaque[0] is module:
            with recording():
                outputs = _by_own_rule(*self._opaque, outputs)
            self._opaque = None
        self.state.running.pop()
        return outputs

    def _refusing(self, name: str, result: Any) -> Any:
        """Returns the result of an operation with no rule, set to raise if relevance reaches it.

        It does not raise at once: a gate, or another output, may be computed in any way.
        """
        module = self.state.running[-1]
        where = f"{self._names[module]} ({type(module).__name__})".strip()
        cause = f"{where} in {type(self._model).__name__} uses {name}"

        def refuse(_: Any) -> None:
            raise UnsupportedArchitectureError(cause)

        for tensor in tensors_in(result):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(refuse)
        return result

    def _apply(self, name: str, call: Call) -> Any:
        """Runs one operation under its rule. An in-place one is run on a copy and written back."""
        if name in AS_IS:
            return call.run()
        name, written = _IN_PLACE.get(name, name), call.function.__name__
        if name not in RULES:
            return self._refusing(name, call.run())
        if call.kwargs.get("inplace"):
            call = call._replace(kwargs=call.kwargs | {"inplace": False})
        elif written == f"{name}_" or written.strip("_") in _IN_PLACE:
            call = call._replace(
                function=getattr(torch, name, None) or getattr(nn.functional, name)
            )
        else:
            return RULES[name](call)
        target, *others = call.args
        return target.copy_(RULES[name](call._replace(args=(target.clone(), *others))))

    def _see(self, name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Runs one torch call, under its rule if it depends on the image, and tracks the gates."""
        call = Call(function, args, kwargs, self.state)
        live = call.live
        with recording():
            if not live or not self.state.running or self._opaque is not None:
                keeps_graph = name == "detach" and not self._ruled
                return args[0].clone() if keeps_graph else call.run()
            result = self._apply(name, call)
        gates = self.state.gates
        keeps_kind = name in (*AS_IS, "mul", "rmul", "div") and all(t in gates for t in live)
        for tensor in tensors_in(result):
            if name in GATES or keeps_kind:
                gates[tensor] = True
            else:
                gates.pop(tensor, None)
        return result


def check_graph(model: nn.Module, score: Tensor) -> None:
    """Raises if the model has TorchScript or a custom gradient, which the rules cannot see into."""
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedArchitectureError(f"{name} is TorchScript")
    seen, waiting = set(), [score.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if function := _own_gradient(node):
                raise UnsupportedArchitectureError(f"it uses {function.__name__}'s own gradient")
            waiting += [following for following, _ in node.next_functions]
