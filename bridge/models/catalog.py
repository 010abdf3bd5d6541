"""Builds a classifier from its name, with its own preprocessing and class names."""

import copy
import dataclasses
import functools
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from bridge.assumptions import assume
from bridge.checkpoints.files import CheckpointFile
from bridge.checkpoints.loading import load_weights
from bridge.checkpoints.records import recorded_classes, recorded_timm_options
from bridge.checkpoints.weights import COMPUTED, Weights, listed
from bridge.models.clip import ZeroShot, load_clip
from bridge.models.execution import own_copy, place
from bridge.models.hub import from_hub
from bridge.models.inputs import ModelInputs, Preprocess, given_inputs, own_inputs
from bridge.models.names import ModelChoice
from bridge.models.recipes import Recipe
from bridge.protocols import Account


class Tuning(NamedTuple):
    """A checkpoint, and the user's choices for it."""

    file: CheckpointFile
    choice: ModelChoice


@dataclasses.dataclass
class Built:
    """A module that has been built, with its preprocessing, class names and source of weights."""

    module: nn.Module
    inputs: ModelInputs | None = None
    labels: list[str] | None = None
    multi_label: bool = False
    original: str | None = None  # the file that its weights came from, if that is at hand
    absent: list[str] = dataclasses.field(default_factory=list)  # tensors that the file lacks
    account: Account = dataclasses.field(default_factory=Account)

    def account_for(self, weights: Weights, translated: list[str]) -> None:
        """Records which of a checkpoint's tensors were used and left out, and its class names.

        `translated` are the tensors that a library has found a place for under other names.
        """
        left_out = weights.left_out(translated)
        weights.state_assumptions(left_out)
        self.original, self.labels = weights.file.path, recorded_classes(weights.file)
        where = f" under {weights.copy.root!r}" if weights.copy.root else ""
        count = len(weights.copy.names) + len(translated)
        self.account = Account(
            weights=f"{count} tensors{where} in {weights.file.name}",
            left_out=left_out,
            is_nested=any(stored.holder for stored in weights.file.tensors.values()),
            variants=[{"weights": part} for part in weights.other_parts],
        )


def _with_checkpoint(built: Built, tuning: Tuning | None) -> Built:
    """Loads the checkpoint, if there is one, into the built module."""
    if tuning is not None:
        weights = Weights(tuning.file, built.module.float().state_dict(), tuning.choice.weights)
        built.absent = load_weights(built.module, weights)
        built.account_for(weights, [])
    return built


def _timm(name: str, tuning: Tuning | None) -> Built:
    """Builds a timm model, with the checkpoint's weights or else its pretrained ones."""
    import timm

    if ":" not in name and not timm.is_model(name):
        raise ValueError(f"timm has no model called {name!r}; see timm.list_models().")
    options = recorded_timm_options(tuning.file) if tuning else {}
    try:
        module = timm.create_model(name, pretrained=tuning is None, **options)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"timm cannot build {name!r}: {error}") from error
    return _with_checkpoint(Built(module), tuning)


def _torchvision(name: str, tuning: Tuning | None) -> Built:
    """Builds a torchvision model from "ARCHITECTURE[.WEIGHTS]", with its preprocessing."""
    from torchvision import models

    architecture, _, tag = name.partition(".")
    available = models.get_model_weights(architecture)
    from_scratch = tuning is not None and (tag.upper() == "NONE" or tuning.choice.from_scratch)
    if tag and tag.upper() not in available.__members__ and not from_scratch:
        raise ValueError(f"{architecture} has the weights {', '.join(available.__members__)}.")
    weights = available.__members__.get(tag.upper(), available["DEFAULT"])
    # What torchvision sets along with pretrained weights, and a fine-tuned copy keeps.
    options: dict[str, Any] = {} if tuning else {"weights": weights}
    if tuning and architecture in ("googlenet", "inception_v3"):
        options = {"transform_input": not from_scratch, "init_weights": False}
    elif tuning and architecture.startswith("vit_"):
        options = {"image_size": weights.meta["min_size"][0]}
    transform = weights.transforms()
    side, mode = transform.crop_size[0], transform.interpolation.value
    recipe = Recipe(
        (side, side), side / transform.resize_size[0], "center", mode, transform.mean, transform.std
    )
    module = models.get_model(architecture, **options)
    built = _with_checkpoint(Built(module, ModelInputs(transform, "torchvision's", recipe)), tuning)
    if tuning and options.get("transform_input") and not tag:
        built.account.variants.append({"from_scratch": True})
        assume(
            f"{tuning.file.name} is taken to be fine-tuned from torchvision's weights, which "
            f"rescale their input. If it was not, name the model torchvision:{architecture}.NONE."
        )
    return built


def _check_loaded(source: str, report: dict[str, Any]) -> None:
    """Raises if transformers' loading report lists a weight as missing or of the wrong shape."""
    if untrained := sorted(report["missing_keys"]) + sorted(report["mismatched_keys"]):
        raise ValueError(
            f"{source} has no trained weights that fit {untrained[0]}, "
            "so it is not a whole image classifier of this architecture."
        )


def _hugging_face(name: str, tuning: Tuning | None) -> Built:
    """Builds a transformers image classifier, and checks that no weight is missing or spare."""
    from transformers import AutoModelForImageClassification
    from transformers.utils import SAFE_WEIGHTS_NAME, cached_file

    has_adapter = os.path.exists(os.path.join(name, "adapter_config.json"))
    if has_adapter and importlib.util.find_spec("peft") is None:
        raise ValueError(f"{name} holds an adapter. Merge it first, or install peft.")
    module, report = from_hub(AutoModelForImageClassification, name, output_loading_info=True)
    if tuning is not None:
        return _hugging_face_tuned(module, tuning)
    _check_loaded(name, report)
    if spare := sorted(key for key in report["unexpected_keys"] if not COMPUTED.search(key)):
        if not all("pooler." in key or "mask_token" in key for key in spare):
            raise ValueError(
                f"{name} holds {listed(spare)}, for which {type(module).__name__} has no place. "
                "Give a python: factory that builds your own class."
            )
        assume(f"Left out of the model's file, as used only in pretraining: {listed(spare)}.")
    options = {"local_files_only": True, "_raise_exceptions_for_connection_errors": False}
    original = cached_file(
        name, SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False, **options
    )
    return Built(module, original=original)


def _hugging_face_tuned(base: Any, tuning: Tuning) -> Built:
    """Builds a model of the same architecture as `base`, with a checkpoint's weights.

    transformers renames weights between releases, and only `from_pretrained` translates them.
    """
    weights = Weights(tuning.file, base.state_dict(), tuning.choice.weights)
    used, unplaced = weights.used(), weights.unplaced()
    head = [name for name, layer in base.named_modules() if isinstance(layer, nn.Linear)][-1]
    config = copy.deepcopy(base.config)
    if (stored := used.get(f"{head}.weight")) is not None:
        config.num_labels = len(stored)
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    module, report = from_hub(
        type(base), None, config=config, state_dict=used | unplaced, **options
    )
    if spare := sorted(report["unexpected_keys"]):
        raise ValueError(weights.refusal(spare))
    _check_loaded(tuning.file.path, report)
    built = Built(module)
    built.account_for(weights, list(unplaced))
    module.name_or_path = base.name_or_path
    return built


def _image_tower(name: str, tuning: Tuning | None, classes: Sequence[str] | None) -> Built:
    """Builds a zero-shot classifier from an open_clip model, by default of ImageNet's classes."""
    clip, preprocess, tokenizer = load_clip(name)
    labels = list(classes or (names[0] for names in class_aliases(None, 1000)))
    built = Built(ZeroShot(clip, tokenizer, labels), ModelInputs(preprocess, "open_clip's"), labels)
    return _with_checkpoint(built, tuning)


def _factory(name: str, tuning: Tuning | None) -> Built:
    """Imports "MODULE:FACTORY", and builds the model that it gives."""
    # Installed commands do not search the current folder, where a user's model file usually is.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot import the factory {name!r}: {error}") from error
    return _made(factory, tuning)


def _made(factory: Any, tuning: Tuning | None) -> Built:
    """Builds a private copy of a module, or of what a factory function returns.

    Either may be a pair of the module and its preprocessing.
    """
    made = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
    module, preprocess = made if isinstance(made, tuple) else (made, None)
    if not isinstance(module, nn.Module):
        raise ValueError(
            f"The model must be an nn.Module, or one and its preprocessing, not {type(module)}."
        )
    return _with_checkpoint(Built(own_copy(module), preprocess and ModelInputs(preprocess)), tuning)


def _own_labels(module: Any) -> list[str] | None:
    """Returns the class names in a transformers or timm model's configuration, if it has any."""
    if labels := getattr(getattr(module, "config", None), "id2label", None):
        names = [str(labels[output]) for output in sorted(labels)]
        return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names
    return getattr(module, "pretrained_cfg", {}).get("label_names")


_BUILDERS: dict[str, Callable[[str, Tuning | None], Built]] = {
    "timm": _timm,
    "torchvision": _torchvision,
    "hf": _hugging_face,
    "python": _factory,
}


def build(
    model: Any, checkpoint: str | None, preprocess: Preprocess | None, choice: ModelChoice
) -> Built:
    """Builds a private float32 copy in evaluation mode, from a name, a module or a factory."""
    tuning = Tuning(CheckpointFile(checkpoint), choice) if checkpoint else None
    if isinstance(model, str):
        source, _, name = model.partition(":")
        tower = functools.partial(_image_tower, classes=choice.classes)
        built = (tower if source == "open_clip" else _BUILDERS[source])(name, tuning)
    else:
        built = _made(model, tuning)
    module = built.module
    if any(parameter.is_meta for parameter in module.parameters()):
        raise ValueError("The model is on the meta device, so it has no weights.")
    place(module.eval().requires_grad_(False), "cpu")
    inputs = ModelInputs(preprocess) if preprocess else built.inputs or own_inputs(module)
    is_tuned = tuning is not None or not isinstance(model, str) or model.startswith("python:")
    built.inputs = given_inputs(inputs, module, tuning and tuning.file, choice.preprocess, is_tuned)
    built.labels = built.labels or _own_labels(module)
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
