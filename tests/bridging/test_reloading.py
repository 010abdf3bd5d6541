"""A member of each family gets a new head, is saved as its library does, and loads as it was."""

import argparse
import os

import numpy as np
import pytest
import timm
import torch
import torchvision
from torchvision import transforms

import bridge
from tests import toys
from tests.families import FAMILIES, as_if_trained

# The manual's families whose shrunk form no name and options can build.
TIMM = {
    "BiT": ("resnetv2_50x1_bit", {}),
    "PoolFormer": ("poolformer_s12", {}),
}
TORCHVISION = {
    "VGG": "vgg11",
    "ResNeXt": "resnext50_32x4d",
    "DenseNet": "densenet121",
    "SqueezeNet": "squeezenet1_1",
    "ShuffleNetV2": "shufflenet_v2_x0_5",
    "MobileNetV3": "mobilenet_v3_small",
    "EfficientNet": "efficientnet_b0",
    "Inception v3": "inception_v3",
    "ViT": "vit_b_32",
    "Swin": "swin_t",
    "MaxViT": "maxvit_t",
}
LARGE = {"vgg11", "resnext50_32x4d", "vit_b_32", "swin_t", "maxvit_t"}  # a minute together
PHOTOS = [toys.photo(seed % 3, seed) for seed in range(3)]


def of_timm(family, side, make):
    """Builds the model, and what timm's script would record beside its weights."""
    name, options = TIMM.get(family) or (make.args[0], dict(make.keywords))
    options = {
        key: value for key, value in options.items() if key not in ("num_classes", "img_size")
    }
    size = {"img_size": side} if "img_size" in getattr(make, "keywords", ()) else {}
    records = {"arch": name, "args": argparse.Namespace(model_kwargs=options)}
    return timm.create_model(name, num_classes=3, **options, **size), f"timm:{name}", records


def of_torchvision(family, side, _):
    name = TORCHVISION[family]
    if name in LARGE and not os.environ.get("COE_LARGE_MODELS"):
        pytest.skip("torchvision has no small member; set COE_LARGE_MODELS=1")
    options = {
        "vit_b_32": {"image_size": side},
        "inception_v3": {"init_weights": False, "transform_input": True},
    }
    return (
        torchvision.models.get_model(name, num_classes=3, **options.get(name, {})),
        f"torchvision:{name}",
        {},
    )


@pytest.mark.parametrize(
    ("family", "library", "side", "make"), FAMILIES, ids=[f"{f[0]}, {f[1]}" for f in FAMILIES]
)
def test_a_saved_model_gives_its_librarys_logits(tmp_path, family, library, side, make):
    torch.manual_seed(0)
    preprocess = transforms.Compose([transforms.Resize((side, side)), transforms.ToTensor()])
    batch = torch.stack([*map(preprocess, PHOTOS)])
    if library == "transformers":
        model, name, checkpoint = as_if_trained(make(), batch), f"hf:{tmp_path}", None
        model.save_pretrained(tmp_path)
    else:
        model, name, records = (of_timm if library == "timm" else of_torchvision)(
            family, side, make
        )
        checkpoint = tmp_path / "tuned.pt"
        torch.save({"state_dict": as_if_trained(model, batch).state_dict(), **records}, checkpoint)
    named = f"size={side} crop=1 fit=squash interpolation=bilinear mean=0 std=1"
    found = bridge.extract_features(name, PHOTOS, named, checkpoint=checkpoint)
    with torch.no_grad():
        output = model(batch)
    expected = getattr(output, "logits", output).numpy()
    logits = found.features @ found.head_weight.T + found.head_bias
    np.testing.assert_allclose(logits, expected, atol=1e-3 * abs(expected).max())
    if checkpoint:
        checkpoint.unlink()
