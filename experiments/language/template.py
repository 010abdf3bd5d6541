"""A narrative composed from the facts alone."""

from collections.abc import Sequence

from .facts import Facts

_NAMES_PER_STAGE = 3
FEEDS = 0.05  # the least share of a node's relevance that is worth a word


def listed(texts: Sequence[str]) -> str:
    """ "a, b and c"."""
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def _amount(share: float) -> str:
    return "all" if share >= 0.995 else "none" if share < 0.005 else f"{share:.0%}"


def _reason(facts: Facts) -> str:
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
    if focus.then == facts.prediction:
        effect = f"it loses {_amount(focus.share)} of its lead"
    without = "Without that" if focus.where is None else "With that covered"
    return f"{said} mainly because of {part}. {without}, {effect}."


def _stage(facts: Facts, positions: Sequence[int], told: dict[int, str]) -> str:
    """One layer's names, with their place if they share one, and the names that feed them."""
    names = list(dict.fromkeys(told[position] for position in positions))[:_NAMES_PER_STAGE]
    positions = [position for position in positions if told[position] in names]
    places = {facts.places[position] for position in positions}
    text = listed([f'"{name}"' for name in names])
    if len(places) == 1 and None not in places:
        text += f" {places.pop()}"
    edges = [e for e in facts.edges if e.target in positions and e.source in told]
    feeding = [edge for edge in edges if edge.share >= FEEDS and told[edge.source] not in names]
    if feeding:
        text += f', built partly from "{told[max(feeding, key=lambda edge: edge.share).source]}"'
    return text


def _chain(facts: Facts) -> list[str]:
    nodes = dict(enumerate(facts.nodes))
    told = {i: node.atom for i, node in nodes.items() if node.atom and not node.unspecific}
    layers = list(dict.fromkeys(node.layer for node in facts.nodes))
    stages: list[str] = []
    earlier: set[str] = set()
    for layer in layers:
        positions = [i for i in told if nodes[i].layer == layer and told[i] not in earlier]
        earlier |= {told[position] for position in positions}
        if positions:
            stages.append(_stage(facts, positions, told))
    if len(stages) < 2:
        sentences = [f"It responds to {stage}." for stage in stages]
    else:
        first, *middle, last = stages
        sentences = [f"First it picks up {first}.", *(f"Then it finds {one}." for one in middle)]
        sentences.append(f"Last, it responds to {last}.")
    unnamed = sum(node.atom is None for node in facts.nodes)
    if unnamed:
        how_many = "any" if unnamed == len(nodes) else unnamed
        sentences.append(f"No word fits {how_many} of its leading channels here; see the pictures.")
    if any(node.unspecific for node in facts.nodes):
        sentences.append("What leads for nearly every image is left out.")
    return sentences


def _support(facts: Facts) -> str:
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
    outcome = {True: ["That is right."], False: [], None: ["There is no label to compare with."]}
    sentences = [_reason(facts), *outcome[facts.correct], *_chain(facts), _support(facts)]
    if facts.measure == "gradient":
        sentences.append("They were chosen by gradients, which are noisier than relevance.")
    return " ".join(sentences)


class Template:
    """The narrator that needs no language model."""

    name = "template"

    def narrate(self, facts: Facts, objections: Sequence[str]) -> str:
        return compose(facts)
