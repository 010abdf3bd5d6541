"""Checks and times the product on whatever device JAX and torch see. Needs no data or network.

python -m benchmarks.accelerator

On a CPU: --rows=20000 --concepts=300 --features=128 --classes=20 --settings=8
"""

import copy
import itertools

import jax
import numpy as np
import timm
import torch
from absl import app, flags
from PIL import Image

import bridge
import coe_jax
from benchmarks import recipe
from benchmarks.timing import medians, timed
from bridge.models.hardware import device, use_hardware

ROWS = flags.DEFINE_integer("rows", 1_281_167, "Images of the timed fit.")
CONCEPTS = flags.DEFINE_integer("concepts", 2901, "Its concepts.")
FEATURES = flags.DEFINE_integer("features", 768, "Its features.")
CLASSES = flags.DEFINE_integer("classes", 1000, "Its classes.")
SETTINGS = flags.DEFINE_integer("settings", 64, "Of the sweep.")
PHOTOS = flags.DEFINE_integer("photos", 256, "To extract features from.")
BATCH, RECIPE_STEPS = 10_000, 20


def check(title, error, limit):
    print(f"{title}: {error:.1e}, of at most {limit:.0e}")
    if not error <= limit:
        raise SystemExit(f"{title} is out of bounds on this device.")


def time_fits():
    random = np.random.default_rng(0)
    features = random.standard_normal((BATCH, FEATURES.value), np.float32)
    features *= np.float32(np.arange(1, FEATURES.value + 1) ** -0.5)
    targets = features @ random.standard_normal((FEATURES.value, CONCEPTS.value), np.float32) / 3
    targets += random.standard_normal(targets.shape, np.float32)
    weight = random.standard_normal((CLASSES.value, FEATURES.value), np.float32)
    resident = jax.device_put((features, targets))

    def moments():
        counts = (-(-ROWS.value * share // (5 * BATCH)) for share in (4, 1))
        return [coe_jax.stream_moments(itertools.repeat(resident, count)) for count in counts]

    def solve(parts):
        return coe_jax.fit_moments(*parts, weight, None, preset="paper")

    first, cbm = timed(lambda: solve(moments()))
    whole, parts = timed(lambda: solve(moments()))[0], moments()
    logits = features.astype(np.float64) @ weight.T
    error = np.abs(cbm.classify(cbm.concepts(features)) - logits).max() / np.abs(logits).max()
    check("Logits through concepts, against float64", error, 1e-4)

    def sweep():
        penalties = np.geomspace(1e-3, 1e-1, SETTINGS.value)
        return coe_jax.sweep(*parts, weight, None, preset="paper", penalty=penalties)

    sweep()
    solving, sweeping = medians(lambda: solve(parts), sweep, repeats=1)
    tensors = [torch.tensor(array, device=device()) for array in (features, targets)]
    recipe.fit(*tensors, steps=2)
    baseline = timed(lambda: recipe.fit(*tensors, steps=RECIPE_STEPS))[0]
    baseline *= recipe.MAX_STEPS / RECIPE_STEPS
    print(f"Fit, with its rows on the device: {whole:.2f} s; first call {first:.1f} s")
    print(f"The recipe, from {RECIPE_STEPS} steps: {baseline:.0f} s, {baseline / whole:.0f}× ours")
    print(
        f"Sweep of {SETTINGS.value}: {sweeping:.2f} s, {sweeping / solving:.1f}× one solve. With "
        f"its pass, {(whole - solving + sweeping) / whole:.1f}× one fit"
    )


def time_models():
    torch.manual_seed(0)
    model = timm.create_model("resnet50", zero_init_last=False).eval()
    cells = np.random.default_rng(0).integers(0, 256, (PHOTOS.value, 8, 8, 3), np.uint8)
    photos = [Image.fromarray(own).resize((256, 256)) for own in cells]
    here = bridge.channel_relevance(model, photos[:2])
    bridge.extract_features(model, photos[:8])
    loading = timed(lambda: bridge.extract_features(model, photos[:1]))[0]
    ours = timed(lambda: bridge.extract_features(model, photos))[0] - loading
    bare, batch = copy.deepcopy(model).to(device()), torch.randn(32, 3, 224, 224, device=device())
    with torch.no_grad():
        _, theirs = (timed(lambda: bare(batch).cpu())[0] / len(batch) for _ in range(2))
    print(f"Extraction: {len(photos) / ours:.0f} photos a second; the bare model {1 / theirs:.0f}")
    use_hardware("cpu", None)
    on_cpu = bridge.channel_relevance(model, photos[:2])
    gap = max(np.abs(here[name] - on_cpu[name]).sum(axis=1).max() for name in here)
    check("Relevance against the CPU's, in ℓ1", gap, 2e-2)


def main(_):
    name = torch.cuda.get_device_name() if device().type == "cuda" else device()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; torch on {name}")
    time_fits()
    time_models()


if __name__ == "__main__":
    app.run(main)
