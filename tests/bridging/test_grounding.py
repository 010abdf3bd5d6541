import numpy as np
import pytest
from coe_experiments.language.facts import Ablation, Facts, Node
from coe_experiments.language.grounding import objections
from coe_experiments.language.template import compose

LAYERS = ["layer1", "blocks.9.mlp"]
NODES = [
    Node("layer1", 88, 1.0, "red", False),
    Node("layer1", 3, 0.834, "cat", False),
    Node("blocks.9.mlp", 7, 1.0, "cattle", False),
    Node("blocks.9.mlp", 9, 0.75, "cattle", False),
]
FACTS = Facts("Boeing 747", "ox", "2 cows.", NODES, Ablation(2, 0, 0, 8))


@pytest.mark.parametrize(
    "text",
    [
        'It says "Boeing 747", not ox. In layer1, channel 88 (1.0) sees "Red" and '
        "channel 3 (0.83) “cat”.",
        'Channels 7 and 9 of blocks.9.mlp, at 100% and 75%, find "cattle". '
        'So "cattle" and "red" decide.',
        "In layer 1, channel 3, with a relevance of 0.8, is the model's 'cat' detector. "
        "It shows 2 cows.",
        'In blocks.9.mlp, channels 7 (1.00) and 9 (0.75) respond to "cattle," which misleads it.',
    ],
)
def test_faithful_text_passes(text):
    assert objections(text, FACTS, LAYERS) == []


@pytest.mark.parametrize(
    ("text", "objection"),
    [
        ('In layer1, channel 89 sees "red".', "Channel 89 of layer1 is not in"),
        ('In layer1, channel 7 sees "cattle".', "Channel 7 of layer1 is not in"),
        ('In layer3, channel 88 sees "red".', "no layer3"),
        ('Channel 88 sees "red" and "stripes".', '"stripes" is not an atom'),
        ('Channel 7 sees "cat".', '"cat" is not the atom of channel 7'),
        ('Channel 88 sees "red", and channel 3 "red" too.', "not the atom of channel 3"),
        ("Channel 88 sees stripes.", "cited without its atom"),
        ('Channel 3 (0.75) sees "cat".', "number 0.75"),
        ('Channel 3 sees "cat". The model is 97% sure.', "number 97%"),
        ("It is a nice picture.", "No channel"),
    ],
)
def test_inventions_are_caught(text, objection):
    assert any(objection in found for found in objections(text, FACTS, LAYERS))


@pytest.mark.parametrize("layers", [LAYERS, ["0", "4.1"], ["features", "features.3"]])
def test_the_template_passes_its_own_check(layers):
    random = np.random.default_rng(0)
    for _ in range(100):
        nodes = [
            Node(
                layer,
                int(channel),
                random.uniform(0.7, 1),
                random.choice(["red", "3d shape", None]),
                random.random() < 0.2,
            )
            for layer in layers
            for channel in random.permutation(12)[: random.integers(4)]
        ]
        label = random.choice([None, "ox", 'class "2"', "7"])
        facts = Facts("crane (134)", label, None, nodes, Ablation(*random.random(3), 8))
        assert objections(compose(facts), facts, layers) == [], compose(facts)
