import jax
import numpy as np
import pytest
from scipy import ndimage, stats
from scipy.spatial import distance
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

import coe_jax
from coe_jax.audit import refit
from coe_jax.audit.marks import find_mark
from coe_jax.audit.peculiarity import cell_peculiarity, centred_cells, usual_cells
from coe_jax.audit.unlearning import EditedFeatures, unlearn
from coe_jax.bottleneck import class_scores
from coe_jax.bottleneck.presence import word_z_scores


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_streamed_clusters_are_those_of_k_means():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(4, 20))[random.integers(0, 4, 600)]
    vectors = (vectors + random.normal(0, 0.3, vectors.shape)) * random.uniform(1, 9, (600, 1))
    weights = random.uniform(0, 1, 600)
    vectors[::10], weights[::10] = 50, 0  # a fifth cluster, which has no weight
    parts = list(zip(np.split(vectors, 6), np.split(weights, 6), strict=True))
    found = coe_jax.cluster_places(lambda: iter(parts), 4)
    peer = KMeans(4, n_init=5, random_state=0).fit(unit(vectors), sample_weight=weights)
    assert (unit(peer.cluster_centers_) @ np.asarray(found).T).max(axis=1).min() > 0.9999


def test_no_batches_is_an_error():
    with pytest.raises(ValueError, match="at least one batch"):
        coe_jax.cluster_places(list, 2)


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_head_unlearns_a_cue_and_keeps_the_subject(outputs):
    random = np.random.default_rng(1)
    labels = np.arange(200) % 2
    bare = random.normal(0, 0.3, (200, 4)) + np.outer(2 * labels - 1, [1, 0, 0, 0])
    cue = np.array([0, 3, 0, 0])
    weight = np.array([[0, 0, 0, 0], [2, 2, 0, 0]], np.float32)[-outputs:]
    training = EditedFeatures(bare + np.outer(labels, cue), bare + cue, bare, labels, labels == 1)
    new, bias = map(np.asarray, unlearn(weight, np.zeros(outputs, np.float32), training, 1))
    row, offset = (new[1] - new[0], bias[1] - bias[0]) if outputs == 2 else (new[0], bias[0])
    assert row @ cue < 0.1 * weight[-1] @ cue
    assert np.array_equal((bare + cue) @ row + offset > 0, labels)


def test_a_trials_figures_are_those_of_scipy_and_padding_changes_nothing():
    random = np.random.default_rng(0)
    before = -random.uniform(1, 4, 30)
    edited, control = before + random.normal(3, 1, 30), before + random.normal(1, 1, 30)
    padded = (np.append(own, [np.nan] * 5) for own in (before, edited, control))
    found = coe_jax.trial_outcome(*padded, goal=2.0)
    counts = 30, np.sum(edited > 0), np.sum(control > 0)
    assert (found.photos, found.flipped, found.control_flipped) == counts
    wilson = stats.binomtest(counts[1], 30).proportion_ci(method="wilson")
    np.testing.assert_allclose(found.flips_interval, wilson, atol=1e-4)
    gains = (edited - control) / np.mean(2 - before)
    interval = stats.norm.interval(0.95, gains.mean(), stats.sem(gains))
    np.testing.assert_allclose(found.effect_interval, interval, atol=1e-4)


def test_an_edit_that_is_no_better_than_its_control_is_seldom_believed_however_often_one_looks():
    edited, control = np.random.default_rng(0).normal(size=(2, 1000, 1, 96))
    before = np.where(np.arange(96) < np.arange(8, 97, 8)[:, None], -1.0, np.nan)
    trials = (np.broadcast_to(own, (1000, 12, 96)) for own in (before, edited, control))
    looks = jax.vmap(jax.vmap(lambda *margins: coe_jax.trial_outcome(*margins, 1.0)))(*trials)
    assert 0 < np.mean(looks.log_evidence.max(axis=1) >= np.log(20)) < 0.05


def test_each_source_votes_once_with_the_first_photo_on_which_the_edits_disagree():
    random = np.random.default_rng(0)
    (edited, control), sources = random.normal(size=(2, 60)), random.integers(0, 9, 60)
    votes = {}
    for source, flips, control_flips in zip(sources, edited > 0, control > 0, strict=True):
        if flips != control_flips:
            votes.setdefault(source, np.log(1.9 if flips else 0.1))
    found = coe_jax.trial_outcome(-np.ones(60), edited, control, 1.0, sources)
    assert found.log_evidence == pytest.approx(sum(votes.values()), rel=1e-5)
    assert found.flipped == np.sum(edited > 0)


def test_peculiarity_is_the_ratio_of_distances_to_the_closest_photos():
    cells = unit(np.random.default_rng(0).normal(size=(13 * 6, 5))).reshape(13, 2, 3, 5)

    def distances(photos):
        best = [distance.cdist(cells[0].reshape(6, 5), p.reshape(6, 5), "cosine") for p in photos]
        return 0.02 + np.sort(np.min(best, axis=2), axis=0)[:2].mean(axis=0)

    own, others = cells[1:5], [cells[5:9], cells[9:]]
    expected = np.log(np.minimum(*map(distances, others)) / distances(own))
    found = cell_peculiarity(cells[0], own, others, closest_share=0.5)
    np.testing.assert_allclose(found, expected.reshape(2, 3), atol=1e-6)


def test_long_tokens_and_positions_do_not_hide_what_is_peculiar_to_a_transformers_class():
    random = np.random.default_rng(0)
    tokens = random.normal(size=(40, 16, 64)) + 3 * random.normal(size=(16, 64))
    spots, cue = random.integers(1, 16, 10), 4 * random.normal(size=64)
    tokens[range(10), spots] += cue
    tokens[:, 0] += 500
    cells = list(centred_cells(tokens, usual_cells(tokens[10:])))
    maps = np.array(
        [
            cell_peculiarity(cells[i], cells[:i] + cells[i + 1 : 10], [cells[10:]], 0.4)
            for i in range(10)
        ]
    )
    assert maps.argmax(axis=1).tolist() == spots.tolist()
    assert np.mean(maps > 0.35 * maps.max(axis=1, keepdims=True)) < 0.1


def test_a_leak_is_the_area_under_the_neighbours_votes():
    random = np.random.default_rng(0)
    labels = random.integers(0, 3, 90)
    values = random.normal(size=(90, 4)) + 2 * np.eye(4)[labels] * (labels > 0)[:, None]
    near = labels[NearestNeighbors(n_neighbors=9).fit(values).kneighbors()[1]]
    expected = [roc_auc_score(labels == k, (near == k).sum(axis=1)) for k in range(3)]
    found = coe_jax.leak_auc(values.astype(np.float32), labels, 4)
    np.testing.assert_allclose(found, [*expected, np.nan], atol=1e-5)


def test_a_mark_is_what_has_the_same_edges_in_pictures_that_differ():
    pictures = np.random.default_rng(0).integers(0, 100, (20, 7, 7, 3)).astype(float)
    pictures = ndimage.zoom(pictures, (1, 16, 16, 1), order=1).astype(np.int16)
    assert find_mark(pictures[:10], pictures[10:]) is None
    pictures[2:10, 20:40, 60:90] = 250
    mark = find_mark(pictures[:10], pictures[10:])
    drawn = np.zeros((112, 112), bool)
    drawn[20:40, 60:90] = True
    assert sorted(mark.with_mark) == list(range(2, 10)) and mark.mask[drawn].all()
    assert not mark.mask[~ndimage.binary_dilation(drawn, np.ones((9, 9)))].any()


def test_a_words_z_score_is_among_the_vocabulary():
    regions, words, texts = (np.random.default_rng(n).normal(size=(n, 6)) for n in (3, 40, 2))
    known, own = (1 - distance.cdist(regions, some, "cosine") for some in (words, texts))
    expected = stats.zmap(own, known, axis=1)
    np.testing.assert_allclose(word_z_scores(regions, words, texts), expected, atol=1e-5)


@pytest.mark.parametrize("weight", [[[1.0, 2]], [[1.0, 2], [0, 1], [2, 0]]])
def test_class_scores_are_logits_less_their_mean(weight):
    scores = class_scores(np.array([[1.0, 1]]), (np.array(weight), np.ones(len(weight))))
    assert scores.ravel() == pytest.approx([-4, 4] if len(weight) == 1 else [1, -1, 0])


def test_a_refit_from_zero_is_weighted_logistic_regression():
    random = np.random.default_rng(0)
    labels, shares = np.arange(90) % 3, random.dirichlet(np.ones(90))
    features = 2 * random.normal(size=(90, 5)) + np.eye(3, 5)[labels] + 1
    anchor, spread = 0.01, np.sqrt(features.var(axis=0).mean())
    peer = LogisticRegression(C=1 / (2 * anchor * spread**2), tol=1e-10, max_iter=1000)
    peer.fit(features, labels, shares)
    weight, bias = refit(np.zeros((3, 5)), np.zeros(3), features, labels, shares, True, anchor)
    np.testing.assert_allclose(weight, peer.coef_, atol=2e-3)
    np.testing.assert_allclose(bias - bias.mean(), peer.intercept_, atol=5e-3)
