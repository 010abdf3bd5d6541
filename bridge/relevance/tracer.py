"""One pass through a classifier that scores every channel of the chosen layers."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.functional import gaussian_blur

from bridge.errors import UnsupportedArchitectureError
from bridge.models.classifier import Classifier, two_class
from bridge.relevance.channels import MAP_SIZE, Layer
from bridge.relevance.layers import channel_maps, channel_mask, channel_totals
from bridge.relevance.rules import RuledModel

_BLUR_KERNEL = 19


@dataclasses.dataclass
class Trace:
    """A batch's pass. `heatmaps` works only inside the `Tracer.trace` block that gave it."""

    layers: Sequence[Layer]
    logits: Tensor
    outputs: list[Tensor]
    gradients: list[Tensor] | None  # None when tracing activations
    pixels: Tensor
    features: Tensor  # the head's inputs

    def values(self, index: int) -> Tensor:
        """A layer's relevance, or its activation, in the shape of its output."""
        output = self.outputs[index].detach()
        return output if self.gradients is None else output * self.gradients[index]

    def scores(self) -> Tensor:
        """(images, all channels). Relevance is a share of its layer's ℓ1 norm on that image."""
        totals = [channel_totals(self.values(i), layer) for i, layer in enumerate(self.layers)]
        if self.gradients is not None:
            totals = [nn.functional.normalize(total, p=1, eps=1e-30) for total in totals]
        return torch.cat(totals, dim=1)

    def activations(self) -> Tensor:
        """(images, all channels), summed over space."""
        pairs = zip(self.outputs, self.layers, strict=True)
        return torch.cat([channel_totals(output.detach(), layer) for output, layer in pairs], dim=1)

    def maps(self, index: int) -> Tensor:
        """(images, channels, height, width): where in its own map each channel's score lies."""
        return channel_maps(self.values(index), self.layers[index], self.pixels.shape[2:])

    def _projected(self, index: int, directions: Tensor) -> Tensor:
        output = self.outputs[index]
        score = (self.features.reshape(len(output), -1) * directions.to(output.device)).sum()
        (gradient,) = torch.autograd.grad(score, output, retain_graph=True)
        return output.detach() * gradient

    def projected_maps(self, index: int, directions: Tensor) -> Tensor:
        """(images, height, width): the relevance of a layer's places for `directions`·features."""
        relevance = self._projected(index, directions)
        return channel_maps(relevance, self.layers[index], self.pixels.shape[2:]).sum(dim=1)

    def projected_totals(self, index: int, directions: Tensor) -> Tensor:
        """(images, channels): the same for a layer's channels."""
        return channel_totals(self._projected(index, directions), self.layers[index])

    def _through(self, index: int, channels: Sequence[int]) -> Tensor:
        """The layer's gradient in one channel per image, and zero in the others."""
        assert self.gradients is not None
        layer, output = self.layers[index], self.outputs[index]
        chosen = nn.functional.one_hot(torch.tensor(channels), layer.channels)
        return self.gradients[index] * channel_mask(output, layer, chosen)

    def inflows(self, index: int, channels: Sequence[int]) -> Tensor:
        """(images, the previous layer's channels): each one's share of one channel's relevance.

        Biases, and paths that go round the previous layer, take the rest.
        """
        output, source = self.outputs[index], self.outputs[index - 1]
        start = self._through(index, channels)
        (gradient,) = torch.autograd.grad(
            output, source, start, retain_graph=True, materialize_grads=True
        )
        own = (start * output.detach()).flatten(1).sum(dim=1, keepdim=True)
        return channel_totals(source.detach() * gradient, self.layers[index - 1]) / own

    def heatmaps(self, index: int, channels: Sequence[int]) -> Tensor:
        """(images, height, width): the pixels' relevance through one channel per image, blurred.

        It starts from the channel's relevance; started from its activation it can be inverted.
        When tracing activations, this is the channel's own map.
        """
        if self.gradients is None:
            return self.maps(index)[list(range(len(channels))), list(channels)]
        (relevance,) = torch.autograd.grad(
            self.outputs[index], self.pixels, self._through(index, channels), retain_graph=True
        )
        kernel = min(_BLUR_KERNEL, 2 * min(relevance.shape[2:]) - 1)
        return gaussian_blur(relevance.sum(dim=1), [kernel, kernel])


def shrink(maps: Tensor, size: int = MAP_SIZE) -> Tensor:
    """(maps, size, size), each scaled so that its largest magnitude is 1."""
    resized = nn.functional.interpolate(
        maps[:, None], (size, size), mode="bilinear", antialias=True
    )
    return nn.functional.normalize(resized[:, 0], p=torch.inf, dim=(1, 2), eps=1e-30)  # type: ignore[arg-type]


def patch_maps(maps: Tensor) -> Any:
    """The positive part as bytes. A map without one, like a class token's, is the whole image."""
    # Strided shortcuts leave relevance on every other position only; the blur closes the gaps.
    smooth = gaussian_blur(shrink(maps.clamp(min=0)), [5, 5], [0.9, 0.9])
    peaks = smooth.amax(dim=(1, 2), keepdim=True)
    return (torch.where(peaks > 0, smooth / peaks, 1) * 255).round().byte().cpu().numpy()


class Tracer:
    """Scores channels by relevance or by activation. The classifier itself is not changed."""

    def __init__(self, classifier: Classifier, layers: Sequence[Layer], relevance: bool):
        self._classifier, self._layers = classifier, layers
        sample = classifier.sample.to(classifier.device)
        self._ruled = None
        if relevance:
            self._ruled = RuledModel(classifier.module, classifier.head_name, sample)
            expected = classifier.logits(sample[:1])
            with self.trace(sample[:1], [0]) as trace:
                if (trace.logits - expected).abs().max() > 2e-3 * expected.abs().max():
                    raise UnsupportedArchitectureError("applying them changes its logits")

    @contextlib.contextmanager
    def trace(
        self, batch: Tensor, classes: Sequence[int], against: int | None = None
    ) -> Iterator[Trace]:
        """Relevance is conditioned on one class per image; −1 stands for the predicted one.

        With `against`, it is that of the class's lead over this other class.
        """
        ruled = self._ruled
        module = self._classifier.module if ruled is None else ruled.module
        kept: dict[nn.Module, Tensor] = {}
        read: dict[nn.Module, Any] = {}

        def keep(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            read[layer], kept[layer] = inputs, output
            return output.clone()  # what follows may work in place

        names = [*(layer.name for layer in self._layers), self._classifier.head_name]
        watched = [module.get_submodule(name) for name in names]
        pixels = batch.detach().to(self._classifier.device, torch.float32)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(ruled is not None))
            if ruled is not None:
                stack.enter_context(ruled.ruled())
            for layer in dict.fromkeys(watched):
                stack.enter_context(layer.register_forward_hook(keep))
            if ruled is None:
                module(pixels.clone())
            else:
                ruled.forward(pixels.requires_grad_().clone())
            *outputs, logits = (kept[layer] for layer in watched)
            logits = two_class(logits.reshape(len(pixels), -1))
            gradients = None
            if ruled is not None:
                pixels = ruled.pixels
                given = torch.tensor(classes, device=logits.device)
                targets = torch.where(given < 0, logits.argmax(dim=1), given)
                score = logits.gather(1, targets[:, None]).sum()
                if against is not None:
                    score = score - logits[:, against].sum()
                gradients = self._backward(score, outputs)
            yield Trace(
                self._layers, logits.detach(), outputs, gradients, pixels, read[watched[-1]][0]
            )

    def _backward(self, score: Tensor, outputs: list[Tensor]) -> list[Tensor]:
        for layer, output in zip(self._layers, outputs, strict=True):
            if not output.requires_grad:
                raise UnsupportedArchitectureError(f"no gradient is recorded for {layer.name}")
        if not score.requires_grad:
            raise UnsupportedArchitectureError("its forward pass runs under torch.no_grad")
        gradients = torch.autograd.grad(score, outputs, retain_graph=True, allow_unused=True)
        for layer, gradient in zip(self._layers, gradients, strict=True):
            if gradient is None or not gradient.isfinite().all():
                raise UnsupportedArchitectureError(f"no finite relevance reaches {layer.name}")
        return list(gradients)

    def logits_without(self, image: Tensor, removed: Tensor) -> Tensor:
        """(trials, classes): one image's logits with each row of `removed` channels set to zero."""
        parts = removed.split([layer.channels for layer in self._layers], dim=1)
        with contextlib.ExitStack() as stack:
            for layer, part in zip(self._layers, parts, strict=True):

                def erase(
                    _: Any, __: Any, y: Tensor, layer: Layer = layer, part: Tensor = part
                ) -> Tensor:
                    return y * channel_mask(y, layer, ~part)

                module = self._classifier.module.get_submodule(layer.name)
                stack.enter_context(module.register_forward_hook(erase))
            return self._classifier.logits(image.expand(len(removed), -1, -1, -1).clone())
