"""Upgrades what the first release stored in a work folder, where that takes the model.

`workdir.upgrades` has the upgrades that need only a file's own content.
"""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bridge.progress import logger
from coe_jax.bottleneck import PAPER_POWER
from coe_jax.files import ReadOnlyError

from ..cues.checks import read_cue
from ..cues.checks.palette import Palette
from ..cues.checks.processing import Processing
from ..cues.checks.region import Region
from ..cues.cue import Cue
from ..cues.masks import mask_from
from ..cues.trial import ROUND
from ..inputs.classes import Classes
from ..inputs.folders import list_splits
from ..workdir.names import ATLAS_FILE, MODEL_FILE
from ..workdir.remembering import with_earlier_digests
from ..workdir.settings import FitInputs, FitOptions, Remembered
from .audit.audited import AuditedSet
from .audit.findings import Finding
from .chain.stored import StoredAtlas
from .concepts.fitting import store_fit, stored_fit
from .concepts.named import ConceptFit
from .model import ModelLoader, OpenModel

# The first release named the classes of a five-class model without a checkpoint by these letters.
_LETTERS = "atlas"
_PROCESSES = {"blur": "blur", "noise": "noise or grain"}


class FirstRelease(NamedTuple):
    """The settings and fit of a work folder of format version 1, with their mistakes mended."""

    remembered: Remembered
    fit: ConceptFit | None = None  # under its true class names, if the stored one had others


def first_release(loader: ModelLoader, stored: Remembered) -> FirstRelease:
    """Completes a folder's settings from its results, and puts misnamed classes right."""
    workdir, fit = loader.cache.owner.root, None
    with contextlib.suppress(ValueError):  # whoever needs the fit reports this
        fit = stored_fit(workdir)
    settings, corrected = _completed(workdir, stored, fit), fit
    if not settings.class_names and (settings.folder_names or _is_lettered(fit)):
        if (model_classes := _own_classes(loader, settings)) is not None:
            names = _true_folder_names(settings, fit, model_classes)
            settings = settings.replace(folder_names=names)
            if fit is not None and fit.settings.get("fingerprint") == settings.fingerprint:
                corrected = _renamed(
                    fit, (Classes.named(names) if names else model_classes).aliases
                )
                if corrected is not fit:
                    _store_renamed(workdir, corrected)
        elif fit is not None and not settings.folder_names:
            # Without the model its labels are unknown, but no name is better than a letter.
            corrected = _renamed(fit, [[]] * fit.settings["model_classes"])
    return FirstRelease(with_earlier_digests(settings), None if corrected is fit else corrected)


def _own_classes(loader: ModelLoader, settings: Remembered) -> Classes | None:
    """Asks the model that was last used here for its own labels, if that model is at hand."""
    with contextlib.suppress(OSError, ValueError, ModuleNotFoundError):
        classifier = OpenModel(loader, settings.of_model).classifier
        if classifier.fingerprint == settings.fingerprint:
            return Classes(classifier.aliases)
    return None


def _fingerprint(workdir: Path, fit: ConceptFit | None) -> str | None:
    """Finds the fingerprint of the model that was used last."""
    by_file = {}
    if fit is not None and fit.settings.get("fingerprint"):
        by_file[workdir / MODEL_FILE] = fit.settings["fingerprint"]
    with contextlib.suppress(OSError, ValueError):
        by_file[workdir / ATLAS_FILE] = StoredAtlas.load(workdir / ATLAS_FILE).index.fingerprint
    return by_file[max(by_file, key=os.path.getmtime)] if by_file else None


def _chosen_classes(settings: Remembered, fit: ConceptFit) -> tuple[int, ...] | None:
    """Infers which classes the user chose for a fit.

    It returns `None` if the fit has as many as the model or the class folders, which are the
    defaults.
    """
    folders: set[str | None] = set()
    if settings.images is not None:
        with contextlib.suppress(OSError, ValueError):
            folders = {photo.folder for photo in list_splits(settings.images)[0]}
    by_default = len(folders), fit.settings.get("model_classes", len(fit.outputs))
    return None if len(fit.outputs) in by_default else tuple(fit.outputs)


def _completed(workdir: Path, settings: Remembered, fit: ConceptFit | None) -> Remembered:
    """Fills in the fit's options and classes, and the model's fingerprint, from the results.

    Version 1 kept them only there.
    """
    settings = settings.replace(fingerprint=_fingerprint(workdir, fit))
    if fit is None:
        return settings
    names = [field.name for field in dataclasses.fields(FitOptions)]
    options = FitOptions(**{name: fit.settings[name] for name in names if name in fit.settings})
    if options.power == PAPER_POWER:  # it was recorded whether or not it had been asked for
        options = dataclasses.replace(options, power=None)
    inputs = FitInputs(classes=_chosen_classes(settings, fit))
    return settings.replace(fit_options=options, fit_inputs=inputs)


def _is_lettered(fit: ConceptFit | None) -> bool:
    """Says whether the first release misnamed a fit's classes after `_LETTERS`."""
    if fit is None or fit.settings.get("model_classes") != len(_LETTERS):
        return False
    return fit.class_aliases == [[_LETTERS[output]] for output in fit.outputs]


def _true_folder_names(
    settings: Remembered, fit: ConceptFit | None, model_classes: Classes
) -> tuple[str, ...] | None:
    """Returns the class names that folders rightly gave, or `None` if the model's own hold.

    In version 1, any class folders could rename classes that had names already.
    """
    if any(model_classes.aliases) and settings.checkpoint is None:
        return None
    if fit is not None and not _is_lettered(fit) and len(fit.outputs) == len(model_classes):
        by_output = dict(zip(fit.outputs, fit.class_aliases, strict=True))
        if all(by_output.values()) and not any(model_classes.aliases):
            return tuple(by_output[output][0] for output in range(len(model_classes)))
    return settings.folder_names


def _renamed(fit: ConceptFit, aliases: Sequence[Sequence[str]]) -> ConceptFit:
    """Returns the fit under the model's true class names; the same object if it has them.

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


def _store_renamed(workdir: Path, fit: ConceptFit) -> None:
    """Warns that a fit's classes were misnamed, and stores it under their true names."""
    logger.warning(
        "An earlier release misnamed the classes in %s. They are %s. Fit again for its accuracy.",
        workdir,
        ", ".join(fit.class_names[:10]),
    )
    with contextlib.suppress(ReadOnlyError):  # then it is put right each time it is opened
        store_fit(workdir, fit)


def _cue_from_version_1(edit: dict[str, Any], audited: AuditedSet, controls: list[str]) -> Cue:
    """Converts an edit of format version 1, which named its photos and had no controls."""
    keys = dict(zip(audited.names, audited.keys, strict=True))
    if "masks" in edit:
        masks = {
            keys[name]: mask_from(mask) for name, mask in edit["masks"].items() if name in keys
        }
        return Region(list(masks), controls, masks)
    donors, amount = [keys[name] for name in edit["images"] if name in keys], edit["amounts"][0]
    if edit["change"] in _PROCESSES:
        return Processing(donors, controls, _PROCESSES[edit["change"]], amount)
    if edit["change"] == "saturation" and amount < 1:
        return Processing(donors, controls, "lack of colour", 1 - amount)
    return Palette(donors, controls)


def cue_of(finding: Finding, audited: AuditedSet) -> Cue:
    """Reads a finding's cue. One of format version 1 must pass the trial on these photos."""
    if "aspect" in finding.edit:
        return read_cue(finding.edit)
    index = audited.class_names.index(finding.class_name)
    cue = _cue_from_version_1(finding.edit, audited, audited.controls(index))
    recipients = audited.outsiders(index)[: 12 * ROUND]
    if cue.donors and recipients:
        tried = audited.trial(index, cue, recipients).run(cue, recipients, [], among=1)
        if tried.strength >= 1:
            return cue
    raise ValueError(
        f"This audit is from an earlier release, and on the present photos {finding.label} is not "
        "shown to change the model's answers. Run coe audit again."
    )
