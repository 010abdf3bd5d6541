"""Builds transformers' image classifiers, from the hub, a folder or a checkpoint."""

import copy
import importlib.util
from pathlib import Path
from typing import Any

from torch import nn

from bridge.assumptions import assume
from bridge.checkpoints.pickled_modules import check_same_layers
from bridge.checkpoints.weights import COMPUTED, Weights, listed
from bridge.models.built import Blueprint, Built
from bridge.models.hub import from_hub


def _check_folder(folder: Path) -> None:
    """Raises for a local folder that holds no whole model, and says what to give instead."""
    if (folder / "adapter_config.json").exists():
        if importlib.util.find_spec("peft") is None:
            raise ValueError(f"{folder} holds an adapter. Merge it first, or install peft.")
    elif not (folder / "config.json").exists() and (saved := sorted(folder.glob("*/config.json"))):
        names = listed(f"hf:{config.parent}" for config in saved)
        raise ValueError(f"{folder} holds no model itself. Name one of those in it: {names}.")


def _check_loaded(source: str, report: dict[str, Any]) -> None:
    """Raises if transformers' loading report lists a weight as missing or of the wrong shape."""
    if untrained := sorted(report["missing_keys"]) + sorted(report["mismatched_keys"]):
        raise ValueError(
            f"{source} has no trained weights that fit {untrained[0]}, "
            "so it is not a whole image classifier of this architecture."
        )


def build_hugging_face(name: str, blueprint: Blueprint) -> Built:
    """Builds a transformers image classifier, and checks that no weight is missing or spare."""
    from transformers import AutoModelForImageClassification
    from transformers.utils import SAFE_WEIGHTS_NAME, cached_file

    _check_folder(Path(name))
    module, report = from_hub(AutoModelForImageClassification, name, output_loading_info=True)
    if blueprint.file is not None:
        weights = Weights(blueprint.file, module.state_dict(), blueprint.choice.weights)
        return _tuned(module, weights, blueprint.size)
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


def _tuned(base: Any, weights: Weights, size: tuple[int, ...] | None) -> Built:
    """Builds a model of the same architecture as `base`, with a checkpoint's weights.

    transformers renames weights between releases, and only `from_pretrained` translates them.
    """
    used, unplaced = weights.used(), weights.unplaced()
    head = [name for name, layer in base.named_modules() if isinstance(layer, nn.Linear)][-1]
    config = copy.deepcopy(base.config)
    if (stored := used.get(f"{head}.weight")) is not None:
        config.num_labels = len(stored)

    def load() -> tuple[Any, dict[str, Any]]:
        options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        return from_hub(type(base), None, config=config, state_dict=used | unplaced, **options)

    module, report = load()
    if report["mismatched_keys"] and size:  # its position embeddings are those of another size
        config.image_size = size[0] if size[0] == size[1] else list(size)
        module, report = load()
    if spare := sorted(report["unexpected_keys"]):
        raise ValueError(weights.refusal(spare))
    _check_loaded(weights.file.path, report)
    built = Built(module)
    built.account_for(weights, list(unplaced))
    check_same_layers(module, weights)
    module.name_or_path = base.name_or_path
    return built
