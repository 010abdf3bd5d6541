"""Finds A and b for a head that is not a single linear layer.

Such heads have convolutions, averages, temperatures or adapters, or are zero-shot CLIP. The model
is cut at the inputs of its last few products with weights. If what follows the cuts is affine, its
value at zero is b and its Jacobian is A.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bridge.models.execution import Interceptor, recording
from bridge.models.heads import LINKS, Forward, LastLayer, Source

_PRODUCTS = ("linear", "conv1d", "conv2d", "matmul", "mm", "einsum")
_DEEPEST = 8  # products
_MOST_FEATURES = 16_384


class _Cut(NamedTuple):
    """A place to cut the model: the operand of a product that depends on the image."""

    call: int  # the product's number in the forward pass
    position: int  # among its arguments
    axis: int  # of its channels

    def arranged(self, tensor: Tensor) -> Tensor:
        """Reshapes a tensor with this operand's layout to (images, places, channels)."""
        tensor = torch.atleast_2d(tensor).movedim(self.axis, -1)
        return tensor.reshape(len(tensor), -1, tensor.shape[-1])


class _Block(NamedTuple):
    """The columns of A for one cut's features, and the model's own tensors behind them."""

    cut: _Cut
    pooled: bool  # every place is weighed alike, so their mean will do
    weight: Tensor  # (classes, these features)
    source: Source


def _on_products(see: Callable[[int, str, list], None]) -> Interceptor:
    """Returns an interceptor that calls `see` with each product's number, name and arguments."""
    count = 0

    def visit(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        nonlocal count
        if name in _PRODUCTS:
            count += 1
            see(count, name, list(args))
        return function(*args, **kwargs)

    return Interceptor(visit)


def _possible_cuts(forward: Forward, sample: Tensor) -> list[_Cut]:
    """Returns a cut for each product in which exactly one operand changes with the image."""
    sizes: dict[_Cut, set[float]] = {}

    def measure(call: int, name: str, args: list) -> None:
        for position, operand in enumerate(args):
            if isinstance(operand, Tensor):
                if "conv" in name:
                    axis = 1
                elif position == 1 and name != "einsum":  # the right factor of a matrix product
                    axis = -2
                else:
                    axis = -1
                sizes.setdefault(_Cut(call, position, axis), set()).add(float(operand.abs().sum()))

    for batch in (sample.clone(), -0.5 * sample):
        with _on_products(measure):
            forward(batch)
    live = [cut for cut, seen in sizes.items() if len(seen) > 1]
    return [cut for cut in live if sum(other.call == cut.call for other in live) == 1]


class _ZeroedPass:
    """One forward pass with zeros put in at the cuts."""

    def __init__(self, cuts: Collection[_Cut], skip_relu: bool):
        self._cuts, self._skip_relu, self._count = {cut.call: cut for cut in cuts}, skip_relu, 0
        self._operands: dict[_Cut, Tensor] = {}
        self._before_link: dict[int, tuple[Tensor, Tensor]] = {}
        self.zeros: dict[_Cut, Tensor] = {}
        self.products: dict[_Cut, list[tuple[list, Tensor]]] = {}  # their arguments and results
        self.met_relu = False

    def _product(self, cut: _Cut, function: Callable, args: list, kwargs: dict[str, Any]) -> Tensor:
        """Computes a product with differentiable zeros in place of the operand at the cut."""
        operand = args[cut.position]
        # An adapter reads the same features as the layer beside it.
        first = next((c for c, seen in self._operands.items() if torch.equal(seen, operand)), cut)
        if first == cut:
            self._operands[cut] = operand
            self.zeros[cut] = torch.zeros_like(operand, requires_grad=True)
        args[cut.position] = self.zeros[first]
        result = function(*args, **kwargs)
        self.products.setdefault(first, []).append((args, result))
        return result.clone()

    def _see(self, name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Runs one torch call with gradients, putting zeros in if it is at a cut.

        With `skip_relu`, a ReLU after a cut is skipped. The input of a softmax or sigmoid is kept,
        so that `logits` can return it.
        """
        cut = None
        if name in _PRODUCTS:
            self._count += 1
            cut = self._cuts.get(self._count)
        with recording():
            if cut is not None and not args[cut.position].requires_grad:
                return self._product(cut, function, list(args), kwargs)
            if name == "relu" and args[0].requires_grad:
                self.met_relu = True  # which may pass all of the sample, and cut another photo
                if self._skip_relu:
                    return args[0]
            result = function(*args, **kwargs)
        if name in LINKS:
            self._before_link[result.data_ptr()] = result, args[0]
        return result

    def logits(self, forward: Forward, sample: Tensor) -> Tensor:
        """Runs the pass, and returns the logits from before any final softmax or sigmoid."""
        with Interceptor(self._see):
            scores = forward(sample.clone())
        _, logits = self._before_link.get(scores.data_ptr(), (None, scores))
        with recording():
            return logits.reshape(len(sample), -1)


def _slopes(score: Tensor, of: Tensor) -> Tensor:
    """Returns the gradient of `score` by a tensor, which is zero if it does not depend on it."""
    return torch.autograd.grad(score, of, retain_graph=True, materialize_grads=True)[0]


def _block(cut: _Cut, zeroed: _ZeroedPass, logits: Tensor, names: dict[int, str]) -> _Block:
    """Computes one cut's columns of A as the logits' Jacobian, and finds the weights behind them.

    `names` has the state dict's names by their tensors' addresses in memory.
    """
    rows = torch.stack([cut.arranged(_slopes(logit, zeroed.zeros[cut]))[0] for logit in logits])
    pooled = torch.allclose(rows, rows[:, :1], atol=1e-6 * float(rows.abs().max()))
    weight = (rows.sum(dim=1) if pooled else rows.flatten(1)).cpu()
    for args, result in zeroed.products[cut]:
        stored = [a for a in args if isinstance(a, Tensor) and a.data_ptr() in names]
        if stored and stored[0].numel() == weight.numel():
            scale = cut.arranged(_slopes(logits.sum(), result))[0].sum(dim=0).cpu()
            source = Source(weight.shape[1], [names[a.data_ptr()] for a in stored], scale)
            return _Block(cut, pooled, weight, source)
    return _Block(cut, pooled, weight, Source(weight.shape[1], [], torch.ones(())))


class AffineHead(LastLayer):
    """A head that is affine in the operands at one or more cuts.

    With `rectified`, as in SqueezeNet, what a last ReLU adds to each logit is a feature too.
    """

    def __init__(self, blocks: list[_Block], bias: Tensor, rectified: bool):
        self._blocks, self._rectified, self.bias = blocks, rectified, bias
        self._linear = torch.cat([block.weight for block in blocks], dim=1)
        extra = [torch.eye(len(bias))] if rectified else []
        self.weight = torch.cat([self._linear, *extra], dim=1)
        self.sources = [block.source for block in blocks]

    def read(self, forward: Forward, batch: Tensor) -> tuple[Tensor, Tensor]:
        operands: list[Tensor] = []

        def keep(call: int, _: str, args: list) -> None:
            operands.extend(
                args[b.cut.position].clone() for b in self._blocks if b.cut.call == call
            )

        with _on_products(keep):
            scores = forward(batch)
        parts = []
        for block, operand in zip(self._blocks, operands, strict=True):
            places = block.cut.arranged(operand)
            parts.append(places.mean(dim=1) if block.pooled else places.flatten(1))
        features = torch.cat(parts, dim=1)
        if self._rectified:
            linear = features @ self._linear.T.to(features) + self.bias.to(features)
            features = torch.cat([features, scores.reshape(linear.shape) - linear], dim=1)
        return features, scores


@torch.enable_grad()
def find_affine_head(module: nn.Module, forward: Forward, sample: Tensor) -> LastLayer | None:
    """Finds the fewest last products after which the model is affine, and returns that head.

    As a last resort it allows a ReLU after the last product. It returns `None` if no head
    reproduces the model's scores.
    """
    cuts = _possible_cuts(forward, sample)
    names = {value.data_ptr(): name for name, value in module.state_dict().items()}
    attempts = [(cuts[-depth:], False) for depth in range(1, min(len(cuts), _DEEPEST) + 1)]
    for chosen, rectified in [*attempts, (cuts[-1:], True)]:
        zeroed = _ZeroedPass(chosen, rectified)
        logits = zeroed.logits(forward, sample)
        cut_off = logits.requires_grad and torch.allclose(logits[0], logits[1], atol=1e-6)
        if not cut_off or rectified != zeroed.met_relu:
            continue
        blocks = [_block(cut, zeroed, logits[0], names) for cut in zeroed.zeros]
        head = AffineHead(blocks, logits[0].detach().cpu(), rectified)
        if head.weight.shape[1] <= _MOST_FEATURES and head.link(
            *head.read(forward, sample.clone())
        ):
            return head
    return None
