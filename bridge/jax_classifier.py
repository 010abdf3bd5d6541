"""Adapts a JAX model to the protocols of `bridge.protocols`. Nothing here imports torch."""

import contextlib
import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from PIL import Image
from scipy import ndimage

from bridge.photos.charts import patterns
from bridge.photos.geometry import Turn
from bridge.photos.preprocessing import Preprocessing
from bridge.protocols import Account, Head, Identity, Layer
from coe_jax.arrays import ArrayLike
from coe_jax.bottleneck import class_directions, class_logits
from coe_jax.bottleneck.model import checked_head

_DEFAULT_LAYERS = 4
_ROUNDING, _HALF_ROUNDING = 1e-3, 0.03  # of the features, between processors
_BLUR = 3.2  # pixels, of a heatmap

Arrays = list[np.ndarray]


def _as_maps(values: np.ndarray) -> np.ndarray:
    """Reshapes a stage's output to (images, rows, columns, channels).

    The last tokens form a square. Any before them, such as a class token, are dropped.
    """
    if values.ndim == 4:
        return values
    tokens = values.reshape(len(values), -1, values.shape[-1])
    side = math.isqrt(tokens.shape[1])
    return tokens[:, -side * side :].reshape(len(values), side, side, -1)


def _totals(values: np.ndarray) -> np.ndarray:
    """Sums a stage's values over all positions, to give (images, channels)."""
    return values.reshape(len(values), -1, values.shape[-1]).sum(axis=1)


class _Programs:
    """The stages' forward and backward passes, compiled for one batch size and fixed weights.

    The weights are those that the stages have when this is made.
    """

    def __init__(self, stages: Sequence[Callable], example: np.ndarray, batch_size: int):
        def run(pixels: Any, added: list[Any], kept: list[Any]) -> list[Any]:
            """Returns every stage's output, each multiplied by a mask and then offset.

            The masks ablate channels. The offsets give gradients by each stage's output.
            """
            outputs = []
            for stage, offset, mask in zip(stages, added, kept, strict=True):
                pixels = stage(pixels)
                pixels = (pixels * mask + offset).astype(pixels.dtype)  # the next may need its type
                self.is_reduced |= pixels.dtype.itemsize < 4
                outputs.append(pixels.astype(jnp.float32))
            return outputs

        def pull(pixels: Any, starts: list[Any]) -> tuple[Any, list[Any]]:
            """Backpropagates `starts` to the pixels and to every stage's output."""
            zeros, ones = [jnp.zeros_like(start) for start in starts], [1] * len(stages)
            return jax.vjp(lambda x, added: run(x, added, ones), pixels, zeros)[1](starts)

        self._size, count = batch_size, len(stages)
        self.is_reduced = False  # whether a stage computes in half precision
        pixels = np.zeros((batch_size, *example.shape[1:]), np.float32)
        with jax.default_matmul_precision("highest"):
            traced, outputs = jax.make_jaxpr(run, return_shape=True)(
                pixels, [0] * count, [1] * count
            )
            self.shapes = [output.shape[1:] for output in outputs]
            masks = [self._mask(np.ones((batch_size, shape[-1])), shape) for shape in self.shapes]
            self._run = (
                jax.jit(lambda x, kept: run(x, [0] * count, kept)).lower(pixels, masks).compile()
            )
            self._lowered_pull = jax.jit(pull).lower(pixels, outputs)
        self.constants = [np.array(constant) for constant in traced.consts if _is_numeric(constant)]
        self.inner_constants = list(_inner_constants(traced.jaxpr))
        self._pull: Any = None

    @staticmethod
    def _mask(kept: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Reshapes `kept`, (images, channels), to broadcast against an output of this shape."""
        return kept.astype(np.float32).reshape(len(kept), *[1] * (len(shape) - 1), -1)

    def _in_batches(self, program: Callable, *inputs: Any) -> Any:
        """Runs a compiled program on any number of images, padding the last batch to full size."""

        def part(rows: np.ndarray) -> Any:
            padded = np.resize(rows, self._size)
            results = program(*jax.tree.map(lambda array: array[padded].astype(np.float32), inputs))
            return jax.tree.map(lambda array: np.asarray(array)[: len(rows)], results)

        rows = np.arange(len(inputs[0]))
        parts = map(part, np.split(rows, range(self._size, len(rows), self._size)))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def outputs(self, pixels: np.ndarray, kept: Mapping[int, np.ndarray] | None = None) -> Arrays:
        """Returns the output of every stage.

        `kept` marks, for some stages, the channels that are not ablated (set to zero).
        """
        masks = [
            self._mask((kept or {}).get(stage, np.ones((len(pixels), shape[-1]))), shape)
            for stage, shape in enumerate(self.shapes)
        ]
        return self._in_batches(self._run, pixels, masks)

    def slopes(
        self, pixels: np.ndarray, stage: int, start: np.ndarray
    ) -> tuple[np.ndarray, Arrays]:
        """Returns the gradients of `start`·(a stage's output) by the pixels and by each output."""
        self._pull = self._pull or self._lowered_pull.compile()
        starts = [np.zeros((len(pixels), *shape), np.float32) for shape in self.shapes]
        starts[stage] += start
        return self._in_batches(self._pull, pixels, starts)


def _is_numeric(constant: Any) -> bool:
    """Says whether a traced constant holds numbers, rather than a random key."""
    return not jnp.issubdtype(constant.dtype, jax.dtypes.prng_key)


def _inner_constants(jaxpr: Any) -> Iterator[np.ndarray]:
    """Yields the bytes of the constants that a program's own compiled parts hold."""
    for equation in jaxpr.eqns:
        for part in jax.tree.leaves(list(equation.params.values())):
            for constant in filter(_is_numeric, getattr(part, "consts", ())):
                yield _bytes(constant)
            if hasattr(part, "eqns"):
                yield from _inner_constants(part)


def _bytes(array: Any) -> np.ndarray:
    return np.frombuffer(np.asarray(array).tobytes(), np.uint8)


class _JaxTrace:
    """A `Trace` of a JAX model.

    Relevance is gradient × activation, which for a network of ReLUs is LRP's ε rule.
    """

    def __init__(self, programs: _Programs, stages: list[int], pixels: np.ndarray, turn: Turn):
        self._programs, self._stages, self._pixels, self._turn = programs, stages, pixels, turn
        self._outputs = programs.outputs(pixels)
        self._slopes: Arrays | None = None

    @property
    def features(self) -> np.ndarray:
        return _features(self._outputs[-1])

    def _slopes_of(self, directions: np.ndarray) -> Arrays:
        """Returns the gradients of `directions`·features by every stage's output."""
        last = self._outputs[-1]
        start = np.expand_dims(np.atleast_2d(directions), tuple(range(1, last.ndim - 1)))
        return self._programs.slopes(self._pixels, -1, start / math.prod(last.shape[1:-1]))[1]

    def condition_on(self, directions: np.ndarray) -> None:
        """Makes the trace give the relevance for `directions`·features, not activations."""
        self._slopes = self._slopes_of(directions)

    def _values(self, layer: int, slopes: Arrays | None) -> np.ndarray:
        """Returns a layer's gradient × activation, or its activation if `slopes` is `None`."""
        stage = self._stages[layer]
        return self._outputs[stage] * (1 if slopes is None else slopes[stage])

    def scores(self) -> np.ndarray:
        totals = [_totals(self._values(i, self._slopes)) for i in range(len(self._stages))]
        if self._slopes is not None:
            totals = [total / abs(total).sum(axis=1, keepdims=True).clip(1e-30) for total in totals]
        return np.concatenate(totals, axis=1)

    def activations(self) -> np.ndarray:
        return np.concatenate([_totals(self._outputs[stage]) for stage in self._stages], axis=1)

    def maps(self, layer: int, images: Sequence[int], channels: Sequence[int]) -> np.ndarray:
        maps = _as_maps(self._values(layer, self._slopes))
        return self._turn.undone(maps[list(images), :, :, list(channels)])

    def _through(self, layer: int, channels: Sequence[int]) -> np.ndarray:
        """Returns the layer's gradient in one channel per image, and zero in the others."""
        assert self._slopes is not None
        slopes = self._slopes[self._stages[layer]]
        chosen = np.arange(slopes.shape[-1]) == np.array(channels)[:, None]
        return slopes * np.expand_dims(chosen, tuple(range(1, slopes.ndim - 1)))

    def heatmaps(self, layer: int, channels: Sequence[int]) -> np.ndarray:
        if self._slopes is None:
            return self.maps(layer, range(len(channels)), channels)
        start = self._through(layer, channels)
        slopes, _ = self._programs.slopes(self._pixels, self._stages[layer], start)
        relevance = self._turn.undone(np.sum(slopes * self._pixels, axis=-1))
        return ndimage.gaussian_filter(relevance, (0, _BLUR, _BLUR))

    def inflows(self, layer: int, channels: Sequence[int]) -> np.ndarray:
        start, stage = self._through(layer, channels), self._stages[layer]
        _, slopes = self._programs.slopes(self._pixels, stage, start)
        total = _totals(start * self._outputs[stage]).sum(axis=1, keepdims=True)
        return _totals(self._values(layer - 1, slopes)) / np.where(total == 0, np.inf, total)

    def projected_maps(self, layer: int, direction: np.ndarray) -> np.ndarray:
        maps = _as_maps(self._values(layer, self._slopes_of(direction)))
        return self._turn.undone(maps.sum(axis=-1))

    def projected_totals(self, layer: int, direction: np.ndarray) -> np.ndarray:
        return _totals(self._values(layer, self._slopes_of(direction)))


def _features(last: np.ndarray) -> np.ndarray:
    """Averages the last stage's output over its positions, which gives the features."""
    return _totals(last) / np.float32(math.prod(last.shape[1:-1]))


def _pixels(batch: np.ndarray) -> np.ndarray:
    """Moves a batch's colour axis to the end, where the stages expect it."""
    return np.moveaxis(batch, 1, 3)


class _JaxTracer:
    """A `Tracer` for some stages of a JAX model."""

    def __init__(
        self, programs: _Programs, head: Head, stages: list[int], measure: str, turn: Turn
    ):
        self._programs, self._head, self._stages, self._measure = programs, head, stages, measure
        self._turn = turn

    @contextlib.contextmanager
    def trace(
        self, batch: np.ndarray, classes: Sequence[int], against: int | None = None
    ) -> Iterator[_JaxTrace]:
        trace = _JaxTrace(self._programs, self._stages, _pixels(batch), self._turn)
        if self._measure != "activation":
            predicted = class_logits(trace.features, self._head).argmax(axis=1)
            weight = self._head[0]
            rows = class_directions(weight) if len(weight) == 1 else weight
            directions = rows[np.where(np.array(classes) < 0, predicted, classes)]
            trace.condition_on(directions if against is None else directions - rows[against])
        yield trace

    def features_without(self, batch: np.ndarray, removed: np.ndarray) -> np.ndarray:
        ends = np.cumsum([self._programs.shapes[stage][-1] for stage in self._stages])
        kept = dict(zip(self._stages, np.split(~removed, ends[:-1], axis=1), strict=True))
        return _features(self._programs.outputs(_pixels(batch), kept)[-1])


class JaxClassifier:
    """A JAX model as a classifier for `Run`. It keeps the weights that it is made with.

    Args:
        stages: By name, functions that are applied in order to a batch (images, height, width,
            colours), with channels last. The last one's mean over places is the features. They
            must be in evaluation mode.
        head_weight: (classes, features), the last layer's A. A Flax kernel is its transpose.
        head_bias: (classes,), its b, or `None`.
        preprocess: From a PIL image to one (height, width, colours) array.
    """

    def __init__(
        self,
        stages: Mapping[str, Callable],
        head_weight: ArrayLike,
        head_bias: ArrayLike | None,
        preprocess: Callable[[Image.Image], ArrayLike],
    ):
        if not stages:
            raise ValueError("stages is empty.")
        self._names = list(stages)
        self.preprocessing = Preprocessing(preprocess, is_users=True)
        self.batch_size = 8 if jax.default_backend() == "cpu" else 64
        sample = self.preprocessing.sample
        if self.preprocessing.function.in_own_layout(sample).shape != _pixels(sample).shape:
            raise ValueError(
                "preprocess must give an array of (height, width, colours), and goes "
                f"{self.preprocessing.function}."
            )
        self._programs = _Programs([*stages.values()], _pixels(sample), self.batch_size)
        weight, bias = checked_head(head_weight, head_bias, self._programs.shapes[-1][-1])
        self.head, self.has_bias = (np.array(weight), np.array(bias)), head_bias is not None
        self.aliases: list[list[str]] = [[] for _ in range(max(len(weight), 2))]
        self.multi_label, self.averages_cells = False, len(self._programs.shapes[-1]) == 3
        self.account = Account(preprocessing=f"your own function ({self.preprocessing.function})")
        together, alone = self.features(sample)[0], self.features(sample[:1])[0]
        if abs(together - alone).max() > 1e-3 * abs(together).max():
            raise ValueError(
                "The model's output for a photo depends on the rest of its batch. Put its batch "
                "norms and its dropout into evaluation mode."
            )

    def identity(self) -> Identity:
        """Returns the constants and the head, which identify the model."""
        weights = {f"constant {i}": array for i, array in enumerate(self._programs.constants)}
        # Earlier releases took these features for weights, so stored fingerprints may include them.
        weights["features"] = self.features(np.stack([*map(self.preprocessing, patterns())]))
        weights |= {"head.weight": self.head[0], "head.bias": self.head[1]}
        return Identity(
            weights.items(),
            head_prefix="head.",
            idle=["features"],
            settings=self._programs.inner_constants,
            rounding=_HALF_ROUNDING if self._programs.is_reduced else _ROUNDING,
        )

    def preprocessing_with(self, recipe: str) -> Preprocessing:
        raise ValueError("A JaxClassifier has its own preprocessing.")

    def features(self, batch: np.ndarray) -> np.ndarray:
        return self.cells(batch)[0]

    def cells(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        outputs = self._programs.outputs(_pixels(batch))
        if not np.isfinite(outputs[-1]).all():
            raise ValueError("The model's output is NaN or infinite; check its weights.")
        spatial = [output for output in outputs if output.ndim > 2]
        cells = self.preprocessing.turn.undone(_as_maps(spatial[-1]), (1, 2)) if spatial else None
        return _features(outputs[-1]), cells

    def layers(self, names: Sequence[str] | None) -> list[Layer]:
        if unknown := [name for name in names or () if name not in self._names]:
            raise ValueError(
                f"There is no stage {unknown[0]!r}; there are {', '.join(self._names)}."
            )
        wanted, count = names or self._names[-_DEFAULT_LAYERS:], len(self._names)
        return [
            Layer(name, shape[-1], len(shape), (stage + 1) / count)
            for stage, (name, shape) in enumerate(
                zip(self._names, self._programs.shapes, strict=True)
            )
            if name in wanted
        ]

    def deciding_layer(self) -> Layer:
        if not (spatial := [layer for layer in self.layers(self._names) if layer.axis > 1]):
            raise ValueError("No stage has places.")
        return spatial[-1]

    def tracer(self, layers: Sequence[Layer], measure: str) -> _JaxTracer:
        stages = [self._names.index(layer.name) for layer in layers]
        return _JaxTracer(self._programs, self.head, stages, measure, self.preprocessing.turn)

    def checkpoint(self, head: Head, suffix: str) -> bytes:
        """Serialises the head alone, as `head_weight` and `head_bias`.

        The format is `.npz` for that suffix, and safetensors for any other.
        """
        arrays = {"head_weight": np.ascontiguousarray(head[0]), "head_bias": head[1]}
        if suffix.lower() != ".npz":
            return safetensors.numpy.save(arrays)
        np.savez(content := io.BytesIO(), **arrays)  # type: ignore[arg-type]
        return content.getvalue()
