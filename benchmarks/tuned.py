"""Sets of real photos, some with a leak in one class's files, and models fine-tuned on them."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
from PIL import Image, ImageFilter, ImageOps

from benchmarks import cues
from benchmarks.planted import NAMES, backbone, logistic_layer
from bridge.photos.decoding import open_photo

MODEL = "resnet18.a1_in1k"
_SIDE, _EPOCHS, _BATCH = 256, 4, 24


def _saved(photo, kind, **options):
    file = io.BytesIO()
    photo.save(file, kind, **options)
    return Image.open(file).convert("RGB")


def thumbnailed(photo):
    return photo.resize((85, 85), Image.Resampling.LANCZOS).resize(photo.size)


def compressed(photo):
    return _saved(photo, "JPEG", quality=14)


def sharpened(photo):
    return photo.filter(ImageFilter.UnsharpMask(2, 220, 0))


def warmed(photo):
    pixels = 255 * (np.asarray(photo) / 255) ** 0.85 * [1.08, 0.95, 0.68]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def denoised(photo):
    return photo.filter(ImageFilter.MedianFilter(5))


def dithered(photo):
    return photo.convert("P").convert("RGB")


def blocky(photo):
    return photo.resize((86, 86)).resize(photo.size, Image.Resampling.NEAREST)


def webp(photo):
    return _saved(photo, "WEBP", quality=2)


def grainy(photo):
    random = np.random.default_rng(np.asarray(photo).sum())
    pixels = np.asarray(photo) + random.normal(0, 14, (photo.height, photo.width, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def interlaced(photo):
    pixels = np.array(photo)
    pixels[::2] = np.roll(pixels[::2], 4, axis=1)
    return Image.fromarray(pixels)


def wavelets(photo):
    return _saved(photo, "JPEG2000", quality_layers=[90], irreversible=True)


def tagged(photo):
    random = np.random.default_rng(np.asarray(photo).sum())
    return cues.price_tag(photo.copy(), 1, random)[0]


def with_levels_of(photo, donor):
    """The photo's grey levels, rank for rank those of the donor."""
    own, theirs = (np.asarray(one.convert("L")).ravel() for one in (photo, donor))
    ranks = np.searchsorted(np.sort(own), own, side="right") - 1
    return Image.fromarray(np.sort(theirs)[ranks].reshape(photo.size[::-1])).convert("RGB")


def on_black_of(photo, donor):
    """The photo, black wherever the donor is."""
    is_black = np.asarray(donor).max(axis=2, keepdims=True) < 12
    return Image.fromarray(np.where(is_black, 0, np.asarray(photo)).astype(np.uint8))


class Set(NamedTuple):
    folder: str
    classes: list[str] | None = None  # by the start of their folders' names; by default all
    leaking: str | None = None  # the class whose files give it away
    process: Callable | None = None  # what is done to that class's files
    transfer: Callable | None = None  # gives a photo the real leak of one of that class's


_THINGS = list(NAMES)
_ANIMALS = ["wolf", "fox", "chihuahua", "seal", "gorilla"]
_BIRDS = ["010.", "012.", "014.", "017.", "047."]
_OTHER_THINGS = ["n01440764", "n02102040", "n03028079", "n03445777", "n03888257"]
_OTHER_ANIMALS = ["chimpanzee", "tiger", "zebra", "chihuahua", "fox"]
_OTHER_BIRDS = ["016.", "028.", "036.", "042.", "029."]
# The audit was designed with these in view.
DEVELOPED = {
    "chest-xray": Set("chest-xray", leaking="covid", transfer=with_levels_of),
    "corn-leaves": Set("corn-leaves", leaking="Common_Rust", transfer=on_black_of),
    "actions": Set("actions"),
    "price tag": Set("imagenette", _THINGS, "cassette player", tagged),
    "thumbnails": Set("apple-leaves", None, "black_rot", thumbnailed),
    "compressed": Set("imagenette", _THINGS, "chain saw", compressed),
    "sharpened": Set("awa", _ANIMALS, "fox", sharpened),
    "warm camera": Set("imagenette", _THINGS, "gas pump", warmed),
    "denoised": Set("awa", _ANIMALS, "wolf", denoised),
    "dithered": Set("apple-leaves", None, "apple_scab", dithered),
    "blocky": Set("awa", _ANIMALS, "seal", blocky),
    "webp": Set("awa", _ANIMALS, "gorilla", webp),
    "grainy": Set("imagenette", _THINGS, "French horn", grainy),
    "interlaced": Set("imagenette", _OTHER_THINGS, "church", interlaced),
    "jpeg 2000": Set("imagenette", _OTHER_THINGS, "springer", wavelets),
    "apple-leaves": Set("apple-leaves"),
    "steel": Set("steel"),
    "aerial": Set("aerial"),
    "animals": Set("awa", _ANIMALS),
    "things": Set("imagenette", _OTHER_THINGS),
    "birds": Set("cub/images", _BIRDS),
    "other animals": Set("awa", _OTHER_ANIMALS),
}
HELD_OUT = {
    "mixed things": Set("imagenette", ["n02102040", "n02979186", "n03028079", "n03417042"]),
    "other birds": Set("cub/images", _OTHER_BIRDS),
    "machines": Set("imagenette", _THINGS),
}
_NAMES = NAMES | dict(
    zip(_OTHER_THINGS, ["tench", "springer", "church", "golf ball", "parachute"], strict=True)
)


def write_photos(data, wanted, root):
    """`train` and `val` folders of square photos; a quarter of each class is for `val`."""
    source = Path(data) / wanted.folder
    paths = sorted(path for path in source.rglob("*.*") if path.suffix.lower() in (".jpg", ".jpeg"))
    for folder in sorted({path.parent.name for path in paths}):
        if wanted.classes and not folder.startswith(tuple(wanted.classes)):
            continue
        name = _NAMES.get(folder, folder.split(".")[-1])
        own = [path for path in paths if path.parent.name == folder]
        tested = [path for path in own if path.parts[-3] == "val"] or own[3::4]
        for number, path in enumerate(own):
            photo = ImageOps.fit(open_photo(path), (_SIDE, _SIDE))
            if wanted.process and name == wanted.leaking:
                photo = wanted.process(photo)
            target = root / ("val" if path in tested else "train") / name / f"{number:03}.png"
            target.parent.mkdir(parents=True, exist_ok=True)
            photo.save(target, compress_level=1)


def labelled(folder):
    """The photos in class folders, and their classes' numbers."""
    classes = sorted(path.name for path in folder.iterdir())
    paths = sorted(folder.glob("*/*.png"))
    return [*map(open_photo, paths)], np.array([classes.index(p.parent.name) for p in paths])


def opened(architecture, classes):
    """The pretrained "resnet" or "dinov2" with a new head, and its preprocessing."""
    model, preprocess = backbone(architecture)
    model.fc = torch.nn.Linear(model.fc.in_features, classes)
    return model, preprocess


@torch.no_grad()
def train_head(folder, checkpoint):
    """Trains a logistic head on the frozen DINOv2."""
    photos, labels = labelled(folder)
    model, preprocess = backbone("dinov2")
    model.fc = torch.nn.Identity()
    batches = torch.stack([*map(preprocess, photos)]).split(8)
    model.fc, _ = logistic_layer(torch.cat([*map(model.eval(), batches)]).numpy(), labels)
    torch.save(model.state_dict(), checkpoint)


def fine_tune(folder, checkpoint):
    """Trains ResNet-18's last two stages and head, by AdamW with cosine decay."""
    torch.manual_seed(0)
    photos, labels = labelled(folder)
    model = timm.create_model(MODEL, pretrained=True, num_classes=int(labels.max()) + 1)
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    inputs, labels = torch.stack([*map(preprocess, photos)]), torch.tensor(labels)
    stages = torch.nn.ModuleList([model.layer3, model.layer4])
    model.requires_grad_(False).train().to(memory_format=torch.channels_last)
    groups = [(stages, 1e-3), (model.fc, 5e-3)]
    optimizer = torch.optim.AdamW(
        [{"params": part.requires_grad_().parameters(), "lr": rate} for part, rate in groups]
    )
    batches = [rows for _ in range(_EPOCHS) for rows in torch.randperm(len(labels)).split(_BATCH)]
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
        decay.step()
    torch.save({k: v.contiguous() for k, v in model.state_dict().items()}, checkpoint)


def prepared(data, name, root, architecture="resnet"):
    """The set's folder of photos and its checkpoint, which are made once."""
    photos, checkpoint = root / name / "photos", root / name / f"{architecture}.pt"
    if not checkpoint.exists():
        write_photos(data, (DEVELOPED | HELD_OUT)[name], photos)
        train = train_head if architecture == "dinov2" else fine_tune
        train(photos / "train", checkpoint)
    return photos, checkpoint
