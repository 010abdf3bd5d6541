"""Files as released versions wrote them. Add samples for a new version; never rewrite these."""

import json

import numpy as np
import pytest

import bridge
import coe_jax
from bridge.bottleneck.named import Decomposition
from bridge.cache.store import Cache, digest
from bridge.chain.index import AtlasIndex
from bridge.evaluation.ratings import agreement
from bridge.inputs.annotations import validity_entries
from bridge.inputs.lists import read_concepts
from bridge.workspace import Workspace
from experiments import write_report
from tests.conftest import ROOT

V1 = ROOT / "tests" / "stored" / "v1"


def stored(name):
    return json.loads((V1 / name).read_text("utf-8"))


def test_model_and_metrics(tmp_path):
    fit = bridge.Run(V1).load_fit()
    assert (fit.class_names, fit.concept_names[3]) == (["red", "green", "blue"], "word3")
    assert fit.metrics == stored("metrics.json")
    assert coe_jax.load(V1 / "model.npz").exactness(np.eye(8)).relative_difference < 1e-4
    assert "word3" in write_report(fit, tmp_path).read_text("utf-8")


def test_settings():
    space = Workspace(V1)
    assert space.inherit("concepts", None) == ["word0", "word1", "word2", "word3"]
    assert space.classes().names == ["red", "green", "blue"]


def test_atlas():
    index = AtlasIndex.load(V1 / "atlas.json")
    assert [(layer.name, layer.channels) for layer in index.layers] == [("layer2", 8)]
    assert len(index.top) == 8 and index.images[0].name == "blue/000.png"


def test_explanation():
    parts = Decomposition.from_json(stored("explanation.json")["decomposition"])
    total = sum(term.value for term in parts.terms) + parts.rest + parts.offset
    assert total == pytest.approx(parts.deviation, abs=1e-4)


def test_cache_keys_and_rows():
    texts, replies = Cache(V1).arrays("texts", "encoder"), Cache(V1).records("replies", "m", None)
    assert not texts.missing([digest("fur")])
    assert texts.read([digest("fur")], "rows").tolist() == [[1, 2, 3]]
    assert replies.get(digest("request", np.arange(3, dtype="u1"))) == '{"caption": "A cat."}'


def test_bank_and_evaluation():
    assert read_concepts(V1 / "bank" / "concepts.csv") == ["fur", "=tail"]
    assert list(validity_entries(V1 / "bank" / "validity.csv")) == [("red", "=tail", 0.9)]
    assert stored("results.json")["tables"][0]["rows"] == [{"Method": "m", "Accuracy": 0.5}]
    pairs, texts = agreement(V1 / "key.json", [V1 / "ratings.json"]).tables
    assert (pairs.rows[0]["Agreement with CPE"], texts.rows[0]["Total"]) == (1, 5)


@pytest.mark.parametrize(
    ("name", "read"),
    [("run.json", lambda path: Workspace(path.parent)), ("atlas.json", AtlasIndex.load)],
)
def test_a_later_version_is_refused_by_name(tmp_path, name, read):
    (tmp_path / name).write_text(json.dumps({**stored(name), "format_version": 2}))
    with pytest.raises(ValueError, match=f"{name} has format version 2"):
        read(tmp_path / name)
