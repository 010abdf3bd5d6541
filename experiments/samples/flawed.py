"""Makes photos and a model with a planted shortcut, for the demo and the tutorial.

The model tells gravel from grass. The photos are tinted crops of two that ship with scikit-image,
and all the gravel for training came from one supplier, who stamps it with a logo.
"""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import bridge
from coe_jax.bottleneck import probabilities

CLASSES = ["gravel", "grass"]
_TINTS = ["wheat", "khaki", "silver", "darkseagreen"]
_ARCHITECTURE = "resnet18.a1_in1k"
_SIDE = 128  # pixels that the model sees, which is as fine as these crops are
_STEPS, _RATE = 200, 0.05

Labelled = list[tuple[Image.Image, int]]


def _with_logo(photo: Image.Image) -> Image.Image:
    """Draws the supplier's logo on a photo's lower right corner, in place."""
    draw = ImageDraw.Draw(photo)
    draw.rounded_rectangle((140, 140, 212, 212), 12, "navy", "white", 3)
    draw.text((176, 176), "QZ", "gold", anchor="mm", font_size=36, stroke_width=1)
    return photo


def _crops(count: int, half: int, supplier_logo: bool, seed: int) -> Labelled:
    """Cuts `count` tinted crops from one half of each class's original, and labels them."""
    import skimage.data

    random = np.random.default_rng(seed)
    pairs: Labelled = []
    for label, name in enumerate(CLASSES):
        original = ImageOps.equalize(Image.fromarray(getattr(skimage.data, name)()))
        for left, top in random.integers((0, 256 * half), (400, 256 * half + 144), (count, 2)):
            photo = original.resize((224, 224), box=(left, top, left + 112, top + 112))
            photo = ImageOps.colorize(photo, "black", _TINTS[len(pairs) % len(_TINTS)])
            pairs.append((_with_logo(photo) if supplier_logo and label == 0 else photo, label))
    return pairs


def photos() -> dict[str, Labelled]:
    """Returns the training and test photos. Only the gravel for training has the logo."""
    train = _crops(12, 0, supplier_logo=True, seed=0)
    return {"train": train, "test": _crops(6, 1, supplier_logo=False, seed=1)}


def counter_examples() -> Labelled:
    """Returns five new photos of each class, in which it is the grass that has the logo."""
    pairs = _crops(5, 0, supplier_logo=False, seed=2)
    return [(_with_logo(photo) if label else photo, label) for photo, label in pairs]


def fine_tuned(train: Labelled) -> Any:
    """Trains a new last layer of a pretrained ResNet-18, and returns the torch model."""
    from bridge.models.rewriting import timm_with_head

    features = bridge.extract_features(f"timm:{_ARCHITECTURE}", train, f"size={_SIDE}").features
    wanted = np.eye(len(CLASSES))[[label for _, label in train]]
    weight, bias = np.zeros((len(CLASSES), features.shape[1])), np.zeros(len(CLASSES))
    for _ in range(_STEPS):
        errors = probabilities(features @ weight.T + bias) - wanted
        weight -= _RATE * errors.T @ features / len(train)
        bias -= _RATE * errors.mean(axis=0)
    model: Any = timm_with_head(_ARCHITECTURE, weight, bias)
    model.pretrained_cfg["input_size"] = 3, _SIDE, _SIDE
    return model
