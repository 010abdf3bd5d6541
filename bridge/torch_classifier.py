"""Adapts a torch model to the protocols of `bridge.protocols`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from bridge.models.cells import FeaturesAndCells, find_cells
from bridge.models.execution import idle_buffers, ordinary, to_numpy, to_tensor, weight_bytes
from bridge.models.hardware import default_batch_size
from bridge.models.inputs import changed_function
from bridge.models.names import ModelChoice
from bridge.models.recipes import Recipe
from bridge.models.rewriting import checkpoint_with_head
from bridge.models.split import SplitModel
from bridge.photos.geometry import Turn
from bridge.photos.preprocessing import Preprocessing
from bridge.protocols import Head, Identity, Layer
from bridge.relevance import tracer
from bridge.relevance.layers import find_layers, layer_cells, spatial_layer
from bridge.relevance.rulebook import pools_by_attention

# Half way up a transformer, each token still describes its own cell. Two thirds up, the tokens
# decide the class; later, the class token has gathered most of that information.
_LOCAL_DEPTH, _DECIDING_DEPTH = 1 / 2, 2 / 3


class _NumpyTrace:
    """A `Trace` that converts a `TorchTrace`'s tensors to NumPy arrays, with maps upright."""

    def __init__(self, trace: tracer.TorchTrace, turn: Turn):
        self._trace, self._turn = trace, turn

    def _upright(self, maps: Tensor) -> np.ndarray:
        return self._turn.undone(to_numpy(maps))

    def scores(self) -> np.ndarray:
        return to_numpy(self._trace.scores())

    def activations(self) -> np.ndarray:
        return to_numpy(self._trace.activations())

    def maps(self, layer: int, images: Sequence[int], channels: Sequence[int]) -> np.ndarray:
        return self._upright(self._trace.maps(layer)[list(images), list(channels)])

    def heatmaps(self, layer: int, channels: Sequence[int]) -> np.ndarray:
        return self._upright(self._trace.heatmaps(layer, channels))

    def inflows(self, layer: int, channels: Sequence[int]) -> np.ndarray:
        return to_numpy(self._trace.inflows(layer, channels))

    def projected_maps(self, layer: int, direction: np.ndarray) -> np.ndarray:
        return self._upright(self._trace.projected_maps(layer, to_tensor(direction)))

    def projected_totals(self, layer: int, direction: np.ndarray) -> np.ndarray:
        return to_numpy(self._trace.projected_totals(layer, to_tensor(direction)))


class _NumpyTracer:
    """A `Tracer` that wraps a `TorchTracer`, to take and return NumPy arrays."""

    def __init__(self, torch_tracer: tracer.TorchTracer, turn: Turn):
        self._tracer, self._turn = torch_tracer, turn

    @contextlib.contextmanager
    def trace(
        self, batch: np.ndarray, classes: Sequence[int], against: int | None = None
    ) -> Iterator[_NumpyTrace]:
        with self._tracer.trace(to_tensor(batch), classes, against) as trace:
            yield _NumpyTrace(trace, self._turn)

    def features_without(self, batch: np.ndarray, removed: np.ndarray) -> np.ndarray:
        return to_numpy(self._tracer.features_without(to_tensor(batch), to_tensor(removed)))


class TorchClassifier:
    """A torch model as a `Classifier`, which takes and returns NumPy arrays."""

    def __init__(
        self,
        model: Any,
        checkpoint: str | None,
        preprocess: Any,
        choice: ModelChoice,
        photos: Sequence[Image.Image] = (),
    ):
        self._model = split = SplitModel(model, checkpoint, preprocess, choice, photos)
        self.preprocessing, self.head = split.preprocessing, split.head_arrays()
        self.has_bias = any(len(source.names) > 1 for source in split.head.sources)
        self.aliases, self.multi_label = split.aliases, split.multi_label
        self.account = split.account
        self.batch_size = default_batch_size(split.device)
        self._example = split.module, split.sample
        self._tracers: dict[tuple[tuple[Layer, ...], str], _NumpyTracer] = {}

    @ordinary(False)
    def identity(self) -> Identity:
        module = self._model.module
        # Raise the version only for the models whose relevance a change of the rules alters: their
        # patches change, and descriptions of those may have been paid for.
        is_altered = any(
            isinstance(part, nn.MultiheadAttention) or pools_by_attention(part)
            for part in module.modules()
        )
        return Identity(
            weight_bytes(module),
            head_prefix=f"{self._model.head.module_name}.",
            idle=idle_buffers(*self._example),
            relevance_version=2 if is_altered else 1,
        )

    def preprocessing_with(self, recipe: str) -> Preprocessing:
        own = self._model.inputs
        return Preprocessing(changed_function(own, (own.recipe or Recipe()).changed(recipe)))

    def features(self, batch: np.ndarray) -> np.ndarray:
        return to_numpy(self._model.features(to_tensor(batch)))

    @functools.cached_property
    def _averaged_cell_reader(self) -> Callable[[Tensor], FeaturesAndCells] | None:
        """Returns a reader of the cells that the model averages, or `None` if there are none."""
        return find_cells(self._model)

    @functools.cached_property
    def _inner_cell_reader(self) -> Callable[[Tensor], FeaturesAndCells] | None:
        """Returns a reader of an inner layer's cells, or `None` without a spatial layer."""
        with contextlib.suppress(ValueError):  # it has no spatial layer at all
            layer = spatial_layer(*self._example, _LOCAL_DEPTH)
            return functools.partial(layer_cells, self._model, layer)
        return None

    @property
    def averages_cells(self) -> bool:
        return self._averaged_cell_reader is not None

    def cells(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        if (read := self._averaged_cell_reader or self._inner_cell_reader) is None:
            return self.features(batch), None
        features, cells = read(to_tensor(batch))
        return to_numpy(features), self.preprocessing.turn.undone(to_numpy(cells), (1, 2))

    def layers(self, names: Sequence[str] | None) -> list[Layer]:
        return find_layers(*self._example, names)

    def deciding_layer(self) -> Layer:
        return spatial_layer(*self._example, _DECIDING_DEPTH)

    def tracer(self, layers: Sequence[Layer], measure: str) -> _NumpyTracer:
        key = tuple(layers), measure
        if key not in self._tracers:  # making one tests the model, which takes several passes
            made = tracer.TorchTracer(self._model, layers, measure)
            self._tracers[key] = _NumpyTracer(made, self.preprocessing.turn)
        return self._tracers[key]

    def checkpoint(self, head: Head, suffix: str) -> bytes:
        return checkpoint_with_head(self._model, *head, suffix)
