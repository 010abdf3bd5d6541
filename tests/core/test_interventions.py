import itertools

import jax
import numpy as np
import pytest

import coe_jax
from tests.core import problems


def small(seed, classes=3):
    random = np.random.default_rng(seed)
    shapes = (6, 4), (6,), (classes, 4), (classes,), (10, 4)
    *arrays, features = (np.float32(random.normal(size=shape)) for shape in shapes)
    return coe_jax.from_projection(*arrays), features


def test_the_exported_head_scores_removed_concepts_as_zero():
    cbm, features = small(0)
    removed = np.arange(6) % 4 == 1
    expected = cbm.classify(np.where(removed, 0, cbm.concepts(features)))
    edited = coe_jax.remove_concepts(cbm, removed)
    case = problems.Case(features, None, np.array(edited.head_weight), np.array(edited.head_bias))
    np.testing.assert_allclose(problems.logits(case), expected, atol=1e-5)
    np.testing.assert_allclose(edited.logits(features), expected, atol=1e-5)


@pytest.mark.parametrize(("seed", "classes"), [(0, 3), (1, 3), (2, 3), (3, 1)])
def test_no_fewer_changes_flip_the_prediction(seed, classes):
    cbm, features = small(seed, classes)
    edits = np.array(list(itertools.product([np.nan, -1, 1], repeat=6)))
    flips = jax.vmap(lambda row: coe_jax.fewest_changes(cbm, row, -1, 1))(features)

    def decide(scores):
        return coe_jax.bottleneck.model.decide(cbm.classify(scores))

    for row, scores in enumerate(np.asarray(cbm.concepts(features))):
        flipped = decide(np.where(np.isnan(edits), scores, edits)) != decide(scores)
        assert flips.possible[row] == flipped.any()
        if flipped.any():
            assert flips.changed[row].sum() == (~np.isnan(edits[flipped])).sum(1).min()
            assert decide(flips.scores[row]) != decide(scores)
