"""A file that the user names."""

from absl import flags

OUTPUT = flags.DEFINE_string(
    "output", None, "A new file: .safetensors or .pt for repair, and .zip for export."
)
