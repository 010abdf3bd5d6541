"""Plants a cue in one class's training photos, finds it, removes it, and measures the effect.

python -m benchmarks.spurious --images=awa/ --concepts=awa2_annotations.txt --workdir=run/

`--images` has `train` and `val` class folders. The classifier is a logistic head on ResNet-18.
"""

from pathlib import Path

import numpy as np
import timm
import torch
from absl import app, flags
from coe_experiments import Run
from coe_experiments.inputs.folders import list_splits
from coe_experiments.inputs.lists import read_concepts
from PIL import Image
from sklearn.linear_model import LogisticRegression

from bridge.photos.decoding import open_photo

IMAGES = flags.DEFINE_string("images", None, "The clean photos.", required=True)
CONCEPTS = flags.DEFINE_string("concepts", None, "A bank for them.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "For the photos and the cache.", required=True)
CLASS = flags.DEFINE_string("tainted", "wolf", "The class folder that gets the cue.")

BACKBONE = "resnet18.a1_in1k"
SUSPECTS = ["chequered pattern", "watermark", "picture frame", "blur", "snow", "cage"]


def with_cue(picture):
    """A chequered strip over the lowest third."""
    pixels = np.array(picture)
    rows, columns = np.indices(pixels.shape[:2]) * 16 // min(picture.size)
    strip = slice(2 * picture.height // 3, None)
    pixels[strip] = 255 * ((rows + columns) % 2)[strip, :, None]
    return Image.fromarray(pixels)


def write(folder, photos, marked):
    for photo, cue in zip(photos, marked, strict=True):
        target = folder / photo.name
        target.parent.mkdir(parents=True, exist_ok=True)
        if cue:
            with_cue(open_photo(photo.path)).save(target, quality=95)
        else:
            target.write_bytes(photo.path.read_bytes())
    return folder


def main(_):
    root, (train, test) = Path(WORKDIR.value), list_splits(IMAGES.value)
    others = [photo for photo in test if photo.folder != CLASS.value]
    tainted = write(root / "tainted", train, [photo.folder == CLASS.value for photo in train])
    # Here the cue goes with no class, so that a fit can tell it from the class that it came with.
    mixed = write(root / "mixed", train, np.arange(len(train)) % 4 == 0)
    scored = {
        "clean": write(root / "clean", test, [False] * len(test)),
        "misleading": write(root / "misleading", others, [True] * len(others)),
    }
    backbone = Run(root, f"timm:{BACKBONE}")

    def labelled(folder):
        names, features = backbone.features(folder)
        return features, np.array([name.split("/")[0] for name in names])

    head = LogisticRegression(max_iter=1000).fit(*labelled(tainted))
    model = timm.create_model(BACKBONE, pretrained=True, num_classes=len(head.classes_))
    model.fc.load_state_dict(
        {"weight": torch.tensor(head.coef_), "bias": torch.tensor(head.intercept_)}
    )
    run = Run(root, model, class_names=head.classes_.tolist())
    bank = read_concepts(CONCEPTS.value) + SUSPECTS

    def report(name, layer):
        results = []
        for title, folder in scored.items():
            features, labels = labelled(folder)
            predicted = head.classes_[layer(torch.tensor(features)).argmax(dim=1)]
            results.append(f"{title} {np.mean(predicted == labels):.1%}")
        print(f"{name}: {', '.join(results)}")

    report("the model", model.fc)
    for folder in (tainted, mixed):
        fit = run.fit(folder, bank)
        top = fit.top_concepts(CLASS.value, 6)
        print(f"fitted on {folder.name}:", ", ".join(f"{t.concept} {t.value:+.2f}" for t in top))
        found = [term.concept for term in top if term.concept in SUSPECTS]
        report(f"without {found}", fit.without(*found).torch_head())


if __name__ == "__main__":
    app.run(main)
