"""Times a whole `coe atlas` in an empty work folder, beside encoding its photos once with SigLIP.

python -m benchmarks.atlas --images=imagenet-1000/ --workdir=empty/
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

from bridge.encoders import load_encoder
from bridge.photos.decoding import open_photo
from bridge.progress import batched

IMAGES = flags.DEFINE_string("images", None, "The probe photos.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "A folder that does not exist yet.", required=True)
MODEL = flags.DEFINE_string("model", "timm:resnet18.a1_in1k", "The classifier.")
SAMPLE = flags.DEFINE_integer("sample", 120, "Photos on which the encoder alone is timed.")


def main(_):
    if Path(WORKDIR.value).exists():
        raise app.UsageError("The work folder exists, and its cache would flatter the time.")
    arguments = [f"--{flag.name}={flag.value}" for flag in (MODEL, IMAGES, WORKDIR)]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "coe_experiments.atlas", *arguments], check=True)
    atlas = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20

    photos, encoder = list_photos(IMAGES.value), load_encoder(DEFAULT_ENCODER)
    sample = photos[: SAMPLE.value]
    start = time.perf_counter()
    for batch in batched(sample, 8):
        encoder.images(torch.stack([encoder.preprocess(open_photo(p.path)) for p in batch])).cpu()
    encoding = (time.perf_counter() - start) * len(photos) / len(sample)
    print(f"atlas {atlas:.0f} s, peak {peak:.1f} GiB")
    print(f"encoding {encoding:.0f} s (from {len(sample)} photos); ratio {atlas / encoding:.2f}")


if __name__ == "__main__":
    app.run(main)
