"""One photo's cause, its names and its look-alikes, from a model and whatever is at hand."""

import re
import types

import coe_experiments as coe
import numpy as np
import pytest
import skimage.data
import torch
from coe_experiments.language.facts import Belief
from coe_experiments.language.local.scoring import WordScorer
from coe_experiments.language.vocabulary.words import entries, plain_names
from coe_experiments.pipelines.cause.beliefs import _at_its_place
from coe_experiments.pipelines.cause.places import PlaceNamer
from coe_experiments.pipelines.cause.segments import segmented
from coe_experiments.pipelines.chain.building import AtlasBuilder
from coe_experiments.pipelines.concepts.reasons import Reason, Reasons
from coe_experiments.reports.graph import circuit_graph
from PIL import Image
from torch import nn
from torchvision import transforms

from tests import toys
from tests.inside import model_of

RESNET = "timm:resnet18.a1_in1k"


@pytest.fixture
def red_spotter(run, encoder):
    """A run whose model says "red" if a few percent of a photo are red, and otherwise "green"."""
    redness, head = nn.Conv2d(3, 2, 1, bias=False), nn.Linear(2, 3)
    redness.weight.data = torch.tensor([[1.0, -1, -1], [-1, 1, -1]])[..., None, None]
    head.weight.data, head.bias.data = (
        torch.diag(torch.tensor([200.0, 0, 0]))[:, :2],
        torch.tensor([0.0, 3, -3]),
    )
    net = nn.Sequential(redness, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head).eval()
    preprocess = transforms.Compose([transforms.Resize((112, 112)), transforms.ToTensor()])
    return coe.Run(
        run.workdir, net, preprocess=preprocess, encoder=encoder, class_names=toys.CLASSES
    )


def spotted(*corners):
    picture = Image.new("RGB", (112, 112), (90, 100, 90))
    for left, top in corners:
        picture.paste("red", (left, top, left + 24, top + 24))
    return picture


def test_a_model_and_a_photo_are_enough(run, photos):
    explanation = run.explain(photos / "red" / "000.png")
    assert explanation.prediction == "red" and explanation.heatmap is not None
    assert explanation.chain.nodes and explanation.text == explanation.chain.narrative
    assert explanation.built_on == [] and explanation.look_alikes == []
    assert not {"atlas.json", "model.npz", "audit.json"} & {p.name for p in run.workdir.iterdir()}
    page = coe.write_explanations([explanation], run.workdir).read_text()
    assert re.findall(r"<code>coe (\w+)</code>", page) == ["fit", "atlas", "audit"]
    assert "Elsewhere" not in page and "data:image/jpeg" in explanation._repr_html_()


def test_a_fit_and_an_atlas_are_used_but_never_built(run, photos):
    run.fit(photos, toys.CONCEPTS)
    assert run.explain(photos / "red" / "000.png").built_on == ["fit"]
    assert not (run.workdir / "atlas.json").exists()
    run.atlas(photos)
    explanation = run.explain(photos / "red" / "000.png")
    page = coe.write_explanations([explanation], run.workdir).read_text()
    assert re.findall(r"<code>coe (\w+)</code>", page) == ["audit"] and "Elsewhere" in page


def test_one_photo_can_be_traced_in_other_layers_and_in_the_papers_form(run, photos):
    chain = run.explain(photos / "red" / "000.png", layers=["layer1"], preset="paper").chain
    assert {node.layer for node in chain.nodes} == {"layer1"}
    assert "In layer1, the path runs through channel" in chain.narrative and not chain.objections


def test_regions_follow_outlines_and_cover_the_photo_once():
    regions = segmented(spotted((8, 8), (70, 60)), None)
    assert (regions.sum(axis=0) == 1).all()
    for left, top in ((8, 8), (70, 60)):
        spot = np.zeros((112, 112), bool)
        spot[top : top + 24, left : left + 24] = True
        assert max((spot & region).sum() / (spot | region).sum() for region in regions) > 0.8


def test_regions_that_stand_in_for_each_other_are_occluded_together(red_spotter):
    explanation = red_spotter.explain(spotted((8, 8), (70, 60)), label="green", chain=False)
    assert explanation.trial.answers == ["red", "green", "red"] and explanation.focus.decisive
    np.testing.assert_allclose(explanation.focus.box, np.array([8, 8, 94, 84]) / 112, atol=0.04)
    assert "because of the outlined red area" in explanation.text


def test_a_colour_all_over_is_told_as_the_cause(red_spotter):
    explanation = red_spotter.explain(
        Image.new("RGB", (112, 112), "red"), label="green", chain=False
    )
    assert explanation.text == (
        'It said "red", not "green", mainly because of the photo\'s red colour. In grey, it gives '
        "the right answer."
    )


def test_look_alikes_come_from_the_predicted_class_and_need_no_word(run, photos):
    run.fit(photos, toys.CONCEPTS)
    explanation = run.explain(photos / "green" / "003.png", label="red", chain=False)
    names = [alike.image for alike in explanation.look_alikes]
    assert len(names) == 4 and all(name.startswith("green/") for name in names)
    assert "green/003.png" not in names and explanation.focus.names == []
    similarities = [alike.similarity for alike in explanation.look_alikes]
    assert similarities == sorted(similarities, reverse=True)
    page = coe.write_explanations([explanation], run.workdir).read_text()
    assert page.count("that the model finds alike") == 4


def test_every_node_shows_its_strongest_incoming_edge():
    nodes = [
        {"layer": layer, "channel": channel, "here": None, "share": 0.001, "concepts": {}}
        for layer in "ab"
        for channel in (0, 1)
    ]
    shares = {(0, 2): 0.002, (1, 2): 0.004, (0, 3): 0.3, (1, 3): 0.001}
    edges = [{"source": s, "target": t, "share": share} for (s, t), share in shares.items()]
    chain = {"nodes": nodes, "edges": edges, "measure": "activation"}
    graph = circuit_graph({"chain": chain, "prediction": "x"})
    assert [link.share for link in graph.links] == [0.004, 0.3]


def test_absent_concepts_get_a_clause_of_their_own():
    terms = [Reason("ball", 3, absent=True), Reason("rock face", 2), Reason("boulders", 1)]
    assert Reasons("climbing", 0.9, None, None, 6, terms, 0, 0, 0).text == (
        'It says "climbing" (90%) mainly for "rock face" and "boulders", and because it finds no '
        '"ball".'
    )


def examined(cue_name, shown, there):
    """A photo whose focus is its lower right corner, and an encoder with fixed answers."""
    mask = np.zeros((4, 4), bool)
    mask[2:, 2:] = True
    places = types.SimpleNamespace(shows=lambda *_: shown, region_name_at=lambda _: there)
    return types.SimpleNamespace(
        mask=mask,
        places=places,
        cause=types.SimpleNamespace(cue_name=cue_name),
        facts=types.SimpleNamespace(focus=types.SimpleNamespace(names=[])),
    )


def test_a_word_that_acts_on_a_mark_is_doubted_unless_it_names_one():
    corner, middle = np.zeros((2, 4, 4))
    corner[3, 3] = middle[1, 1] = 1
    on_logo = examined("logo", True, None)
    assert _at_its_place("zip", corner, on_logo) == Belief("zip", False, "logo", True)
    assert (
        _at_its_place("logo", corner, on_logo).seen and _at_its_place("beak", middle, on_logo).seen
    )
    assert _at_its_place("zip", corner, examined(None, True, None)).seen


def test_only_another_thing_is_said_to_be_mistaken_for_a_concept():
    place = np.ones((4, 4))
    assert _at_its_place("riverbank", place, examined(None, False, "sea")).mistaken == "sea"
    for concept, there in (("boulders", "rock"), ("person jumping", "sky")):
        assert _at_its_place(concept, place, examined(None, False, there)) == Belief(concept, None)


def test_plain_names_stand_for_built_in_words():
    assert set(plain_names()) <= {entry.text for entry in entries() if not entry.rare}


@pytest.mark.pretrained
def test_a_place_is_named_for_what_lies_there_and_not_for_its_neighbour(tmp_path):
    picture = Image.fromarray(skimage.data.grass()).convert("RGB").resize((224, 224))
    picture.paste(
        Image.fromarray(skimage.data.chelsea()).crop((90, 0, 390, 300)).resize((112, 112))
    )
    picture.save(tmp_path / "cat.png")
    model = model_of(coe.Run(tmp_path / "run", RESNET, trust_encoder=True))
    cat = np.zeros((112, 112), bool)
    cat[:54, :54] = True
    (key,) = model.cached.extract([tmp_path / "cat.png"]).keys
    scorer = WordScorer(AtlasBuilder(model).context(None))
    places = PlaceNamer(scorer, key, np.array([cat, ~cat]))
    assert places.name_of_region(cat) == "cat" and places.name_of_region(~cat) != "cat"
    assert places.shows("cat", cat.astype(float)) and not places.shows("cat", (~cat).astype(float))
    assert places.shows("fishing rod", cat.astype(float)) is False


@pytest.mark.pretrained
def test_a_lone_specialist_photo_gets_pictures_and_no_words(tmp_path):
    run = coe.Run(tmp_path / "run", RESNET)
    tissue = run.explain(Image.fromarray(skimage.data.immunohistochemistry()))
    assert tissue.focus.names == [] and "does not know" in tissue.made_from["assumptions"][0]
    assert not any(node.is_thing for node in tissue.chain.nodes)
    assert run.explain(Image.fromarray(skimage.data.chelsea()), chain=False).focus.names
