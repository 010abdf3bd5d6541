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
from bridge.models.describing import described
from bridge.models.hub import saved_processor, usual_processor
from bridge.models.recipes import EXAMPLE, NEEDED, Recipe, named_settings

Preprocess = Callable[[Image.Image], torch.Tensor]

YOURS = "your own function"


class ModelInputs(NamedTuple):
    """A model's preprocessing function, with its source and whether it is only assumed."""

    function: Preprocess
    source: str = YOURS
    recipe: Recipe | None = None  # what the function does, if that is known
    is_assumed: bool = False  # the model may have been fine-tuned with another
    is_blind_guess: bool = False  # nothing that came with the model says so


def _runs(module: nn.Module, *shape: int) -> bool:
    """Says whether a model takes inputs of this shape."""
    try:
        module(torch.zeros(2, *shape))
    except (RuntimeError, ValueError, AssertionError):
        return False
    return True


def _of_transformers(module: Any) -> ModelInputs:
    """Returns a transformers model's image processor, or else the usual one of its architecture."""
    if function := saved_processor(module.name_or_path):
        return ModelInputs(function, "its image processor's", described(function))
    usual = usual_processor(module.config)
    recipe = (usual and described(usual)) or Recipe()
    side = getattr(module.config, "image_size", None)
    if isinstance(side, int) and not _runs(
        module, getattr(module.config, "num_channels", 3), *recipe.size
    ):
        recipe = dataclasses.replace(recipe, size=(side, side))
    source = "its architecture's usual one, for want of any"
    return ModelInputs(recipe.function(), source, recipe, is_blind_guess=True)


def own_inputs(module: Any) -> ModelInputs:
    """Returns the preprocessing that timm or transformers gives a module, or else ImageNet's."""
    if hasattr(module, "pretrained_cfg"):
        from timm.data import resolve_model_data_config

        config = resolve_model_data_config(module)
        values = (config[key] for key in ("crop_pct", "crop_mode", "interpolation", "mean", "std"))
        recipe = Recipe(config["input_size"][1:], *values)
        return ModelInputs(recipe.function(), "timm's", recipe)
    if getattr(module, "name_or_path", None):
        return _of_transformers(module)
    source = "ImageNet's, for want of any"
    return ModelInputs(Recipe().function(), source, Recipe(), is_blind_guess=True)


def _takes_grey(module: nn.Module, recipe: Recipe) -> bool:
    """Says whether the model needs inputs of one channel. It may turn colours to grey itself."""
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    return first is not None and first.in_channels == 1 and not _runs(module, 3, *recipe.size)


def changed_function(own: ModelInputs, recipe: Recipe) -> Preprocess:
    """Returns the function of a changed recipe. The model's own resizes, if that is unchanged."""
    if own.recipe is None or own.recipe.resizing != recipe.resizing:
        return recipe.function()
    return own.function if recipe == own.recipe else recipe.rescaled(own.function, own.recipe)


def _to_change(own: ModelInputs, text: str) -> ModelInputs:
    """Returns the inputs with the recipe that `text` changes, or raises if they have none."""
    if recipe := own.recipe or described(own.function):
        return own._replace(recipe=recipe)
    if unnamed := [name for name in NEEDED if name not in named_settings(text)]:
        raise ValueError(
            f"The model's preprocessing is {own.source}, which does more than the settings of "
            f"--preprocess describe, so they cannot change a part of it. Name {', '.join(unnamed)} "
            "too, which replaces it whole; or leave --preprocess out."
        )
    return own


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
    if text is not None:
        own = _to_change(own, text)
    elif own.recipe is None:
        return own
    recipe, source, is_blind_guess = own.recipe or Recipe(), own.source, own.is_blind_guess
    if file and own.source != YOURS and (recorded := recorded_preprocessing(file)):
        recipe, source = dataclasses.replace(recipe, **recorded), f"as {file.name} records it"
        is_blind_guess = False
    if text is not None:
        recipe, source, is_blind_guess = recipe.changed(text), "as chosen", False
    if _takes_grey(module, recipe):
        recipe = dataclasses.replace(recipe, grey=True)
    if text is None and (is_blind_guess or (recipe.grey and source == own.source)):
        assume(
            f"The model came without its preprocessing, so this is used: {recipe}. If it was "
            f"trained with another, pass that along with the model, or as in {EXAMPLE}."
        )
    is_assumed = (is_tuned or is_blind_guess) and text is None
    return ModelInputs(changed_function(own, recipe), source, recipe, is_assumed, is_blind_guess)
