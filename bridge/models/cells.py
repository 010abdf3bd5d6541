"""Reads a classifier's features in each cell of the photo, if it averages a spatial map."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bridge.models.execution import Interceptor, ordinary
from bridge.models.split import SplitModel

_POOLS = {"adaptive_avg_pool1d", "adaptive_avg_pool2d", "avg_pool2d", "mean"}


def token_grid(tokens: int, image: Sequence[int]) -> tuple[int, int]:
    """Returns the rows and columns of a transformer's patches, for an image of this size.

    Tokens that are left over, such as a class token, have no place in the grid.
    """
    fitting = []
    for patch in range(1, min(image) + 1):
        for rounded in (math.floor, math.ceil):
            rows, columns = (rounded(side / patch) for side in image)
            if rows * columns <= tokens:
                fitting.append((rows, columns))
    return max(fitting, key=math.prod, default=(1, 1))


def _as_map(inputs: Tensor, pooled: Tensor, image: Sequence[int]) -> Tensor | None:
    """Returns `inputs` as (images, rows, columns, channels), if `pooled` is their spatial mean.

    Otherwise, or if there is only one cell, it returns `None`.
    """
    if inputs.ndim not in (3, 4) or pooled.ndim < 2 or len(inputs) != len(pooled):
        return None
    means = pooled.reshape(len(pooled), -1)
    for cells in (inputs.movedim(1, -1), inputs):
        if cells.shape[-1] != means.shape[1]:
            continue
        if cells.ndim == 3:
            grid = token_grid(cells.shape[1], image)
            if math.prod(grid) != cells.shape[1]:
                continue
            cells = cells.unflatten(1, grid)
        if torch.allclose(cells.mean(dim=(1, 2)), means, atol=1e-4 * float(means.abs().max())):
            return cells if cells.shape[1] * cells.shape[2] > 1 else None
    return None


def _on_pools(see: Callable[[int, Tensor, Tensor], Tensor]) -> Interceptor:
    """Returns an interceptor that calls `see` with each average's number, input and output.

    What `see` returns replaces the output.
    """
    count = 0

    def visit(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        nonlocal count
        result = function(*args, **kwargs)
        if name not in _POOLS or not args:
            return result
        count += 1
        return see(count, args[0], result)

    return Interceptor(visit)


class FeaturesAndCells(NamedTuple):
    """A batch's features, and a vector for each cell of each photo."""

    features: Tensor  # (images, features)
    cells: Tensor  # (images, rows, columns, width); from a `CellReader`, they average to `features`


class CellReader:
    """Reads a batch's features, and the features of each cell that the model averages.

    Where layers follow the average, as in ConvNeXt, they are linearised at the photo's own average.
    """

    def __init__(self, classifier: SplitModel, call: int):
        self._classifier, self._call = classifier, call

    @ordinary(True)
    def __call__(self, batch: Tensor) -> FeaturesAndCells:
        kept: list[Any] = []

        def keep(call: int, inputs: Tensor, pooled: Tensor) -> Tensor:
            if call != self._call:
                return pooled
            start = pooled.detach().requires_grad_()
            kept.extend([_as_map(inputs.detach(), start.detach(), batch.shape[2:]), start])
            return start.clone()

        with _on_pools(keep):
            features, scores = self._classifier.read(batch)
        self._classifier.check(features, scores)
        cells, pooled = kept
        means = pooled.detach().reshape(len(batch), -1)
        if torch.equal(features, means):
            return FeaturesAndCells(means, cells)
        # The gradient of a vector-Jacobian product by its vector is a Jacobian-vector product.
        vector = torch.zeros_like(features, requires_grad=True)
        (pulled,) = torch.autograd.grad(features, pooled, vector, create_graph=True)
        moves = []
        for cell in cells.flatten(1, 2).unbind(1):
            step = (cell - means).reshape(pooled.shape)
            moves.append(torch.autograd.grad(pulled, vector, step, retain_graph=True)[0])
        features = features.detach()
        moved = torch.stack(moves, dim=1).unflatten(1, cells.shape[1:3])
        return FeaturesAndCells(features, features[:, None, None] + moved)


@ordinary(False)
def find_cells(classifier: SplitModel) -> CellReader | None:
    """Finds the spatial average that gives the features, and returns a reader of its cells.

    It returns `None` unless the features are a function of one spatial average, and of nothing
    else.
    """
    sample, spatial = classifier.sample, []

    def note(call: int, inputs: Tensor, pooled: Tensor) -> Tensor:
        """Records the number of each call that averages a spatial map."""
        if _as_map(inputs, pooled, sample.shape[2:]) is not None:
            spatial.append(call)
        return pooled

    def swap(call: int, _: Tensor, pooled: Tensor) -> Tensor:
        """Swaps the images' last spatial averages, to test whether the features swap too."""
        return pooled.flip(0) if call == spatial[-1] else pooled

    with _on_pools(note):
        features, _ = classifier.read(sample)
    if not spatial:
        return None
    with _on_pools(swap):
        swapped, _ = classifier.read(sample)
    if not torch.allclose(swapped.flip(0), features, atol=1e-4 * float(features.abs().max())):
        return None
    reader = CellReader(classifier, spatial[-1])
    try:
        reader(sample)
    except RuntimeError:  # what follows the average cannot be differentiated
        return None
    return reader
