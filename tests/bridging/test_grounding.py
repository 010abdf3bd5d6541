import numpy as np
import pytest
from coe_experiments.language.facts import Edge, Facts, Focus, Node, Strength
from coe_experiments.language.grounding import objections
from coe_experiments.language.template import compose

CORNER = "in the lower right corner"
NODES = [
    Node("layer1", 88, 1.0, "red", False, 0.12, None, "red", ["red"]),
    Node("layer1", 3, 0.834, None, False, 0.1, None, None, []),
    Node("layer4", 7, 1.0, "logo", False, 0.4, CORNER, "logo", ["logo", "badge"]),
]
FACTS = Facts(
    prediction="Boeing 747",
    label="ox",
    caption="2 cows.",
    measure="relevance",
    nodes=NODES,
    edges=[Edge(0, 2, 0.2), Edge(1, 2, 0.3)],
    strength=Strength(12, 0.8, 0.05, True),
    focus=Focus("logo", CORNER, (0.6, 0.6, 1, 1), 1.4, 0.1, True, "ox"),
)
WEAK = FACTS._replace(
    strength=Strength(3, 0.02, 0.04, False), focus=FACTS.focus._replace(decisive=False)
)


def test_the_template_gives_the_reason_and_then_the_chain():
    assert compose(FACTS) == (
        'It said "Boeing 747", not "ox", mainly because of the "logo" in the lower right corner. '
        'With that covered, it gives the right answer. First it picks up "red" (12% of that '
        "stage's evidence). Last, it responds to that same part (40%). Elsewhere, in the probe "
        'photos, one of those channels fires on "badge". Switching off these channels and 9 '
        "more takes away 80% of its lead; as many random ones take 5%."
    )


def test_no_cause_is_claimed_without_a_test():
    assert "because" not in compose(WEAK) and "too little" in compose(WEAK)
    assert "no reason" in compose(FACTS._replace(measure="activation"))
    claim = 'The "logo" is what misled the model.'
    assert objections(claim, FACTS) == []
    for facts in (WEAK, WEAK._replace(strength=FACTS.strength, measure="activation")):
        assert "claims too much" in objections(claim, facts)[0]


@pytest.mark.parametrize(
    "text",
    [
        'It says "Boeing 747", not ox, because of the “Logo”, which is built from "red".',
        "It shows 2 cows. Without its 12 channels for 'red' (12%), it loses 80% of its lead.",
    ],
)
def test_faithful_text_passes(text):
    assert objections(text, FACTS) == []


@pytest.mark.parametrize(
    ("text", "objection"),
    [
        ('Channel 89 sees "red".', "Channel 89 is not in"),
        ('In layer3 it sees "red".', "layer3 is not in"),
        ('It sees "red" and "stripes".', '"stripes" is not a name'),
        ('It sees "red", and is 97% sure.', "number 97%"),
        ("It is a nice picture.", "No name"),
        ('It sees "red", and then "red".', "used twice"),
    ],
)
def test_inventions_are_caught(text, objection):
    assert any(objection in found for found in objections(text, FACTS))


def test_the_template_passes_its_own_check():
    random = np.random.default_rng(0)

    def pick(*options):
        return options[random.integers(len(options))]

    for _ in range(200):
        nodes = [
            Node(
                layer,
                channel,
                1.0,
                pick("red", "3d shape", None),
                random.random() < 0.2,
                share=random.random() / 3,
                place=pick(None, CORNER),
                here=pick("red", "3d shape", "logo", "logos", "crane", None),
                elsewhere=pick([], ["red"], ["3d shape", "wheel"]),
            )
            for layer in ("0", "4.1", "features")
            for channel in range(random.integers(4))
        ]
        shares = random.uniform(-0.3, 1.5, 4).tolist()
        then = pick("crane (134)", "7")
        facts = Facts(
            prediction="crane (134)",
            label=pick(None, "ox", 'class "2"', "7"),
            caption=None,
            measure=pick("relevance", "activation"),
            nodes=nodes,
            edges=[Edge(i, i + 1, random.random()) for i in range(len(nodes) - 1)],
            strength=Strength(len(nodes) + pick(0, 40), *shares[:2], pick(True, False)),
            focus=Focus(pick(None, "logo"), CORNER, (0, 0, 1, 1), *shares[2:], pick(0, 1), then),
            preset=pick("default", "paper"),
        )
        assert objections(compose(facts), facts) == [], compose(facts)
        if facts.preset == "default":
            assert '"crane"' not in compose(facts)
            assert all(compose(facts).count(word) <= 1 for word in ('red"', "3d shape", "logo"))
