"""Assigns each operation its relevance rule. To cover another, decorate a function with `rule`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bridge.models.execution import tensors_in
from bridge.relevance import rules
from bridge.relevance.rules import pass_through, scale_gradient

# Scaling the input scales the output alike, so value × gradient is conserved. For softmax, which
# is not like that, it is AttnLRP's rule.
AS_IS = """
abs adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d add alpha_dropout amax amin
as_strided avg_pool1d avg_pool2d cat channel_shuffle chunk clone concat concatenate contiguous
conv1d conv_transpose2d copy cpu cuda cumsum dropout dropout2d expand expand_as flatten flip float
fold gather getitem iadd index_select interpolate isub leaky_relu linalg_norm linalg_vector_norm
masked_fill max max_pool1d max_pool2d maximum mean min minimum movedim narrow neg norm pad permute
pixel_shuffle pixel_unshuffle prelu radd relu repeat repeat_interleave requires_grad reshape
reshape_as roll rsub select setitem softmax split squeeze stack std sub sum swapaxes t tensor_split
tile to transpose type type_as unbind unflatten unfold unsqueeze view view_as where
""".split()  # noqa: SIM905
GATES = ("sigmoid", "hardsigmoid")


class ForwardPass:
    """The state that the rules share during one forward pass."""

    def __init__(self, batch: Tensor):
        self.gates = WeakIdKeyDictionary()  # tensors that only say how much to let through
        self.convolutions = WeakIdKeyDictionary()  # each with its output's version, by output
        self.photo: Tensor | None = None  # what the first layer with weights reads
        self.pixels = batch  # the tensor whose relevance is the heatmap
        self.running: list[nn.Module] = []  # the modules now running, the innermost last

    @property
    def attention_shares(self) -> dict[str, float]:
        """Returns the shares of attention's relevance that go to its query, key and value.

        AttnLRP halves relevance between the factors of each of the two products. Where attention
        only pools, its weights count as a gate and get none, because their relevance can outweigh
        the values'.
        """
        is_pooling = any(map(pools_by_attention, self.running))
        shares = (0.0, 0.0, 1.0) if is_pooling else (0.25, 0.25, 0.5)
        return dict(zip(("query", "key", "value"), shares, strict=True))


def pools_by_attention(module: nn.Module) -> bool:
    """Says whether a module pools a map by attention, as the end of CLIP's ResNet does."""
    return type(module).__name__.endswith("AttentionPool2d")


class Call(NamedTuple):
    """One operation of the model on a tensor that depends on the image. It is never in place."""

    function: Callable
    args: tuple
    kwargs: dict[str, Any]
    state: ForwardPass

    @property
    def live(self) -> list[Tensor]:
        """Returns the inputs that depend on the image."""
        given = tensors_in([self.args, list(self.kwargs.values())])
        return [tensor for tensor in given if tensor.requires_grad]

    def run(self) -> Any:
        """Runs the operation with its ordinary gradient."""
        return self.function(*self.args, **self.kwargs)

    def value(self) -> Tensor:
        """Runs the operation without recording a gradient."""
        with torch.no_grad():
            return self.run()

    def named(self, *names: str) -> dict[str, Any]:
        """Returns all the arguments by name, given the names of the positional ones."""
        return dict(zip(names, self.args, strict=False)) | self.kwargs


Rule = Callable[[Call], Any]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Makes the decorated function stand in for the named operations, and return their result."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


@rule(*GATES, "celu", "elu", "gelu", "hardswish", "hardtanh", "mish", "relu6", "selu", "silu")
@rule("clamp", "clamp_max", "clamp_min", "clip", "erf", "exp", "log", "softplus", "tanh")
@rule("pow", "rdiv", "reciprocal", "rsqrt", "rtruediv", "sqrt", "square")
@rule("local_response_norm", "normalize", "rms_norm")
def _elementwise(call: Call) -> Tensor:
    """Passes relevance unchanged through an activation, or an operation that is treated as one."""
    return pass_through(call.live[0], call.value())


@rule("bfloat16", "detach", "half")
def _unchanged(call: Call) -> Tensor:
    """Skips a `detach` or a cast to half precision, so that relevance passes through it.

    A frozen backbone is then explained like any other.
    """
    return call.args[0].clone()


@rule("scaled_dot_product_attention")
def _attention(call: Call) -> Any:
    """Shares attention's relevance among its query, key and value, by `attention_shares`."""
    given = call.named("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    for name, share in call.state.attention_shares.items():
        given[name] = scale_gradient(given[name], share)
    return call.function(**given)


@rule("multi_head_attention_forward")
def _projected_attention(call: Call) -> Any:
    """Applies the attention rule to `nn.MultiheadAttention`, and the gamma rule to its projections.

    The four projections are taken out of the call, to follow the rule of any other linear layer on
    tokens.
    """
    given = inspect.signature(call.function).bind(*call.args, **call.kwargs).arguments
    weights: Any = [given.get(f"{part}_proj_weight") for part in "qkv"]
    if not given.get("use_separate_proj_weight"):
        weights = given["in_proj_weight"].chunk(3)
    biases = [None] * 3 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
    last = given["out_proj_weight"], given["out_proj_bias"]
    shares = call.state.attention_shares.items()
    for (name, share), weight, bias in zip(shares, weights, biases, strict=True):
        given[name] = scale_gradient(rules.gamma(given[name], weight, bias), share)
    identity = torch.eye(last[0].shape[1]).to(last[0])
    given.update({f"{part}_proj_weight": identity for part in ("q", "k", "v", "out")})
    given.update(use_separate_proj_weight=True, in_proj_bias=None, out_proj_bias=None)
    mixed, attention = call.function(**given)
    return rules.gamma(mixed, *last), attention


@rule("bmm", "einsum", "matmul", "mm", "rmatmul")
def _product(call: Call) -> Tensor:
    """Shares a product's relevance equally among the factors that depend on the image."""
    count = len(call.live)
    return call.run() if count == 1 else scale_gradient(call.run(), 1 / count)


@rule("var")
def _variance(call: Call) -> Tensor:
    """Halves a variance's gradient, which conserves relevance because it is quadratic."""
    return scale_gradient(call.run(), 0.5)


@rule("mul", "multiply", "rmul")
def _gated(call: Call) -> Tensor:
    """Gives all of an elementwise product's relevance to the signal, and none to a gate.

    A gate is a sigmoid, or a factor that is broadcast over the other. Without a gate, the factors
    share the relevance as in any product.
    """
    if len(call.live) == 2:
        first, second = call.live
        pairs = (first, second), (second, first)
        for signal, gate in pairs:
            if gate in call.state.gates and signal not in call.state.gates:
                return signal * gate.detach()
        for signal, gate in pairs:
            if gate.shape != signal.shape == torch.broadcast_shapes(signal.shape, gate.shape):
                return signal * gate.detach()
    return _product(call)


@rule("addcmul")
def _scaled_sum(call: Call) -> Tensor:
    """Treats `addcmul` as a sum, one of whose terms is a product that may have a gate."""
    start, *factors = call.args
    product = call._replace(function=torch.mul, args=tuple(factors), kwargs={})
    scaled = _gated(product) if product.live else product.run()
    return start + call.kwargs.get("value", 1) * scaled


@rule("div", "divide", "true_divide", "truediv")
def _quotient(call: Call) -> Tensor:
    """Gives a quotient's relevance to its numerator, and treats the divisor as a constant.

    Such a divisor is a norm, or linear attention's sum of weights. If only the divisor depends on
    the image, relevance passes to it unchanged.
    """
    given = call.named("input", "other")
    numerator, divisor = given["input"], given["other"]
    if not (isinstance(numerator, Tensor) and numerator.requires_grad):
        return _elementwise(call)
    return call.run() if len(call.live) == 1 else numerator / divisor.detach()


@rule("linear")
def _linear(call: Call) -> Tensor:
    """Applies the gamma rule to a linear layer on tokens, and the product's rule to any other."""
    given = call.named("input", "weight", "bias")
    if call.state.photo is None:
        call.state.photo = given["input"]
    if len(call.live) == 1 and given["input"].requires_grad and given["input"].ndim > 2:  # tokens
        return rules.gamma(given["input"], given["weight"], given.get("bias"))
    return _product(call)


@rule("conv2d")
def _convolution(call: Call) -> Tensor:
    """Applies the flat rule to a convolution that reads the photo, and z+ to any other.

    It also records the call, so that a batch norm after it can be merged into it.
    """
    given = call.named("input", "weight", "bias", "stride", "padding", "dilation", "groups")
    inputs, weight, bias = given.pop("input"), given.pop("weight"), given.pop("bias", None)
    state = call.state
    if state.photo is None:
        state.photo, state.pixels = inputs, torch.ones_like(inputs, requires_grad=True)
    pixels = state.pixels if inputs is state.photo else None
    # Weights that are mixed for each image count as constants, like any gate.
    convolution = rules.Convolution(
        inputs, weight.detach(), None if bias is None else bias.detach(), given, pixels
    )
    outputs = rules.convolved(convolution, call.value())
    state.convolutions[outputs] = convolution, outputs._version
    return outputs


@rule("layer_norm")
def _layer_norm(call: Call) -> Tensor:
    """Applies AttnLRP's rule to a layer norm: its standard deviation counts as a constant."""
    return rules.layer_norm(*call.args[:5], **call.kwargs)


@rule("group_norm", "instance_norm")
def _channel_norm(call: Call) -> Tensor:
    """Passes relevance through a group, instance or batch norm, keeping it within each channel."""
    inputs = call.live[0]
    if inputs.ndim == 2:
        return pass_through(inputs, call.value())
    return rules.redistributed(inputs, call.value(), rules.within_channels)


@rule("batch_norm")
def _batch_norm(call: Call) -> Tensor:
    """Merges a batch norm into the convolution straight before it, and applies that one's rule.

    Any other batch norm follows `_channel_norm`, or keeps its ordinary gradient if it normalises
    vectors by stored statistics.
    """
    given = call.named(*inspect.signature(nn.functional.batch_norm).parameters)
    inputs, variance = given["input"], given["running_var"]
    if inputs.ndim == 2 and not given.get("training"):
        return call.run()
    convolution, version = call.state.convolutions.get(inputs, (None, None))
    if convolution is None or version != inputs._version or given.get("training"):
        return _channel_norm(call)
    scale = (variance + given.get("eps", 1e-5)).rsqrt()
    scale = scale if given.get("weight") is None else scale * given["weight"]
    shift = (0 if given.get("bias") is None else given["bias"]) - given["running_mean"] * scale
    return rules.convolved(convolution.merged(scale, shift), call.value())
