"""The relevance rule of each operation. To cover another, decorate a function with `rule`.

Relevance is carried as value × gradient. For any linear operation plain autograd then is the
epsilon rule, so residual additions, pooling and reshaping conserve relevance in every
architecture, whatever classes its blocks are made of. Only the other operations need more.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Linear, or linear on each side of a switch. For softmax, value × gradient is AttnLRP's rule.
_AS_IS = """
adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d add amax avg_pool1d avg_pool2d
cat chunk clone concat contiguous dropout dropout2d expand expand_as flatten float get getitem
iadd interpolate leaky_relu max_pool2d mean movedim narrow neg new_ones new_zeros ones_like
pad permute radd relu repeat reshape roll select softmax split squeeze stack sub sum t to
transpose type type_as unbind unflatten unsqueeze view view_as zeros_like
""".split()  # noqa: SIM905
# On tokens, the epsilon rule alone leaves all relevance on one or two of them.
GAMMA = 0.25


class Call(NamedTuple):
    """One operation of the model on a tensor that depends on the image."""

    name: str  # without underscores at either end, so `add_` and `__add__` are both "add"
    function: Callable
    args: tuple
    kwargs: dict[str, Any]
    module: nn.Module  # the innermost one that is running
    live_inputs: int  # how many inputs depend on the image
    in_merged_norm: bool  # whether the module is a batch norm that a convolution took over
    refusal: Callable[[str], Exception]  # the error that says "this module uses ..."

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


Rule = Callable[[Call], Any]
RULES: dict[str, Rule] = dict.fromkeys(_AS_IS, Call.run)


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Makes the decorated function stand in for the named operations, and return their result."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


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


def pass_through(inputs: Tensor, outputs: Tensor) -> Tensor:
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


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def refuse_floats(call: Call, result: Any) -> Any:
    """Without a rule, only shapes, masks and the like may come out: they carry no relevance."""
    if any(tensor.is_floating_point() for tensor in tensors_in(result)):
        raise call.refusal(call.name)
    return result


@rule("elu", "gelu", "hardswish", "hardtanh", "mish", "relu6", "silu")
def _activation(call: Call) -> Tensor:
    inputs, *others = call.args
    copy = inputs.detach().clone()  # the function may work in place
    return pass_through(inputs, call.function(copy, *others, **call.kwargs))


@rule("normalize")
def _unit_length(call: Call) -> Tensor:
    inputs, *others = call.args
    return pass_through(inputs, call.function(inputs.detach(), *others, **call.kwargs))


@rule("multi_head_attention_forward", "scaled_dot_product_attention")
def _attention(call: Call) -> Any:
    """AttnLRP halves relevance between the factors of each of the two products."""
    args, kwargs = list(call.args), dict(call.kwargs)
    scaled = []
    for name, share in (("query", 0.25), ("key", 0.25), ("value", 0.5)):
        tensor = args.pop(0) if args else kwargs.pop(name)
        scaled.append(scale_gradient(tensor, share))
    return call.function(*scaled, *args, **kwargs)


@rule("bmm", "imul", "matmul", "mul", "rmatmul", "rmul")
def _product(call: Call) -> Tensor:
    """Factors that both depend on the image get half of the relevance each."""
    result = call.run()
    return result if call.live_inputs == 1 else scale_gradient(result, 0.5)


@rule("linear")
def _linear(call: Call) -> Tensor:
    if isinstance(call.module, nn.Linear) and call.args[0].ndim > 2:  # on tokens
        return _Gamma.apply(call.args[0], call.module.weight, call.module.bias)
    return _product(call)


@rule("conv2d")
def _convolution(call: Call) -> Tensor:
    if isinstance(call.module, nn.Conv2d) and call.args[1] is not call.module.weight:
        raise call.refusal("weights that it computes on the fly")
    return _product(call)


@rule("div", "truediv")
def _quotient(call: Call) -> Any:
    # Asked first: dividing in place makes a constant numerator depend on the image.
    by_constant = call.live_inputs == 1 and call.args[0].requires_grad
    result = call.run()
    return result if by_constant else refuse_floats(call, result)


@rule("layer_norm")
def _normalisation(call: Call) -> Tensor:
    return _layer_norm(*call.args, **call.kwargs)


@rule("batch_norm")
def _batch_norm(call: Call) -> Tensor:
    if not call.in_merged_norm and call.args[0].ndim > 2:
        raise call.refusal("a batch norm that does not directly follow a convolution")
    return call.run()
