import jax
import numpy as np
import pytest
import scipy.spatial.distance
import scipy.stats

import coe_jax
from coe_jax.bottleneck.streaming import row_batches
from tests.core import problems

RANDOM = np.random.default_rng(0)
COSINES = RANDOM.uniform(-0.1, 0.15, (50, 6))


def assert_moments(found, features, targets, tolerance=1e-5):
    features, targets, width = np.float64(features), np.float64(targets), features.shape[1]
    covariance = np.cov(features, targets, rowvar=False, bias=True)
    expected = coe_jax.Moments(
        len(features),
        features.mean(0),
        targets.mean(0),
        covariance[:width, :width],
        covariance[width:, :width],
        targets.var(0),
    )
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), found, expected
    )


def oracle_targets(cosines, power):
    return scipy.stats.zscore(np.sign(cosines) * abs(cosines) ** power)


@pytest.mark.parametrize("power", [1, 2, 2.5, 5, 20])
def test_targets(power):
    expected = oracle_targets(COSINES, power)
    np.testing.assert_allclose(coe_jax.concept_targets(COSINES, power), expected, atol=2e-5)
    traced = jax.jit(coe_jax.concept_targets)(COSINES * 1e-3, power)
    np.testing.assert_allclose(traced, expected, atol=1e-4)


def test_targets_with_a_reference_and_a_constant_concept():
    cosines = COSINES.copy()
    cosines[:, :2] = 0, 0.07
    targets = coe_jax.concept_targets(cosines)
    assert not targets[:, :2].any()
    np.testing.assert_allclose(
        coe_jax.concept_targets(cosines[:3], reference=cosines), targets[:3], 1e-5
    )
    slopes = jax.grad(lambda c: (coe_jax.concept_targets(c, 0.5) ** 3).sum())(cosines)
    assert np.isfinite(slopes).all() and slopes.any()


def test_cosines():
    images, texts = RANDOM.normal(size=(5, 4)), RANDOM.normal(size=(3, 4))
    expected = 1 - scipy.spatial.distance.cdist(images, texts, "cosine")
    np.testing.assert_allclose(coe_jax.cosine_similarity(images, texts), expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_any_batching_gives_the_same_moments(seed):
    features, targets, *_ = problems.make(seed)
    cuts = [0, *sorted(np.random.default_rng(seed).integers(0, 200, 4))]
    batches = zip(np.split(features, cuts), np.split(targets, cuts), strict=True)
    assert_moments(coe_jax.stream_moments(batches), features, targets)


def test_large_batches_that_are_summed_in_blocks():
    features = np.float32(RANDOM.normal(size=(2300, 3)))
    targets = np.float32(RANDOM.normal(size=(2300, 2100)) + features[:, :1])
    batches = [(features[:2000], targets[:2000]), (features[2000:], targets[2000:])]
    assert_moments(coe_jax.stream_moments(batches), features, targets)


def test_a_loader_may_reuse_its_buffer():
    features, targets, *_ = problems.make()

    def batches(buffer):
        for rows in np.split(np.arange(200), 10):
            buffer[:] = features[rows]
            yield buffer, targets[rows]

    assert_moments(coe_jax.stream_moments(batches(features[:20].copy())), features, targets)


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ((7, 3), [[3, 3, 1], [3]]),
        ((9000, 5000), [[4096, 4096, 808], [4096, 904]]),
        ((5, 0), [[5], [0]]),
    ],
)
def test_all_parts_are_cut_to_one_size(lengths, expected):
    parts = [np.arange(length) * 2 for length in lengths]
    for rows, chunks, sizes in zip(parts, row_batches(parts), expected, strict=True):
        assert [len(chunk) for chunk in chunks] == sizes
        np.testing.assert_array_equal(np.concatenate(chunks), rows)


def test_merge():
    features, targets, *_ = problems.make()
    parts = [coe_jax.Moments.of(features[rows], targets[rows]) for rows in np.s_[:30, 30:]]
    assert_moments(parts[0].merge(parts[1]), features, targets)


def test_a_million_rows_with_means_100_times_their_spread():
    features = np.float32(RANDOM.normal(100, 1, (1_000_000, 4)))
    targets = features[:, :2] * np.float32([1, -1]) + np.float32(RANDOM.normal(size=(1_000_000, 2)))
    batches = zip(np.split(features, 500), np.split(targets, 500), strict=True)
    assert_moments(coe_jax.stream_moments(batches), features, targets, tolerance=2e-5)


def test_powers_share_one_pass():
    features, images, texts = (RANDOM.normal(size=shape) for shape in ((90, 5), (90, 64), (7, 64)))
    batches = zip(np.array_split(features, 4), np.array_split(images, 4), strict=True)
    results = coe_jax.stream_embedding_moments(batches, texts, powers=(1, 2, 5))
    cosines = 1 - scipy.spatial.distance.cdist(images, texts, "cosine")
    for power, moments in zip((1, 2, 5), results, strict=True):
        assert_moments(moments.z_scored(moments), features, oracle_targets(cosines, power))


def test_sweep_equals_single_fits():
    features, targets, *head = problems.make()
    parts = [coe_jax.Moments.of(features[rows], targets[rows]) for rows in np.s_[:160, 160:]]
    fits = coe_jax.sweep(
        *parts, *head, preset="paper", penalty=[[0.01], [0.1]], l1_ratio=[0, 0.5, 1]
    )
    assert len(fits) == 6
    single = coe_jax.fit_moments(*parts, *head, preset="paper", penalty=0.1, l1_ratio=0.5)
    np.testing.assert_allclose(fits[4].weight, single.weight, atol=1e-4)


def test_bad_batches_are_named():
    with pytest.raises(ValueError, match="no batches"):
        coe_jax.stream_moments([])
    with pytest.raises(ValueError, match="3 features"):
        coe_jax.stream_moments([(np.ones((2, 3)),) * 2, (np.ones((2, 4)),) * 2])
