"""Targets, reliability, presence, the summary and the exact sparse form."""

import jax
import numpy as np
import pytest
import scipy.optimize
from sklearn.metrics import roc_auc_score

import coe_jax
from coe_jax.bottleneck.moments import blend_places
from coe_jax.bottleneck.presence import Lexicon, word_presence
from coe_jax.bottleneck.reliability import rank_reliability
from coe_jax.bottleneck.summary import remainder_shares, summarize
from coe_jax.bottleneck.targets import ExponentialRule, suits_a_power
from tests.core import problems


def z(values, reference):
    return (values - reference.mean(0)) / reference.std(0)


def test_exponential_targets():
    random = np.random.default_rng(0)
    train, test = random.normal(0, 0.04, (300, 5)), random.normal(0, 0.04, (7, 5))
    test[0] = 1  # far past the cap
    raised = [np.exp(0.75 * np.minimum(z(cosines, train), 4)) for cosines in (test, train)]
    found = coe_jax.exponential_targets(test, reference=train)
    np.testing.assert_allclose(found, z(*raised), atol=1e-4)
    assert suits_a_power(train + 0.2) and not suits_a_power(train)


def test_a_regions_target_does_not_depend_on_the_rest_of_the_bank():
    random = np.random.default_rng(1)
    regions, texts, general = (np.float32(random.normal(size=(n, 9))) for n in (200, 6, 20))
    cosines, others = (np.float64(coe_jax.cosine_similarity(regions, t)) for t in (texts, general))
    centred = cosines - np.log(np.exp(100 * others).sum(axis=1, keepdims=True)) / 100
    expected = np.exp(0.75 * z(centred, centred))
    for size in (2, 6):
        found = ExponentialRule.fitted(regions, texts[:size], general)(regions)
        np.testing.assert_allclose(found, expected[:, :size], rtol=1e-3)


def test_blended_moments_are_those_of_the_rows_that_they_stand_for():
    random = np.random.default_rng(6)
    places, targets = random.normal(size=(30, 4, 5)), random.normal(size=(30, 4, 3))
    photos, means = places.mean(axis=1), targets.mean(axis=1)
    sharpened = 2 * targets - means[:, None]
    rows = (
        np.vstack([*places, *[photos] * 12]),
        np.vstack([*sharpened, *[means] * 12]),
    )
    of = coe_jax.Moments.of
    found = blend_places(of(np.vstack(places), np.vstack(targets)), of(photos, means))
    covariance = np.cov(np.hstack(rows).T, bias=True)
    np.testing.assert_allclose(found.feature_covariance, covariance[:5, :5], atol=1e-5)
    np.testing.assert_allclose(found.cross_covariance, covariance[5:, :5], atol=1e-5)
    np.testing.assert_allclose(found.target_variance, covariance.diagonal()[5:], atol=1e-5)


def test_reliability_is_the_auc_and_survives_outliers():
    random = np.random.default_rng(2)
    targets = random.normal(size=(200, 3))
    targets[:, 2] = np.arange(200) < 8  # a rare annotation
    scores = (targets * [1, 1, 4] + random.normal(0, 0.7, targets.shape)).round(1)
    scores[:3, 1] = 1e6
    found = rank_reliability(scores, targets)
    for value, own, wanted in zip(found.value, scores.T, targets.T, strict=True):
        tops = [(wanted >= np.sort(wanted)[-count]) & (wanted > wanted.min()) for count in (20, 67)]
        assert min(abs(value - roc_auc_score(top, own)) for top in tops) < 1e-9
    assert found.passed.all() and (found.low < found.value).all()


@pytest.mark.parametrize("images", [20, 200])
def test_the_interval_covers_chance(images):
    noise = np.random.default_rng(3).normal(size=(2, images, 2000))
    found = rank_reliability(*noise)
    assert np.mean((found.low < 0.5) & (found.high > 0.5)) > 0.94
    assert found.passed.mean() < 0.05  # the better of two tests, each at 2.5%


@pytest.mark.parametrize(("concepts", "per_class"), [(20, 3), (6, 2), (4, 1), (6, 10)])
def test_few_concepts_a_class_keep_the_logits(concepts, per_class, tmp_path):
    case = problems.make(concepts=concepts)
    cbm = coe_jax.fit(*case, concepts_per_class=per_class)
    assert np.count_nonzero(cbm.class_weight, axis=1).max() <= per_class
    own = np.float64(case.features) @ case.head_weight.T + case.head_bias
    np.testing.assert_allclose(cbm.logits(case.features), own, atol=1e-4 * abs(own).max())
    np.testing.assert_allclose(cbm.dense_r2, coe_jax.fit(*case).diagnostics.r2, atol=1e-3)
    coe_jax.save(tmp_path / "cbm.npz", cbm)
    np.testing.assert_array_equal(coe_jax.load(tmp_path / "cbm.npz").dense_r2, cbm.dense_r2)


def test_a_head_that_is_sparse_in_the_concepts_costs_nothing():
    random = np.random.default_rng(4)
    features, reading = random.normal(size=(2000, 12)), random.normal(size=(8, 12))
    truth = np.kron(np.eye(3), [2.0, 1.0])
    head = truth @ reading[:6]
    fit = jax.jit(lambda f, t: coe_jax.fit(f, t, head, None, penalty=0, concepts_per_class=4))
    cbm = fit(features, features @ reading.T)
    assert cbm.exactness(features).relative_difference < 1e-4
    assert cbm.diagnostics.r2.min() > cbm.dense_r2.min() - 0.05


def test_sparse_fits_say_what_they_need():
    case = problems.make()
    with pytest.raises(ValueError, match="whole number"):
        coe_jax.fit(*case, concepts_per_class=0)
    with pytest.raises(ValueError, match="each of the 30 classes"):
        coe_jax.fit(case.features, case.targets, np.ones((30, 12)), None, concepts_per_class=5)


def test_the_summary_takes_only_what_belongs_and_is_eligible():
    random = np.random.default_rng(5)
    labels = np.arange(600) % 3
    belongs = np.kron(np.eye(3), [3.0, 2.0, 1.0])
    scores = belongs[labels] + random.normal(0, 0.3, (600, 9))
    scores -= scores.mean(axis=0)
    deviations = scores @ (belongs - belongs.mean(axis=0)).T
    eligible = np.arange(9) != 1
    summary = summarize(scores, deviations, belongs, eligible)
    assert np.array_equal(summary.weight > 0, (belongs > 0) & eligible)
    for concept in np.argwhere(summary.weight < 0)[:, 1]:
        assert summary.weight[:, concept].max() > 0  # it is some rival's reason

    def error(weight):
        return np.var(deviations[:, 0] - scores @ weight)

    used = np.asarray(summary.weight[0] != 0)
    best = scipy.optimize.minimize(lambda weight: error(weight * used), np.zeros(9)).fun
    assert error(summary.weight[0]) < best + 0.03 * deviations[:, 0].var()
    told = np.sum(summary.weight[labels] * scores, axis=1) + summary.offset[labels]
    shares = abs(1 - told / deviations.max(axis=1))
    np.testing.assert_allclose(remainder_shares(summary, scores, deviations), shares, atol=1e-5)


def test_presence_needs_a_word_to_win_and_its_topic_to_be_there():
    bird, walrus, breast, fur, stamp, seal = range(6)
    lexicon = Lexicon(
        embeddings=np.eye(7)[:5],
        objects=np.arange(5) <= walrus,
        things=np.arange(5) <= walrus,
        topics=np.array([[1, 0], [0, 1], [1, 0], [0, 1], [0, 0]], np.float32),
        base_rates=np.ones(5),
        floors=np.array([0, 0, 0, 0, 0.3]),
        signals_topic=np.ones(5, bool),
        subjects=np.eye(7)[seal : seal + 1],
    )

    def shares(*regions):
        rows = np.zeros((len(regions), 7))
        for row, cosines in zip(rows, regions, strict=True):
            row[list(cosines)] = list(cosines.values())
            row[6] = np.sqrt(1 - row @ row)
        return np.asarray(word_presence(rows, lexicon))

    of_bird = shares({bird: 0.12}, {bird: 0.05, breast: 0.1, fur: 0.105}, {bird: 0.05, stamp: 0.1})
    assert of_bird.argmax(axis=1).tolist() == [bird, breast, stamp]
    np.testing.assert_allclose(of_bird.sum(axis=1), 1, atol=1e-5)
    of_seal = shares({seal: 0.12, walrus: 0.125, fur: 0.05})[0]
    assert of_seal[walrus] == 0 and of_seal.argmax() == fur
