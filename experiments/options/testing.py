"""Photos that are kept apart for scoring."""

from absl import flags

TEST_IMAGES = flags.DEFINE_string("test_images", None, "Photos to score on.")
