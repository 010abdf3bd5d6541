"""Annotated concepts."""

from absl import flags

ANNOTATIONS = flags.DEFINE_string(
    "annotations", None, "CSV with a row per image or class, and a column per concept."
)
