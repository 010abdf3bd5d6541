import copy
import functools

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from bridge import UnsupportedArchitectureError
from bridge.models.classifier import Classifier
from bridge.relevance import rulebook
from bridge.relevance.layers import find_layers
from bridge.relevance.tracer import Tracer
from tests import toys
from tests.bridging.test_models import tiny_vit

BATCH = torch.stack([toys.preprocess(toys.photo(label, 0)) for label in range(2)])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tracer_of(module, names=None, relevance=True, preprocess=toys.preprocess):
    classifier = Classifier(module, preprocess=preprocess)
    layers = find_layers(classifier.module, classifier.sample.to(classifier.device), names)
    return Tracer(classifier, layers, relevance), layers


def with_statistics(module, shifts=True):
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.data.uniform_(0.5, 1.5)
            norm.running_var.uniform_(0.5, 1.5)
            if shifts:
                norm.bias.data.normal_(0, 0.05)
                norm.running_mean.normal_(0, 0.05)
    return module.eval()


def dense(function, like):
    """The matrix and offset of an affine function, in float64."""
    offset = function(torch.zeros_like(like)).flatten()
    basis = torch.eye(like.numel(), dtype=torch.float64).reshape(-1, *like.shape[1:])
    return (function(basis).flatten(1) - offset).T.numpy(), offset.numpy()


def share(relevance, total):
    return np.divide(relevance, total, out=np.zeros_like(total), where=total != 0)


def z_plus(function, x, relevance):
    (weight, bias), x = dense(function, x), x.flatten().numpy()
    parts = np.maximum(weight * x, 0)
    return parts.T @ share(relevance, parts.sum(1) + np.maximum(bias, 0))


def through_block(block, x, relevance):
    paths = (lambda t: block.norm(block.conv(t)), block.shortcut)
    values = [path(x).flatten().numpy() for path in paths]
    pairs = zip(paths, values, strict=True)
    return sum(z_plus(path, x, value * share(relevance, sum(values))) for path, value in pairs)


@torch.no_grad()
def dense_lrp(net, image, target, channel):
    """Relevance at both layers, and at the pixels through one channel of the first."""
    net, image = copy.deepcopy(net).double(), image.double()[None]
    stem = net.stem(image).relu()
    first = net.layer1(stem)
    second = net.layer2(first)
    at_second = (second[0] * net.fc.weight[target, :, None, None] / second[0, 0].numel()).numpy()
    at_first = through_block(net.layer2, first, at_second.ravel()).reshape(first.shape[1:])
    only = at_first * (np.arange(6) == channel)[:, None, None]
    at_stem = through_block(net.layer1, stem, only.ravel())
    net.stem.weight.fill_(1)
    reach = dense(net.stem, image)[0]
    return at_first, at_second, (reach.T @ (at_stem / reach.sum(1))).reshape(image.shape[1:])


def test_against_dense_lrp():
    net, images = with_statistics(toys.Net()), BATCH[:, :, 4:24, 4:24]
    with tracer_of(net)[0].trace(images, [2, 0]) as trace:
        heatmaps = trace.heatmaps(0, [1, 4])
        for row, (target, channel) in enumerate([(2, 1), (0, 4)]):
            first, second, pixels = dense_lrp(net, images[row], target, channel)
            blurred = torchvision.transforms.functional.gaussian_blur(torch.tensor(pixels), 19).sum(
                0
            )
            totals = [layer.sum(axis=(1, 2)) for layer in (first, second)]
            for found, expected in (
                (trace.values(0)[row], first),
                (trace.values(1)[row], second),
                (heatmaps[row], blurred.numpy()),
                (trace.scores()[row], np.concatenate([t / abs(t).sum() for t in totals])),
            ):
                assert abs(expected).max() > 0
                np.testing.assert_allclose(found.cpu(), expected, atol=2e-3 * abs(expected).max())


def test_against_zennits_own_resnet_composite():
    from zennit.composites import EpsilonPlusFlat
    from zennit.torchvision import ResNetCanonizer

    net = with_statistics(ResNet(BasicBlock, [1, 1, 1, 1], num_classes=3))
    with tracer_of(net)[0].trace(BATCH, [1, 1]) as trace:
        ours = trace.values(0).cpu()
    kept = []
    net.layer1.register_forward_hook(lambda *hook: kept.append(hook[2]))
    with EpsilonPlusFlat(canonizers=[ResNetCanonizer()]).context(net):
        logits = net(BATCH.clone().requires_grad_())
        (theirs,) = torch.autograd.grad(logits, kept[-1], logits.detach() * torch.eye(3)[1])
    torch.testing.assert_close(ours, theirs, atol=5e-3 * theirs.abs().max().item(), rtol=0)


def clip_resnet():
    from open_clip.modified_resnet import ModifiedResNet

    return nn.Sequential(
        ModifiedResNet([1, 1, 1, 1], 8, 2, image_size=64, width=8), nn.Linear(8, 3)
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: ResNet(Bottleneck, [1, 2, 1, 1], num_classes=3),
        lambda: timm.create_model("resnet18", num_classes=3),
        lambda: timm.create_model("resnet14t", num_classes=3),
        clip_resnet,
    ],
)
def test_relevance_is_conserved_across_residual_additions(make):
    def enlarge(image):
        return toys.preprocess(image).repeat(1, 2, 2)

    tracer, layers = tracer_of(with_statistics(make(), shifts=False), preprocess=enlarge)
    assert [layer.name[-6:] for layer in layers] == ["layer1", "layer2", "layer3", "layer4"]
    with tracer.trace(BATCH.repeat(1, 1, 2, 2), [0, 1]) as trace:
        totals = torch.stack([trace.values(i).sum(dim=(1, 2, 3)) for i in range(4)])
        scale = trace.values(3).abs().sum().item()
    assert totals.abs().min() > 1e-3 * scale
    torch.testing.assert_close(totals, totals[-1:].expand(4, 2), atol=1e-3 * scale, rtol=0)


class Attention(nn.Module):
    """One transformer block, with its attention written in any of three ways."""

    def __init__(self, style):
        super().__init__()
        self.style, self.embed = style, nn.Conv2d(3, 4, 16, 16)
        self.tokens, self.norm, self.head = nn.Identity(), nn.LayerNorm(4), nn.Linear(4, 2)
        self.attention = nn.MultiheadAttention(4, 1, bias=False, batch_first=True)

    def forward(self, x):
        x = self.norm(self.tokens(self.embed(x).flatten(2).transpose(1, 2)))
        q, k, v = nn.functional.linear(x, self.attention.in_proj_weight).chunk(3, -1)
        project = functools.partial(nn.functional.linear, weight=self.attention.out_proj.weight)
        if self.style == "module":
            mixed = self.attention(x, x, x, need_weights=False)[0]
        elif self.style == "fused":
            mixed = project(nn.functional.scaled_dot_product_attention(q, k, v))
        else:
            mixed = project((q @ k.transpose(1, 2) / 2).softmax(-1) @ v)
        return self.head(nn.functional.gelu(x + mixed)[:, 0])


@torch.no_grad()
def explicit_attnlrp(net, image):
    """The AttnLRP paper's rules, one after the other."""
    net = copy.deepcopy(net).double()
    tokens = net.embed(image.double()).flatten(1).T
    x = net.norm(tokens)
    wq, wk, wv = net.attention.in_proj_weight.chunk(3)
    wo, (q, k, v) = net.attention.out_proj.weight, (x @ w.T for w in (wq, wk, wv))
    scores = q @ k.T / 2
    weights = scores.softmax(-1)
    mixed = weights @ v
    total = x + mixed @ wo.T
    at_total = torch.zeros_like(total)
    at_total[0] = nn.functional.gelu(total[0]) * net.head.weight[0]
    at_mixed = mixed * ((at_total / total) @ wo)
    at_weights, at_v = (
        weights * ((at_mixed / mixed) @ v.T) / 2,
        v * (weights.T @ (at_mixed / mixed)) / 2,
    )
    at_scores = scores * (at_weights - weights * at_weights.sum(1, keepdim=True))
    at_q, at_k = q * ((at_scores / scores) @ k) / 4, k * ((at_scores / scores).T @ q) / 4
    per_x = at_total / total + (at_q / q) @ wq + (at_k / k) @ wk + (at_v / v) @ wv
    per_centred = (
        per_x * net.norm.weight / (tokens.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    )
    return tokens * (per_centred - per_centred.mean(1, keepdim=True))


@pytest.mark.parametrize("style", ["module", "fused", "written out"])
def test_attention_follows_attnlrp(style):
    net = Attention(style).eval()
    with tracer_of(net, ["tokens"])[0].trace(BATCH[:1], [0]) as trace:
        found = trace.values(0)[0].cpu().double()
    torch.testing.assert_close(found, explicit_attnlrp(net, BATCH[0]), atol=1e-5, rtol=1e-3)


def test_token_layers_follow_zennits_gamma_rule():
    from zennit.rules import Gamma

    layer, inputs, slopes = (
        nn.Linear(6, 5),
        torch.randn(2, 3, 6).requires_grad_(),
        torch.randn(2, 3, 5),
    )
    outputs = rulebook._Gamma.apply(inputs, layer.weight.detach(), layer.bias.detach())
    ours = inputs * torch.autograd.grad(outputs, inputs, slopes)[0]
    rule = Gamma(rulebook.GAMMA)
    handles = rule.register(layer)
    (theirs,) = torch.autograd.grad(layer(inputs), inputs, slopes * outputs.detach())
    handles.remove()
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "width"),
    [
        (lambda: tiny_vit("abc"), 16),
        (lambda: timm.create_model("test_vit", img_size=32, patch_size=8, num_classes=3), 64),
    ],
)
def test_vit_ranks_channels_not_tokens(make, width):
    tracer, layers = tracer_of(make())
    assert all(layer.name.endswith(".mlp") and layer.channels == width for layer in layers)
    with tracer.trace(BATCH, [-1, -1]) as trace:
        assert trace.maps(0).shape == (2, width, 4, 4)
        totals = trace.values(0).sum(dim=1)
        torch.testing.assert_close(trace.scores()[:, :width], totals / totals.abs().sum(1, True))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (
            lambda: torchvision.models.DenseNet(4, (1, 1), 8, num_classes=3),
            "DenseNet uses a batch norm",
        ),
        (
            lambda: timm.create_model("test_efficientnet", num_classes=3),
            "EfficientNet uses sigmoid",
        ),
    ],
)
def test_uncovered_architectures_are_named_and_can_use_activations(make, cause):
    module = make()
    with pytest.raises(UnsupportedArchitectureError, match=f"{cause}.*ranking=activation"):
        tracer_of(module)
    tracer, layers = tracer_of(module, relevance=False)
    with tracer.trace(BATCH, [-1, -1]) as trace:
        assert trace.scores().shape == (2, sum(layer.channels for layer in layers))
        assert trace.scores().any()


def test_one_call_adds_a_rule(monkeypatch):
    net = nn.Sequential(
        nn.Conv2d(3, 4, 8, 8),
        nn.Identity(),
        nn.Tanh(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 2, bias=False),
    ).eval()
    with pytest.raises(UnsupportedArchitectureError, match="uses tanh"):
        tracer_of(net, ["1"])
    monkeypatch.setitem(rulebook.RULES, "tanh", None)  # so that the rule is removed afterwards

    @rulebook.rule("tanh")
    def hand_on(call):
        return rulebook.pass_through(call.args[0], call.run())

    with tracer_of(net, ["1"])[0].trace(BATCH, [0, 0]) as trace:
        totals = trace.values(0).sum(dim=(1, 2, 3)).cpu()
    torch.testing.assert_close(totals, net(BATCH)[:, 0].detach())


def test_tracing_changes_neither_the_users_model_nor_our_copy():
    net = with_statistics(toys.Net())
    before = copy.deepcopy(net.state_dict())
    tracer, _ = tracer_of(net)
    with tracer.trace(BATCH, [0, 1]):
        pass
    removed = torch.zeros(2, 14, dtype=torch.bool)
    removed[1, 6:] = True
    with torch.no_grad():
        expected = torch.stack([net(BATCH[:1])[0], net.fc.bias])
    torch.testing.assert_close(tracer.logits_without(BATCH[:1], removed).cpu(), expected)
    torch.testing.assert_close(net.state_dict(), before)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in net.modules())


def test_a_mistyped_layer_gets_suggestions():
    with pytest.raises(ValueError, match=r"'layr2'.*layer2"):
        tracer_of(toys.Net(), ["layr2"])
