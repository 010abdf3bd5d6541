"""How well a channel's words predict its activation on held-out photos.

python -m benchmarks.describers --images=imagenet-1000/ --workdir=run/

Three fifths of the photos are probes. One fifth is for choosing, and one for reporting.
"""

from absl import app, flags
from coe_experiments import Run
from coe_experiments.evaluation.chain_study import ChainStudy
from coe_experiments.evaluation.entropies import described_sample
from coe_experiments.language.local.backend import LocalBackend
from coe_experiments.workdir.settings import AtlasOptions

from benchmarks.opened import opened

IMAGES = flags.DEFINE_string("images", None, "A flat folder of varied photos.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "For the cache.", required=True)
MODEL = flags.DEFINE_string("model", "timm:resnet18.a1_in1k", "The classifier.")
ENCODER = flags.DEFINE_string("encoder", None, "In place of SigLIP.")
SPLIT = flags.DEFINE_enum("split", "report", ["choose", "report"], "Which fifth to score on.")
CHANNELS = flags.DEFINE_integer("channels", 32, "Per layer, evenly spaced.")


def main(_):
    model, photos = opened(Run(WORKDIR.value, MODEL.value, encoder=ENCODER.value), IMAGES.value)
    probes = photos.take([row for row in range(len(photos)) if row % 5 < 3])
    study = ChainStudy(model, probes, AtlasOptions(), LocalBackend(), CHANNELS.value)
    fifth = photos.take(range(3 if SPLIT.value == "choose" else 4, len(photos), 5))
    described, results = described_sample(study.atlas, CHANNELS.value), study.descriptions(fifth)
    for row in results.tables[0].rows:
        title, *values = row.values()
        print(f"| {title} |", " | ".join(f"{value:.3f}" for value in values), "|")
    print(f"{sum(c.name is not None for c in described)} of {len(described)} channels are named")


if __name__ == "__main__":
    app.run(main)
