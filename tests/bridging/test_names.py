"""Naming channels whose meaning is known, and the rules behind it."""

import coe_experiments as coe
import numpy as np
import pytest
from coe_experiments.language.local.naming import channel_name, measured_name
from coe_experiments.language.local.scoring import Crops, Word
from coe_experiments.pipelines.chain.clustering import summarize

from benchmarks import detectors
from tests import toys

WORDS = [Word("dog", "object"), Word("fur", "material"), Word("cat", "object")]


def crops(*standings):
    return Crops(np.array(standings, float), np.full((len(standings), 3), 0.1))


def named(picking, testing, depth, blue=0, tracking=(0.2,) * 4, words=WORDS):
    measured = np.full((len(picking.standing) + len(testing.standing), 1), blue)
    words, tracking = [*words, Word("blue", "colour")], np.array(tracking)
    return channel_name(picking, testing, measured, words=words, tracking=tracking, depth=depth)


def test_a_name_must_hold_on_patches_that_did_not_pick_it():
    picking = crops([5, 0, 0], [4, 0, 0])
    mostly, seldom = crops([4, 0, 0], [4, 0, 0], [0, 0, 5]), crops([4, 0, 0], [0, 0, 5], [0, 0, 5])
    assert named(picking, mostly, depth=1) == ("dog", pytest.approx(2 / 3))
    assert named(picking, seldom, depth=1) is None


def test_of_words_that_fit_the_one_that_the_channel_tracks_is_tested_first():
    both, dogs = crops([4, 0, 4], [4, 0, 4]), crops([4, 0, 0], [4, 0, 0])
    assert named(both, both, depth=1, tracking=[0.1, 0, 0.5, 0]).text == "cat"
    assert named(both, dogs, depth=1, tracking=[0.1, 0, 0.5, 0]).text == "dog"


def test_an_early_channel_takes_a_thing_that_every_patch_shows_or_a_users_word():
    picking, mostly = crops([5, 0, 3]), crops([4, 0, 3], [4, 0, 3], [0, 0, 0])
    assert named(picking, mostly, depth=0.2) is None
    assert named(picking, crops([4, 0, 0], [4, 0, 0]), depth=0.2, blue=2).text == "dog"
    own = [*WORDS[:2], Word("lung nodule", "own")]
    assert named(picking, mostly, depth=0.2, words=own).text == "lung nodule"


def test_only_an_early_channel_that_tracks_a_colour_far_better_than_a_thing_is_named_for_it():
    dogs, tracking = crops([5, 0, 0], [5, 0, 0]), [0.3, 0, 0, 0.9]
    assert named(dogs, dogs, depth=0.2, blue=2, tracking=tracking).text == "blue"
    assert named(dogs, dogs, depth=1, blue=2, tracking=tracking).text == "dog"


def test_a_colour_comes_before_a_vaguer_word_and_faint_edges_name_no_late_channel():
    words, tracking = [Word("vivid colour", "brightness"), Word("red", "colour")], np.full(2, 0.2)
    both, faint = np.array([[2.4, 2.0]] * 3), np.array([[1.3, 0]] * 3)
    assert measured_name(both, both, words, tracking, depth=0.2).text == "red"
    assert measured_name(faint, faint, words, tracking, depth=0.2).text == "vivid colour"
    assert measured_name(faint, faint, words, tracking, depth=1) is None
    assert measured_name(both, both, words, 0 * tracking, depth=0.2) is None


def test_another_describers_atoms_name_a_channel_only_if_most_patches_have_them():
    atoms = [["dog", "fur" if i < 5 else f"a{i}", "eye" if i == 0 else f"b{i}"] for i in range(8)]
    strays = [[f"{letter}{i}" for letter in "abc"] for i in range(8)]
    named, unnamed = summarize([("l", 0), ("l", 1)], [atoms, strays], toys.entailment_of([]))
    assert (named.name, named.score, list(named.supported)) == ("dog", 1, ["dog", "fur"])
    assert (unnamed.name, unnamed.score, unnamed.supported) == (None, None, {})


def test_a_channel_has_one_name_in_the_atlas_and_in_every_explanation(run, photos):
    atlas = run.atlas(toys.write_photos(photos, count=16))
    nodes = [n for e in run.explain_all(photos / "red") for n in e.to_json()["chain"]["nodes"]]
    assert any(node["name"] for node in nodes)
    for node in nodes:
        channel = atlas.channel(node["layer"], node["channel"])
        assert node["name"] == channel.name and node["atom"] in (None, *channel.supported)


@pytest.mark.pretrained
def test_channels_that_are_built_to_detect_something_are_named_for_it(run, tmp_path):
    run = coe.Run(tmp_path / "real", detectors.handmade)
    photos = detectors.write_photos(tmp_path / "planted", count=8)
    atlas = run.atlas(photos, layers=["found"], ranking="activation")
    for channel, (target, answers) in enumerate(detectors.ANSWERS.items()):
        assert atlas.channel("found", channel).name in answers, target
