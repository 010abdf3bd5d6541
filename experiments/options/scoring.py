"""What a fit is computed from and scored on, besides photos."""

from absl import flags

from . import testing

flags.adopt_module_key_flags(testing)

ARRAYS = flags.DEFINE_string("arrays", None, "An .npz file, in place of a model and photos.")
TEST_IMAGES = testing.TEST_IMAGES
VALIDITY = flags.DEFINE_string(
    "validity", None, "Table of class, concept, weight, for X-Factuality."
)
THRESHOLD = flags.DEFINE_float(
    "validity_threshold", None, "The least weight that counts as valid; at first 0."
)
