import dataclasses

import numpy as np
import pytest
from coe_experiments.language.facts import Belief, Edge, Facts, Focus, FocusPart, Node, Strength
from coe_experiments.language.grounding import objections
from coe_experiments.language.template import compose

CORNER = "in the lower right corner"
NODES = [
    Node("layer1", 88, 1.0, "red", False, 0.12, None, "red", ["red"], False),
    Node("layer1", 3, 0.834, None, False, 0.1, None, None, [], False),
    Node("layer4", 7, 1.0, "logo", False, 0.4, CORNER, "logo", ["logo", "badge"], True),
]
FACTS = Facts(
    prediction="Boeing 747",
    label="ox",
    caption="2 cows.",
    measure="relevance",
    nodes=NODES,
    edges=[Edge(0, 2, 0.2), Edge(1, 2, 0.3)],
    strength=Strength(12, 0.8, 0.05, True),
    focus=Focus(
        [FocusPart("logo", CORNER)], (0.6, 0.6, 1, 1), "M60 60L99 99Z", 1.4, 0.1, True, "ox"
    ),
)
WEAK = FACTS._replace(
    strength=Strength(3, 0.02, 0.04, False), focus=FACTS.focus._replace(decisive=False)
)


BEACH = Facts(
    prediction="fishing",
    label="throwing",
    focus=Focus(
        [FocusPart("sea", "at the top")], (0, 0, 1, 0.5), "M0 0Z", 1.2, 0, True, "throwing"
    ),
    compared_with="training photos",
    beliefs=[
        Belief("riverbank", False, "sea", True),
        Belief("fishing rod", None),
        Belief("pebbles", True),
    ],
    lacking=["ball", "jersey"],
    nodes=[
        Node("layer1", 3, 1.0, None, False, 0.04, None, "beige", [], False),
        Node("layer4", 7, 1.0, None, False, 0.2, None, "sea", [], True),
        Node("layer4", 8, 0.9, None, False, 0.1, None, "shirt", [], True),
    ],
    strength=Strength(12, 0.8, 0.05, True),
)


def test_the_account_opens_with_the_cause_and_repeats_nothing():
    assert compose(FACTS) == (
        'It said "Boeing 747", not "ox", mainly because of the "logo" in the lower right corner. '
        "With that occluded, it gives the right answer."
    )


def test_the_account_tells_what_is_there_from_what_the_model_took_it_for():
    assert compose(BEACH) == (
        'It said "fishing", not "throwing", mainly because of the "sea" at the top. With that '
        'occluded, it gives the right answer. It took that for "riverbank", as in the training '
        'photos shown. It also goes by "pebbles". The channels behind its answer respond to '
        '"shirt". It finds no "ball" or "jersey", which would speak for the right class.'
    )
    unsure = compose(BEACH._replace(beliefs=BEACH.beliefs[1:2]))
    assert 'as if to "fishing rod", not confirmed' in unsure and "took" not in unsure


def test_a_channel_that_leads_for_every_photo_is_not_told():
    nodes = [dataclasses.replace(node, unspecific=True) for node in BEACH.nodes]
    assert "shirt" not in compose(BEACH._replace(nodes=nodes))


def test_a_long_account_loses_whole_sentences_from_its_end():
    short = compose(BEACH._replace(most_words=36))
    assert compose(BEACH).startswith(short) and short.endswith("photos shown.")


def test_no_cause_is_claimed_without_a_test():
    assert "because" not in compose(WEAK) and "too little" in compose(WEAK)
    assert "no reason" in compose(FACTS._replace(measure="activation", preset="paper"))
    for weak in ({"measure": "activation"}, {"strength": WEAK.strength}):
        assert "not shown to be a reason" in compose(BEACH._replace(**weak))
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
                is_thing=pick(True, False),
            )
            for layer in ("0", "4.1", "features")
            for channel in range(random.integers(4))
        ]
        shares = random.uniform(-0.3, 1.5, 4).tolist()
        parts = [FocusPart(pick(None, "logo"), CORNER), FocusPart("sky", None)][: pick(1, 2)]
        then = pick("crane (134)", "7")
        facts = Facts(
            prediction="crane (134)",
            label=pick(None, "ox", 'class "2"', "7"),
            caption=None,
            measure=pick("relevance", "activation"),
            nodes=nodes,
            edges=[Edge(i, i + 1, random.random()) for i in range(len(nodes) - 1)],
            strength=Strength(len(nodes) + pick(0, 40), *shares[:2], pick(True, False)),
            focus=Focus(parts, (0, 0, 1, 1), "M0 0Z", *shares[2:], pick(0, 1), then),
            beliefs=[
                Belief(concept, pick(True, False, None), pick(None, "sky"), pick(True, False))
                for concept in ("red", "wheel", "4 legs")[: random.integers(4)]
            ],
            lacking=pick([], ["horn", "wheel"]),
            preset=pick("default", "paper"),
        )
        assert objections(compose(facts), facts) == [], compose(facts)
        if facts.preset == "default":
            assert len(compose(facts).split()) <= 90
            assert '"crane"' not in compose(facts) or not facts.focus.names
            assert all(
                compose(facts).count(word) <= 1 for word in ('red"', "3d shape", "logo", "wheel")
            )
