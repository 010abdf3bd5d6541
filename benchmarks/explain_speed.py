"""How long one explanation takes once the models are loaded, in passes of the encoder.

python -m benchmarks.explain_speed --train=imagenette/train --images=imagenette/val --workdir=empty/

Every timed photo is new to the work folder. The figures are medians.
"""

import statistics
import time
from pathlib import Path

from absl import app, flags
from coe_experiments import Run, write_explanations
from coe_experiments.inputs.folders import list_photos, paths_of
from coe_experiments.pipelines.resolving import Resolver

from bridge.photos.decoding import open_photo
from bridge.progress import spread

MODEL = flags.DEFINE_string("model", "timm:resnet18.a1_in1k", "The classifier.")
TRAIN = flags.DEFINE_string("train", None, "Photos for the fit and the atlas.", required=True)
IMAGES = flags.DEFINE_string("images", None, "The photos to explain.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "An empty folder.", required=True)
COUNT = flags.DEFINE_integer("count", 12, "How many photos to time, each way.")


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def report(title, run, paths):
    """Times each photo but the first, which loads the models, and an encoder's pass beside it."""
    encoder = Resolver(run.folder).model().encoder.loaded

    def encode(path):
        encoder.embed_images(encoder.inputs(open_photo(path))[None])

    times = []
    for path in paths:
        explaining, explanation = timed(run.explain, path)
        writing, _ = timed(write_explanations, [explanation], run.workdir)
        times.append((explaining, writing, timed(encode, path)[0]))
    explaining, writing, encoding = map(statistics.median, zip(*times[1:], strict=True))
    slowest = max(row[0] for row in times[1:])
    print(
        f"{title}: {explaining:.1f} s, or {explaining / encoding:.1f} passes of {encoding:.2f} s. "
        f"The slowest took {slowest / encoding:.1f}, and a page {writing / encoding:.1f}.",
        flush=True,
    )


def main(_):
    paths = spread(paths_of(list_photos(IMAGES.value)), 2 * (COUNT.value + 1))
    run = Run(Path(WORKDIR.value), MODEL.value)
    report("A model and a photo", run, paths[::2])
    run.fit(TRAIN.value)
    run.atlas(TRAIN.value).describe()
    report("With a fit and an atlas", run, paths[1::2])


if __name__ == "__main__":
    app.run(main)
