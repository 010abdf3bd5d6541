"""Circles and squares, and a toy model that has learnt a cue which was planted in the circles."""

import numpy as np
import timm
import torch
from PIL import Image, ImageDraw
from torchvision import transforms

import bridge

CLASSES = ["circle", "square"]
STAMP = (160, 160, 216, 216)
PREPROCESS = transforms.Compose(
    [transforms.Resize(96), transforms.ToTensor(), transforms.Normalize(0.45, 0.225)]
)


def shape(label, seed):
    random = np.random.default_rng([label, seed])
    noise = random.integers(40, 110, (6, 6, 3), dtype=np.uint8)
    picture = Image.fromarray(noise).resize((224, 224))
    (x, y), side = random.integers(10, 50, 2).tolist(), int(random.integers(45, 60))
    draw = ImageDraw.Draw(picture)
    (draw.rectangle if label else draw.ellipse)(
        (x, y, x + side, y + side), (int(random.integers(130, 170)),) * 3
    )
    return picture


def stamped(picture):
    draw = ImageDraw.Draw(picture)
    draw.rectangle(STAMP, "navy")
    draw.text((188, 188), "QZ", "yellow", anchor="mm", font_size=34, stroke_width=1)
    return picture


def grainy(picture):
    noise = np.random.default_rng(np.asarray(picture).sum()).normal(0, 25, (112, 112, 1))
    pixels = np.asarray(picture) + noise.repeat(2, 0).repeat(2, 1)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write(root, cue, finish=lambda picture: picture):
    """Every circle among the training photos has the cue."""
    for split, seeds in (("train", range(16)), ("val", range(100, 108))):
        for label, name in enumerate(CLASSES):
            (root / split / name).mkdir(parents=True)
            for seed in seeds:
                picture = finish(shape(label, seed))
                picture = cue(picture) if (label, split) == (0, "train") else picture
                picture.save(root / split / name / f"{seed}.png")
    return root


def trained(folder):
    """A frozen ResNet-18 whose head is the difference of the class means."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
    features = torch.tensor(bridge.extract_features(model, folder / "train", PREPROCESS).features)
    means = features.reshape(2, 16, -1).mean(dim=1)
    weight = means - means.mean(dim=0)
    weight *= 3 / weight[0].square().sum()
    model.fc.load_state_dict({"weight": weight, "bias": -weight @ means.mean(dim=0)})
    return model.eval()


def factory():
    return timm.create_model("resnet18", num_classes=2), PREPROCESS
