"""Building a classifier from its name, with its own preprocessing and class names."""

import copy
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import nn

from bridge.assumptions import assume
from bridge.models.checkpoints import load_weights, read_weights, without_prefix
from bridge.models.execution import own_copy
from bridge.models.hub import from_hub, image_processor

Preprocess = Callable[[Image.Image], torch.Tensor]


class Built(NamedTuple):
    module: nn.Module
    preprocess: Preprocess | None = None
    labels: list[str] | None = None
    multi_label: bool = False


def _timm(name: str, checkpoint: str | None) -> Built:
    import timm

    if ":" not in name and not timm.is_model(name):
        raise ValueError(f"timm has no model called {name!r}; see timm.list_models().")
    try:
        module = timm.create_model(name, pretrained=checkpoint is None)
    except RuntimeError as error:
        raise ValueError(f"timm cannot build {name!r}: {error}") from error
    return _with_checkpoint(Built(module), checkpoint)


def _torchvision(name: str, checkpoint: str | None) -> Built:
    from torchvision import models

    architecture, _, tag = name.partition(".")
    available = models.get_model_weights(architecture)
    if tag and tag.upper() not in available.__members__:
        raise ValueError(f"{architecture} has the weights {', '.join(available.__members__)}.")
    weights = available[tag.upper() or "DEFAULT"]
    # What torchvision sets along with pretrained weights, and a fine-tuned copy keeps.
    options: dict[str, Any] = {} if checkpoint else {"weights": weights}
    if checkpoint and architecture in ("googlenet", "inception_v3"):
        options = {"transform_input": True, "init_weights": False}
        assume(
            f"Assuming that {os.path.basename(checkpoint)} was fine-tuned from torchvision's "
            "weights, which rescale their input. If it was trained from scratch, give a python: "
            "factory as the model."
        )
    elif checkpoint and architecture.startswith("vit_"):
        options = {"image_size": weights.meta["min_size"][0]}
    module = models.get_model(architecture, **options)
    return _with_checkpoint(Built(module, weights.transforms()), checkpoint)


def _hugging_face(name: str, checkpoint: str | None) -> Built:
    from transformers import AutoModelForImageClassification

    module, report = from_hub(AutoModelForImageClassification, name, output_loading_info=True)
    if checkpoint is not None:
        module, report = _hugging_face_tuned(module, checkpoint)
    if untrained := sorted(report["missing_keys"]) + sorted(report["mismatched_keys"]):
        raise ValueError(
            f"{checkpoint or name} has no trained weights that fit {untrained[0]}, "
            "so it is not a whole image classifier of this architecture."
        )
    return Built(module, image_processor(name))


def _hugging_face_tuned(module: Any, checkpoint: str) -> Any:
    # transformers renames weights between releases, and only from_pretrained translates them.
    expected = module.state_dict()
    weights = without_prefix(read_weights(checkpoint), expected)
    head = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)][-1]
    config = copy.deepcopy(module.config)
    if (stored := weights.get(f"{head}.weight")) is not None:
        config.num_labels = len(stored)
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    return from_hub(type(module), None, config=config, state_dict=weights, **options)


def _factory(name: str, checkpoint: str | None) -> Built:
    # Installed commands do not search the current folder, where a user's model file usually is.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot import the factory {name!r}: {error}") from error
    return _made(factory, checkpoint)


def _made(factory: Any, checkpoint: str | None) -> Built:
    made = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
    module, preprocess = made if isinstance(made, tuple) else (made, None)
    if not isinstance(module, nn.Module):
        raise ValueError(
            f"The model must be an nn.Module, or one and its preprocessing, not {type(module)}."
        )
    return _with_checkpoint(Built(own_copy(module), preprocess), checkpoint)


def _with_checkpoint(built: Built, checkpoint: str | None) -> Built:
    if checkpoint is not None:
        load_weights(built.module.float(), read_weights(checkpoint), checkpoint)
    return built


def _own_preprocess(module: Any) -> Preprocess:
    import timm

    if hasattr(module, "pretrained_cfg"):
        return timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    if getattr(module, "name_or_path", None):
        return image_processor(module.name_or_path)
    assume(
        "The model came without preprocessing, so ImageNet's is used: a centre crop of 224 "
        "pixels, normalised. If it was trained with another, pass that along with the model."
    )
    return timm.data.create_transform(224)


def _own_labels(module: Any) -> list[str] | None:
    if labels := getattr(getattr(module, "config", None), "id2label", None):
        names = [str(labels[output]) for output in sorted(labels)]
        return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names
    return getattr(module, "pretrained_cfg", {}).get("label_names")


_BUILDERS = {"timm": _timm, "torchvision": _torchvision, "hf": _hugging_face, "python": _factory}


def build(model: Any, checkpoint: str | None, preprocess: Preprocess | None) -> Built:
    """A private float32 copy in evaluation mode, from a name, a module or a factory."""
    if isinstance(model, str):
        source, _, name = model.partition(":")
        built = _BUILDERS[source](name, checkpoint)
    else:
        built = _made(model, checkpoint)
    if any(parameter.is_meta for parameter in built.module.parameters()):
        raise ValueError("The model is on the meta device, so it has no weights.")
    module = built.module.float().cpu().eval()
    for parameter in module.parameters():
        parameter.requires_grad = False
    preprocess = preprocess or built.preprocess or _own_preprocess(module)
    task = getattr(getattr(module, "config", None), "problem_type", None)
    return Built(module, preprocess, _own_labels(module), task == "multi_label_classification")


def class_aliases(labels: list[str] | None, classes: int) -> list[list[str]]:
    """Every name of every class. A thousand unnamed outputs are taken to be ImageNet's."""
    given = labels if labels is not None and len(labels) == classes else None
    if classes == 1000 and (given is None or given[0].startswith(("tench", "n01440764"))):
        from timm.data import ImageNetInfo

        info = ImageNetInfo()
        return [
            [*info.label_name_to_description(synset).split(", "), synset]
            for synset in info.label_names()
        ]
    return [[name] for name in given] if given else [[] for _ in range(classes)]
