import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import sklearn.metrics

import coe_jax
from coe_jax.chain.atoms import deal_atoms
from coe_jax.chain.ranking import best_concepts
from coe_jax.chain.simulation import greedy_linear

RANDOM = np.random.default_rng(0)


def scipy_cpe(counts, padded):
    counts = [count for count in counts if count]
    counts += [1] * (15 - len(counts)) * padded
    return scipy.stats.entropy(counts) / np.log(max(len(counts), 2))


def test_worked_values():
    counts = np.array([[15, 15, 15] + [0] * 42, [45] + [0] * 44, [1] * 45])
    np.testing.assert_allclose(coe_jax.cpe(counts), [0.703501, 0.433578, 1], atol=1e-6)
    np.testing.assert_allclose(coe_jax.cpe(counts, padded=False), [1, 0, 1], atol=1e-6)
    np.testing.assert_allclose(coe_jax.atom_probabilities([15, 15, 15]), [15 / 57] * 3)


@pytest.mark.parametrize("padded", [True, False])
def test_cpe_against_scipy(padded):
    counts = RANDOM.multinomial(45, RANDOM.dirichlet([0.3] * 45, (4, 25)))
    expected = np.apply_along_axis(scipy_cpe, 2, counts, padded)
    np.testing.assert_allclose(coe_jax.cpe(counts, padded=padded), expected, atol=2e-6)
    mapped = jax.jit(jax.vmap(lambda c: coe_jax.cpe(c, padded=padded)))
    np.testing.assert_allclose(mapped(counts), expected, atol=2e-6)


def test_empty_channels_and_gradients():
    assert np.isnan(coe_jax.cpe([0, 0]))
    slopes = jax.grad(coe_jax.cpe)(np.array([30.0, 2, 0]))
    assert slopes[0] < 0 < slopes[1] and np.isfinite(slopes).all()
    with pytest.raises(ValueError, match="negative"):
        coe_jax.cpe([1, -1])


def test_a_models_cpe_is_the_mean_of_its_layers():
    layers, model = coe_jax.mean_cpe([np.array([0.2]), np.array([0.5, 0.7, np.nan])])
    np.testing.assert_allclose([*layers, model], [0.2, 0.6, 0.4], rtol=1e-6)


def linked(size, *pairs):
    entails = np.zeros((size, size), bool)
    entails[tuple(zip(*pairs, strict=True))] = True
    return entails


def test_later_clusters_do_not_steal_atoms():
    merged, leaders = coe_jax.cluster_atoms([9, 1, 5, 0], linked(4, (0, 1), (1, 0), (1, 2), (2, 1)))
    assert merged.tolist() == [10, 0, 5, 0] and leaders.tolist() == [0, 0, 2, -1]


def test_one_way_entailment_does_not_merge():
    assert coe_jax.cluster_atoms([3, 2], linked(2, (0, 1)))[0].tolist() == [3, 2]


def test_clustering_keeps_every_count():
    counts = RANDOM.integers(0, 4, (30, 8))
    merged, leaders = map(
        np.asarray, coe_jax.cluster_atoms(counts, RANDOM.random((30, 8, 8)) < 0.5)
    )
    np.testing.assert_array_equal(merged.sum(1), counts.sum(1))
    assert (np.take_along_axis(counts, leaders, 1) >= counts)[counts > 0].all()


def test_circuit_by_hand():
    circuit = coe_jax.select_circuit(np.array([[1, 8, -20, 10, 6.9], [-1, -2, -3, 0, -5]]), top=3)
    assert circuit.channels[0].tolist() == [3, 1, 4]
    np.testing.assert_allclose(circuit.weights[0], [1, 0.8, 0.69], rtol=1e-6)
    assert circuit.kept.tolist() == [[True, True, False], [False] * 3]
    assert coe_jax.select_circuit(np.ones(30)).kept.sum() == 10


def test_streamed_top_images_are_the_sorted_ones():
    scores = np.float32(RANDOM.normal(size=(100, 6)))
    scores[3:, 0] = -1
    top = coe_jax.TopImages.empty(6)
    for rows in np.split(np.arange(100), 10):
        top = top.update(scores[rows], rows)
    order = np.argsort(-scores, axis=0)[:15]
    expected = np.where(np.take_along_axis(scores, order, 0) > 0, order, -1).T
    np.testing.assert_array_equal(top.images, expected)


def test_mutual_information_against_scikit_learn():
    active, present = RANDOM.random((60, 3)) < 0.3, RANDOM.random((60, 4)) < [0, 0.2, 0.5, 1]
    expected = [[sklearn.metrics.mutual_info_score(a, p) for p in present.T] for a in active.T]
    np.testing.assert_allclose(coe_jax.mutual_information(active, present), expected, atol=1e-6)


def test_best_concept_goes_with_firing():
    activations = np.arange(50.0)[:, None]
    present = np.hstack([activations < 45, activations > 40])
    assert best_concepts(activations, present).tolist() == [1]


def test_greedy_linear_finds_the_words_of_either_sign():
    random = np.random.default_rng(0)
    scores = scipy.stats.zscore(random.normal(size=(200, 30)) + random.normal(size=(200, 1)))
    activations = scores[:, :4] @ [3, 2, -2, 1] + random.normal(size=200)
    assert set(np.flatnonzero(greedy_linear(scores, activations, 4))) == {0, 1, 2, 3}


def test_atoms_predict_the_target_with_words_that_the_patches_show():
    scores = scipy.linalg.hadamard(8)[:, 1:5].astype(float)  # uncorrelated z-scores
    target = scores @ [2, 1, 9, 0]
    visibility = np.ones((8, 4))
    visibility[:, 2], visibility[6:, :2] = -1, -1
    hands = deal_atoms(scores, target, visibility, count=1, ridge=np.zeros(4))
    assert np.bincount(hands[:6, 0]).tolist() == [4, 2] and hands[6:, 0].tolist() == [3, 3]
    named = deal_atoms(scores, target, visibility, count=2, ridge=np.zeros(4), name=3)
    assert named[:, 0].tolist() == [3] * 8 and 2 not in named[:6]
    # The best weights are correlation / (1 + ridge): 2 / 4 against 1.
    wary = deal_atoms(scores, target, visibility[:6], count=1, ridge=np.array([3, 0, 0, 0]))
    assert np.bincount(wary[:, 0]).tolist() == [2, 4]
