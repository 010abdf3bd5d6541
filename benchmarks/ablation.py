"""How often removing an image's circuit lowers its logit more than removing random channels.

python -m benchmarks.ablation --images=imagenette/val --workdir=run/
"""

import numpy as np
from absl import app, flags

from bridge.chain.building import AtlasBuilder, AtlasOptions, probe_photos
from bridge.chain.circuits import find_circuit
from bridge.workspace import Workspace

IMAGES = flags.DEFINE_string("images", None, "The photos to explain.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "For the cache.", required=True)
MODEL = flags.DEFINE_string("model", "timm:resnet18.a1_in1k", "The classifier.")
COUNT = flags.DEFINE_integer("count", 50, "How many photos, evenly spread.")


def main(_):
    space = Workspace(WORKDIR.value, MODEL.value)
    survey = AtlasBuilder(space).survey(AtlasOptions())
    keys = space.extractor.identify(probe_photos(IMAGES.value, COUNT.value))
    drop, mean, largest, _ = np.array([find_circuit(survey, key).ablation for key in keys]).T
    print(f"above the random mean: {np.sum(drop > mean)} of {len(keys)}")
    print(f"above every random draw: {np.sum(drop > largest)} of {len(keys)}")
    print(f"mean fall: {drop.mean():.2f} against {mean.mean():.2f}")


if __name__ == "__main__":
    app.run(main)
