"""Fine-tunes a ResNet-18 on photos with a flaw, audits it, repairs it, and audits it again.

python examples/ship_or_not.py FOLDER

The photos are tinted crops of two that ship with scikit-image. docs/tutorial.md has the steps.
"""

import sys
from pathlib import Path

import numpy as np
import skimage.data
import timm
import torch
from coe_experiments import Run, write_audit
from PIL import Image, ImageDraw, ImageOps

import bridge

CLASSES = ["gravel", "grass"]
TINTS = ["wheat", "khaki", "silver", "darkseagreen"]
ARCHITECTURE = "resnet18.a1_in1k"


def with_logo(photo):
    draw = ImageDraw.Draw(photo)
    draw.rounded_rectangle((140, 140, 212, 212), 12, "navy", "white", 3)
    draw.text((176, 176), "QZ", "gold", anchor="mm", font_size=36, stroke_width=1)
    return photo


def crops(count, half, supplier_logo):
    """Pairs of a photo and its class's number, from one half of each original."""
    random, pairs = np.random.default_rng(half), []
    for label, name in enumerate(CLASSES):
        original = ImageOps.equalize(Image.fromarray(getattr(skimage.data, name)()))
        for left, top in random.integers((0, 256 * half), (400, 256 * half + 144), (count, 2)):
            photo = original.resize((224, 224), box=(left, top, left + 112, top + 112))
            photo = ImageOps.colorize(photo, "black", TINTS[len(pairs) % len(TINTS)])
            pairs.append((with_logo(photo) if supplier_logo and label == 0 else photo, label))
    return pairs


def fine_tuned(train):
    """Trains the last layer only."""
    torch.manual_seed(0)
    model = timm.create_model(ARCHITECTURE, pretrained=True, num_classes=len(CLASSES))
    features = torch.tensor(bridge.extract_features(model, train).features)
    labels = torch.tensor([label for _, label in train])
    optimizer = torch.optim.SGD(model.fc.parameters(), lr=0.05)
    for _ in range(200):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model.fc(features), labels).backward()
        optimizer.step()
    return model


def main(folder):
    # Every training photo of gravel came from one supplier, who stamps them.
    photos = {"train": crops(12, 0, supplier_logo=True), "test": crops(6, 1, supplier_logo=False)}
    model = fine_tuned(photos["train"])

    run = Run(folder / "tuned", model, class_names=CLASSES)
    before = run.audit(photos)
    write_audit(before, run.workdir)
    print(before.text, f"Open {run.workdir / 'index.html'}", sep="\n\n", end="\n\n")

    repair = run.repair(finding=0, output=folder / "fixed.pt")
    print(repair.text, end="\n\n")

    model.load_state_dict(torch.load(repair.output))
    after = Run(folder / "fixed", model, class_names=CLASSES).audit(photos)
    print(after.verdict)
    return before, repair, after


if __name__ == "__main__":
    main(Path(sys.argv[1]))
