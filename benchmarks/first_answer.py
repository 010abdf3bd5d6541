"""The wait for `coe fit`, `coe audit` and `coe atlas`, in plain float32 SigLIP passes.

python -m benchmarks.first_answer --images=photos/ --workdir=empty/
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import torch
from absl import app, flags
from coe_experiments.inputs.folders import list_photos
from coe_experiments.workdir.settings import DEFAULT_ENCODER
from coe_experiments.workdir.upkeep import cache_sizes

from bridge.encoders import load_encoder
from bridge.photos.decoding import open_photo
from bridge.progress import batched

IMAGES = flags.DEFINE_string("images", None, "Class folders of photos.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "A folder that does not exist yet.", required=True)
MODEL = flags.DEFINE_string("model", "timm:resnet18.a1_in1k", "The classifier.")
SAMPLE = flags.DEFINE_integer("sample", 48, "Photos on which the encoder alone is timed.")
PRECISION = flags.DEFINE_string("precision", "auto", "Of the encoder in the commands.")
DESCRIBE = flags.DEFINE_bool("describe", True, "Also describes every channel.")


def plain_pass(photos):
    encoder, sample = load_encoder(DEFAULT_ENCODER), photos[: SAMPLE.value]
    start = time.perf_counter()
    for batch in batched(sample, 8):
        encoder.images(torch.stack([encoder.preprocess(open_photo(p.path)) for p in batch])).cpu()
    return (time.perf_counter() - start) * len(photos) / len(sample)


def main(_):
    if Path(WORKDIR.value).exists():
        raise app.UsageError("The work folder exists, and its cache would flatter the time.")
    photos, total = list_photos(IMAGES.value), 0
    encoding = plain_pass(photos)
    print(f"One pass over {len(photos)} photos: {encoding:.0f} s")
    arguments = [f"--{flag.name}={flag.value}" for flag in (MODEL, IMAGES, WORKDIR, PRECISION)]
    for step in ["fit", "audit", "atlas --nodescribe", *["atlas"] * DESCRIBE.value]:
        command = [sys.executable, "-m", *f"coe_experiments.{step}".split(), *arguments]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        total += (seconds := time.perf_counter() - start)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        size = cache_sizes(Path(WORKDIR.value)).total() / len(photos) / 1e6
        print(
            f"{step}: {seconds:.0f} s. So far {total / encoding:.2f} passes, {peak:.1f} GiB of "
            f"memory, {size:.2f} MB of cache a photo",
            flush=True,
        )


if __name__ == "__main__":
    app.run(main)
