"""Any preprocessing gives the user's own logits and a true picture, or a stop with its cause."""

import json
import random

import coe_experiments as coe
import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from torch import nn
from torchvision import transforms

import bridge
from bridge.classifiers import load_classifier
from bridge.models.names import ModelChoice
from bridge.models.recipes import Recipe
from bridge.trial import check_pictures
from tests import toys
from tests.bridging.test_models import tiny_clip, tiny_vit  # noqa: F401
from tests.inside import model_of, taken_in

WIDTH, HEIGHT = 120, 80
PHOTOS = [toys.photo(seed % 3, seed).resize((WIDTH, HEIGHT)) for seed in range(3)]

# Each gives a function of the side, and the pixels of a photo that it keeps, worked out by hand.
CROPS = {
    "squash": (lambda side: transforms.Resize((side, side)), (0, 0, 120, 80)),
    "oblong": (lambda side: transforms.Resize((side, side + 16)), (0, 0, 120, 80)),
    "short side": (transforms.Resize, (0, 0, 120, 80)),
    "none": (lambda _: lambda photo: photo, (0, 0, 120, 80)),
    "centre": (
        lambda side: transforms.Compose(
            [transforms.Resize(side * 5 // 4), transforms.CenterCrop(side)]
        ),
        (28, 8, 92, 72),
    ),
    "no resize": (lambda _: transforms.CenterCrop(40), (40, 20, 80, 60)),
    "padded": (
        lambda side: lambda photo: ImageOps.pad(photo, (side * 3 // 2,) * 2),
        (0, -20, 120, 100),
    ),
}
ORDERS = {"rgb": [0, 1, 2], "bgr": [2, 1, 0], "gbr": [1, 2, 0], "grey": None}
SCALINGS = {
    "bytes": lambda x: x,
    "unit": lambda x: x / 255,
    "signed": lambda x: x / 127.5 - 1,
    "inverted": lambda x: 1 - x / 255,
    "by colour": lambda x: (
        (x - np.array([124, 116, 104])[: x.shape[2]]) / np.array([58, 57, 60])[: x.shape[2]]
    ),
    "gamma": lambda x: (x / 255) ** 2.2,
    "standardised": lambda x: (x - x.mean()) / x.std(),
    "stretched": lambda x: (x - x.min()) / np.ptp(x),
}
# From (rows, columns, colours) to the model's layout, and from a batch of that to a convolution's.
LAYOUTS = {
    "first": (lambda x: x.transpose(2, 0, 1), lambda x: x),
    "last": (lambda x: x, lambda x: x.permute(0, 3, 1, 2)),
    "batch of one": (lambda x: x.transpose(2, 0, 1)[None], lambda x: x),
    "transposed": (lambda x: x.T, lambda x: x),
    "mirrored": (lambda x: x[:, ::-1].transpose(2, 0, 1), lambda x: x),
    "turned": (lambda x: np.rot90(x).transpose(2, 0, 1), lambda x: x),
}


class Net(nn.Module):
    def __init__(self, colours, to_first):
        super().__init__()
        self.to_first, self.fc = to_first, nn.Linear(4, 3)
        self.layer1, self.layer2 = nn.Conv2d(colours, 4, 2, 2), nn.Conv2d(4, 4, 2, 2)

    def forward(self, x):
        return self.fc(self.layer2(self.layer1(self.to_first(x)).abs()).mean(dim=(2, 3)))


def composed(seed):
    """Draws a preprocessing function, a model for it, and what it keeps of a photo."""
    draw = random.Random(seed)
    names = [draw.choice(list(options)) for options in (CROPS, ORDERS, SCALINGS, LAYOUTS)]
    (crop, kept), order, scale, (lay_out, to_first) = (
        options[name]
        for options, name in zip((CROPS, ORDERS, SCALINGS, LAYOUTS), names, strict=True)
    )
    resize = crop(draw.choice([32, 48, 64]))

    def preprocess(photo):
        photo = resize(photo)
        pixels = (
            np.asarray(photo)[..., order] if order else np.asarray(photo.convert("L"))[..., None]
        )
        return torch.tensor(lay_out(scale(pixels.astype(np.float32))).copy(), dtype=torch.float32)

    torch.manual_seed(seed)
    return Net(len(order or [0]), to_first).eval(), preprocess, kept, names


def thumbnail(picture, mode):
    return np.asarray(picture.convert(mode).resize((16, 16)), float)


@pytest.mark.parametrize("seed", range(60))
def test_a_composed_function_gives_its_own_logits_and_a_true_picture(seed):
    net, preprocess, kept, names = composed(seed)
    own = torch.stack([preprocess(photo) for photo in PHOTOS])
    expected = net(own.flatten(0, 1) if "batch of one" in names else own).detach().numpy()
    model = load_classifier(net, None, preprocess, ModelChoice(), PHOTOS)
    preprocessing, (weight, bias) = model.preprocessing, model.head
    check_pictures(model, PHOTOS)

    def logits(inputs):
        return model.features(np.stack([*inputs])) @ weight.T + bias

    scale = abs(expected).max()
    np.testing.assert_allclose(logits(map(preprocessing, PHOTOS)), expected, atol=1e-5 * scale)
    views, mode = [*map(preprocessing.view_of, PHOTOS)], "L" if "grey" in names else "RGB"
    np.testing.assert_allclose(
        logits(map(preprocessing.inputs_of, views)), expected, atol=0.02 * scale
    )
    for view, photo in zip(views, PHOTOS, strict=True):
        assert abs(thumbnail(view, mode) - thumbnail(photo.crop(kept), mode)).mean() < 3, names

    # The model's maps lie as the picture does: an edit in its upper right shows there.
    edited = views[0].copy()
    edited.paste(
        "white",
        (edited.width * 5 // 8, edited.height // 4, edited.width * 7 // 8, edited.height * 3 // 8),
    )
    before, after = model.cells(np.stack([*map(preprocessing.inputs_of, (views[0], edited))]))[1]
    change = abs(after - before).sum(axis=2)
    row, column = np.unravel_index(change.argmax(), change.shape)
    assert row < len(change) / 2 <= len(change) and column >= change.shape[1] / 2, names


def as_tensor(pixels):
    return torch.tensor(np.ascontiguousarray(pixels), dtype=torch.float32)


def of_pixels(step):
    return lambda photo: toys.preprocess(step(photo))


def darkened_by_its_margins(photo):
    pixels = np.asarray(photo, np.float32)
    return as_tensor(
        (pixels - 2 * pixels[:2].mean())[8:-8, 8:-8].transpose(2, 0, 1) / pixels[:2].mean()
    )


STOPS = [
    (of_pixels(transforms.RandomHorizontalFlip()), "preprocess is random"),
    (of_pixels(transforms.RandomApply([ImageOps.invert], 0.05)), "preprocess is random"),
    (lambda p: toys.preprocess(p) + np.random.default_rng().random(), "preprocess is random"),
    (lambda p: as_tensor(np.asarray(p.resize((32, 32))).reshape(3, 32, 32)), "a reshape"),
    (of_pixels(lambda photo: photo.rotate(30)), "a rotation"),
    (darkened_by_its_margins, "acts on the whole photo"),
    (lambda p: toys.preprocess(p).flatten(), r"shape \(3072,\)"),
    (lambda p: p, "it gives Image"),
]


@pytest.mark.parametrize(("preprocess", "cause"), STOPS)
def test_what_cannot_be_shown_truly_stops_the_run(tmp_path, photos, preprocess, cause):
    torch.manual_seed(0)
    with pytest.raises(ValueError, match=cause):
        taken_in(coe.Run(tmp_path / "run", toys.Net(), preprocess=preprocess), photos)


@pytest.mark.parametrize(
    "preprocess",
    [
        of_pixels(ImageOps.equalize),
        of_pixels(lambda photo: photo.convert("HSV")),
        lambda photo: (toys.preprocess(photo) - toys.preprocess(photo).mean()).flip(0),
    ],
)
def test_a_run_shows_the_file_whatever_is_done_to_its_colours(tmp_path, photos, preprocess):
    run = coe.Run(tmp_path / "run", toys.Net(), preprocess=preprocess, class_names=toys.CLASSES)
    taken_in(run, photos)
    models, path = model_of(run).cached, photos / "red" / "000.png"
    (key,) = models.extract([path]).keys
    view = models.views.open(key)
    assert abs(thumbnail(view, "RGB") - thumbnail(Image.open(path), "RGB")).mean() < 3
    np.testing.assert_allclose(models.features_of_views([view]), models.features([key]), atol=0.02)


def test_a_model_of_one_size_and_grey_files_needs_no_resizing_or_conversion(tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 2, 3, 4), nn.Flatten(), nn.Linear(98, 3))
    preprocess = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5], [0.5])])
    greys = [toys.photo(label, 0).convert("L").resize((28, 28)) for label in range(3)]
    expected = model[:2](torch.stack([*map(preprocess, greys)])).detach()
    np.testing.assert_allclose(
        bridge.extract_features(model, greys, preprocess)[0], expected, atol=1e-6
    )
    for images in (greys, [np.asarray(grey) / 255 for grey in greys]):
        run = coe.Run(tmp_path / "run", model, preprocess=preprocess)
        taken_in(run, images)
        np.testing.assert_allclose(run.features(images)[1], expected, atol=1e-6)
    assert "from greyscale to 1 x 28 x 28" in (run.workdir / "receipt.json").read_text()


def hugging_face(folder, processor):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return f"hf:{folder}"


SIDE = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
PROCESSORS = {
    "size=32x32 crop=0.8889 fit=center interpolation=bicubic mean=0.5,0.5,0.5 std=0.5,0.5,0.5": {
        "image_processor_type": "ConvNextImageProcessor",
        "size": {"shortest_edge": 32},
        "resample": 3,
    },
    "size=32x32 crop=0.8 fit=center interpolation=bicubic mean=0,0,0 std=1,1,1 colours=bgr": {
        "image_processor_type": "MobileViTImageProcessor",
        "resample": 3,
        **SIDE,
    },
    "size=32x48 crop=1 fit=squash interpolation=bilinear mean=0.5,0.5,0.5 std=0.5,0.5,0.5": {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": 32, "width": 48},
    },
}


@pytest.mark.parametrize("recipe", PROCESSORS)
def test_a_processor_is_described_as_it_runs_and_changed_only_where_named(tmp_path, recipe):
    name = hugging_face(tmp_path, PROCESSORS[recipe])
    own, other, larger = (
        load_classifier(name, None, None, ModelChoice(preprocess=text))
        for text in (None, "std=2", "size=64x96" if "48" in recipe else "size=64")
    )
    assert own.account.preprocessing == f"its image processor's ({recipe})"
    std = float(recipe.partition("std=")[2].split(",")[0])
    np.testing.assert_allclose(
        other.preprocessing(PHOTOS[0]), own.preprocessing(PHOTOS[0]) * std / 2, atol=1e-6
    )
    small, large = (thumbnail(one.preprocessing.view_of(PHOTOS[0]), "RGB") for one in (own, larger))
    assert abs(small - large).mean() < 5


def test_a_function_that_no_settings_describe_is_not_changed_in_part():
    def factory():
        return toys.Net(), lambda photo: toys.preprocess(photo) ** 3

    with pytest.raises(ValueError, match="Name crop, fit, interpolation, mean, std too"):
        load_classifier(factory, None, None, ModelChoice(preprocess="size=64"))
    changed = load_classifier(toys.classifier, None, None, ModelChoice(preprocess="size=64"))
    expected = np.moveaxis(np.asarray(PHOTOS[0].resize((64, 64))), 2, 0) / 127.5 - 1
    np.testing.assert_allclose(changed.preprocessing(PHOTOS[0]), expected, atol=1e-5)


def test_a_named_size_reaches_open_clips_constructor(tiny_clip):  # noqa: F811
    model = load_classifier(
        tiny_clip[0], None, None, ModelChoice(preprocess="size=48", classes=("a", "b"))
    )
    assert "size=48x48 crop=1 fit=center interpolation=bicubic" in model.account.preprocessing


def test_a_trainers_folder_finds_its_processor_or_the_usual_one(tmp_path):
    tiny_vit("abc").save_pretrained(folder := tmp_path / "checkpoint-500")
    with pytest.raises(ValueError, match=r"Name one of those in it: hf:.*checkpoint-500"):
        bridge.extract_features(f"hf:{tmp_path}", PHOTOS)
    account = load_classifier(f"hf:{folder}", None, None, ModelChoice()).account
    assert account.is_blind_guess and "size=32x32 crop=1 fit=squash" in account.preprocessing
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_std=[2] * 3)
    processor.save_pretrained(tmp_path)
    assert (
        "std=2,2,2"
        in load_classifier(f"hf:{folder}", None, None, ModelChoice()).account.preprocessing
    )


@pytest.mark.parametrize("fit", ["center", "squash", "border"])
def test_a_recipe_gives_timms_inputs_bit_for_bit(fit):
    from timm.data import create_transform

    pixels = np.random.default_rng(0).integers(0, 256, (90, 70, 3), np.uint8)
    theirs = create_transform((3, 40, 40), crop_pct=0.875, crop_mode=fit)(Image.fromarray(pixels))
    ours = Recipe(size=(40, 40), fit=fit).function()(Image.fromarray(pixels))
    np.testing.assert_array_equal(ours, theirs, strict=True)
