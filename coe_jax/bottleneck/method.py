"""Defines the choices that a fit is compiled for, which its result remembers."""

from typing import NamedTuple

from coe_jax.bottleneck.moments import Moments
from coe_jax.bottleneck.outputs import EXCLUSIVE


class Method(NamedTuple):
    """The choices that a fit is compiled for. Changing one compiles it again."""

    preset: str = "default"
    solver: str = "whitened"
    concepts_per_class: int | None = None
    outputs: str = EXCLUSIVE
    coupled: bool = False  # leaves out the default preset's `decouple`

    @property
    def scale_free(self) -> bool:
        """Says whether the penalty sees standardised features, so that their units do not count."""
        return self.preset == "default"

    def binds(self, moments: Moments) -> bool:
        """Returns whether `concepts_per_class` is set, and is less than the number of concepts."""
        return (self.concepts_per_class or len(moments.target_mean)) < len(moments.target_mean)
