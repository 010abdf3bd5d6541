"""Scores every channel of a torch classifier's chosen layers in one pass, and ablates channels."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.functional import gaussian_blur

from bridge.errors import UnsupportedArchitectureError
from bridge.models.execution import ordinary
from bridge.models.split import SplitModel
from bridge.protocols import Layer
from bridge.relevance.layers import channel_maps, channel_mask, channel_totals, images_first
from bridge.relevance.operations import Operations, check_graph

_BLUR_KERNEL = 19


@dataclasses.dataclass
class TorchTrace:
    """The outputs and gradients of the chosen layers, from one batch's pass.

    `heatmaps` works only inside the `Tracer.trace` block that gave it.
    """

    layers: Sequence[Layer]
    logits: Tensor
    outputs: list[Tensor]
    gradients: list[Tensor] | None  # None when tracing activations
    pixels: Tensor
    features: Tensor  # the head's inputs

    def values(self, index: int) -> Tensor:
        """Returns a layer's relevance, or its activation, in the shape of its output."""
        output = self.outputs[index].detach()
        return output if self.gradients is None else output * self.gradients[index]

    def scores(self) -> Tensor:
        """Returns each channel's score on each image, as (images, all channels).

        Relevance is given as a share of its layer's ℓ1 norm on that image.
        """
        totals = [channel_totals(self.values(i), layer) for i, layer in enumerate(self.layers)]
        if self.gradients is not None:
            totals = [nn.functional.normalize(total, p=1, eps=1e-30) for total in totals]
        return torch.cat(totals, dim=1)

    def activations(self) -> Tensor:
        """Returns each channel's activation summed over space, as (images, all channels)."""
        pairs = zip(self.outputs, self.layers, strict=True)
        return torch.cat([channel_totals(output.detach(), layer) for output, layer in pairs], dim=1)

    def maps(self, index: int) -> Tensor:
        """Returns where in its map each channel's score lies: (images, channels, height, width)."""
        return channel_maps(self.values(index), self.layers[index], self.pixels.shape[2:])

    def _projected(self, index: int, directions: Tensor) -> Tensor:
        """Returns a layer's relevance for `directions`·features, in the shape of its output."""
        output = self.outputs[index]
        score = (self.features * directions.to(output.device)).sum()
        (gradient,) = torch.autograd.grad(score, output, retain_graph=True)
        return output.detach() * gradient

    def projected_maps(self, index: int, directions: Tensor) -> Tensor:
        """Returns each cell's relevance for `directions`·features, as (images, height, width)."""
        relevance = self._projected(index, directions)
        return channel_maps(relevance, self.layers[index], self.pixels.shape[2:]).sum(dim=1)

    def projected_totals(self, index: int, directions: Tensor) -> Tensor:
        """Returns each channel's relevance for `directions`·features, as (images, channels)."""
        return channel_totals(self._projected(index, directions), self.layers[index])

    def _through(self, index: int, channels: Sequence[int]) -> Tensor:
        """Returns the layer's gradient in one channel per image, and zero in the others."""
        assert self.gradients is not None
        layer, output = self.layers[index], self.outputs[index]
        chosen = nn.functional.one_hot(torch.tensor(channels), layer.channels)
        return self.gradients[index] * channel_mask(output, layer, chosen)

    def inflows(self, index: int, channels: Sequence[int]) -> Tensor:
        """Returns the share of one channel's relevance that each previous channel supplies.

        `channels` has one channel per image. The shape is (images, the previous layer's channels).
        Biases, and paths that go round the previous layer, take the rest.
        """
        output, source = self.outputs[index], self.outputs[index - 1]
        start = self._through(index, channels)
        (gradient,) = torch.autograd.grad(
            output, source, start, retain_graph=True, materialize_grads=True
        )
        total = (start * output.detach()).flatten(1).sum(dim=1, keepdim=True)
        supplied = channel_totals(source.detach() * gradient, self.layers[index - 1])
        return torch.where(total != 0, supplied / total, 0)

    def heatmaps(self, index: int, channels: Sequence[int]) -> Tensor:
        """Returns the pixels' relevance through one channel per image: (images, height, width).

        The heatmap is blurred. It starts from the channel's relevance, because one that starts from
        its activation can be inverted. When tracing activations, this is the channel's own map.
        """
        if self.gradients is None:
            return self.maps(index)[list(range(len(channels))), list(channels)]
        (slopes,) = torch.autograd.grad(
            self.outputs[index], self.pixels, self._through(index, channels), retain_graph=True
        )
        relevance = slopes * self.pixels.detach()
        kernel = min(_BLUR_KERNEL, 2 * min(relevance.shape[2:]) - 1)
        return gaussian_blur(relevance.sum(dim=1), [kernel, kernel])


def _gradients(score: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    """Returns a score's gradients by the inputs, and reports a failure as an unsupported model."""
    try:
        return list(torch.autograd.grad(score, inputs, retain_graph=True, allow_unused=True))
    except RuntimeError as error:
        raise UnsupportedArchitectureError(f"its backward pass fails ({error})") from error


class TorchTracer:
    """Scores channels by one of `MEASURES`. The classifier itself is not changed."""

    def __init__(self, classifier: SplitModel, layers: Sequence[Layer], measure: str):
        self._classifier, self._layers, self._measure = classifier, layers, measure
        if measure == "activation":
            return
        sample = classifier.sample[:1]
        expected = classifier.features(sample)
        with self.trace(sample, [0]) as trace:
            # The margin allows for a model that runs in half precision, which is traced in full.
            if (trace.features.detach() - expected).norm() > 0.05 * expected.norm():
                raise UnsupportedArchitectureError("applying them changes its logits")
            if measure == "relevance":
                check_graph(classifier.module, trace.features)
                _gradients(
                    trace.outputs[0].sum(), [trace.pixels]
                )  # raises at an operation with no rule

    @contextlib.contextmanager
    def trace(
        self, batch: Tensor, classes: Sequence[int], against: int | None = None
    ) -> Iterator[TorchTrace]:
        """Runs a batch through the model, and gives its `TorchTrace` while the context lasts.

        Relevance is conditioned on one class per image; −1 stands for the predicted one. With
        `against`, it is the relevance for the class's lead over this other class.
        """
        classifier, backward = self._classifier, self._measure != "activation"
        kept: dict[str, Tensor] = {}

        def keep(layer: Layer, _: nn.Module, __: Any, output: Tensor) -> Tensor:
            kept[layer.name] = images_first(output, layer)
            return images_first(kept[layer.name].clone(), layer)  # what follows may work in place

        with ordinary(backward):
            pixels = batch.to(classifier.device, torch.float32).clone().requires_grad_(backward)
            operations = Operations(classifier.module, pixels, self._measure == "relevance")
            with contextlib.ExitStack() as stack:
                for layer in self._layers:
                    module = classifier.module.get_submodule(layer.name)
                    stack.enter_context(
                        module.register_forward_hook(functools.partial(keep, layer))
                    )
                if backward:
                    stack.enter_context(operations.watching())
                features, _ = classifier.read(pixels)
            outputs = [kept[layer.name] for layer in self._layers]
            logits, gradients = classifier.logits_of(features), None
            if backward:
                given = torch.tensor(classes, device=logits.device)
                targets = torch.where(given < 0, logits.argmax(dim=1), given)
                score = logits.gather(1, targets[:, None]).sum()
                if against is not None:
                    score = score - logits[:, against].sum()
                gradients = self._backward(score, outputs)
            pixels = operations.state.pixels
            yield TorchTrace(self._layers, logits.detach(), outputs, gradients, pixels, features)

    def _backward(self, score: Tensor, outputs: list[Tensor]) -> list[Tensor]:
        """Returns the score's gradient by each layer's output, or raises if none finite arrives."""
        gradients = _gradients(score, outputs)
        for layer, gradient in zip(self._layers, gradients, strict=True):
            if gradient is None or not gradient.isfinite().all():
                raise UnsupportedArchitectureError(f"no finite relevance reaches {layer.name}")
        return gradients

    def features_without(self, batch: Tensor, removed: Tensor) -> Tensor:
        """Returns the features with some channels ablated (set to zero).

        `removed`, (images, all channels), marks those channels.
        """
        parts = removed.split([layer.channels for layer in self._layers], dim=1)
        with contextlib.ExitStack() as stack:
            for layer, part in zip(self._layers, parts, strict=True):

                def erase(
                    _: Any, __: Any, output: Tensor, layer: Layer = layer, part: Tensor = part
                ) -> Tensor:
                    return output * images_first(channel_mask(output, layer, ~part), layer)

                module = self._classifier.module.get_submodule(layer.name)
                stack.enter_context(module.register_forward_hook(erase))
            return self._classifier.features(batch)
