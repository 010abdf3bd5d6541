"""Kinds of patch by their pictures, and words that must predict."""

import coe_experiments as coe
import numpy as np
import pytest
from coe_experiments.language.atoms import ChannelDescription
from coe_experiments.language.local.kinds import KindFinder
from coe_experiments.language.local.predicting import WordEvidence, suggested_words, wording
from coe_experiments.pipelines.chain.clustering import summarize
from PIL import Image

from benchmarks import meanings
from coe_jax.bottleneck import look_alike_scores

ROD, WATER, FISH = range(3)


def test_tight_and_loose_kinds_are_each_one():
    random = np.random.default_rng(0)
    centres = 3 * random.normal(size=64) + random.normal(size=(8, 64))
    spreads = np.array([0.1, 0.1, 1, 1, 0.5, 0.5, 0.5, 0.5])  # X-rays are alike, and dogs are not
    truth = np.arange(160) % 8
    probes = centres[truth] + spreads[truth, None] * random.normal(size=(160, 64))
    photos = np.arange(160).astype(str)
    for chosen in ([0], [2], [0, 1], [1, 2, 3], [0, 2, 4, 6, 7]):
        rows = np.flatnonzero(np.isin(truth, chosen))[:15]
        found = KindFinder(probes, photos).kinds(probes[rows], photos[rows])
        np.testing.assert_array_equal(found[:, None] == found, truth[rows, None] == truth[rows])


def test_cpe_counts_kinds_with_or_without_words():
    kinds = [[*range(10)], [*range(10, 15)]]
    worded = ChannelDescription([["dog", "fur"]] * 15, kinds=kinds, scores={"dog": 0.9})
    wordless = ChannelDescription([[]] * 15, kinds=kinds, scores={})
    named, unnamed = summarize([("l", 0), ("l", 1)], [worded, wordless], None)
    shares = np.array([10] * 3 + [5] * 3 + [1] * 9) / 54  # nine padding atoms
    assert named.cpe == unnamed.cpe == pytest.approx(-shares @ np.log(shares) / np.log(15))
    assert (named.name, named.score) == ("dog", 0.9)
    assert (unnamed.name, unnamed.score, unnamed.kinds) == (None, None, kinds)


def evidence(own, rest, others, correlations=(0, 0, 0)):
    own, rest, others = (np.tile(np.float32(row), (6, 1)) for row in (own, rest, others))
    return WordEvidence(own, rest, others[:, None], np.array(correlations), 0 * own, own >= 3)


def test_a_photos_subject_does_not_name_a_patch_beside_it():
    beside_a_rod = evidence(own=[5, 4.5, 1], rest=[7, 1, 1], others=[1, 1, 1])
    words, score = wording(beside_a_rod, beside_a_rod.merits, np.arange(6))
    assert (words[0], score) == (WATER, 1)
    only_the_rod = evidence(own=[5, 1, 1], rest=[7, 1, 1], others=[1, 1, 1])
    assert wording(only_the_rod, only_the_rod.merits, np.arange(6)) == ([ROD], 0)


def test_a_word_that_quiet_photos_have_too_does_not_predict():
    found = evidence([1, 5, 5], rest=[1, 1, 1], others=[1, 6, 1], correlations=[0.3, 0.2, 0.1])
    assert [(word, score) for word, _, score in suggested_words(found)] == [(FISH, 1)]


def test_a_concept_that_only_follows_a_class_fails_against_look_alikes():
    random = np.random.default_rng(0)
    of_class, strength = np.arange(400) < 100, random.exponential(size=400)
    features = np.column_stack([9 * of_class, random.normal(size=(400, 3))])
    scores = np.column_stack([of_class * strength] * 2)
    targets = np.column_stack([of_class * strength, of_class]) + 0.1 * random.normal(size=(400, 2))
    follows_its_word, follows_the_class = look_alike_scores(scores, targets, features)
    assert follows_its_word > 0.95 and follows_the_class == pytest.approx(0.5, abs=0.15)


@pytest.mark.pretrained
def test_cats_among_scans_get_their_word_and_are_found_by_meaning(tmp_path):
    from skimage import data

    random, paths = np.random.default_rng(0), []
    for source in (data.chelsea, data.shepp_logan_phantom, data.retina):
        pixels = np.asarray(source() * 1.0 / source().max() * 255, np.uint8)
        for _ in range(6):
            top, left = (random.integers(side // 5) for side in pixels.shape[:2])
            paths.append(tmp_path / f"{len(paths)}.png")
            crop = pixels[top : top + len(pixels) * 4 // 5, left : left + pixels.shape[1] * 4 // 5]
            Image.fromarray(crop).resize((224, 224)).save(paths[-1])
    fires = np.repeat([[1, 0, 0], [0, 1, 1], [0, 0, 1]], 6, axis=0)
    run = coe.Run(
        tmp_path / "run", meanings.recogniser(paths, fires), preprocess=meanings.PREPROCESS
    )
    atlas = run.atlas(paths, layers=["found"], ranking="activation")
    cats, scans, both = atlas.describe()
    assert "cat" in cats.name or "kitten" in cats.name
    assert [len(channel.kinds) for channel in (cats, scans, both)] == [1, 1, 2]
    assert atlas.search("a purring pet")[0][:3] == ("found", 0, cats.name)
    assert atlas.search(paths[-1])[0].channel == 2
