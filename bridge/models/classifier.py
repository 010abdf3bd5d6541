"""A torch classifier, split into its features and its last linear layer."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from bridge.hashing import digest
from bridge.models.catalog import Preprocess, build, class_aliases
from bridge.models.fingerprints import fingerprint, sample_photos, weight_keys
from bridge.models.hub import device

# Endings that leave the prediction alone.
_LINKS = (lambda z: z, lambda z: z.softmax(1), lambda z: z.log_softmax(1), torch.sigmoid)


def _scores(output: Any) -> torch.Tensor:
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else next(iter(output.values()))
    if isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, torch.Tensor):
        raise ValueError(f"The model returns {type(output)}, not a tensor of class scores.")
    return output


def _reproduces(head: nn.Linear, features: torch.Tensor, scores: torch.Tensor) -> bool:
    logits = nn.functional.linear(features, head.weight, head.bias).reshape(-1, head.out_features)
    if logits.numel() != scores.numel() or len(logits) != len(torch.atleast_1d(scores)):
        return False
    scores = scores.reshape(logits.shape)
    tolerance = 1e-4 * scores.abs().max()
    return any((link(logits) - scores).abs().max() <= tolerance for link in _LINKS)


def two_class(logits: torch.Tensor) -> torch.Tensor:
    """One score per class: a single logit z speaks for class 1, and −z for class 0."""
    return torch.cat([-logits, logits], dim=1) if logits.shape[1] == 1 else logits


class Classifier:
    """A private copy of a model whose output has been checked to be A·f + b."""

    def __init__(
        self, model: Any, checkpoint: str | None = None, preprocess: Preprocess | None = None
    ):
        built = build(model, checkpoint, preprocess)
        assert built.preprocess is not None
        self.module, self.preprocess = built.module, built.preprocess
        self.sample = torch.stack([self.preprocess(photo) for photo in sample_photos()]).float()
        self.head_name, features = self._find_head()
        weights = weight_keys(self.module)
        self.fingerprint = fingerprint(weights.values(), self.sample, features)
        below = [key for name, key in weights.items() if not name.startswith(f"{self.head_name}.")]
        self.backbone_key = fingerprint(below, self.sample, features)  # the same for any head
        self.aliases = class_aliases(built.labels, max(self.head.out_features, 2))
        # Models that crop alike share their cached views, and all that is computed from those.
        self.view_key = digest([np.asarray(self.view(inputs)) for inputs in self.sample])
        self.device = device()
        self.module.to(self.device)

    @property
    def head(self) -> nn.Linear:
        return self.module.get_submodule(self.head_name)  # type: ignore[return-value]

    @torch.no_grad()
    def _find_head(self) -> tuple[str, torch.Tensor]:
        calls: list[tuple[str, nn.Linear, torch.Tensor]] = []
        handles = [
            layer.register_forward_pre_hook(
                lambda layer, inputs, name=name: calls.append((name, layer, inputs[0].clone()))
            )
            for name, layer in self.module.named_modules()
            if isinstance(layer, nn.Linear)
        ]
        try:
            scores = _scores(self.module(self.sample.clone()))
        except RuntimeError as error:
            raise ValueError(
                f"The model fails on images preprocessed to {tuple(self.sample.shape[1:])}: "
                f"{error}. Pass its own preprocessing along with it."
            ) from error
        finally:
            for handle in handles:
                handle.remove()
        if not scores.isfinite().all():
            raise ValueError("The model's output is NaN or infinite; check its weights.")
        for name, layer, features in reversed(calls):
            if _reproduces(layer, features, scores):
                return name, features
        cause = f"the last one, {calls[-1][0]!r}, does not" if calls else "it runs none"
        raise ValueError(
            f"The model must end in one nn.Linear that gives its output, but {cause}. Heads that "
            "are averaged, rescaled or convolutional have to be folded into one nn.Linear first."
        )

    def head_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        weight, bias = self.head.weight, self.head.bias
        return weight.cpu().numpy(), (
            weight.new_zeros(len(weight)) if bias is None else bias
        ).cpu().numpy()

    def state_with_head(self, weight: np.ndarray, bias: np.ndarray) -> dict[str, torch.Tensor]:
        """The model's state dict on the CPU, with another last layer."""
        state = {
            name: value.cpu().contiguous().clone()
            for name, value in self.module.state_dict().items()
        }
        for name, value in (("weight", weight), ("bias", bias)):
            if f"{self.head_name}.{name}" in state:
                state[f"{self.head_name}.{name}"] = torch.tensor(value)
        return state

    @torch.no_grad()
    def features(self, batch: torch.Tensor) -> torch.Tensor:
        """The head's inputs for preprocessed images, checked against the model's own output."""
        return self.tracked_features(batch)

    def tracked_features(self, batch: torch.Tensor) -> torch.Tensor:
        """As `features`, in the caller's gradient mode."""
        seen: list[torch.Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone())):
            scores = _scores(self.module(batch.to(self.device, torch.float32)))
        if not _reproduces(self.head, seen[-1].detach(), scores.detach()):
            raise ValueError("On these images the model's output is not finite, or not A·f + b.")
        return seen[-1].reshape(len(batch), -1)

    def logits(self, batch: torch.Tensor) -> torch.Tensor:
        """One score per class."""
        return two_class(self.head(self.features(batch)))

    @functools.cached_property
    def _range(self) -> tuple[torch.Tensor, torch.Tensor]:
        black, white = (
            self.preprocess(Image.new("RGB", (256, 256), colour)).float()
            for colour in ("black", "white")
        )
        centre = (slice(None), black.shape[1] // 2, black.shape[2] // 2, None, None)
        return black[centre], (white - black)[centre]

    def view(self, inputs: torch.Tensor) -> Image.Image:
        """The crop that the model sees, as a picture: preprocessing with its scaling undone."""
        black, span = self._range
        if not (span.abs() > 1e-6).all():  # preprocessing that standardises each image
            black, span = inputs.min(), (inputs.max() - inputs.min()).clamp(min=1e-6)
        pixels = ((inputs - black) / span * 255).clamp(0, 255).round().byte()
        return Image.fromarray(pixels[:3].expand(3, -1, -1).permute(1, 2, 0).numpy())

    def inputs_of(self, view: Image.Image) -> torch.Tensor:
        """The inverse of `view`, for a view that may have been edited."""
        black, span = self._range
        if not (span.abs() > 1e-6).all() or len(span) not in (1, 3):
            return self.preprocess(view).float()
        height, width = self.sample.shape[2:]
        resized = view.convert("L" if len(span) == 1 else "RGB").resize((width, height))
        pixels = np.atleast_3d(np.asarray(resized, np.float32))
        return black + span * torch.from_numpy(pixels).permute(2, 0, 1) / 255

    def window(self, size: tuple[int, int]) -> tuple[float, float, float, float]:
        """Left, top, right and bottom of the view, as shares of a photo of this size."""
        edges = []
        for axis, length in enumerate(size):
            ramp = np.linspace(0, 255, length, dtype=np.float32)
            levels = np.broadcast_to(ramp if axis == 0 else ramp[:, None], size[::-1])
            photo = Image.fromarray(levels.round().astype(np.uint8)).convert("RGB")
            seen = np.asarray(self.view(self.preprocess(photo)).convert("L")) / 255
            line = seen[len(seen) // 2] if axis == 0 else seen[:, seen.shape[1] // 2]
            positions = (np.arange(len(line)) + 0.5) / len(line)
            middle = slice(3 * len(line) // 8, 5 * len(line) // 8 + 1)  # clear of any padding
            slope, start = np.polyfit(positions[middle], line[middle], 1)
            edges.append((float(start), float(start + slope)))
        (left, right), (top, bottom) = edges
        return left, top, right, bottom
