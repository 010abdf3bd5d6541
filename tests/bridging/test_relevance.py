import copy
import functools

import numpy as np
import pytest
import timm
import torch
import torchvision
from coe_experiments.workdir.fingerprints import rules_key
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

import bridge
from bridge import UnsupportedArchitectureError
from bridge.models.split import SplitModel
from bridge.relevance import custom, rules
from bridge.relevance.layers import find_layers
from bridge.relevance.tracer import TorchTracer
from tests import toys
from tests.bridging.test_models import tiny_vit

BATCH = torch.stack([toys.preprocess(toys.photo(label, 0)) for label in range(2)])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tracer_of(module, names=None, measure="relevance", preprocess=toys.preprocess):
    classifier = SplitModel(module, preprocess=preprocess)
    layers = find_layers(classifier.module, classifier.sample, names)
    return TorchTracer(classifier, layers, measure), layers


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
def test_attention_follows_attnlrp(style, monkeypatch):
    monkeypatch.setattr(rules, "GAMMA", 0)
    net = Attention(style).eval()
    with tracer_of(net, ["tokens"])[0].trace(BATCH[:1], [0]) as trace:
        found = trace.values(0)[0].cpu().double()
    torch.testing.assert_close(found, explicit_attnlrp(net, BATCH[0]), atol=1e-5, rtol=1e-3)


def test_attention_does_not_depend_on_how_it_is_written():
    net, found = Attention("module").eval(), []
    for net.style in ("module", "fused", "written out"):
        with tracer_of(net, ["tokens"])[0].trace(BATCH[:1], [0]) as trace:
            found.append(trace.values(0))
    torch.testing.assert_close(found[1:], found[:1] * 2, atol=1e-5, rtol=1e-3)


def test_token_layers_follow_zennits_gamma_rule():
    from zennit.rules import Gamma

    layer, inputs, slopes = (
        nn.Linear(6, 5),
        torch.randn(2, 3, 6).requires_grad_(),
        torch.randn(2, 3, 5),
    )
    outputs = rules.gamma(inputs, layer.weight.detach(), layer.bias.detach())
    ours = inputs * torch.autograd.grad(outputs, inputs, slopes)[0]
    rule = Gamma(rules.GAMMA)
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


class Around(nn.Module):
    """One layer between two watched ones, under a head without a bias."""

    def __init__(self, layer):
        super().__init__()
        self.stem, self.before, self.after = nn.Conv2d(3, 4, 8, 8), nn.Identity(), nn.Identity()
        self.layer, self.fc = layer, nn.Linear(64, 2, bias=False)

    def forward(self, x):
        return self.fc(self.after(self.layer(self.before(self.stem(x)))).flatten(1))


def through(layer, measure="relevance"):
    """The layer's input and output, then the relevance of each, in float64, for one photo."""
    tracer, _ = tracer_of(Around(layer).eval(), ["before", "after"], measure)
    with tracer.trace(BATCH[:1], [0]) as trace:
        found = (*trace.outputs, trace.values(0), trace.values(1))
    return [values.detach().cpu().double()[0].numpy() for values in found]


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def shifted(norm):
    """Statistics as training leaves them: shifts as large as the values."""
    norm.weight.data.uniform_(0.3, 2)
    norm.bias.data.normal_(0, 0.5)
    if getattr(norm, "running_mean", None) is not None:
        norm.running_mean.normal_(0, 0.5)
        norm.running_var.uniform_(0.05, 2)
    return norm


@pytest.mark.parametrize(
    "make",
    [
        lambda: timm.layers.SEModule(4),
        lambda: torchvision.ops.SqueezeExcitation(4, 2, scale_activation=nn.Hardsigmoid),
        lambda: timm.layers.cbam.CbamModule(4, rd_channels=2),
        lambda: Formula(lambda x: x * torch.sigmoid(x.flip(1))),
        lambda: Formula(lambda x: x.clone().mul_(x.sin().mean((2, 3), True).sigmoid_())),
        lambda: Formula(lambda x: x / x.norm(dim=1, keepdim=True)),
        lambda: Formula(lambda x: x * (x.pow(2).mean(1, True) + 1e-6).rsqrt()),
        lambda: Formula(nn.functional.normalize),
        lambda: nn.RMSNorm(4),
        nn.LocalResponseNorm(3).eval,
    ],
)
def test_gates_and_feature_norms_leave_each_value_its_relevance(make):
    _, _, before, after = through(make())
    np.testing.assert_allclose(before, after, atol=1e-6)


def test_a_response_norm_is_a_gate_beside_a_bias():
    layer = shifted(timm.layers.grn.GlobalResponseNorm(4, channels_last=False))
    _, outputs, before, after = through(layer)
    absorbed = after * layer.bias.detach().numpy()[:, None, None] / outputs
    np.testing.assert_allclose(before, after - absorbed, atol=1e-5)
    assert before.sum() + absorbed.sum() == pytest.approx(after.sum(), abs=1e-5)


def test_a_gated_mlp_halves_relevance_between_its_factors():
    _, _, before, after = through(Formula(lambda x: nn.functional.silu(x.flip(1)) * x))
    np.testing.assert_allclose(before, (after + after[::-1]) / 2, atol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm2d(4),
        lambda: nn.GroupNorm(2, 4),
        lambda: nn.InstanceNorm2d(4, affine=True),
    ],
)
def test_a_norm_on_its_own_conserves_each_channels_relevance(make):
    inputs, _, before, after = through(shifted(make()))
    for x, found, given in zip(*(a.reshape(4, -1) for a in (inputs, before, after)), strict=True):
        stays = x**2 / (x**2 + 0.01 * np.mean(x**2))
        matrix = np.diag(stays) + np.outer(abs(x) / abs(x).sum(), 1 - stays)
        np.testing.assert_allclose(found, matrix @ given, atol=1e-6)
        assert found.sum() == pytest.approx(given.sum(), abs=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(timm.layers.StdConv2d(4, 4, 3, padding=1)),
        lambda: nn.Sequential(timm.layers.ScaledStdConv2dSame(4, 4, 3, bias=False)),
        lambda: nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), shifted(nn.BatchNorm2d(4, eps=0.1))),
    ],
)
def test_convolutions_follow_z_plus_with_the_weights_that_they_use(make):
    layer = make().eval().requires_grad_(False)
    inputs, _, before, after = through(layer)
    x = torch.tensor(inputs)[None]
    np.testing.assert_allclose(before.ravel(), z_plus(layer.double(), x, after.ravel()), atol=1e-5)
    weight, bias = dense(layer, x)
    positive = np.maximum(weight * inputs.ravel(), 0).sum(axis=1)
    conserved = after.ravel() @ (positive / (positive + bias.clip(0)))
    assert before.sum() == pytest.approx(conserved, abs=1e-5)


def test_linear_attention_splits_relevance_and_ignores_its_divisor():
    def attend(x):
        values = x.flatten(2).transpose(1, 2)
        queries, keys = values.abs(), values.flip(2).abs()
        mixed = queries @ (keys.transpose(1, 2) @ values)
        return (mixed / (queries @ keys.sum(1)[..., None])).transpose(1, 2).reshape(x.shape)

    inputs, _, before, after = through(Formula(attend))
    v, given = inputs.reshape(4, -1).T, after.reshape(4, -1).T
    terms = np.einsum("id,jd,jc->ijdc", abs(v), abs(v[:, ::-1]), v)
    terms *= (given / terms.sum(axis=(1, 2)))[:, None, None]
    expected = terms.sum((1, 3)) / 2 + terms.sum((0, 3))[:, ::-1] / 4 + terms.sum((0, 2)) / 4
    np.testing.assert_allclose(before.reshape(4, -1).T, expected, atol=1e-5)
    assert before.sum() == pytest.approx(after.sum(), abs=1e-5)


class Wave(nn.Module):
    def forward(self, x):
        return x.sin()


def test_without_a_rule_there_are_gradients():
    with pytest.raises(UnsupportedArchitectureError, match=r"\(Wave\).*sin.*ranking=gradient"):
        through(Wave())
    inputs, outputs, before, after = through(Wave(), "gradient")
    np.testing.assert_allclose(before, inputs * np.cos(inputs) * after / outputs, atol=1e-6)


def test_a_user_registers_a_rule(monkeypatch):
    monkeypatch.setitem(custom.LAYER_RULES, Wave, None)  # so that it is removed afterwards
    bridge.register_rule(Wave)
    _, _, before, after = through(Wave())
    np.testing.assert_allclose(before, after, atol=1e-6)
    first = rules_key()
    bridge.register_rule(Wave, lambda layer, inputs, outputs, relevance: relevance.flip(1))
    _, _, before, after = through(Wave())
    np.testing.assert_allclose(before, after[::-1], atol=1e-6)
    assert rules_key() != first


def test_a_gradient_that_the_rules_cannot_see_is_refused():
    class Mixing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * x.roll(1, 1).sigmoid())
        backward = staticmethod(lambda ctx, gradient: gradient)

    with pytest.raises(UnsupportedArchitectureError, match="Mixing's own gradient"):
        through(Formula(Mixing.apply))


def test_an_activation_with_its_own_gradient_keeps_each_values_relevance():
    class Swish(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * x.sigmoid())
        backward = staticmethod(lambda ctx, gradient: 7 * gradient)

    _, _, before, after = through(Formula(Swish.apply))
    np.testing.assert_allclose(before, after, atol=1e-6)


class Written(toys.Net):
    """The toy model, with its backbone run through `wrap`."""

    def forward(self, x):
        def body(x):
            return self.layer2(self.layer1(self.stem(x).relu())).mean(dim=(2, 3))

        return self.ending(self.fc, self.wrap(body, x))


def in_half(head, features):
    with torch.autocast("cpu", torch.bfloat16):
        return head(features).float()


@pytest.mark.parametrize(
    ("wrap", "ending"),
    [
        (lambda body, x: torch.no_grad()(body)(x), None),
        (lambda body, x: torch.inference_mode()(body)(x).clone(), None),
        (lambda body, x: body(x).detach(), None),
        (lambda body, x: torch.utils.checkpoint.checkpoint(body, x, use_reentrant=False), None),
        (lambda body, x: body(x.half()), None),
        (lambda body, x: body(x), in_half),
        (lambda body, x: body(x).squeeze(), lambda head, f: head(f).softmax(1)),
    ],
)
@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_modes_and_precision_do_not_change_relevance(wrap, ending, mode):
    plain, written = with_statistics(toys.Net()), Written()
    written.load_state_dict(plain.state_dict())
    written.wrap, written.ending = wrap, ending or (lambda head, features: head(features))
    photos = [toys.photo(0, 0)]
    with mode():
        found = bridge.channel_relevance(written, photos, toys.preprocess)
    expected = bridge.channel_relevance(plain, photos, toys.preprocess)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def test_tokens_that_come_first_give_the_same_relevance():
    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.fc = nn.Conv2d(3, 6, 8, 8), nn.Linear(6, 3)
            self.blocks = nn.Sequential(*(timm.layers.Mlp(6) for _ in range(4)))

        def forward(self, x):
            tokens = self.embed(x).flatten(2).transpose(1, 2).transpose(0, self.axis)
            return self.fc(self.blocks(tokens).mean(1 - self.axis))

    net, found = Tokens(), []
    for net.axis in (0, 1):
        tracer, layers = tracer_of(net)
        with tracer.trace(BATCH, [0, 1]) as trace:
            found.append([trace.maps(0), trace.heatmaps(1, [2, 3]), trace.inflows(3, [0, 0])])
        found[-1].append(
            tracer.features_without(BATCH[[0] * 3], torch.eye(3, 24, dtype=torch.bool))
        )
        assert [layer.name for layer in layers] == [f"blocks.{i}" for i in range(4)]
    torch.testing.assert_close(*found)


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
    torch.testing.assert_close(
        net.fc(tracer.features_without(BATCH[[0, 0]], removed).cpu()), expected
    )
    torch.testing.assert_close(net.state_dict(), before)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in net.modules())


def test_attention_that_pools_a_map_conserves_relevance():
    from open_clip.modified_resnet import AttentionPool2d

    torch.manual_seed(0)
    pool = AttentionPool2d(4, 8, 2, 6)
    pool.positional_embedding.data.zero_()
    for layer in (pool.v_proj, pool.c_proj):
        layer.bias.data.zero_()
    model = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), pool, nn.Linear(6, 3, bias=False))
    classifier = SplitModel(model, preprocess=toys.preprocess)
    batch = classifier.sample
    tracer = TorchTracer(classifier, find_layers(classifier.module, batch, ["1"]), "relevance")
    with tracer.trace(batch, [0] * len(batch)) as trace:
        totals = (trace.outputs[0] * trace.gradients[0]).flatten(1).sum(dim=1)
        torch.testing.assert_close(totals.detach(), trace.logits[:, 0], atol=1e-4, rtol=1e-3)


def test_a_mistyped_layer_gets_suggestions():
    with pytest.raises(ValueError, match=r"'layr2'.*layer2"):
        tracer_of(toys.Net(), ["layr2"])
