"""Composes an account from the facts alone, with no language model."""

from collections.abc import Sequence

from .atoms import names_class, stems
from .facts import Facts, Focus

_MOST_NAMED = 2  # concepts or nodes in one clause


def listed(texts: Sequence[str], last: str = "and") -> str:
    """Joins texts as in "a, b and c"."""
    return f" {last} ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def _quoted(words: Sequence[str], last: str = "and") -> str:
    """Joins the first few of some words, each in quotation marks."""
    return listed([f'"{word}"' for word in words[:_MOST_NAMED]], last)


def _amount(share: float) -> str:
    """Puts a share into words: "all", "none" or a percentage."""
    return "all" if share >= 0.995 else "none" if share < 0.005 else f"{share:.0%}"


def _untold(words: Sequence[str], told: Sequence[str]) -> list[str]:
    """Leaves out the words that repeat a told one or each other, as "rock face" does "rock"."""
    kept: list[str] = []
    for word in words:
        ours = set(stems(word))
        if not any(
            ours <= set(stems(other)) or ours >= set(stems(other)) for other in [*told, *kept]
        ):
            kept.append(word)
    return kept


def _taken_for(facts: Facts, name: str | None) -> list[str]:
    """Lists the concepts that the model mistook a named thing, or the unnamed focus, for."""
    return [
        belief.concept
        for belief in facts.beliefs
        if belief.seen is False and belief.mistaken == name and (name or belief.on_focus)
    ][:_MOST_NAMED]


def focus_phrase(focus: Focus) -> str:
    """Writes the phrase for a focus. A part has its place only if it is alone, or has no name."""
    if not focus.outline and not focus.name:
        return " ".join(filter(None, ["the photo's", focus.parts[0].colour, "colour"]))
    phrases = []
    for part in focus.parts:
        if part.name:
            words = [f'the "{part.name}"', part.where if len(focus.parts) == 1 else None]
        else:
            words = ["the outlined", part.colour, "area", part.where]
        phrases.append(" ".join(filter(None, words)))
    return listed(phrases)


def _cause(facts: Facts) -> list[str]:
    """Writes the opening: the answer, what it rests on, and what occluding that does."""
    focus, rightly = facts.focus, "rightly " if facts.correct else ""
    said, comma = f'It {rightly}said "{facts.prediction}"', ""
    if facts.correct is False:
        said, comma = f'{said}, not "{facts.label}"', ","
    those = "that" if len(focus.parts) == 1 else "those"
    if not focus.decisive:
        leans = f"{said}, and leans most on {focus_phrase(focus)}."
        return [leans, f"Occluding {those} does too little to prove it."]
    effect = f'it says "{focus.then}"'
    if focus.then == facts.prediction:
        effect = f"it loses {_amount(focus.share)} of its lead"
    elif focus.then == facts.label:
        effect = "it gives the right answer"
    without = f"With {those} occluded"
    if not focus.outline:
        without = "With that swapped for another photo's" if focus.name else "In grey"
    return [f"{said}{comma} mainly because of {focus_phrase(focus)}.", f"{without}, {effect}."]


def _mistakes(facts: Facts) -> tuple[str, list[str]]:
    """Writes what the model took a thing for. Also returns the words that this uses.

    It tells of the one thing behind the weightiest mistaken concept.
    """
    focus = facts.focus
    for belief in facts.beliefs:
        if belief.concept not in (concepts := _taken_for(facts, belief.mistaken)):
            continue
        is_the_focus = belief.on_focus and belief.mistaken in (None, *focus.names)
        if is_the_focus and (len(focus.parts) == 1 or belief.mistaken is None):
            thing = "that" if len(focus.parts) == 1 else "some of that"
        elif belief.mistaken in focus.names:
            thing = f"the {belief.mistaken}"
        else:
            thing = f'the "{belief.mistaken}"'
        alike = ""
        if is_the_focus and facts.compared_with:
            alike = f", as in the {facts.compared_with} shown"
        words = [*concepts, *filter(None, [belief.mistaken])]
        return f"It took {thing} for {_quoted(concepts)}{alike}.", words
    return "", []


def _seen(facts: Facts, told: list[str]) -> str:
    """Writes the sentence on concepts that are there, and adds their words to `told`."""
    seen = _untold([belief.concept for belief in facts.beliefs if belief.seen], told)[:_MOST_NAMED]
    told += seen
    return f"It also goes by {_quoted(seen)}." if seen else ""


def _doubted(facts: Facts, told: list[str]) -> str:
    """Writes the sentence on concepts that may not be there, and adds their words to `told`."""
    doubted = _untold([belief.concept for belief in facts.beliefs if not belief.seen], told)
    told += doubted[:_MOST_NAMED]
    return f"It responds as if to {_quoted(doubted)}, not confirmed here." if doubted else ""


def _nodes(facts: Facts, told: list[str]) -> str:
    """Writes the sentence on the nodes that add a thing, and adds their words to `told`."""
    things = [
        node.here
        for node in reversed(facts.nodes)  # the deepest first
        if node.here and node.is_thing and not node.unspecific
        if not (facts.focus.names and names_class(node.here, facts.prediction))
    ]
    if not (new := _untold(things, told)[:_MOST_NAMED]):
        return ""
    told += new
    if facts.chain_matters:
        return f"The channels behind its answer respond to {_quoted(new)}."
    return f"Some channels respond to {_quoted(new)}, but were not shown to be a reason."


def _lacking(facts: Facts, told: list[str]) -> str:
    """Writes the sentence on concepts that count by being absent."""
    if not (lacking := _untold(facts.lacking, told)):
        return ""
    rival = "the right class" if facts.correct is False else "another class"
    return f"It finds no {_quoted(lacking, 'or')}, which would speak for {rival}."


def _account(facts: Facts) -> list[str]:
    """Writes the sentences that follow the cause, the most telling first."""
    mistake, words = ("", []) if facts.correct else _mistakes(facts)
    told = [*facts.focus.names, *words]
    seen = _seen(facts, told)
    # Once a mistake is told, or on a right answer that has a true concept, doubts add little.
    is_settled = mistake or (seen and facts.correct is not False)
    doubted = "" if is_settled else _doubted(facts, told)
    return [mistake, seen, doubted, _nodes(facts, told), _lacking(facts, told)]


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


def _ablation(facts: Facts) -> str:
    """Writes the sentence on whether ablating the channels shows them to be a reason."""
    strength = facts.strength
    if not facts.nodes:
        return "No channel of the chosen layers supports this prediction."
    if facts.measure == "activation":
        return "These are its most active channels, whatever the class, so they are no reason."
    if not strength.matters:
        return "Ablating these channels does too little, beside random ones, to call them a reason."
    weaker = strength.channels - len(facts.nodes)
    return (
        f"Ablating these channels{f' and {weaker} more' if weaker else ''} takes away "
        f"{_amount(strength.share)} of its lead; as many random ones take "
        f"{_amount(strength.random_share)}."
    )


def compose(facts: Facts) -> str:
    """Writes the account: the cause, and then as many further sentences as its length allows.

    The paper's preset has no such limit, and goes through every channel.
    """
    sentences = _cause(facts)
    if facts.preset == "paper":
        concepts = _account(facts._replace(nodes=()))
        return " ".join(filter(None, [*sentences, *concepts, *_channels(facts), _ablation(facts)]))
    for sentence in filter(None, _account(facts)):
        if len(" ".join([*sentences, sentence]).split()) <= facts.most_words:
            sentences.append(sentence)
    return " ".join(sentences)


class Template:
    """The narrator that needs no language model."""

    name = "template"

    def narrate(self, facts: Facts, objections: Sequence[str]) -> str:
        """Composes the account. It says only what the facts hold, so it draws no objections."""
        return compose(facts)
