"""The model families of docs/models.md, shrunk. `python -m tests.families` rewrites its table."""

import functools
import re
from pathlib import Path

import timm
import torch
import transformers
from torch import nn
from torchvision import models, transforms

from bridge.models.split import SplitModel
from bridge.relevance.layers import find_layers
from bridge.relevance.tracer import TorchTracer
from tests import toys

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
HEADER = ["| Family | Library | Head | Relevance | Default layers |", "|---|---|---|---|---|"]
ONES, NARROW = (1, 1, 1, 1), (16, 32, 48, 64)
VIT = {"img_size": 64, "depth": 4, "embed_dim": 24, "num_heads": 2}
HF_VIT = {"image_size": 64, "hidden_size": 16, "intermediate_size": 24}
HF_VIT |= {"num_hidden_layers": 4, "num_attention_heads": 2}


def of_timm(name, side=64, **options):
    return "timm", side, functools.partial(timm.create_model, name, num_classes=3, **options)


def of_torchvision(make, *arguments, side=64, **options):
    return "torchvision", side, functools.partial(make, *arguments, num_classes=3, **options)


def of_transformers(name, ending="", **options):
    def make():
        config = getattr(transformers, f"{name}Config")(num_labels=3, **options)
        return getattr(transformers, f"{name}ForImageClassification{ending}")(config)

    return "transformers", 64, make


FAMILIES = [
    ("ResNet", *of_timm("resnet18", layers=ONES, channels=NARROW)),
    ("SE-ResNet", *of_timm("seresnet18", layers=ONES, channels=NARROW)),
    ("ResNeSt", *of_timm("resnest14d", channels=NARROW)),
    ("BiT", "timm", 64, lambda: small_bit()),
    ("NFNet", *of_timm("test_nfnet")),
    ("EfficientNet", *of_timm("test_efficientnet")),
    ("MobileNetV3", *of_timm("tf_mobilenetv3_small_075")),
    ("RegNetY", *of_timm("regnety_002")),
    ("GhostNet", *of_timm("ghostnet_050")),
    ("ConvNeXt", *of_timm("convnext_atto", depths=ONES, dims=NARROW)),
    ("ConvNeXtV2", *of_timm("convnextv2_atto", depths=ONES, dims=NARROW)),
    ("ViT", *of_timm("vit_tiny_patch16_224", **VIT)),
    ("DeiT, distilled", *of_timm("deit_tiny_distilled_patch16_224", **VIT)),
    (
        "EVA-02",
        *of_timm("eva02_tiny_patch14_224", **VIT | {"img_size": 56, "embed_dim": 32}, side=56),
    ),
    ("Swin", *of_timm("swin_tiny_patch4_window7_224", img_size=64, embed_dim=12, depths=ONES)),
    ("gMLP", *of_timm("gmlp_ti16_224", img_size=64)),
    ("MobileViTv2", *of_timm("mobilevitv2_050")),
    ("EfficientViT", *of_timm("efficientvit_b0", side=128, head_widths=(32, 32))),
    (
        "PoolFormer",
        "timm",
        64,
        lambda: timm.models.MetaFormer(num_classes=3, depths=ONES, dims=NARROW),
    ),
    ("VGG", "torchvision", 64, lambda: small_vgg()),
    (
        "ResNeXt",
        *of_torchvision(models.ResNet, models.resnet.Bottleneck, ONES, groups=8, width_per_group=2),
    ),
    ("DenseNet", *of_torchvision(models.DenseNet, 8, (2, 2, 2, 2), 16)),
    ("SqueezeNet", *of_torchvision(models.squeezenet1_1)),
    ("ShuffleNetV2", *of_torchvision(models.shufflenet_v2_x0_5)),
    ("MobileNetV3", *of_torchvision(models.mobilenet_v3_small)),
    ("EfficientNet", *of_torchvision(models.efficientnet_b0)),
    (
        "Inception v3",
        *of_torchvision(
            models.Inception3, side=107, aux_logits=False, init_weights=False, transform_input=True
        ),
    ),
    ("ViT", *of_torchvision(models.VisionTransformer, 64, 16, 4, 2, 16, 24)),
    ("Swin", *of_torchvision(models.SwinTransformer, [4, 4], 8, ONES, ONES, [2, 2])),
    ("MaxViT", *of_torchvision(models.MaxVit, (224, 224), 8, 7, [*NARROW], ONES, 8, 0, side=224)),
    ("ViT", *of_transformers("ViT", **HF_VIT)),
    ("DeiT, distilled", *of_transformers("DeiT", "WithTeacher", **HF_VIT)),
    ("DINOv2", *of_transformers("Dinov2", **HF_VIT, patch_size=16)),
    ("BEiT", *of_transformers("Beit", **HF_VIT)),
    ("ResNet", *of_transformers("ResNet", depths=ONES, hidden_sizes=NARROW)),
    ("ConvNeXtV2", *of_transformers("ConvNextV2", depths=ONES, hidden_sizes=NARROW)),
    ("MobileNetV2", *of_transformers("MobileNetV2", depth_multiplier=0.35)),
    (
        "Swin",
        *of_transformers(
            "Swin", image_size=64, embed_dim=8, depths=ONES, num_heads=ONES, window_size=2
        ),
    ),
]


def small_bit():
    convolution = functools.partial(timm.layers.StdConv2d, eps=1e-8)
    return timm.models.ResNetV2(ONES, (128, 128, 256, 256), 3, conv_layer=convolution)


def small_vgg():
    model = models.VGG.__new__(models.VGG)
    nn.Module.__init__(model)  # its own classifier has a hundred million weights
    model.features = models.vgg.make_layers([8, "M", 8, "M", 16, "M", 16, "M", 16, "M"])
    model.avgpool, model.classifier = nn.AdaptiveAvgPool2d(7), nn.Linear(16 * 49, 3)
    return model


@torch.no_grad()
def as_if_trained(model, batch):
    """No weight is zero, and each batch norm has the statistics of its real inputs."""
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():
            parameter += 0.1 * torch.randn_like(parameter)
    for layer in model.eval().modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.train().momentum = 1
    model(batch)
    return model.eval()


def row(family, library, side, make):
    """Raises unless the head is exact, and relevance is finite and depends on the class."""
    torch.manual_seed(0)
    preprocess = transforms.Compose([transforms.Resize((side, side)), transforms.ToTensor()])
    batch = torch.stack([preprocess(toys.photo(i % 3, i)) for i in range(4)])
    model = as_if_trained(make(), batch)
    classifier = SplitModel(model, preprocess=preprocess)
    with torch.no_grad():
        output = model(batch[:2])
    expected = getattr(output, "logits", output)
    margin = 1e-4 * float(expected.abs().max())
    torch.testing.assert_close(classifier.logits(batch[:2]).cpu(), expected, atol=margin, rtol=0)
    layers = find_layers(classifier.module, classifier.sample, None)
    classes = expected[0].argsort(descending=True)[:2].tolist()
    with TorchTracer(classifier, layers, "relevance").trace(batch[[0, 0]], classes) as trace:
        torch.testing.assert_close(trace.logits[0].cpu(), expected[0], atol=10 * margin, rtol=0)
        scores = trace.scores()
        assert scores.isfinite().all() and not torch.allclose(*scores, atol=1e-4)
        assert all(trace.values(index)[0].any() for index in range(len(layers)))
    head = classifier.head.module_name
    names = ", ".join(f"`{layer.name}`" for layer in layers)
    return f"| {family} | {library} | {f'`{head}`' if head else 'Derived'} | Yes | {names} |"


if __name__ == "__main__":
    table = "\n".join([*HEADER, *(row(*family) for family in FAMILIES)]) + "\n"
    PAGE.write_text(re.sub(r"^\| Family.*\n(\|.*\n)*", table, PAGE.read_text(), flags=re.MULTILINE))
