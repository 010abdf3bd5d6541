"""Opening a work folder of format version 1."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from bridge.progress import logger
from coe_jax.bottleneck.targets import PAPER_POWER
from coe_jax.files import ReadOnlyError

from ..inputs.classes import Classes
from ..inputs.folders import list_splits
from ..workdir.names import ATLAS_FILE, MODEL_FILE
from ..workdir.settings import FitInputs, FitOptions, Settings
from ..workdir.staleness import Change
from .chain.index import AtlasIndex
from .concepts.fitting import store_fit, stored_fit
from .concepts.named import ConceptFit

# Version 1 named the classes of a five-class model without a checkpoint after these letters.
_LETTERS = "atlas"


def readable_fit(workdir: Path) -> ConceptFit | None:
    try:
        return stored_fit(workdir)
    except ValueError:
        return None  # whoever needs the fit reports this


def _fingerprint(workdir: Path, fit: ConceptFit | None) -> str | None:
    """Of the model that was used last."""
    found = {}
    if fit is not None and fit.settings.get("fingerprint"):
        found[workdir / MODEL_FILE] = fit.settings["fingerprint"]
    with contextlib.suppress(OSError, ValueError):
        found[workdir / ATLAS_FILE] = AtlasIndex.load(workdir / ATLAS_FILE).fingerprint
    return found[max(found, key=os.path.getmtime)] if found else None


def _chosen_classes(settings: Settings, fit: ConceptFit) -> tuple[int, ...] | None:
    """The fit's classes, unless they are just all of the model's or those of the folders."""
    folders: set[str | None] = set()
    if settings.images is not None:
        with contextlib.suppress(OSError, ValueError):
            folders = {photo.folder for photo in list_splits(settings.images)[0]}
    by_default = len(folders), fit.settings.get("model_classes", len(fit.outputs))
    return None if len(fit.outputs) in by_default else tuple(fit.outputs)


def completed(workdir: Path, settings: Settings, fit: ConceptFit | None) -> Settings:
    """Version 1 kept the fit's options and the model's fingerprint only in its results."""
    settings = settings.replace(fingerprint=_fingerprint(workdir, fit))
    if fit is None:
        return settings
    names = [field.name for field in dataclasses.fields(FitOptions)]
    options = FitOptions(**{name: fit.settings[name] for name in names if name in fit.settings})
    if options.power == PAPER_POWER:  # it was recorded whether or not it had been asked for
        options = options.updated(power=None)
    inputs = FitInputs(classes=_chosen_classes(settings, fit))
    return settings.replace(fit_options=options, fit_inputs=inputs)


def _is_lettered(fit: ConceptFit | None) -> bool:
    if fit is None or fit.settings.get("model_classes") != len(_LETTERS):
        return False
    return fit.class_aliases == [[_LETTERS[output]] for output in fit.outputs]


def may_be_misnamed(settings: Settings, fit: ConceptFit | None) -> bool:
    return not settings.class_names and (bool(settings.folder_names) or _is_lettered(fit))


def true_folder_names(
    settings: Settings, fit: ConceptFit | None, own: Classes
) -> tuple[str, ...] | None:
    """In version 1, any class folders could rename classes that had names already."""
    if any(own.aliases) and settings.checkpoint is None:
        return None
    if fit is not None and not _is_lettered(fit) and len(fit.outputs) == len(own):
        by_output = dict(zip(fit.outputs, fit.class_aliases, strict=True))
        if all(by_output.values()) and not any(own.aliases):
            return tuple(by_output[output][0] for output in range(len(own)))
    return settings.folder_names


def renamed(fit: ConceptFit, aliases: Sequence[Sequence[str]]) -> ConceptFit:
    """The fit under the model's true class names; itself if it has them.

    Its arrays never depended on names. Accuracy and X-Factuality did, so they are dropped.
    """
    true = [list(aliases[output]) for output in fit.outputs]
    if all(
        wrong == right or not wrong for wrong, right in zip(fit.class_aliases, true, strict=True)
    ):
        return fit
    names = dict(zip(fit.class_names, Classes(true).names, strict=True))
    examples = []
    for example in fit.examples:
        parts = example["decomposition"]
        parts = {**parts, "class_name": names[parts["class_name"]]}
        label = example["label"] if example["label"] in names.values() else None
        examples.append({**example, "label": label, "decomposition": parts})
    accuracy = dict.fromkeys(fit.metrics["accuracy"])
    metrics = {**fit.metrics, "accuracy": accuracy, "x_factuality": None}
    return dataclasses.replace(fit, class_aliases=true, examples=examples, metrics=metrics)


def store_renamed(workdir: Path, fit: ConceptFit) -> None:
    logger.warning(
        "An earlier release misnamed the classes in %s. They are %s. Fit again for its accuracy.",
        workdir,
        ", ".join(fit.class_names[:10]),
    )
    with contextlib.suppress(ReadOnlyError):  # then it is put right each time it is opened
        store_fit(workdir, fit, Change.CLASS_NAMES)
