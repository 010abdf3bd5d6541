"""Names channels whose meaning is known beforehand, beside two rival describers.

python -m benchmarks.names --data=data/ --workdir=run/

`--data` holds `imagenette/` and `cub/`. A rival's name is its heaviest word.
"""

import csv
from collections import OrderedDict
from pathlib import Path

import numpy as np
import timm
import torch
from absl import app, flags
from coe_experiments import LocalBackend, Run
from coe_experiments.evaluation.descriptions import Baselines
from coe_experiments.inputs.folders import Splits, list_splits
from coe_experiments.language.atoms import stems
from coe_experiments.pipelines.chain.building import AtlasBuilder
from coe_experiments.workdir.settings import AtlasOptions
from sklearn.linear_model import LogisticRegression
from torch import nn
from torchvision import transforms

from benchmarks import detectors
from benchmarks.opened import opened
from bridge.photos.decoding import open_photo
from bridge.progress import spread

DATA = flags.DEFINE_string("data", None, "The data sets' folder.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "For the cache.", required=True)
ENCODER = flags.DEFINE_string("encoder", None, "By default SigLIP.")
KINDS = flags.DEFINE_list("kinds", ["built", "classes", "parts"], "Which channels.")

# Imagenette's outputs. A name is right if it has a word of the class's, or of what it is a kind of.
CLASSES = {
    0: "tench fish",
    217: "springer spaniel dog",
    482: "cassette stereo",
    491: "chainsaw saw",
    497: "church",
    566: "horn",
    569: "truck",
    571: "pump",
    574: "ball",
    701: "parachute",
}
PARTS = {
    "beak bill": ["beak"],
    "eye": ["left eye", "right eye"],
    "wing": ["left wing", "right wing"],
    "leg feet foot talon claw toe": ["left leg", "right leg"],
    "tail": ["tail"],
    "breast belly": ["breast", "belly"],
}


def backbone(stages):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    return nn.Sequential(*list(model.children())[: 4 + stages]), model


def with_channels(body, weight, bias):
    """A classifier whose layer "found" holds these linear read-outs of `body`."""
    torch.manual_seed(0)
    read = nn.Conv2d(weight.shape[1], len(weight), 1)
    read.load_state_dict({"weight": weight[..., None, None], "bias": bias})
    steps = {"body": body, "read": read, "found": nn.ReLU(), "pool": nn.AdaptiveAvgPool2d(1)}
    return nn.Sequential(OrderedDict(**steps, flat=nn.Flatten(), fc=nn.Linear(len(weight), 2)))


def probe_photos(folder, limit=None):
    return spread(list_splits(folder)[0], limit)


def built():
    photos = detectors.write_photos(Path(WORKDIR.value) / "planted", count=15)
    return *detectors.handmade(), probe_photos(photos), list(detectors.ANSWERS.values())


def classes():
    body, model = backbone(4)
    weight, bias = (part.detach()[list(CLASSES)] for part in model.fc.parameters())
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photos = probe_photos(Path(DATA.value) / "imagenette", 300)
    return with_channels(body, weight, bias), preprocess, photos, list(CLASSES.values())


def parts():
    """Each channel is trained, on other photos, to fire where people marked one part."""
    body, _ = backbone(3)
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    squash = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), normalise])
    photos = probe_photos(Path(DATA.value) / "cub" / "images", 300)
    taught = {photo.name: row for row, photo in enumerate(photos[::2])}
    with torch.no_grad():
        maps = torch.cat([body(squash(open_photo(photo.path))[None]) for photo in photos[::2]])
    marked = np.zeros((len(PARTS), len(taught), 14, 14), bool)
    with open(Path(DATA.value) / "cub" / "parts.csv", newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            y, x = (min(int(14 * float(row[axis])), 13) for axis in "yx")
            for channel, names in enumerate(PARTS.values()):
                if row["image"] in taught and row["part"] in names:
                    marked[channel, taught[row["image"]], y, x] = True
    places = maps.movedim(1, 3).flatten(0, 2).numpy()
    fits = [
        LogisticRegression(C=0.05, class_weight={0: 1, 1: 10}, max_iter=300).fit(
            places, own.ravel()
        )
        for own in marked
    ]
    weight = torch.tensor(np.concatenate([fit.coef_ for fit in fits])).float()
    bias = torch.tensor(np.concatenate([fit.intercept_ for fit in fits])).float()
    return with_channels(body, weight, bias), squash, photos[1::2], list(PARTS)


def first_word(channel):
    return channel.named[0].atom if channel.named else None


def is_right(name, answer):
    if isinstance(answer, set):
        return name in answer
    return not set(stems(name or "")).isdisjoint(stems(answer))


def main(_):
    for kind in KINDS.value:
        make = {"built": built, "classes": classes, "parts": parts}[kind]
        model, preprocess, photos, answers = make()
        run = Run(WORKDIR.value, model, preprocess=preprocess, encoder=ENCODER.value)
        classifier, probes = opened(run, photos[0].path.parent, Splits(photos, [], []))
        builder = AtlasBuilder(classifier)
        index = builder.build(probes, AtlasOptions(("found",), ranking="activation"))
        surveyed = builder.open(index, LocalBackend())
        atlas, channels = surveyed.atlas, range(len(answers))
        rivals = Baselines(index, surveyed.survey, surveyed.scorer)
        methods = {
            "ours": [first_word(atlas.channel("found", channel)) for channel in channels],
            "CLIP-Dissect": rivals.single_labels(),
            "sparse linear": [next(iter(rivals.sparse_linear(channel))) for channel in channels],
        }
        for method, names in methods.items():
            right = sum(map(is_right, names, answers))
            print(f"{kind}, {method}: {right} of {len(names)} right: {names}", flush=True)


if __name__ == "__main__":
    app.run(main)
