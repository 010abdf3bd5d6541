"""The concept bank."""

from absl import flags

CONCEPTS = flags.DEFINE_string("concepts", None, "The concept bank: text, CSV or JSON.")
