"""The targets of docs/results.md, on real features."""

import numpy as np
import pytest

import coe_jax
from tests.core import problems


@pytest.fixture(scope="module")
def splits(cifar):
    train, test = (
        coe_jax.cosine_similarity(cifar[f"{split}_image_embeddings"], cifar["text_embeddings"])
        for split in ("train", "test")
    )
    targets = coe_jax.concept_targets(train), coe_jax.concept_targets(test, reference=train)
    return [
        problems.Case(
            cifar[f"{split}_features"], np.asarray(c), cifar["head_weight"], cifar["head_bias"]
        )
        for split, c in zip(("train", "test"), targets, strict=True)
    ]


@pytest.mark.parametrize("concepts", [691, 150])
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_no_prediction_changes(splits, preset, concepts):
    train, test = splits
    cbm = coe_jax.fit(*train._replace(targets=train.targets[:, :concepts]), preset=preset)
    problems.assert_exact(cbm, test)
    assert (cbm.predict(test.features) == problems.logits(test).argmax(1)).all()


def test_paper_objective(splits):
    cbm = coe_jax.fit(*splits[0], preset="paper")
    assert problems.objective(cbm.weight, cbm.bias, *splits[0][:2], 2 / 256) <= 379


def test_default_beats_the_recipe_at_any_scale(splits, cifar):
    train, test = splits
    cbm = coe_jax.fit(*train)
    importance = cbm.global_importance()
    assert coe_jax.x_factuality(importance, cifar["valid"])[cifar["scored"]].mean() >= 0.434
    assert np.median(problems.r2(cbm.concepts(test.features), test.targets)) >= 0.306
    scaled = train._replace(features=train.features * 100, head_weight=train.head_weight / 100)
    np.testing.assert_allclose(
        coe_jax.fit(*scaled).global_importance(), importance, atol=1e-3 * abs(importance).max()
    )
