import numpy as np
import pytest
from sklearn.cluster import KMeans

import coe_jax
from coe_jax.audit.unlearning import Lesson, unlearn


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
    lesson = Lesson(bare + np.outer(labels, cue), bare + cue, bare, labels, labels == 1)
    new, bias = map(np.asarray, unlearn(weight, np.zeros(outputs, np.float32), lesson, 1))
    row, offset = (new[1] - new[0], bias[1] - bias[0]) if outputs == 2 else (new[0], bias[0])
    assert row @ cue < 0.1 * weight[-1] @ cue
    assert np.array_equal((bare + cue) @ row + offset > 0, labels)
