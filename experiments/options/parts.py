"""Which methods take part in an explanation."""

from absl import flags

CHAIN = flags.DEFINE_bool("chain", True, "If false, explains by CBM-zero's concepts alone.")
