"""Turns what a user gives as a model into a `Classifier`. Importing this needs no torch."""

from collections.abc import Sequence
from typing import Any

from PIL import Image

from bridge.errors import require_bridge
from bridge.models.names import ModelChoice, check_model
from bridge.protocols import Classifier


def load_classifier(
    model: Any,
    checkpoint: str | None,
    preprocess: Any,
    choice: ModelChoice,
    photos: Sequence[Image.Image] = (),
) -> Classifier:
    """Returns a `Classifier` for a model's name, a module or a factory.

    A model that implements the protocol itself is returned as it is. Any other is loaded as a torch
    model, and tried on `photos`, which are a few of the user's.
    """
    if hasattr(model, "deciding_layer"):
        if checkpoint or preprocess or any(choice):
            raise ValueError(
                f"A {type(model).__name__} has its own weights, preprocessing and output, so none "
                "can be given or chosen beside it."
            )
        return model
    check_model(model, checkpoint, choice)
    require_bridge()
    from bridge.torch_classifier import TorchClassifier

    return TorchClassifier(model, checkpoint, preprocess, choice, photos)
