"""Defines the typed settings of a request, and all that a work folder remembers of them."""

import dataclasses
import re
from pathlib import PurePath
from typing import Any, Self

from coe_jax.bottleneck import (
    EXCLUSIVE,
    PAPER_POWER,
    PRESETS,
    Method,
    check_per_class,
    check_power,
    resolve_settings,
)

DEFAULT_ENCODER = "hf:google/siglip-base-patch16-224"
RANKINGS = ("relevance", "gradient", "activation", "mutual_information")
MASKS = ("layer", "heatmap")
_LARGEST_NUMBER = 10**9  # so that a seed and a step add up within 32 bits


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """The options of a fit: the arguments of `coe_jax.fit`, and how the targets are formed."""

    preset: str = "default"
    power: float | None = None  # by default, the targets suit the encoder
    penalty: float | None = None
    l1_ratio: float = 0.99
    shrinkage: float | None = None
    concepts_per_class: int | None = None
    places: bool | None = None  # whether to learn from regions; by default where that is cheap
    resamples: int = 0  # for error bars
    solver: str = "whitened"
    steps: int | None = None  # by default the solver's own
    seed: int = 0

    def __post_init__(self) -> None:
        """Checks the options, and gives each number one type so that equal options match."""
        for name in ("steps", "seed"):
            if (value := getattr(self, name)) is not None:
                if value != int(value) or not 0 <= value <= _LARGEST_NUMBER:
                    raise ValueError(f"{name} must be a whole number up to 10⁹, not {value}.")
                object.__setattr__(self, name, int(value))
        resolve_settings(self.method, 1, *self.numbers)
        if self.power is not None:
            check_power(self.power)
        if self.places and self.fixed_power is not None:
            raise ValueError("A power and the paper preset are for whole photos, not for places.")
        if self.resamples and (self.resamples != int(self.resamples) or self.resamples < 10):
            raise ValueError(
                f"resamples must be 0, or a whole number from 10; not {self.resamples}."
            )
        if self.concepts_per_class:
            check_per_class(self.concepts_per_class)
        object.__setattr__(self, "concepts_per_class", int(self.concepts_per_class or 0) or None)
        for name in ("power", "penalty", "l1_ratio", "shrinkage"):
            if getattr(self, name) is not None:  # so that 5, 5.0 and NumPy's 5 are one setting
                object.__setattr__(self, name, float(getattr(self, name)))

    @property
    def fixed_power(self) -> float | None:
        """Gives the power of the paper's targets, or `None` if those are not asked for."""
        return PAPER_POWER if self.power is None and self.preset == "paper" else self.power

    @property
    def method(self) -> Method:
        """Gives the preset, the solver and the concepts per class as a `Method`."""
        return Method(self.preset, self.solver, self.concepts_per_class)

    @property
    def numbers(self) -> tuple[Any, ...]:
        """Gives the numeric options, in the order of the last arguments of `resolve_settings`."""
        return self.penalty, self.l1_ratio, self.shrinkage, self.steps, self.seed


@dataclasses.dataclass(frozen=True)
class FitInputs:
    """The data that a fit learns from and is scored on, besides the photos and the bank."""

    arrays: str | None = None  # their file, or a key for arrays in memory; None for photos
    array_concepts: str | tuple[str, ...] | None = None  # names for the arrays, or their file
    array_classes: str | tuple[str, ...] | None = None
    array_outputs: str = EXCLUSIVE
    array_label: str | None = None  # the one of their independent labels that is fitted
    annotations: str | None = None
    classes: tuple[str | int, ...] | str | None = None
    validity: str | None = None
    validity_threshold: float = 0


@dataclasses.dataclass(frozen=True)
class AtlasOptions:
    """The options of an atlas: its layers, and how each channel's patches are ranked and cut."""

    layers: tuple[str, ...] | None = None
    ranking: str = "relevance"
    masks: str = "layer"
    annotations: str | None = None
    preset: str = "default"  # also sets the circuit's rule, and how it is told

    def __post_init__(self) -> None:
        if self.preset not in PRESETS:
            raise ValueError(f"preset must be one of {', '.join(PRESETS)}, not {self.preset!r}.")
        if self.ranking not in RANKINGS:
            raise ValueError(f"ranking must be one of {', '.join(RANKINGS)}, not {self.ranking!r}.")
        if self.masks not in MASKS:
            raise ValueError(f"masks must be one of {', '.join(MASKS)}, not {self.masks!r}.")
        if self.masks == "heatmap" and self.ranking != "relevance":
            raise ValueError("Heatmap masks need relevance; use masks=layer with this ranking.")
        if (self.annotations is not None) != (self.ranking == "mutual_information"):
            raise ValueError(
                "Ranking by mutual_information needs annotations, and only it uses them."
            )


@dataclasses.dataclass(frozen=True)
class UserQuestion:
    """A thing that the user suspects: a phrase, some example photos, or an edit."""

    phrase: str | None = None
    examples: str | None = None
    example_masks: str | None = None
    edit: str | None = None  # the name of a function

    def __post_init__(self) -> None:
        if sum(bool(form) for form in (self.phrase, self.examples, self.edit)) != 1:
            raise ValueError("A question is one of phrase, examples and edit; give exactly one.")
        if self.example_masks and not self.examples:
            raise ValueError("example_masks go with examples.")

    @property
    def name(self) -> str:
        """Gives the phrase, or the name of the examples' folder or of the function."""
        if self.examples:
            # Photos in memory are stored as a table that is named by its digest.
            return re.sub(
                r"^([0-9a-f]{4})[0-9a-f]{12}\.csv$", r"photos \1", PurePath(self.examples).name
            )
        return self.phrase or str(self.edit).rpartition(":")[2]

    @property
    def title(self) -> str:
        """Words the thing as the object of a sentence. A question replaces one of its title."""
        opening = "the thing in " if self.examples else "the edit " if self.edit else ""
        return f'{opening}"{self.name}"'


@dataclasses.dataclass(frozen=True)
class AuditInputs:
    """The classes to audit, the user's files of subjects, metadata and decisions, and questions."""

    classes: tuple[str | int, ...] | str | None = None
    subject: str | None = None
    metadata: str | None = None
    decisions: str | None = None
    questions: tuple[UserQuestion, ...] = ()


@dataclasses.dataclass(frozen=True)
class Settled:
    """The settings of one model that were inferred from its photos, where the user gave none."""

    fingerprint: str | None = None  # of the model without these settings
    weights: str | None = None
    preprocess: str | None = None
    from_scratch: bool = False
    levels: str | None = None
    used_outputs: int | None = None  # if only the first of the head's outputs were trained
    notes: tuple[str, ...] = ()

    @property
    def choice_changes(self) -> dict[str, Any]:
        """Gives the fields of the model's `ModelChoice` that were inferred, by name."""
        names = "weights", "preprocess", "from_scratch"
        return {name: getattr(self, name) for name in names if getattr(self, name)}


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """The settings that say how to read a classifier and its photos, and which encoder to use."""

    model: str | None = None  # None for a model that was given as an object
    checkpoint: str | None = None
    logits: str | None = None
    multi_label: str | None = None
    outputs: str = EXCLUSIVE
    weights: str | None = None
    preprocess: str | None = None
    levels: str | None = None
    class_names: tuple[str, ...] | None = None
    class_names_file: str | None = None  # which is read again whenever the names are used
    encoder: str | None = None
    trust_encoder: bool = False
    # The user gives none of the rest. They were found out when the model was last used.
    fingerprint: str | None = None
    settled: Settled = Settled()
    folder_names: tuple[str, ...] | None = None  # what class folders called unnamed outputs
    label_outputs: dict[str, int] | None = None  # the outputs of labels that are numbers

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def without_class_names(self) -> Self:
        """Returns a copy without class names, whether given or read from folders and labels.

        What kind of outputs they named goes with them.
        """
        return self.replace(
            class_names=None,
            class_names_file=None,
            folder_names=None,
            label_outputs=None,
            outputs=EXCLUSIVE,
        )


_MODEL_FIELDS = [field.name for field in dataclasses.fields(ModelSettings)]


@dataclasses.dataclass(frozen=True)
class Remembered(ModelSettings):
    """The settings that later commands in a work folder inherit. Paths are absolute."""

    images: str | None = None
    test_images: str | None = None
    concepts: tuple[str, ...] | None = None
    concepts_file: str | None = None
    fit_inputs: FitInputs = FitInputs()
    fit_options: FitOptions = FitOptions()
    probe_images: str | None = None
    atlas: AtlasOptions = AtlasOptions()
    audit: AuditInputs = AuditInputs()
    # Each input's digest, as a command last saw it. See `staleness`.
    digests: dict[str, str] = dataclasses.field(default_factory=dict)
    # The digests from when an earlier release last worked here, whose results record none.
    earlier_digests: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def of_model(self) -> ModelSettings:
        """Gives only those settings that concern the model."""
        return ModelSettings(**{name: getattr(self, name) for name in _MODEL_FIELDS})

    def uses_bank(self, file: str) -> bool:
        """Says whether a file holds the bank in use, or no bank is in use at all."""
        return self.concepts is None or self.concepts_file == file

    def with_model(self, model: ModelSettings) -> Self:
        """Returns a copy in which all the model's settings are replaced."""
        return self.replace(**{name: getattr(model, name) for name in _MODEL_FIELDS})
