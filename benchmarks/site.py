"""How the site's size and the time to write it grow, on a toy model with made-up results.

python -m benchmarks.site --workdir=empty/
"""

import dataclasses
import time
from pathlib import Path

import coe_experiments as coe
import numpy as np
import torch
from absl import app, flags
from coe_experiments.language import entailment
from coe_experiments.pipelines.audit.findings import Finding, Place
from PIL import Image
from selenium import webdriver
from torch import nn
from torchvision import transforms

WORKDIR = flags.DEFINE_string("workdir", None, "A folder that does not exist yet.", required=True)
DRIVER = flags.DEFINE_string("driver", "/usr/bin/chromedriver", "To time the pages' opening.")


class Words:
    name = key = "words"

    def describe(self, channels):
        random = np.random.default_rng(0)
        for channel in channels:
            words = random.integers(0, 12, (len(channel.patches), 3))
            yield [[f"word {word}" for word in row] for row in words]

    def caption(self, picture):
        return "A picture."

    def choose(self, caption, nodes):
        return [None] * len(nodes)


def results(folder, size):
    """With `size` classes, photos and explanations, and 3.84 times as many channels."""
    torch.manual_seed(0)
    random, widths = (
        np.random.default_rng(0),
        [round(size * w / 1000) for w in (256, 512, 1024, 2048)],
    )
    layers = [nn.AvgPool2d(32)]
    for before, after in zip([3, *widths], widths, strict=False):
        layers += [nn.Conv2d(before, after, 1), nn.ReLU()]
    ending = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], size)
    run = coe.Run(folder, nn.Sequential(*layers, *ending), preprocess=transforms.ToTensor())
    cells = random.integers(0, 256, (size, 5, 5, 3), np.uint8)
    photos = [(Image.fromarray(own).resize((128, 128)), i) for i, own in enumerate(cells)]
    backend = coe.CustomBackend(describer=Words(), captioner=Words(), filter=Words())
    atlas = run.atlas(photos, layers=["2", "4", "6", "8"], ranking="gradient", backend=backend)
    atlas.describe()
    one = run.explain(photos[0][0], backend=backend)
    names = [f"class {i}" for i in range(size)]
    explanations = [dataclasses.replace(one, image=name, prediction=name) for name in names]

    features = random.normal(size=(4 * size, 32))
    arrays = {"features": features, "targets": features @ random.normal(size=(32, size))}
    fit = coe.Run(folder / "fit").fit_arrays(
        arrays | {"head_weight": random.normal(size=(size, 32))}
    )
    views = [str(path.relative_to(folder)) for path in folder.glob("cache/v1/views-*/*")]
    findings = []
    for name in names * 4:
        places = [Place(v, (0, 0, 1, 1), v, (0.2, 0.2, 0.6, 0.6)) for v in random.choice(views, 6)]
        findings.append(
            Finding(name, "part", "subject", False, 0, 0.2, 0.5, *[None] * 3, [], [], places, {})
        )
    classes = [{"name": name, "verdict": "Rests on its subject.", "recall": None} for name in names]
    audit = coe.Audit(
        "No shortcut: none.", "Ship.", [], findings, classes, None, [], [], [], {}, "clear"
    )
    return {
        coe.write_audit: audit,
        coe.write_report: fit,
        coe.write_atlas: atlas,
        coe.write_explanations: explanations,
    }


def main(_):
    no_synonyms = entailment.Entailment(
        lambda texts: np.eye(len(texts)), lambda pairs: [False] * len(pairs)
    )
    entailment.pretrained_entailment = lambda _: no_synonyms
    for size in (100, 1000):
        folder = Path(WORKDIR.value).absolute() / str(size)
        for write, result in results(folder, size).items():
            start = time.process_time()
            write(result, folder)
            print(f"{size}: {write.__name__} {time.process_time() - start:.1f} s", flush=True)
    options = webdriver.ChromeOptions()
    options.add_argument("--headless")
    options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER.value)) as browser:
        for page in ("index.html", "atlas.html", "report.html", "audit.html"):
            browser.get((folder / page).as_uri())
            opened = browser.execute_script("return performance.getEntries()[0].duration") / 1000
            size = sum((folder / name).stat().st_size for name in (page, "site/contents.js")) / 1e6
            print(f"{page}: {size:.1f} MB with its script, open in {opened:.2f} s")


if __name__ == "__main__":
    app.run(main)
