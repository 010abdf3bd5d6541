"""Works out a model's preprocessing, where it comes from, and whether it is only assumed."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import nn

from bridge.assumptions import assume
from bridge.checkpoints.files import CheckpointFile
from bridge.checkpoints.records import recorded_preprocessing
from bridge.models.hub import image_processor
from bridge.models.recipes import EXAMPLE, Recipe

Preprocess = Callable[[Image.Image], torch.Tensor]

YOURS, IMAGENET = "your own function", "ImageNet's, for want of any"


class ModelInputs(NamedTuple):
    """A model's preprocessing function, with its source and whether it is only assumed."""

    function: Preprocess
    source: str = YOURS
    recipe: Recipe | None = None  # what the function does, unless it is the user's
    is_assumed: bool = False


def own_inputs(module: Any) -> ModelInputs:
    """Returns the preprocessing that timm or transformers gives a module, or else ImageNet's."""
    if hasattr(module, "pretrained_cfg"):
        from timm.data import resolve_model_data_config

        config = resolve_model_data_config(module)
        values = (config[key] for key in ("crop_pct", "crop_mode", "interpolation", "mean", "std"))
        recipe = Recipe(config["input_size"][1:], *values)
        return ModelInputs(recipe.function(), "timm's", recipe)
    if getattr(module, "name_or_path", None):
        function = image_processor(module.name_or_path)
        black, white = (function(Image.new("RGB", (256, 256), c)) for c in ("black", "white"))
        std = 1 / (white - black)[:, 0, 0]
        mean, spread = tuple((-black[:, 0, 0] * std).tolist()), tuple(std.tolist())
        recipe = Recipe(tuple(black.shape[1:]), 1, "squash", "bilinear", mean, spread)
        return ModelInputs(function, "its image processor's", recipe)
    return ModelInputs(Recipe().function(), IMAGENET, Recipe())


def _takes_grey(module: nn.Module, recipe: Recipe) -> bool:
    """Says whether the model needs inputs of one channel, and fails on three."""
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is None or first.in_channels != 1:
        return False
    try:
        module(torch.zeros(2, 3, *recipe.size))  # it may turn colours to grey itself
    except (RuntimeError, ValueError):
        return True
    return False


def given_inputs(
    own: ModelInputs,
    module: nn.Module,
    file: CheckpointFile | None,
    text: str | None,
    is_tuned: bool,
) -> ModelInputs:
    """Returns the model's preprocessing, changed by its checkpoint's records and then by `text`.

    `text` holds the user's changes. Without any, the preprocessing of a model that `is_tuned`
    counts as assumed.
    """
    if own.recipe is None and text is None:
        return own
    recipe, source = own.recipe or Recipe(), own.source
    if file and (recorded := recorded_preprocessing(file)):
        recipe, source = dataclasses.replace(recipe, **recorded), f"as {file.name} records it"
    if text is not None:
        recipe, source = recipe.changed(text), "as chosen"
    if _takes_grey(module, recipe):
        recipe = dataclasses.replace(recipe, grey=True)
    if text is None and (source == IMAGENET or (recipe.grey and source == own.source)):
        assume(
            f"The model came without its preprocessing, so this is used: {recipe}. If it was "
            f"trained with another, pass that along with the model, or as in {EXAMPLE}."
        )
    function = own.function if recipe == own.recipe else recipe.function()
    return ModelInputs(function, source, recipe, is_assumed=is_tuned and text is None)
