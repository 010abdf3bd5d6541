"""Composes a narrative from the facts alone, with no language model."""

import itertools
from collections.abc import Sequence

from .facts import Facts
from .story import Step, elsewhere, steps_of

_WITHOUT_WORD = {
    "focus": "that same part",
    "told": "more of what it has found",
    "class": "what looks like the thing itself",
    "unnamed": "something that no word fits",
}


def listed(texts: Sequence[str]) -> str:
    """Joins texts as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def _amount(share: float) -> str:
    """Puts a share into words: "all", "none" or a percentage."""
    return "all" if share >= 0.995 else "none" if share < 0.005 else f"{share:.0%}"


def _reason(facts: Facts) -> str:
    """Writes the opening: the prediction, the part that decides it, and the effect of occlusion."""
    focus, said = facts.focus, f'It said "{facts.prediction}"'
    if facts.correct is False:
        said += f', not "{facts.label}",'
    if not focus.decisive:
        return f"{said.rstrip(',')}, and no one part of the photo decides that."
    if focus.name is None:
        part = f"what lies {focus.where}"
    else:
        part = " ".join(filter(None, [f'the "{focus.name}"', focus.where]))
    effect = f'it says "{focus.then}"'
    if facts.correct is False and focus.then == facts.label:
        effect = "it gives the right answer"
    if focus.then == facts.prediction:
        effect = f"it loses {_amount(focus.share)} of its lead"
    without = "With another photo's palette" if focus.where is None else "With that covered"
    return f"{said} mainly because of {part}. {without}, {effect}."


def _step(step: Step, facts: Facts, is_first: bool) -> str:
    """Writes the phrase for one step: what is seen, where, and its share of the stage."""
    seen = f'"{step.word}"' if step.word else _WITHOUT_WORD[step.without_word or ""]
    place = None if step.without_word == "focus" else step.place
    amount = "under 1%" if step.share < 0.005 else _amount(step.share)
    if is_first:
        amount += f" of that stage's {'activity' if facts.measure == 'activation' else 'evidence'}"
    return " ".join(filter(None, [seen, place, f"({amount})"]))


def _chain(facts: Facts) -> list[str]:
    """Writes the sentences that go through the circuit, stage by stage."""
    stages: dict[int, list[str]] = {}
    for position, step in enumerate(steps_of(facts)):
        stages.setdefault(step.stage, []).append(_step(step, facts, position == 0))
    told = [listed(stage) for stage in stages.values()]
    if len(told) < 2:
        sentences = [f"It responds to {stage}." for stage in told]
    else:
        first, *middle, last = told
        openings = itertools.cycle(["Next it finds", "Then it finds"])
        sentences = [f"First it picks up {first}.", *(f"{next(openings)} {s}." for s in middle)]
        sentences.append(f"Last, it responds to {last}.")
    if (words := elsewhere(facts)) is not None:
        named = listed([f'"{word}"' for word in words]) or "much the same"
        sentences.append(f"Elsewhere, in the probe photos, one of those channels fires on {named}.")
    if any(node.unspecific for node in facts.nodes):
        sentences.append("What leads for nearly every image is left out.")
    return sentences


def _channels(facts: Facts) -> list[str]:
    """Writes a sentence per layer as the paper does: every node, with the filter's meaning."""
    layers: dict[str, list[str]] = {}
    for node in facts.nodes:
        meaning = f'"{node.atom}"' if node.atom else "no meaning that fits"
        text = f"channel {node.channel} ({meaning}, relevance {node.weight:.2f})"
        layers.setdefault(node.layer, []).append(text)
    return [
        f"In {layer}, the path runs through {listed(texts)}." for layer, texts in layers.items()
    ]


def _support(facts: Facts) -> str:
    """Writes the sentence on whether ablating the channels shows them to be a reason."""
    strength = facts.strength
    if not facts.nodes:
        return "No channel of the chosen layers supports this prediction."
    if facts.measure == "activation":
        return "These are its most active channels, whatever the class, so they are no reason."
    if not strength.matters:
        return (
            "Switching these channels off does too little, beside random ones, to call them the "
            "reason: they only show some of what the model responds to."
        )
    weaker = strength.channels - len(facts.nodes)
    return (
        f"Switching off these channels{f' and {weaker} more' if weaker else ''} takes "
        f"away {_amount(strength.share)} of its lead; as many random ones take "
        f"{_amount(strength.random_share)}."
    )


def compose(facts: Facts) -> str:
    """Writes the whole narrative: the reason, the circuit, and the result of its ablation."""
    outcome = {True: ["That is right."], False: [], None: ["There is no label to compare with."]}
    chain = _channels(facts) if facts.preset == "paper" else _chain(facts)
    sentences = [_reason(facts), *outcome[facts.correct], *chain, _support(facts)]
    if facts.measure == "gradient":
        sentences.append("They were chosen by gradients, which are noisier than relevance.")
    return " ".join(sentences)


class Template:
    """The narrator that needs no language model."""

    name = "template"

    def narrate(self, facts: Facts, objections: Sequence[str]) -> str:
        return compose(facts)
