"""How often removing an image's circuit lowers its logit more than removing random channels.

python -m benchmarks.ablation --images=imagenette/val --workdir=run/
"""

import numpy as np
from absl import app, flags
from coe_experiments.inputs.folders import paths_of
from coe_experiments.pipelines.chain.building import probe_photos
from coe_experiments.pipelines.chain.circuits import find_circuit
from coe_experiments.pipelines.folder import WorkFolder

IMAGES = flags.DEFINE_string("images", None, "The photos to explain.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "For the cache.", required=True)
MODEL = flags.DEFINE_string("model", "timm:resnet18.a1_in1k", "The classifier.")
COUNT = flags.DEFINE_integer("count", 50, "How many photos, evenly spread.")


def main(_):
    folder = WorkFolder(WORKDIR.value, MODEL.value)
    survey = folder.atlases.survey(folder.atlases.layers(None), "relevance")
    keys = folder.extractor.identify(paths_of(probe_photos(IMAGES.value, COUNT.value)))
    circuits = [find_circuit(folder.cache, folder.classifier, survey, key) for key in keys]
    drop, mean, largest, _ = np.array([circuit.ablation for circuit in circuits]).T
    print(f"above the random mean: {np.sum(drop > mean)} of {len(keys)}")
    print(f"above every random draw: {np.sum(drop > largest)} of {len(keys)}")
    print(f"mean fall: {drop.mean():.2f} against {mean.mean():.2f}")


if __name__ == "__main__":
    app.run(main)
