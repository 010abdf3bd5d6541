"""How often a circuit matters, by the paper's rule and when it is grown.

python -m benchmarks.ablation --images=imagenette/val --workdir=run/
"""

import numpy as np
from absl import app, flags
from coe_experiments import Run
from coe_experiments.pipelines.chain.building import AtlasBuilder
from coe_experiments.pipelines.chain.circuits import RULES, CircuitFinder
from coe_experiments.pipelines.chain.survey import Probe

from benchmarks.opened import opened

IMAGES = flags.DEFINE_string("images", None, "The photos to explain.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "For the cache.", required=True)
MODEL = flags.DEFINE_string("model", "timm:resnet18.a1_in1k", "The classifier.")
COUNT = flags.DEFINE_integer("count", 50, "How many photos, evenly spread.")


def main(_):
    model, photos = opened(Run(WORKDIR.value, MODEL.value), IMAGES.value)
    builder = AtlasBuilder(model)
    survey = builder.survey(builder.layers(None), "relevance")
    keys = model.extractor.identify(photos.sample(COUNT.value).paths)
    probes = survey.run([Probe(key, -1) for key in keys])
    finder = CircuitFinder(model.cached, survey, probes)
    print("| Rule | Matters | Median channels | Lead lost | By random channels |")
    for rule in RULES:
        strengths = np.array([finder.find(probe, rule).strength for probe in probes])
        channels, share, random_share, _ = np.median(strengths, axis=0)
        count = f"{strengths[:, -1].sum():.0f} of {len(keys)}"
        print(f"| {rule} | {count} | {channels:.0f} | {share:.0%} | {random_share:.0%} |")


if __name__ == "__main__":
    app.run(main)
