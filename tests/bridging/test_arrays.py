"""The bridge's two public functions, which need no work folder."""

import numpy as np
import pytest
import torch

import bridge
from bridge import encoders
from bridge.photos.decoding import open_photo
from tests import toys


@torch.no_grad()
def by_hand(paths):
    net, preprocess = toys.classifier()
    batch = torch.stack([preprocess(open_photo(path)) for path in paths])
    features = net.layer2(net.layer1(net.stem(batch).relu())).mean(dim=(2, 3))
    return features.numpy(), net.fc.weight.numpy(), net(batch).numpy()


def test_features_give_the_models_logits_and_leave_no_file(photos, tmp_path, monkeypatch, caplog):
    (photos / "green" / "broken.jpg").write_bytes(b"oops")
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    module, preprocess = toys.classifier()
    found = bridge.extract_features(module, photos, preprocess)
    features, _, logits = by_hand(photos / name for name in found.names)
    assert len(found.names) == 24 and "broken.jpg" in caplog.text
    np.testing.assert_allclose(found.features, features, atol=1e-5)
    np.testing.assert_allclose(features @ found.head_weight.T + found.head_bias, logits, atol=1e-3)
    assert set(tmp_path.rglob("*")) == before


def test_relevance_of_the_last_layer_is_feature_times_weight(photos):
    paths = sorted(photos.glob("*/00[01].png"))
    found = bridge.channel_relevance(toys.classifier, [open_photo(paths[0]), *paths[1:]])
    assert {name: rows.shape for name, rows in found.items()} == {
        "layer1": (6, 6),
        "layer2": (6, 8),
    }
    features, weight, logits = by_hand(paths)
    parts = features * weight[logits.argmax(axis=1)]
    np.testing.assert_allclose(found["layer2"], parts / abs(parts).sum(1, keepdims=True), atol=1e-4)
    assert list(bridge.channel_relevance(toys.classifier, paths[0], layers=["stem"])) == ["stem"]


def test_bad_input_is_named(tmp_path):
    (tmp_path / "broken.jpg").write_bytes(b"oops")
    with pytest.raises(ValueError, match="None of the images"):
        bridge.extract_features(toys.classifier, tmp_path)
    with pytest.raises(ValueError, match="not int"):
        bridge.extract_features(toys.classifier, [3])
    with pytest.raises(ValueError, match="must start with one of timm:"):
        bridge.channel_relevance("resnet18", tmp_path)


def test_an_encoder_is_added_by_one_call(encoder, monkeypatch):
    monkeypatch.setattr(encoders, "_REGISTERED", {})
    with pytest.raises(ValueError, match="one of hf:, open_clip: as"):
        encoders.load_encoder("mine:anything")
    encoders.register("mine", lambda name: encoders.load_encoder(encoder))
    assert encoders.load_encoder("mine:anything").texts(["a"]).shape == (1, 16)
