"""Checks a narrative against the facts."""

import re
from collections import Counter

from .atoms import normalize_atom
from .facts import Facts
from .story import steps_of

_QUOTE = re.compile(r""""[^"]*"|“[^”]*”|(?<!\w)['‘][^'‘’"]+['’](?!\w)""")
_UNIT = re.compile(r"\b(?:channel|unit|neuron|filter|layer|block)s?[\s#.]*\d+", re.IGNORECASE)
_NUMBER = re.compile(r"(?<![\w.])\d+(?:\.\d+)?%?")
_CAUSE = re.compile(r"\b(because|due to|caus(e[sd]?|ing)|misle(d|ads?)|fool(s|ed)|led it)\b", re.I)


def _is_given(number: str, facts: Facts) -> bool:
    """Says whether a number in a narrative is among the facts. A percentage may be off by one."""
    strength, focus = facts.strength, facts.focus
    if number.endswith("%"):
        shares = [strength.share, strength.random_share, focus.share, focus.control_share]
        shares += [step.share for step in steps_of(facts)]
        return any(abs(100 * min(share, 1) - float(number[:-1])) <= 1 for share in shares)
    if facts.preset == "paper" and any(
        float(number) in (node.channel, round(node.weight, 2)) for node in facts.nodes
    ):
        return True
    nodes, unnamed = len(facts.nodes), facts.here.count(None)
    return float(number) in (nodes, unnamed, strength.channels, strength.channels - nodes)


def _without_units(text: str, facts: Facts) -> str:
    """Removes the names of the circuit's own layers and channels from a text.

    The paper's narrator is given those, and so may name them.
    """
    layers = sorted({node.layer for node in facts.nodes}, key=len, reverse=True)
    for unit in [*(f"channel {node.channel}" for node in facts.nodes), *layers]:
        text = re.sub(rf"(?<![\w.]){re.escape(unit)}(?!\.?\w)", "", text, flags=re.IGNORECASE)
    return text


def _repeats(narrative: str, facts: Facts) -> list[str]:
    """Returns an objection for each word of the steps that the narrative quotes more than once."""
    quoted = Counter(normalize_atom(quote[1:-1]) for quote in _QUOTE.findall(narrative))
    words = {normalize_atom(step.word) for step in steps_of(facts) if step.word}
    words -= {normalize_atom(name or "") for name in (facts.label, facts.focus.then)}
    return [f'"{word}" is used twice.' for word in sorted(words) if quoted[word] > 1]


def objections(narrative: str, facts: Facts) -> list[str]:
    """Lists what is wrong with a narrative, as sentences for the narrator.

    It objects to each quoted name, numeral or claim of a cause that the facts do not back, to each
    repeat, and to using none of the facts' names. Other claims in plain words, such as how two
    names relate, are not checked.
    """
    by_channel, atoms = facts.preset == "paper", [node.atom for node in facts.nodes]
    classes = [facts.prediction, facts.label, facts.focus.then]
    concepts = [word for belief in facts.beliefs for word in (belief.concept, belief.mistaken)]
    words = [*filter(None, [*facts.focus.names, *concepts, *facts.lacking, *atoms, *facts.here])]
    names = [*classes, facts.caption, *words]
    names += [word for name in facts.elsewhere for word in name]
    given = sorted(filter(None, names), key=len, reverse=True)
    text, faults = narrative, []
    for name in given:  # names may hold digits and quotes of their own
        if re.search(r"""[\d"'“”]""", name) and not name.isdigit():
            text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "", text, flags=re.IGNORECASE)
    for quote in _QUOTE.findall(text):
        if normalize_atom(quote[1:-1]) not in ("", *map(normalize_atom, given)):
            faults.append(f"{quote} is not a name in the facts.")
    text = _QUOTE.sub("", text)
    if by_channel:
        text = _without_units(text, facts)
    else:
        faults += _repeats(narrative, facts)
    faults += [f"{unit} is not in the facts; use names." for unit in _UNIT.findall(text)]
    for number in _NUMBER.findall(_UNIT.sub("", text)):
        if not _is_given(number, facts):
            faults.append(f"The number {number} is not in the facts.")
    proved = facts.focus.decisive or facts.chain_matters
    if not proved and (claim := _CAUSE.search(text)):
        faults.append(f'No test found a cause, so "{claim[0]}" claims too much.')
    must_name = any(atoms) if by_channel else facts.focus.names
    if must_name and not any(word.casefold() in narrative.casefold() for word in words):
        faults.append("No name among the facts is used.")
    return list(dict.fromkeys(faults))
