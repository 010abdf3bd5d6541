"""The rate at which photos reach two models that take no time, here and in another checkout.

python -m benchmarks.feeding --images=imagenette/val --other=checkout/

The photos are saved again as JPEGs of 500 × 375, hashed, decoded, preprocessed for ResNet-18 and
for SigLIP, and stacked into batches. The rate is by CPU time, so it is that of one core.
"""

import os
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from absl import app, flags
from PIL import Image

from benchmarks.checkouts import HERE, run_on

IMAGES = flags.DEFINE_string("images", None, "A folder of JPEG photos.", required=True)
OTHER = flags.DEFINE_string("other", None, "A checkout of another commit.")
_PHOTOS = 400


def rate(paths):
    from coe_experiments.workdir.cache import Cache
    from coe_experiments.workdir.extraction import Extractor

    from bridge.classifiers import load_classifier
    from bridge.encoders import load_encoder
    from bridge.models.names import ModelChoice

    def nothing(batch):
        return np.zeros((len(batch), 1), np.float32)

    siglip = load_encoder("hf:google/siglip-base-patch16-224")
    resnet = load_classifier("timm:resnet18.a1_in1k", None, None, ModelChoice())
    idle = SimpleNamespace(batch_size=resnet.batch_size, features=nothing, embed_images=nothing)
    idle.preprocessing, idle.inputs = resnet.preprocessing, siglip.inputs
    model, rates = SimpleNamespace(fingerprint="idle", loaded=idle), []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as workdir:
            extractor, start = Extractor(Cache(workdir)), time.process_time()
            keys = extractor.identify(paths)
            if hasattr(extractor, "features_and_embeddings"):
                extractor.features_and_embeddings(model, model, keys)
            else:  # a checkout that decodes for each model
                extractor.features(model, keys), extractor.embeddings(model, keys)
            rates.append(len(paths) / (time.process_time() - start))
    return max(rates)  # other work on the machine only ever slows it


def main(_):
    photos = sorted(path for path in Path(IMAGES.value).rglob("*") if path.is_file())[:_PHOTOS]
    if OTHER.value is None:
        print(rate(photos))
        return
    os.environ["OMP_NUM_THREADS"] = "1"  # torch's waiting threads would count as work
    with tempfile.TemporaryDirectory() as folder:
        for number, path in enumerate(photos):
            with Image.open(path) as photo:
                photo.convert("RGB").resize((500, 375)).save(f"{folder}/{number}.jpg", quality=90)
        command = "-m", "benchmarks.feeding", f"--images={folder}"
        rounds = [[float(run_on(one, *command)) for one in (HERE, OTHER.value)] for _ in range(3)]
    ours, theirs = np.max(rounds, axis=0)
    print(f"{ours:.0f} photos a second a core, against {theirs:.0f}: {ours / theirs:.2f}")


if __name__ == "__main__":
    app.run(main)
