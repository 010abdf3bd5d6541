"""Relevance rules for a model's operations, and the refusal of those that have none.

Relevance is carried as value × gradient. For any linear operation plain autograd then is the
epsilon rule, so residual additions, pooling and reshaping conserve relevance in every
architecture, whatever classes its blocks are made of. Only the other operations need a rule.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bridge.errors import UnsupportedArchitectureError

# Linear, or linear on each side of a switch. For softmax, value × gradient is AttnLRP's rule.
_AS_IS = frozenset(
    """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d add amax avg_pool1d avg_pool2d
    cat chunk clone concat contiguous dropout dropout2d expand expand_as flatten float get getitem
    iadd interpolate leaky_relu max_pool2d mean movedim narrow neg new_ones new_zeros ones_like
    pad permute radd relu repeat reshape roll select softmax split squeeze stack sub sum t to
    transpose type type_as unbind unflatten unsqueeze view view_as zeros_like
    """.split()  # noqa: SIM905
)
# On tokens, the epsilon rule alone leaves all relevance on one or two of them.
GAMMA = 0.25
_PRODUCTS = frozenset({"bmm", "conv2d", "imul", "linear", "matmul", "mul", "rmatmul", "rmul"})
_ACTIVATIONS = frozenset({"elu", "gelu", "hardswish", "hardtanh", "mish", "relu6", "silu"})
_ATTENTION = frozenset({"multi_head_attention_forward", "scaled_dot_product_attention"})


class _Regraded(torch.autograd.Function):
    """Gives `value`, whose gradient reaches `source` multiplied by `factor`."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Tensor, factor: Tensor | float) -> Tensor:
        ctx.factor = factor
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.factor, None, None


def scale_gradient(tensor: Tensor, factor: Tensor | float) -> Tensor:
    return _Regraded.apply(tensor, tensor.detach(), factor)


def safe_ratio(numerator: Tensor | float, denominator: Tensor) -> Tensor:
    """Zero where the denominator vanishes: a value of zero holds no relevance."""
    return torch.where(denominator.abs() > 1e-20, numerator / denominator, 0)


def _pass_through(inputs: Tensor, outputs: Tensor) -> Tensor:
    """An elementwise function hands its relevance on unchanged."""
    return _Regraded.apply(inputs, outputs.detach(), safe_ratio(outputs.detach(), inputs.detach()))


class _Gamma(torch.autograd.Function):
    """A linear layer under the gamma rule: terms with the output's sign count 1 + γ times.

    Those terms are (w·x ± |w|·|x|) / 2, so two products do what takes zennit's rule nine.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs = nn.functional.linear(inputs, weight, bias)
        sizes = nn.functional.linear(
            inputs.abs(), weight.abs(), None if bias is None else bias.abs()
        )
        boost = GAMMA / (2 + GAMMA) * outputs.sign()
        ctx.parts = inputs.sign(), weight, boost, safe_ratio(outputs, outputs + boost * sizes)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        signs, weight, boost, damping = ctx.parts
        gradient = gradient * damping
        return gradient @ weight + signs * ((gradient * boost) @ weight.abs()), None, None


def _layer_norm(
    inputs: Tensor,
    normalized_shape: tuple[int, ...],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """AttnLRP: the standard deviation counts as a constant."""
    axes = tuple(range(-len(normalized_shape), 0))
    centred = inputs - inputs.mean(axes, keepdim=True)
    outputs = centred * (centred.detach().square().mean(axes, keepdim=True) + eps).rsqrt()
    outputs = outputs if weight is None else outputs * weight
    return outputs if bias is None else outputs + bias


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)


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
            outputs = _pass_through(inputs[0], outputs)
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
        live = sum(tensor.requires_grad for tensor in _tensors([args, list(kwargs.values())]))
        if not live or self._paused or not self._running or _spells_out_gelu(self._running[-1]):
            return func(*args, **kwargs)
        name, module = func.__name__.strip("_"), self._running[-1]
        if name in _ACTIVATIONS:
            return _pass_through(args[0], func(args[0].detach().clone(), *args[1:], **kwargs))
        if name in _ATTENTION:
            # AttnLRP halves relevance between the factors of each of the two products.
            inputs = [*args[:3], *(kwargs.pop(k) for k in ("query", "key", "value")[len(args) :])]
            return func(*map(scale_gradient, inputs, (0.25, 0.25, 0.5)), *args[3:], **kwargs)
        if name == "linear" and isinstance(module, nn.Linear) and args[0].ndim > 2:
            return _Gamma.apply(args[0], module.weight, module.bias)
        if name == "layer_norm":
            return _layer_norm(*args, **kwargs)
        if name == "normalize":
            return _pass_through(args[0], func(args[0].detach(), *args[1:], **kwargs))
        if name == "batch_norm" and module not in self._merged and args[0].ndim > 2:
            raise self._refuse("a batch norm that does not directly follow a convolution")
        if name == "conv2d" and isinstance(module, nn.Conv2d) and args[1] is not module.weight:
            raise self._refuse("weights that it computes on the fly")
        result = func(*args, **kwargs)
        if name in _PRODUCTS:
            return result if live == 1 else scale_gradient(result, 0.5)
        by_constant = name in ("div", "truediv") and live == 1 and args[0].requires_grad
        if name in _AS_IS or name == "batch_norm" or by_constant:
            return result
        if any(tensor.is_floating_point() for tensor in _tensors(result)):
            raise self._refuse(name)
        return result


def _spells_out_gelu(module: nn.Module) -> bool:
    """CLIP's QuickGELU and the like: an activation written as several operations."""
    return "GELU" in type(module).__name__ and next(module.parameters(), None) is None
