"""CPE beside SciPy, relevance beside bare zennit, and extraction beside the bare models.

python -m benchmarks.kernels --images=imagenette/val
"""

import tempfile

import numpy as np
import scipy.stats
import torch
from absl import app, flags
from coe_experiments.inputs.folders import list_photos
from coe_experiments.workdir.cache import Cache
from coe_experiments.workdir.extraction import Extractor
from coe_experiments.workdir.models import LazyClassifier, LazyEncoder
from coe_experiments.workdir.settings import DEFAULT_ENCODER
from zennit.composites import EpsilonPlusFlat
from zennit.torchvision import ResNetCanonizer

import coe_jax
from benchmarks.timing import medians, timed
from bridge.models.hardware import device, use_hardware
from bridge.models.split import SplitModel
from bridge.photos.decoding import open_photo
from bridge.progress import batched
from bridge.relevance.layers import find_layers
from bridge.relevance.tracer import TorchTracer

IMAGES = flags.DEFINE_string("images", None, "Photos to extract.", required=True)


def entropy():
    random = np.random.default_rng(0)
    counts = random.multinomial(45, random.dirichlet([0.3] * 45, 100_000))

    def one(row):
        row = row[row > 0]
        row = np.concatenate([row, np.ones(max(15 - len(row), 0))])
        return scipy.stats.entropy(row) / np.log(len(row))

    loop, expected = timed(lambda: np.array([one(row) for row in counts]))
    first, found = timed(lambda: coe_jax.cpe(counts))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    (ours,) = medians(lambda: coe_jax.cpe(counts))
    print(
        f"CPE: {loop / ours:.0f}× SciPy ({ours:.3f} s against {loop:.1f}; first call {first:.2f})"
    )


def relevance():
    import torchvision

    # zennit's own canonizer only knows torchvision's blocks.
    classifier = SplitModel(torchvision.models.resnet18())
    batch = classifier.sample.repeat(2, 1, 1, 1).to(classifier.device)
    tracer = TorchTracer(classifier, find_layers(classifier.module, batch, None), "relevance")

    def ours():
        with tracer.trace(batch, [0] * len(batch)) as trace:
            return trace.scores().cpu()

    def bare():
        inputs = batch.clone().requires_grad_()
        return torch.autograd.grad(module(inputs)[:, 0].sum(), inputs)[0].cpu()

    with EpsilonPlusFlat(canonizers=[ResNetCanonizer()]).context(classifier.module) as module:
        theirs, own = medians(bare, ours)
    print(f"relevance: {own / theirs:.2f}× the time of zennit ({own:.2f} s against {theirs:.2f})")


def extraction(model, method, preprocess, forward, photos):
    size = model.loaded.batch_size

    def load(chunk):
        return torch.stack([torch.as_tensor(preprocess(open_photo(p.path))) for p in chunk])

    def ours():
        with tempfile.TemporaryDirectory() as folder:
            extractor = Extractor(Cache(folder))
            method(extractor, model, extractor.identify([photo.path for photo in photos]))

    ready = [load(chunk) for chunk in batched(photos, size)]
    model_only, with_decoding, own = medians(
        lambda: [forward(batch.to(device())).cpu() for batch in ready],
        lambda: [forward(load(c).to(device())).cpu() for c in batched(photos, size)],
        ours,
        repeats=3,
    )
    print(
        f"{model.name}: {len(photos) / own:.1f} images a second, {with_decoding / own:.0%} of a "
        f"bare loop over the files, {model_only / own:.0%} of the model on ready tensors"
    )


def main(_):
    use_hardware(None, "float32")  # as the bare models run
    entropy()
    relevance()
    photos = list_photos(IMAGES.value)
    with tempfile.TemporaryDirectory() as folder:
        classifier = LazyClassifier(Cache(folder), "timm:resnet18.a1_in1k", None, None)
        bare = SplitModel(classifier.name)
        extraction(classifier, Extractor.features, bare.preprocessing, bare.module, photos[:96])
        encoder = LazyEncoder(Cache(folder), DEFAULT_ENCODER)
        tower = encoder.loaded
        extraction(encoder, Extractor.embeddings, tower.preprocess, tower.images, photos[:16])


if __name__ == "__main__":
    app.run(main)
