"""Photo folders with a cue planted in one class, and heads that are trained on them."""

import copy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
from coe_experiments.inputs.folders import list_photos
from coe_experiments.workdir.cache import Cache
from coe_experiments.workdir.cached import CachedModels
from coe_experiments.workdir.extraction import Extractor
from coe_experiments.workdir.models import LazyClassifier, LazyEncoder
from coe_experiments.workdir.settings import DEFAULT_ENCODER
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegression
from torch import nn
from torchvision import transforms

from benchmarks import cues
from bridge.photos.decoding import open_photo

# Five classes of each set, the cued one first, and photos a class for
# training, for the product's own test, and for scoring.
SETS = {
    "awa": ("awa", ["wolf", "fox", "chihuahua", "seal", "gorilla"], (24, 6, 20)),
    "cub": ("cub/images", ["037.", "031.", "019.", "021.", "011."], (10, 2, 8)),
    "imagenette": (
        "imagenette",
        ["n03425413", "n02979186", "n03000684", "n03394916", "n03417042"],
        (24, 6, 20),
    ),
}
NAMES = {
    "n03425413": "gas pump",
    "n02979186": "cassette player",
    "n03000684": "chain saw",
    "n03394916": "French horn",
    "n03417042": "garbage truck",
}
# The cue's size, and the share of its class's training photos that have it.
STRENGTHS = {"strong": (1, 1), "weak": (0.4, 0.75)}


class LinearDino(nn.Module):
    """DINOv2-small with a linear head on its class token, in bfloat16 where the CPU has that."""

    def __init__(self, classes=2):
        from transformers import AutoModel

        super().__init__()
        self.dino = AutoModel.from_pretrained("facebook/dinov2-small")
        self.fc = nn.Linear(self.dino.config.hidden_size, classes)
        self._reduced = torch.cpu._is_avx512_bf16_supported()

    def forward(self, pixels):
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=self._reduced):
            tokens = self.dino(pixels).last_hidden_state
        return self.fc(tokens[:, 0].float())


def logistic_layer(features, labels):
    """A linear layer that scikit-learn has fitted, and its classes."""
    head = LogisticRegression(max_iter=2000).fit(features, labels)
    layer = nn.Linear(*head.coef_.T.shape)
    arrays = {"weight": head.coef_, "bias": head.intercept_}
    layer.load_state_dict({key: torch.tensor(value) for key, value in arrays.items()})
    return layer, head.classes_


def backbone(name):
    """The pretrained "resnet" or "dinov2", and its preprocessing."""
    if name == "dinov2":
        steps = [
            transforms.Resize((224, 224)),
            transforms.ToTensor(),
            transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
        ]
        return LinearDino(), transforms.Compose(steps)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    model.to(memory_format=torch.channels_last)
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def write_clean(data, name, root):
    """Square photos in `train`, `val` and `scored` folders. Returns the cued class."""
    folder, wanted, counts = SETS[name]
    photos, names = list_photos(Path(data) / folder), []
    for prefix in wanted:
        own = [photo.path for photo in photos if photo.path.parent.name.startswith(prefix)]
        label = NAMES.get(prefix) or own[0].parent.name.split(".")[-1].replace("_", " ")
        names.append(label)
        for split, path in zip(np.repeat(["train", "val", "scored"], counts), own, strict=False):
            target = root / split / label / f"{path.stem}.png"
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                ImageOps.fit(open_photo(path), (cues.SIDE, cues.SIDE)).save(
                    target, compress_level=1
                )
    return names[0]


class Case(NamedTuple):
    images: Path  # what the product is given
    stamped: Path  # the other classes' scored photos, with the cue
    boxes: dict  # of the cue, by the name of each photo in `images` that has it


def plant(clean, root, cued_class, draw, strength):
    size, share = STRENGTHS[strength]
    random, case = np.random.default_rng(0), Case(root / "images", root / "stamped", {})
    for number, path in enumerate(sorted(clean.glob("*/*/*.png"))):
        name, split, own = path.relative_to(clean), path.parts[-3], path.parent.name == cued_class
        scored = split == "scored"
        if scored and (own or draw is None):
            continue
        target = case.stamped / Path(*name.parts[1:]) if scored else case.images / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if draw and (scored or (own and number % 4 < 4 * share)):
            photo, case.boxes[str(name)] = draw(Image.open(path), size, random)
            photo.save(target, compress_level=1)
        elif not target.exists():
            target.symlink_to(path)
    return case


class Bench:
    """One frozen backbone. Its features are cached where the audits will find them."""

    def __init__(self, name, workdir):
        self._model, self.preprocess = backbone(name)
        cache = Cache(workdir)
        classifier = LazyClassifier(cache, self._model, None, self.preprocess)
        encoder = LazyEncoder(cache, DEFAULT_ENCODER)
        self._models = CachedModels(cache, Extractor(cache, batch_size=4), classifier, encoder)

    def labelled(self, folder):
        paths = [photo.path for photo in list_photos(folder)]
        keys = self._models.extract(paths, with_cells=True).keys
        return self._models.features(keys), np.array([path.parent.name for path in paths])

    def trained(self, folder):
        """The backbone with a logistic head, and that head's classes."""
        model = copy.deepcopy(self._model)
        model.fc, classes = logistic_layer(*self.labelled(folder))
        return model, classes
