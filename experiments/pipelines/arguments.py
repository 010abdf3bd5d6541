"""Holds a user's arguments to a command or method, before remembered settings fill the gaps.

One rule holds for every field: `None` keeps what is remembered, and an empty text clears it.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bridge.photos.sources import Images
from coe_jax.bottleneck import EXCLUSIVE, VALUES, check_outputs
from coe_jax.files import PathLike

from ..inputs.classes import ClassChoice
from ..inputs.lists import NameList, Names

CLEAR: Any = ""


@dataclasses.dataclass(frozen=True)
class ModelArguments:
    """The arguments of `Run`."""

    model: Any = None
    checkpoint: PathLike | None = None
    preprocess: Any = None
    class_names: NameList | None = None
    encoder: str | None = None
    trust_encoder: bool | None = None
    batch_size: int | None = None
    logits: str | int | None = None
    multi_label: str | int | None = None
    outputs: str | None = None
    weights: str | None = None
    levels: str | None = None

    def __post_init__(self) -> None:
        check_outputs(self.outputs or EXCLUSIVE)
        if self.outputs == VALUES and self.multi_label not in (None, ""):
            raise ValueError("multi_label picks one of several labels; for values, use classes.")

    def for_job(self, job: "FitArguments | None") -> "ModelArguments":
        """Returns the arguments with a job's own checkpoint and outputs, where it has any."""
        if job is None:
            return self
        checkpoint, outputs = job.checkpoint or self.checkpoint, job.outputs or self.outputs
        return dataclasses.replace(self, checkpoint=checkpoint, outputs=outputs)

    @property
    def preprocess_function(self) -> Any:
        """Gives the user's preprocessing function; `None` for a text of changes to the model's."""
        return None if isinstance(self.preprocess, str) else self.preprocess

    @property
    def is_object(self) -> bool:
        """Says whether the model was given in a form that a work folder cannot remember."""
        has_name = isinstance(self.model, str) and self.preprocess_function is None
        return self.model is not None and not has_name


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitArguments:
    """The arguments of `Run.fit` or `Run.fit_arrays`, or one job of a sweep."""

    arrays: PathLike | Mapping[str, Any] | None = None
    class_names: Names | None = None  # of the arrays
    checkpoint: PathLike | None = None
    outputs: str | None = None
    images: Images | None = None
    test_images: Images | None = None
    concepts: Names | None = None
    annotations: PathLike | None = None
    classes: ClassChoice | None = None
    validity: PathLike | None = None
    validity_threshold: float | None = None
    # The fields of `FitOptions`.
    preset: str | None = None
    power: float | None = None
    penalty: float | None = None
    l1_ratio: float | None = None
    shrinkage: float | None = None
    concepts_per_class: int | None = None
    places: bool | None = None
    resamples: int | None = None
    solver: str | None = None
    steps: int | None = None
    seed: int | None = None

    @classmethod
    def of(cls, job: "Mapping[str, Any] | FitArguments") -> "FitArguments":
        """Builds the arguments from a mapping of keywords, unless they are built already.

        As in `coe_jax.fit`, a number that is given as `None` is left to the preset.
        """
        if isinstance(job, FitArguments):
            return job
        numbers = "power", "penalty", "shrinkage", "concepts_per_class", "places", "steps"
        cleared = {name: CLEAR for name in numbers if name in job and job[name] is None}
        return cls(**{**job, **cleared})

    def given(self) -> dict[str, Any]:
        """Lists the arguments that were given, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuditArguments:
    """The arguments of `Run.audit`."""

    images: Images | None = None
    test_images: Images | None = None
    classes: ClassChoice | None = None
    subject: PathLike | None = None
    metadata: PathLike | None = None
    decisions: PathLike | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuestionArguments:
    """The arguments of `Run.ask` that say what is asked."""

    phrase: str | None = None
    examples: Images | None = None
    example_masks: PathLike | None = None
    edit: Callable | str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class AtlasArguments:
    """The arguments of `Run.atlas`."""

    images: Images | None = None
    layers: Sequence[str] | None = None
    ranking: str | None = None
    masks: str | None = None
    annotations: PathLike | None = None
    preset: str | None = None
