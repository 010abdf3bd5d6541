"""Builds a classifier from its name, with its own preprocessing and class names."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image
from torch import nn

from bridge.assumptions import assume
from bridge.checkpoints.files import CheckpointFile
from bridge.checkpoints.records import (
    recorded_architectures,
    recorded_preprocessing,
    recorded_timm_options,
)
from bridge.models.built import Blueprint, Built
from bridge.models.clip import ZeroShot, load_clip
from bridge.models.describing import described
from bridge.models.execution import own_copy, place
from bridge.models.hugging_face import build_hugging_face
from bridge.models.inputs import ModelInputs, Preprocess, given_inputs, own_inputs
from bridge.models.names import ModelChoice, imported
from bridge.models.recipes import Recipe, named_settings
from bridge.photos.calling import PhotoFunction
from bridge.photos.charts import patterns


def _as_recorded(name: str, file: CheckpointFile | None, exists: Callable[[str], bool]) -> str:
    """Returns a model's name, with the tag of its weights if only the checkpoint records that.

    It raises if the checkpoint records another architecture of the same library. Two can have the
    same weights and compute different things.
    """
    recorded = [other for other in recorded_architectures(file) if exists(other)] if file else []
    if file is None or not recorded or not exists(name):
        return name
    same = [other for other in recorded if other.partition(".")[0] == name.partition(".")[0]]
    if not same:
        raise ValueError(
            f"{file.path} records that it was trained as {recorded[0]}, and not as {name}. Name "
            "that architecture as the model; or, if the record is wrong, give a python: factory."
        )
    return name if "." in name else same[0]


def _timm(name: str, blueprint: Blueprint) -> Built:
    """Builds a timm model, with the checkpoint's weights or else its pretrained ones."""
    import timm

    if ":" not in name and not timm.is_model(name):
        raise ValueError(f"timm has no model called {name!r}; see timm.list_models().")
    name, file = _as_recorded(name, blueprint.file, timm.is_model), blueprint.file
    options = recorded_timm_options(file) if file else {}
    try:
        config = timm.models.get_pretrained_cfg(name)
        if file and config and not config.num_classes:  # its pretrained weights have no head
            options.setdefault("num_classes", 2)
        if (
            blueprint.size
            and config
            and config.fixed_input_size
            and not options.get("dynamic_img_size")
        ):
            height, width = blueprint.size
            options.setdefault("img_size", height if height == width else (height, width))
        module = timm.create_model(name, pretrained=file is None, **options)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"timm cannot build {name!r}: {error}") from error
    return Built(module).loaded(blueprint, is_stock=True)


def _torchvision(name: str, blueprint: Blueprint) -> Built:
    """Builds a torchvision model from "ARCHITECTURE[.WEIGHTS]", with its preprocessing."""
    from torchvision import models

    file, (architecture, _, tag) = blueprint.file, name.partition(".")
    available = models.get_model_weights(architecture)
    _as_recorded(architecture, file, models.list_models().__contains__)
    from_scratch = file is not None and (tag.upper() == "NONE" or blueprint.choice.from_scratch)
    if tag and tag.upper() not in available.__members__ and not from_scratch:
        raise ValueError(f"{architecture} has the weights {', '.join(available.__members__)}.")
    weights = available.__members__.get(tag.upper(), available["DEFAULT"])
    # What torchvision sets along with pretrained weights, and a fine-tuned copy keeps.
    options: dict[str, Any] = {} if file else {"weights": weights}
    if file and architecture in ("googlenet", "inception_v3"):
        options = {"transform_input": not from_scratch, "init_weights": False}
    elif file and architecture.startswith("vit_"):
        options = {"image_size": (blueprint.size or weights.meta["min_size"])[0]}
    elif file and blueprint.size and architecture.startswith("maxvit"):
        options = {"input_size": blueprint.size}
    transform = weights.transforms()
    side, mode = transform.crop_size[0], transform.interpolation.value
    mean, std = tuple(transform.mean), tuple(transform.std)
    recipe = Recipe((side, side), side / transform.resize_size[0], "center", mode, mean, std)
    module = models.get_model(architecture, **options)
    built = Built(module, ModelInputs(transform, "torchvision's", recipe))
    built.loaded(blueprint, is_stock=True)
    if file and options.get("transform_input") and not tag:
        built.account.variants.append({"from_scratch": True})
        assume(
            f"{file.name} is taken to be fine-tuned from torchvision's weights, which "
            f"rescale their input. If it was not, name the model torchvision:{architecture}.NONE."
        )
    return built


def _image_tower(name: str, blueprint: Blueprint) -> Built:
    """Builds a zero-shot classifier from an open_clip model, by default of ImageNet's classes."""
    clip, preprocess, tokenizer = load_clip(name, blueprint.size)
    labels = list(blueprint.choice.classes or (names[0] for names in class_aliases(None, 1000)))
    inputs = ModelInputs(preprocess, "open_clip's", described(preprocess))
    return Built(ZeroShot(clip, tokenizer, labels), inputs, labels).loaded(blueprint)


def _factory(name: str, blueprint: Blueprint) -> Built:
    """Imports "MODULE:FACTORY", and builds the model that it gives."""
    return _made(imported(name, "factory"), blueprint)


def _made(factory: Any, blueprint: Blueprint) -> Built:
    """Builds a private copy of a module, or of what a factory function returns.

    Either may be a pair of the module and its preprocessing.
    """
    expected = (
        "The model must be a torch nn.Module, a function without arguments that returns one (with "
        "its preprocessing, if you like), or a JaxClassifier"
    )
    made = factory
    if callable(factory) and not isinstance(factory, nn.Module):
        try:
            made = factory()
        except TypeError as error:
            raise ValueError(
                f"{expected}. Calling the {type(factory).__name__} that was given fails: {error}. "
                "A Keras 3 model is a torch module with KERAS_BACKEND=torch."
            ) from error
    module, preprocess = made if isinstance(made, tuple) else (made, None)
    if not isinstance(module, nn.Module):
        raise ValueError(f"{expected}; not {type(module)}.")
    return Built(own_copy(module), preprocess and ModelInputs(preprocess)).loaded(blueprint)


def _own_labels(module: Any) -> list[str] | None:
    """Returns the class names in a transformers or timm model's configuration, if it has any."""
    if labels := getattr(getattr(module, "config", None), "id2label", None):
        names = [str(labels[output]) for output in sorted(labels)]
        return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names
    return getattr(module, "pretrained_cfg", {}).get("label_names")


_BUILDERS: dict[str, Callable[[str, Blueprint], Built]] = {
    "timm": _timm,
    "torchvision": _torchvision,
    "hf": build_hugging_face,
    "open_clip": _image_tower,
    "python": _factory,
}


def _input_size(
    file: CheckpointFile | None,
    preprocess: Preprocess | None,
    text: str | None,
    photos: Sequence[Image.Image],
) -> tuple[int, ...] | None:
    """Returns the size that the user names, or else the one that a checkpoint was trained at."""
    if (named := named_settings(text).get("size")) or file is None:
        return named
    if preprocess is None:
        return recorded_preprocessing(file).get("size")
    function = PhotoFunction(preprocess, False, photos or patterns(), grey=False)
    return function(function.photo).shape[1:]


def build(
    model: Any,
    checkpoint: str | None,
    preprocess: Preprocess | None,
    choice: ModelChoice,
    photos: Sequence[Image.Image] = (),
) -> Built:
    """Builds a private float32 copy in evaluation mode, from a name, a module or a factory."""
    file = CheckpointFile(checkpoint) if checkpoint else None
    blueprint = Blueprint(file, choice, _input_size(file, preprocess, choice.preprocess, photos))
    if isinstance(model, str):
        source, _, name = model.partition(":")
        built = _BUILDERS[source](name, blueprint)
    else:
        built = _made(model, blueprint)
    module = built.module
    if any(parameter.is_meta for parameter in module.parameters()):
        raise ValueError("The model is on the meta device, so it has no weights.")
    place(module.eval().requires_grad_(False), "cpu")
    inputs = ModelInputs(preprocess) if preprocess else built.inputs or own_inputs(module)
    is_tuned = file is not None or not isinstance(model, str) or model.startswith("python:")
    built.inputs = given_inputs(inputs, module, file, choice.preprocess, is_tuned)
    built.labels = built.labels or _own_labels(module)
    built.account = dataclasses.replace(built.account, may_be_renamed=is_tuned)
    task = getattr(getattr(module, "config", None), "problem_type", None)
    built.multi_label = task == "multi_label_classification"
    return built


def class_aliases(labels: list[str] | None, classes: int) -> list[list[str]]:
    """Returns every name of every class. A thousand unnamed outputs are taken to be ImageNet's."""
    given = labels if labels is not None and len(labels) == classes else None
    if classes == 1000 and (given is None or given[0].startswith(("tench", "n01440764"))):
        from timm.data import ImageNetInfo

        info = ImageNetInfo()
        return [
            [*info.label_name_to_description(synset).split(", "), synset]
            for synset in info.label_names()
        ]
    return [[name] for name in given] if given else [[] for _ in range(classes)]
