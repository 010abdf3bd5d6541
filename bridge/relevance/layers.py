"""Chooses the layers to explain, and finds where their channels lie."""

import contextlib
import difflib
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bridge.models.cells import FeaturesAndCells, token_grid
from bridge.models.execution import hookable
from bridge.models.split import SplitModel
from bridge.protocols import Layer

# Blocks 0, 2, 9 and 11 of twelve, as in the paper.
_TRANSFORMER_DEPTHS = (0, 2 / 11, 9 / 11, 1)
_STAGES = 4
TOKENS_FIRST = -1  # as a layer's axis: its output is (tokens, images, channels)


class _Output(NamedTuple):
    """The shape per image of a module's output, its layout, and the module's depth in the model."""

    shape: tuple[int, ...]
    depth: float
    tokens_first: bool


def _outputs(model: nn.Module, sample: Tensor) -> dict[str, _Output]:
    """Describes the output of each module that runs once and gives a tensor per image.

    The modules are by name, in the order in which they finish.
    """
    names = {module: name for name, module in hookable(model).items() if name}
    finished: list[tuple[str, tuple[int, ...], int, bool]] = []
    weighted = 0

    def record(module: nn.Module, _: Any, output: Any) -> None:
        nonlocal weighted
        if isinstance(module, nn.Conv2d | nn.Linear):
            weighted += 1
        if isinstance(output, Tensor) and 2 <= output.ndim <= 4:
            if len(output) == len(sample):
                finished.append((names[module], tuple(output.shape[1:]), weighted, False))
            elif output.ndim == 3 and output.shape[1] == len(sample):
                finished.append((names[module], tuple(output.shape[::2]), weighted, True))

    with contextlib.ExitStack() as stack, torch.no_grad():
        for module in names:
            stack.enter_context(module.register_forward_hook(record))
        model(sample.clone())
    calls = Counter(name for name, *_ in finished)
    return {
        name: _Output(shape, done / max(weighted, 1), tokens_first)
        for name, shape, done, tokens_first in finished
        if calls[name] == 1
    }


def _skew(sides: Sequence[int], image: Sequence[int]) -> float:
    """Measures how far two sides' proportions are from the image's, as an absolute log ratio."""
    return abs(math.log(sides[0] / sides[1] * image[1] / image[0]))


def _channels_first(shape: tuple[int, ...], image: Sequence[int]) -> bool:
    """Says whether a shape's last two axes, not its first two, have the image's proportions."""
    return len(shape) == 3 and _skew(shape[1:], image) <= _skew(shape[:2], image)


def _blocks(outputs: dict[str, _Output]) -> list[str]:
    """Returns the names of a transformer's blocks: the outermost numbered modules with tokens."""
    blocks = [n for n, out in outputs.items() if re.search(r"\d$", n) and len(out.shape) == 2]
    outermost = min((name.count(".") for name in blocks), default=0)
    return [name for name in blocks if name.count(".") == outermost]


def _spaced(names: list[str], outputs: dict[str, _Output]) -> list[str]:
    """Picks a transformer's layers at the paper's four depths.

    If those miss a stage, which is a run of layers with one number of tokens, it picks the last
    layer of each of the last four stages.
    """
    chosen = [names[round(depth * (len(names) - 1))] for depth in _TRANSFORMER_DEPTHS]
    ends = list({outputs[name].shape[0]: name for name in names}.values())[-_STAGES:]
    return chosen if len({outputs[name].shape[0] for name in chosen}) >= len(ends) else ends


def _stages(outputs: dict[str, _Output], image: Sequence[int]) -> list[str]:
    """Returns the names of the last four stages of a model whose layers give spatial maps."""
    sides = {}
    for name, (shape, *_) in outputs.items():
        grid = shape[1:] if _channels_first(shape, image) else shape[:2]
        is_map = (
            len(shape) == 3 and min(grid) > 1 and abs(grid[0] - grid[1] * image[0] / image[1]) < 2
        )
        if is_map and not name.endswith("avgpool"):
            sides[name] = grid
    stages = [name for name in sides if re.search(r"(\blayer|\bstages?\.?)\d+$", name)]
    if len(stages) < 2:
        # Without such names, a stage is the outermost and last module at each resolution.
        inside_out = sorted(sides, key=lambda name: -name.count("."))
        ends = {sides[name]: name for name in inside_out}.values()
        stages = [name for name in sides if name in ends]
        # Attention's windows, within a numbered stage, can have the shape of a map.
        numbered = tuple(f"{name}." for name in stages if name[-1].isdigit())
        outer = [name for name in stages if not name.startswith(numbered)]
        stages = outer if len(outer) >= _STAGES else stages
    return stages[-_STAGES:]


def _defaults(outputs: dict[str, _Output], image: Sequence[int]) -> list[str]:
    """Returns the names of the default layers: a transformer's MLPs or blocks, or else stages."""
    mlps = [n for n, out in outputs.items() if n.endswith(".mlp") and len(out.shape) == 2]
    stages, blocks = _stages(outputs, image), _blocks(outputs)
    if mlps:
        return _spaced(mlps, outputs)
    if len(blocks) > 1 and (not stages or outputs[stages[-1]].depth < 0.5):
        return _spaced(blocks, outputs)
    if not stages:
        raise ValueError(
            "The model has no stages or transformer blocks to default to; give layers."
        )
    return stages


def find_layers(model: nn.Module, sample: Tensor, names: Sequence[str] | None) -> list[Layer]:
    """Returns the named layers, or the default ones, from shallow to deep."""
    outputs, image = _outputs(model, sample), sample.shape[2:]
    names = names or _defaults(outputs, image)
    for name in names:
        if name not in outputs:
            close = difflib.get_close_matches(name, outputs) or _defaults(outputs, image)
            raise ValueError(
                f"{name!r} is not a module that runs once and returns a tensor per image. "
                f"Perhaps you mean one of: {', '.join(close)}."
            )
    layers = []
    for name, (shape, depth, tokens_first) in outputs.items():
        if name in names:
            axis = 1 if _channels_first(shape, image) else len(shape)
            layers.append(
                Layer(name, shape[axis - 1], TOKENS_FIRST if tokens_first else axis, depth)
            )
    return layers


def spatial_layer(model: nn.Module, sample: Tensor, depth: float) -> Layer:
    """Returns a transformer's block at this share of its depth, or another model's last stage."""
    blocks = _blocks(_outputs(model, sample))
    if not blocks:
        return find_layers(model, sample, None)[-1]
    return find_layers(model, sample, [blocks[max(int(depth * len(blocks)) - 1, 0)]])[0]


def images_first(output: Tensor, layer: Layer) -> Tensor:
    """Puts the image axis of a layer's output first, as the functions below expect.

    Applied twice, it gives the layer's own layout again.
    """
    return output.transpose(0, 1) if layer.axis == TOKENS_FIRST else output


def channel_totals(values: Tensor, layer: Layer) -> Tensor:
    """Sums a layer's values over all positions or tokens, to give (images, channels)."""
    return values.movedim(layer.axis, 1).reshape(len(values), layer.channels, -1).sum(dim=2)


def channel_maps(values: Tensor, layer: Layer, image: Sequence[int]) -> Tensor:
    """Reshapes values to (images, channels, height, width), without class and register tokens."""
    values = values.movedim(layer.axis, 1)
    if values.ndim == 4:
        return values
    values = values.reshape(len(values), layer.channels, -1)
    height, width = token_grid(values.shape[2], image)
    return values[:, :, -height * width :].unflatten(2, (height, width))


def channel_mask(like: Tensor, layer: Layer, selected: Tensor) -> Tensor:
    """Reshapes `selected`, (images, channels), to broadcast against the layer's output."""
    shape = [len(selected)] + [1] * (like.ndim - 1)
    shape[layer.axis] = layer.channels
    return selected.to(like).reshape(shape)


def layer_cells(classifier: SplitModel, layer: Layer, batch: Tensor) -> FeaturesAndCells:
    """Returns the features, and this layer's output in each cell.

    Unlike with a `CellReader`, the features are not the mean of these cells.
    """
    kept = []
    module = classifier.module.get_submodule(layer.name)
    with module.register_forward_hook(lambda _, __, output: kept.append(output.clone())):
        features = classifier.features(batch)
    maps = channel_maps(images_first(kept[0], layer), layer, batch.shape[2:])
    return FeaturesAndCells(features, maps.movedim(1, 3))
