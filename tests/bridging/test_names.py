"""Naming channels whose meaning is known, and how a name is made."""

import json

import coe_experiments as coe
import numpy as np
import pytest
from coe_experiments.language.atoms import ChannelDescription, folds, names_class
from coe_experiments.language.boxes import WHOLE, peak_box
from coe_experiments.language.local.competence import Competence, sure_answers
from coe_experiments.pipelines.chain.clustering import summarize
from PIL import Image

from benchmarks import detectors
from tests import toys
from tests.inside import model_of

DOGS_AND_WHEELS = [["dog", "fur", "snout"]] * 8 + [["wheel", "tyre", "hub"]] * 5
DOGS_AND_WHEELS += [["sky", "blue", "cloud"], ["pen", "ink", "cap"]]


def described(atoms, foreseen=None, synonyms=()):
    return summarize(
        [("l", 0)], [ChannelDescription(atoms, foreseen)], toys.entailment_of(synonyms)
    )[0]


def test_a_polysemantic_channel_is_named_for_each_kind_of_patch():
    channel = described(DOGS_AND_WHEELS)
    assert (channel.name, channel.score) == ("dog (8 of 15), wheel (5 of 15)", 13 / 15)
    dog, wheel = channel.named
    assert (dog.patches, wheel.patches, wheel.share) == ([*range(8)], [*range(8, 13)], 1 / 3)
    assert type(channel).from_json(json.loads(json.dumps(channel.to_json()))) == channel


def test_only_a_word_of_most_patches_stands_without_its_count():
    strays = [[f"{letter}{i}" for letter in "abc"] for i in range(15)]
    assert described(DOGS_AND_WHEELS[:8] + strays[8:]).name == "dog"
    assert described(DOGS_AND_WHEELS[:6] + strays[6:]).name == "dog (6 of 15)"
    unnamed = described(DOGS_AND_WHEELS[:3] + strays[3:])
    assert (unnamed.name, unnamed.score, unnamed.meanings[0].count) == (None, None, 3)


def test_a_word_that_held_out_patches_do_not_bear_out_is_no_name():
    foreseen = [["fur"]] * 8 + [["wheel"]] * 2 + [[]] * 5
    channel = described(DOGS_AND_WHEELS, foreseen)
    assert (channel.name, channel.score) == ("fur", 8 / 15)


def test_kinds_that_take_turns_are_in_every_fold():
    for kinds in (2, 3):
        assert len({(patch % kinds, fold) for patch, fold in enumerate(folds(15))}) == 3 * kinds


def test_a_peak_is_the_smallest_square_with_half_of_the_energy():
    spot = np.zeros((20, 20))
    spot[:6, 14:] = 1
    assert peak_box(spot) == ((0.7, 0, 1, 0.3), True)
    assert peak_box(np.ones((20, 20))) == (WHOLE, False)
    assert not peak_box(spot + 5).holds_most


def test_a_word_names_a_class_by_its_noun():
    assert names_class("rubbish truck", "garbage truck") and names_class("cranes", "crane (134)")
    assert names_class("chainsaw", "chain saw") and not names_class("truck cab", "garbage truck")


def test_a_channel_has_one_name_and_offers_every_meaning(run, photos):
    offered = []

    class Last:
        def choose(self, caption, nodes):
            offered.extend(node.atoms for node in nodes)
            return [node.atoms[-1] for node in nodes]

    atlas = run.atlas(toys.write_photos(photos, count=16))
    explanation = run.explain(photos / "red" / "000.png", backend=coe.CustomBackend(filter=Last()))
    nodes = explanation.to_json()["chain"]["nodes"]
    assert any(node["name"] for node in nodes)
    for node, atoms, here in zip(nodes, offered, explanation.chain.here, strict=True):
        channel = atlas.channel(node["layer"], node["channel"])
        assert atoms == [meaning.atom for meaning in channel.meanings]
        assert (node["name"], node["atom"], node["here"]) == (channel.name, atoms[-1], here)


def test_an_encoder_that_cannot_pool_describes_by_crops(run, photos, monkeypatch):
    monkeypatch.setattr(model_of(run).encoder.loaded, "pooling", None)
    atlas = run.atlas(photos, layers=["layer2"])
    channels = [channel for channel in atlas.describe() if channel.patch_atoms]
    for channel in channels:
        grouped = sorted(patch for kind in channel.kinds for patch in kind)
        assert grouped == [*range(len(atlas.patches("layer2", channel.channel)))]
    assert any(channel.name for channel in channels)
    assert run.explain(photos / "red" / "000.png").chain.nodes
    assert not list(run.workdir.glob("cache/v1/regions-*"))


@pytest.mark.pretrained
def test_a_node_is_named_from_the_photo_though_no_probe_is_like_it(run, tmp_path):
    from skimage.data import chelsea, gravel

    run = coe.Run(tmp_path / "real", "timm:resnet18.a1_in1k", trust_encoder=True)
    run.atlas([Image.fromarray(gravel()[top : top + 256]) for top in (0, 256)], layers=["layer4"])
    chain = run.explain(Image.fromarray(chelsea())).chain
    assert not any(node.entry.name for node in chain.nodes) and all(chain.here)
    of_cats = ("eye", "fur", "whisker", "cat", "nose")
    assert np.mean([any(part in word for part in of_cats) for word in chain.here]) > 0.5


@pytest.mark.pretrained
def test_channels_that_are_built_to_detect_something_are_named_for_it(run, tmp_path):
    run = coe.Run(tmp_path / "real", detectors.handmade, trust_encoder=True)
    photos = detectors.write_photos(tmp_path / "planted", count=8)
    atlas = run.atlas(photos, layers=["found"], ranking="activation")
    for channel, (target, answers) in enumerate(detectors.ANSWERS.items()):
        assert atlas.channel("found", channel).named[0].atom in answers, target


@pytest.mark.pretrained
def test_without_class_names_the_encoder_speaks_only_of_everyday_things(tmp_path):
    from skimage import data

    model = model_of(coe.Run(tmp_path, toys.classifier))

    def doubt(*pictures, names=("class 0", "class 1"), logits=(9, 0)):
        paths = [tmp_path / f"{picture.__name__}.png" for picture in pictures]
        for picture, path in zip(pictures, paths, strict=True):
            Image.fromarray(np.asarray(picture() * 1.0 / picture().max() * 255, np.uint8)).save(
                path
            )
        classes = dict.fromkeys(model.extractor.identify(paths), sure_answers([logits]).item())
        return Competence(model.cached, names, lambda: classes).doubt

    assert doubt(data.chelsea, data.coffee, data.rocket) is None
    assert "without names" in doubt(data.shepp_logan_phantom, data.retina, data.microaneurysms)
    # The encoder is not held to a model's guess, but it is to an answer of which the model is sure.
    things, names = (data.chelsea, data.coffee), ["abacus", "a cat or a cup of coffee"]
    assert doubt(*things, names=names, logits=(0.1, 0)) is None
    assert "recognises 0%" in doubt(*things, names=names)
