"""Defines a back end in which some steps are the user's own."""

import dataclasses

from .backend import Backend, Context, Steps
from .local.backend import LocalBackend
from .protocols import Captioner, Describer, Filter, Judge, Narrator

_NEEDS = {
    "describer": ("describe", "name", "key"),
    "captioner": ("caption",),
    "filter": ("choose",),
    "narrator": ("narrate", "name"),
    "judge": ("judge",),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomBackend:
    """Your own language steps, with another back end for the rest.

    Args:
        describer: A `Describer`.
        captioner: A `Captioner`.
        filter: A `Filter`.
        narrator: A `Narrator`.
        judge: A `Judge`.
        base: Takes the steps that are not given: `LocalBackend()`, the default, or an `Endpoint`.
    """

    describer: Describer | None = None
    captioner: Captioner | None = None
    filter: Filter | None = None
    narrator: Narrator | None = None
    judge: Judge | None = None
    base: Backend = dataclasses.field(default_factory=LocalBackend)

    def __post_init__(self) -> None:
        for step, given in self._given_steps().items():
            for attribute in _NEEDS[step]:
                if not hasattr(given, attribute):
                    raise ValueError(
                        f"A {step} needs `{attribute}`; {type(given).__name__} has none."
                    )

    def _given_steps(self) -> dict:
        """Returns the steps that the user gave, by name."""
        return {step: getattr(self, step) for step in _NEEDS if getattr(self, step) is not None}

    def open(self, context: Context) -> Steps:
        steps = self.base.open(context)._replace(**self._given_steps())
        if self.captioner or self.filter or self.narrator:
            return steps._replace(wants_caption=True)
        return steps
