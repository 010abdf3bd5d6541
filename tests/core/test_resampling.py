"""Weights, a chosen split, error bars, and knobs that tend to their limits."""

import jax
import numpy as np
import pytest

import coe_jax
from benchmarks import coverage
from tests.core import problems

CASE = problems.make()


def test_weights_count_as_repeated_rows():
    counts = np.random.default_rng(0).poisson(1, len(CASE.features))
    held, rows = np.arange(len(counts)) % 4 == 0, np.repeat(np.arange(len(counts)), counts)
    weighted = coe_jax.fit(*CASE, weights=counts / 7, held_out=held)
    repeated = coe_jax.fit(CASE.features[rows], CASE.targets[rows], *CASE[2:], held_out=held[rows])
    np.testing.assert_allclose(weighted.diagnostics.r2, repeated.diagnostics.r2, atol=1e-3)
    np.testing.assert_allclose(weighted.class_weight, repeated.class_weight, atol=2e-3)
    with pytest.raises(ValueError, match="weights must not be negative"):
        coe_jax.fit(*CASE, weights=-counts)


def planted(seed, images=300):
    """Ten classes, with eight valid concepts each among sixty."""
    world, random = np.random.default_rng(0), np.random.default_rng(seed)
    valid = np.array([world.permutation(60) < 8 for _ in range(10)])
    centres, mixing = world.normal(size=(10, 24)), world.normal(size=(24, 60)) / 20
    labels = random.integers(0, 10, images)
    features = centres[labels] + 0.7 * random.normal(size=(images, 24))
    targets = 2 * valid[labels] + features @ mixing + 0.3 * random.normal(size=(images, 60))
    return (features, targets, centres, None), valid


def test_a_bootstrap_is_as_wide_as_fresh_samples_are():
    case, _ = planted(0)
    cbm = coe_jax.fit(*case)
    found = coe_jax.bootstrap(cbm, *case[:2], seed=jax.random.key(3))
    fresh = np.array([coe_jax.fit(*planted(seed)[0]).global_importance() for seed in range(1, 25)])
    assert np.median(found.importance.std(axis=0) / fresh.std(axis=0)) == pytest.approx(1, abs=0.25)
    assert 0.75 < np.mean((found.low < fresh.mean(0)) & (fresh.mean(0) < found.high)) < 0.97
    ranks = 1 + np.argsort(np.argsort(-cbm.global_importance()))
    assert np.mean((found.best_rank <= ranks) & (ranks <= found.worst_rank)) > 0.95


def test_a_looser_limit_tends_to_the_dense_fit():
    case, _ = planted(0)
    dense, gaps = coe_jax.fit(*case), []
    for limit in (10, 35, 60):
        cbm = coe_jax.fit(*case, concepts_per_class=limit)
        assert cbm.exact and np.count_nonzero(cbm.class_weight, axis=1).max() == limit
        gaps.append(np.linalg.norm(cbm.class_weight - dense.class_weight))
    assert gaps[0] > 2 * gaps[1] and gaps[2] < 1e-4


def test_cpe_is_continuous_in_soft_counts_and_has_slopes():
    counts = np.array([15.0, 15, 14, 1] + [0] * 500)
    assert float(coe_jax.cpe(counts + 1e-6)) == pytest.approx(float(coe_jax.cpe(counts)), abs=1e-4)
    shares = np.append(counts[:4], np.ones(11)) / 56  # eleven padding atoms
    assert float(coe_jax.cpe(counts)) == pytest.approx(
        -shares @ np.log(shares) / np.log(15), abs=1e-6
    )
    for some in (counts, counts + 1e-30, counts / 50, 0 * counts):
        assert np.isfinite(jax.grad(coe_jax.cpe)(some)).all()


def test_cpe_falls_as_soft_counts_below_one_gather():
    counts = np.random.default_rng(0).dirichlet(np.full(500, 20)).astype(np.float32) * 45
    slopes = np.asarray(jax.grad(coe_jax.cpe)(counts))
    assert counts.max() < 1 and slopes[counts.argmax()] < slopes[counts.argmin()]


def test_intervals_cover_a_known_population():
    population = coverage.synthetic(np.random.default_rng(2), features=64)
    overall, leading = coverage.coverage(population, rows=250, samples=2, resamples=32)
    assert 0.85 <= overall <= 0.97 and leading >= 0.8


def test_a_stored_fit_is_resampled_by_its_own_method(tmp_path):
    coe_jax.save(tmp_path / "a.npz", coe_jax.fit(*CASE, concepts_per_class=4))
    bars = coe_jax.bootstrap(coe_jax.load(tmp_path / "a.npz"), *CASE[:2], resamples=2)
    assert np.count_nonzero(coe_jax.fit(*CASE).global_importance(), axis=1).min() == 20
    assert np.count_nonzero(bars.importance, axis=2).max() <= 4 * 4  # each class's, once centred


def test_seeds_hold_out_other_rows():
    scores = [float(np.median(coe_jax.fit(*CASE, seed=seed).diagnostics.r2)) for seed in range(4)]
    assert np.std(scores) > 0.005
