"""Edges, growth and occlusion, on models whose arithmetic can be done by hand."""

import coe_experiments as coe
import numpy as np
import pytest
import torch
from coe_experiments.pipelines.chain.building import AtlasBuilder
from PIL import Image
from torch import nn
from torchvision import transforms

from bridge.photos.decoding import open_photo
from tests import toys
from tests.bridging.test_chain import last_layer
from tests.inside import model_of


def test_a_wrong_prediction_is_traced_against_its_label_and_into_concepts(run, photos):
    fit = run.fit(photos, toys.CONCEPTS)
    run.atlas(photos)
    explanation = run.explain(photos / "green" / "003.png", label="red")
    net, features = last_layer([photos / "green" / "003.png"])
    chain = explanation.chain
    last = {i: node.channel for i, node in enumerate(chain.nodes) if node.layer == "layer2"}

    def shares(direction):
        parts = features[0].numpy() * np.asarray(direction)
        return {i: parts[channel] / parts.clip(min=0).sum() for i, channel in last.items()}

    expected = shares((net.fc.weight[1] - net.fc.weight[0]).detach())
    assert last and {i: chain.nodes[i].share for i in last} == pytest.approx(expected, abs=1e-3)
    index = run.folder.stored_atlas().index
    chains = AtlasBuilder(model_of(run)).open(index, coe.LocalBackend()).chains
    direction = np.asarray(fit.cbm.weight[0])
    linked = chains.with_concepts(chain, explanation.key, {"word0": direction})
    fed = {i: node.concepts["word0"] for i, node in enumerate(linked.nodes) if node.concepts}
    assert fed == pytest.approx(shares(direction), rel=1e-3, abs=1e-3)


@pytest.fixture
def mixing(run, encoder):
    """A run whose model mixes red, green and blue by `weight`, and then by `head`."""

    def build(weight, head):
        first, second = nn.Conv2d(3, 3, 1, bias=False), nn.Conv2d(3, len(weight), 1, bias=False)
        last = nn.Linear(len(weight), 3, bias=False)
        first.weight.data = torch.eye(3)[..., None, None]
        second.weight.data, last.weight.data = weight[..., None, None], head
        steps = first, nn.ReLU(), second, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), last
        preprocess = transforms.Compose([transforms.Resize((48, 48)), transforms.ToTensor()])
        net = nn.Sequential(*steps).eval()
        return coe.Run(
            run.workdir, net, preprocess=preprocess, encoder=encoder, class_names=toys.CLASSES
        )

    return build


def test_an_edge_is_the_share_of_a_nodes_input(mixing, photos):
    weight = 2 * torch.eye(3) + 1
    run = mixing(weight, torch.eye(3))
    run.atlas(photos, layers=["1", "3"])
    chain = run.explain(photos / "red" / "000.png", circuit="paper").chain
    inputs = weight[0].numpy() * np.mean(open_photo(photos / "red" / "000.png"), axis=(0, 1))
    assert [(node.layer, node.channel) for node in chain.nodes] == [("1", 0), ("3", 0)]
    assert chain.edges == [(0, 1, pytest.approx(inputs[0] / inputs.sum(), abs=1e-3))]


@pytest.mark.parametrize(("copies", "channels"), [(24, 16), (400, 3)])
def test_a_weak_circuit_is_grown_or_called_weak(mixing, photos, copies, channels):
    """Each class rests evenly on many channels."""
    weight = (2 * torch.eye(3) - 1).repeat(copies, 1)
    run = mixing(weight, 40 * torch.eye(3).repeat(1, copies) / copies)
    run.atlas(photos, layers=["3"])
    explanation = run.explain(photos / "red" / "000.png")
    chain, page = explanation.chain, coe.write_explanations([explanation], run.workdir).read_text()
    assert (len(chain.nodes), chain.strength.channels) == (3, channels)
    assert chain.strength.share == pytest.approx(channels / copies, rel=0.2)
    assert chain.strength.matters == (channels > 3) != ("do not carry the decision" in page)


def test_occlusion_finds_the_part_that_decides_and_only_such_a_part(mixing, photos, tmp_path):
    run = mixing(2 * torch.eye(3) - 1, 200 * torch.eye(3))
    run.atlas(photos, layers=["3"])
    picture = Image.new("RGB", (48, 48), (0, 12, 0))
    picture.save(tmp_path / "plain.png")
    picture.paste("red", (32, 2, 46, 16))
    picture.save(tmp_path / "spot.png")
    spot, plain = (run.explain(tmp_path / f"{n}.png", label="green") for n in ("spot", "plain"))
    assert (spot.prediction, spot.chain.focus.then) == ("red", "green")
    assert "mainly because" in spot.text and "in the upper right corner" in spot.text
    assert (
        not (plain.focus.decisive and plain.focus.outline) and "because of the o" not in plain.text
    )


def test_a_cast_gives_way_to_a_palette_that_is_not_the_labels(mixing, photos, tmp_path):
    """This model reads nothing but colour, so a green photo's palette would always mend it."""

    def cast(photo):
        return Image.blend(photo, Image.new("RGB", photo.size, "red"), 0.5)

    for path in (photos / "red").iterdir():
        cast(open_photo(path)).save(path)
    cast(toys.photo(1, 99)).save(tmp_path / "cast.png")
    run = mixing(2 * torch.eye(3) - 0.5, 20 * torch.eye(3))
    run.atlas(photos, layers=["3"])
    for label, donors in (("green", "blue"), ("blue", "green")):
        focus = run.explain(tmp_path / "cast.png", label=label).chain.focus
        assert (focus.name, focus.where, focus.then) == ("red colour cast", None, donors)
