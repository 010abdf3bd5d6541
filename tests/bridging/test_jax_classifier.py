"""A JAX model gives what the same weights give in torch, and goes through every pipeline."""

import runpy
import sys

import coe_experiments as coe
import jax
import numpy as np
import pytest
import torch
from torch import nn

from bridge.classifiers import load_classifier
from bridge.models.names import ModelChoice
from tests import toys
from tests.commands.shell import python
from tests.conftest import ROOT

RANDOM = np.random.default_rng(0)
FIRST = np.float32(np.eye(3, 5) + 0.1 * RANDOM.normal(size=(3, 5)))
SECOND = np.float32(np.eye(5, 4) + 0.1 * RANDOM.normal(size=(5, 4)))
HEAD = np.float32(9 * np.eye(3, 4)), np.zeros(3, np.float32)


def in_jax(second=SECOND):
    stages = {
        "0": lambda x: jax.nn.relu(x[:, ::2, ::2] @ FIRST + 0.5),
        "1": lambda x: jax.nn.relu(x[:, ::2, ::2] @ second),
    }
    return coe.JaxClassifier(stages, *HEAD, lambda p: toys.preprocess(p).permute(1, 2, 0).numpy())


def in_torch():
    layers = nn.Conv2d(3, 5, 1, 2), nn.Conv2d(5, 4, 1, 2, bias=False), nn.Linear(4, 3)
    for layer, weight in zip(layers, (FIRST.T, SECOND.T, HEAD[0]), strict=True):
        layer.weight.data = torch.tensor(weight).reshape(layer.weight.shape)
    layers[0].bias.data.fill_(0.5), layers[2].bias.data.zero_()
    stages = (nn.Sequential(layer, nn.ReLU()) for layer in layers[:2])
    net = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), layers[2])
    return load_classifier(net, None, toys.preprocess, ModelChoice())


def test_it_agrees_with_torch():
    def results(model):
        batch = np.stack([model.preprocessing(toys.photo(i % 3, i)) for i in range(11)])
        tracer, channels = (
            model.tracer(model.layers(["0", "1"]), "gradient"),
            [i % 3 for i in range(11)],
        )
        with tracer.trace(batch, [-1] * 10 + [1], against=None) as trace:
            found = [trace.scores(), trace.activations(), trace.maps(0, [1, 2], [1, 2])]
            found += [trace.inflows(1, channels), trace.projected_maps(0, HEAD[0][1])]
            found += [trace.heatmaps(1, channels)[:, 10:-10, 10:-10] * 10]
        removed = np.tile(np.arange(9) % 4 == 1, (11, 1))
        return [*found, *model.cells(batch), tracer.features_without(batch, removed)]

    for ours, theirs in zip(results(in_jax()), results(in_torch()), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0.02, atol=3e-3)


def test_it_is_fitted_explained_audited_and_repaired(run, tmp_path, encoder):
    photos = toys.write_photos(tmp_path / "photos", 12)
    run = coe.Run(tmp_path / "jax", in_jax(), encoder=encoder, class_names=toys.CLASSES)
    fit = run.fit(photos, toys.CONCEPTS)
    maps, (_, features) = run.concept_maps(photos / "red/000.png"), run.features(photos / "red")
    np.testing.assert_allclose(np.mean(maps, axis=(1, 2)), fit.cbm.concepts(features[0]), atol=1e-3)
    explanation = run.explain(photos / "blue" / "000.png")
    assert explanation.prediction == "blue" and explanation.chain.nodes[-1].channel == 2
    assert any(finding.followed for finding in run.audit().findings)
    repair = run.repair(channel=0, output=tmp_path / "head.npz")
    np.testing.assert_array_equal(np.load(repair.output)["head_weight"], repair.head[0])
    assert repair.head[0][0, 0] < HEAD[0][0, 0]
    with pytest.raises(ValueError, match="belongs to another model"):
        coe.Run(run.workdir, in_jax(SECOND * 1.00001)).explain(photos / "red/000.png", chain=False)
    with pytest.raises(ValueError, match="has its own weights"):
        coe.Run(run.workdir, in_jax(), preprocess=toys.preprocess).fit()


def test_a_plain_install_is_told_the_extra_for_photos(tmp_path, photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "skimage", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[photos\]"'):
        coe.Run(tmp_path / "jax", in_jax(), class_names=toys.CLASSES).fit(photos)


def test_the_example_trains_a_flax_model_and_reports_without_torch(tmp_path):
    python(f"""
import pathlib, runpy, sys
main = runpy.run_path("examples/train_and_track.py")["main"]
history, fit, report = main(pathlib.Path({str(tmp_path)!r}))
assert "torch" not in sys.modules and history.exact.all()
assert history.diagnostics.r2[-1, 2] > history.diagnostics.r2[0, 2]
assert fit.reasons("pea")[0].concept == "green" and fit.intervals("pea")[0]["worst_rank"] <= 2
assert "Rank" in next(report.parent.glob("site/class-pea*")).read_text("utf-8")
""")


def test_the_example_makes_a_layer_less_polysemantic():
    plain, trained = runpy.run_path(str(ROOT / "examples" / "cpe_as_a_loss.py"))["main"]()
    assert trained[0] > 0.98 and trained[1] < plain[1] - 0.05
