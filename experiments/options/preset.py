"""Our defaults, or a paper's own method."""

from absl import flags

from coe_jax.bottleneck.fitting import PRESETS

PRESET = flags.DEFINE_enum(
    "preset", None, PRESETS, "paper is the paper's own method. Resets the options that it covers."
)
