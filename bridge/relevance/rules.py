"""Implements the relevance rules, each as a result whose gradient is not the usual one.

Relevance is carried as value × gradient. For any linear operation plain autograd then is the
epsilon rule, so residual additions, pooling and reshaping conserve relevance in every
architecture, whatever classes its blocks are made of. Only the other operations need more.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from zennit.core import stabilize
from zennit.rules import Flat, ZPlus

from bridge.models.execution import kept

# On tokens, the epsilon rule alone leaves all relevance on one or two of them.
GAMMA = 0.25
_NEAR_ZERO = 0.1  # of a channel's root mean square

Slope = Callable[[Tensor], Tensor]


class Regraded(torch.autograd.Function):
    """An autograd function that returns `value`, and sends `source` the `slope` of its gradient."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Tensor, slope: Slope) -> Tensor:
        ctx.slope = slope
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.slope(gradient), None, None


def scale_gradient(tensor: Tensor, factor: float) -> Tensor:
    """Returns the same values, with their gradient multiplied by `factor`."""
    return Regraded.apply(tensor, tensor.detach(), lambda gradient: gradient * factor)


def safe_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divides, giving zero where the denominator vanishes: a value of zero holds no relevance."""
    return torch.where(denominator.abs() > 1e-20, numerator / denominator, 0)


def pass_through(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Returns an elementwise function's outputs, whose relevance passes to the inputs unchanged."""
    factor = safe_ratio(outputs.detach(), inputs.detach())
    return Regraded.apply(inputs, outputs.detach(), lambda gradient: gradient * factor)


def redistributed(inputs: Tensor, outputs: Tensor, share: Callable[..., Tensor]) -> Tensor:
    """Returns the outputs, with a gradient that hands their relevance to the inputs by `share`.

    `share(inputs, outputs, the outputs' relevance)` returns the inputs' relevance.
    """
    given, value = kept(inputs), outputs.detach()

    def slope(gradient: Tensor) -> Tensor:
        return safe_ratio(share(given(), value, gradient * value), given())

    return Regraded.apply(inputs, value, slope)


def within_channels(inputs: Tensor, _: Tensor, relevance: Tensor) -> Tensor:
    """Returns the relevance of a norm's inputs, from that of its outputs.

    Each value keeps its relevance, except that those near zero give theirs to the rest of their
    channel. A residual sum that nearly cancels would otherwise multiply it without bound.
    """
    places, squares = tuple(range(2, inputs.ndim)), inputs.square()
    floor = _NEAR_ZERO**2 * squares.mean(places, keepdim=True)
    retained = relevance * safe_ratio(squares, squares + floor)
    rest = (relevance - retained).sum(places, keepdim=True)
    return retained + rest * safe_ratio(inputs.abs(), inputs.abs().sum(places, keepdim=True))


def gamma(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Applies a linear layer with the gamma rule: terms with the output's sign count 1 + γ times.

    Those terms are (w·x ± |w|·|x|) / 2, so two products do what takes zennit's rule nine.
    """
    given = inputs.detach()
    outputs = nn.functional.linear(given, weight, bias)
    sizes = nn.functional.linear(given.abs(), weight.abs(), None if bias is None else bias.abs())
    signs, boost = given.sign(), GAMMA / (2 + GAMMA) * outputs.sign()
    damping = safe_ratio(outputs, outputs + boost * sizes)

    def slope(gradient: Tensor) -> Tensor:
        gradient = (gradient * damping).contiguous()
        return gradient @ weight + signs * ((gradient * boost) @ weight.abs())

    return Regraded.apply(inputs, outputs, slope)


class Convolution(NamedTuple):
    """One call of a convolution, with the weights that it really used.

    Those may not be its module's: a weight-standardised convolution computes them.
    """

    inputs: Tensor
    weight: Tensor
    bias: Tensor | None
    options: dict[str, Any]
    pixels: Tensor | None  # if it reads the photo: a tensor of ones that stands for the pixels

    def merged(self, scale: Tensor, shift: Tensor) -> "Convolution":
        """Returns this convolution merged with the scale and shift of the batch norm after it."""
        bias = shift if self.bias is None else self.bias * scale + shift
        return self._replace(weight=self.weight * scale[:, None, None, None], bias=bias)


class _Convolving(nn.Module):
    """A `Convolution` as a module, because zennit's rules attach to modules."""

    def __init__(self, call: Convolution):
        super().__init__()
        self.weight, self._options = nn.Parameter(call.weight, False), call.options
        self.bias = None if call.bias is None else nn.Parameter(call.bias, False)

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.conv2d(inputs, self.weight, self.bias, **self._options)


class _PositivePass:
    """The z+ rule on inputs that are never negative, where half of that rule is zero."""

    def __init__(self, call: Convolution, inputs: Tensor):
        weight, bias = call.weight.detach().clamp(min=0), call.bias
        bias = None if bias is None else bias.detach().clamp(min=0)
        with torch.enable_grad():
            self._inputs = inputs.detach().requires_grad_()
            self._outputs = nn.functional.conv2d(self._inputs, weight, bias, **call.options)

    def share(self, relevance: Tensor) -> Tensor:
        """Returns the inputs' relevance, from that of the outputs."""
        ratios = relevance.detach() / stabilize(self._outputs.detach())
        (slopes,) = torch.autograd.grad(self._outputs, self._inputs, ratios, retain_graph=True)
        return self._inputs.detach() * slopes


def convolved(call: Convolution, outputs: Tensor) -> Tensor:
    """Returns a convolution's outputs, with a gradient that follows zennit's EpsilonPlusFlat.

    That is the flat rule on the photo, and z+ after that.
    """

    positive: _PositivePass | None = None

    def share(inputs: Tensor, _: Tensor, relevance: Tensor) -> Tensor:
        nonlocal positive
        if positive or (call.pixels is None and inputs.min() >= 0):
            current = positive or _PositivePass(call, inputs)
            if len(inputs) == 1:  # one photo's circuit goes back many times; a batch goes once
                positive = current
            return current.share(relevance)
        rule = ZPlus() if call.pixels is None else Flat()
        # Calling the rule's own two steps spares the plain pass that would set off its hooks.
        layer, start = _Convolving(call), (inputs.detach(),)
        rule.forward(layer, start, None)
        return rule.backward(layer, start, (relevance.detach(),))[0]

    return redistributed(call.inputs if call.pixels is None else call.pixels, outputs, share)


def layer_norm(
    inputs: Tensor,
    normalized_shape: tuple[int, ...],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Applies a layer norm with AttnLRP's rule: the standard deviation counts as a constant."""
    axes = tuple(range(-len(normalized_shape), 0))
    centred = inputs - inputs.mean(axes, keepdim=True)
    outputs = centred * (centred.detach().square().mean(axes, keepdim=True) + eps).rsqrt()
    outputs = outputs if weight is None else outputs * weight
    return outputs if bias is None else outputs + bias
