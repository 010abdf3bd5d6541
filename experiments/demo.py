"""Audits a flawed model, and explains a pretrained ResNet-18 by both methods.

coe demo [--workdir=coe-demo]
"""

import gc
import importlib.resources
from pathlib import Path

import numpy as np
from PIL import Image

from bridge.errors import require_bridge
from bridge.photos.decoding import open_photo
from coe_jax.files import absolute

from .launching.app import launch
from .options import shared
from .reports.fit import summary
from .reports.writers import write_explanations
from .running.run import Run
from .samples import flawed
from .workdir.owner import Owner
from .workdir.views import jpeg

shared.takes(shared.CHAIN)

_STAGES = {"Searching": 4, "Auditing": 1, "Regions": 6, "Moments": 1, "Channels": 2, "Circuits": 2}
_STAGES |= {"Describing": 1, "Explaining": 3}
MODEL = "timm:resnet18.a1_in1k"
# All are CC0 or in the public domain. The numbers are crops per photo.
PHOTOS = {
    "chelsea.png": 10,
    "coffee.png": 10,
    "rocket.jpg": 8,
    "astronaut.png": 8,
    "camera.png": 6,
    "brick.png": 3,
    "coins.png": 3,
    "grass.png": 2,
    "gravel.png": 2,
    "hubble_deep_field.jpg": 2,
    "ihc.png": 2,
    "retina.jpg": 2,
}
EXPLAINED = ("chelsea.png", "coffee.png", "rocket.jpg")
CLASSES = ("Egyptian cat", "espresso", "missile", "crash helmet", "tripod", "stone wall")
CONCEPTS = [
    "cat",
    "fur",
    "whiskers",
    "animal eye",
    "pink nose",
    "stripes",
    "coffee",
    "cup",
    "saucer",
    "spoon",
    "foam",
    "wooden table",
    "rocket",
    "launch pad",
    "steel tower",
    "floodlights",
    "evening sky",
    "space suit",
    "helmet",
    "flag",
    "smiling woman",
    "orange fabric",
    "camera",
    "tripod legs",
    "man in a coat",
    "lawn",
    "bricks",
    "pavement",
    "pebbles",
    "coins",
    "stars",
    "tissue sample",
    "blood vessels",
    "black and white photo",
]


def _save(picture: Image.Image, owner: Owner, name: str) -> None:
    """Writes a picture as a JPEG under `photos`, unless an earlier demo has written it."""
    if not owner.wrote(f"photos/{name}"):
        owner.write(f"photos/{name}", jpeg(picture, quality=95))


def write_photos(workdir: Path) -> tuple[Path, Path, Path]:
    """Writes the demo's photos, and returns the folders of crops, probes and whole photos.

    The fit learns from seeded square crops of every photo, and the whole photos are explained. The
    atlas's probes are the crops of only the other photos: a channel that was named from crops of
    the explained photo would always seem to fit it.
    """
    random, owner, folder = np.random.RandomState(0), Owner(workdir), workdir / "photos"
    for name, count in PHOTOS.items():
        photo = open_photo(str(importlib.resources.files("skimage") / "data" / name))
        stem = Path(name).stem
        for index, (scale, across, down) in enumerate(random.rand(count, 3)):
            side = min(photo.size) * (0.3 + 0.65 * scale)
            left, top = across * (photo.width - side), down * (photo.height - side)
            crop = photo.resize((256, 256), box=(left, top, left + side, top + side))
            _save(crop, owner, f"crops/{stem}-{index:02}.jpg")
            if name not in EXPLAINED:
                _save(crop, owner, f"probes/{stem}-{index:02}.jpg")
        if name in EXPLAINED:
            _save(photo, owner, f"whole/{stem}.jpg")
    return folder / "crops", folder / "probes", folder / "whole"


def _heading(number: int, title: str) -> None:
    """Prints the heading of one of the demo's three parts."""
    line = f"Part {number} of 3: {title}"
    print(f"\n{line}\n{'=' * len(line)}", flush=True)


def _audit(folder: Path) -> None:
    """Trains the flawed sample model, audits it, and prints the result."""
    _heading(1, "Auditing a model that was trained on flawed photos")
    photos = flawed.photos()
    run = Run(folder, flawed.fine_tuned(photos["train"]), class_names=flawed.CLASSES)
    audit = run.audit(photos)
    print(audit.text, flush=True)


def _explain(folder: Path, crops: Path, probes: Path, whole: Path) -> None:
    """Fits the pretrained model, builds its atlas, and prints each whole photo's explanation."""
    _heading(2, "Summing up a pretrained ResNet-18's classes in words")
    run = Run(folder, MODEL)
    fit = run.fit(crops, CONCEPTS, classes=CLASSES)
    print(summary(fit), flush=True)
    _heading(3, "Explaining three of its answers")
    if shared.CHAIN.value:
        run.atlas(probes)
    explanations = run.explain_all(whole, chain=shared.CHAIN.value)
    write_explanations(explanations, run.workdir)
    for explanation in explanations:
        print(f"{explanation.image}: {explanation.text}\n")


def main() -> None:
    """Runs the audit and then the explanations, and says which pages to open."""
    require_bridge("torch", "skimage")
    folder = Path(absolute(shared.WORKDIR.value or "coe-demo"))
    for workdir in (folder, folder / "flawed"):
        Owner(workdir).check()
    photos = write_photos(folder)
    _audit(folder / "flawed")
    gc.collect()  # its models go before the next are loaded
    _explain(folder, *photos)
    print(f"For the audit, open {folder / 'flawed' / 'index.html'}")
    print(f"For the explanations, open {folder / 'index.html'}")


if __name__ == "__main__":
    launch(main, stages=_STAGES)
