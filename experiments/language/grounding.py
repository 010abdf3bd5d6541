"""Checking a narrative against the facts."""

import re

from .atoms import normalize_atom
from .facts import Facts

_QUOTE = re.compile(r""""[^"]*"|“[^”]*”|(?<!\w)['‘][^'‘’"]+['’](?!\w)""")
_UNIT = re.compile(r"\b(?:channel|unit|neuron|filter|layer|block)s?[\s#.]*\d+", re.IGNORECASE)
_NUMBER = re.compile(r"(?<![\w.])\d+(?:\.\d+)?%?")
_CAUSE = re.compile(r"\b(because|due to|caus(e[sd]?|ing)|misle(d|ads?)|fool(s|ed)|led it)\b", re.I)


def _is_given(number: str, facts: Facts) -> bool:
    strength, focus = facts.strength, facts.focus
    if number.endswith("%"):
        shares = strength.share, strength.random_share, focus.share, focus.control_share
        return any(abs(100 * min(share, 1) - float(number[:-1])) <= 1 for share in shares)
    nodes, unnamed = len(facts.nodes), sum(node.atom is None for node in facts.nodes)
    return float(number) in (nodes, unnamed, strength.channels, strength.channels - nodes)


def objections(narrative: str, facts: Facts) -> list[str]:
    """Each quoted name, numeral or claim of a cause in the text that the facts do not back.

    Other claims in plain words, such as how two names relate, are not checked.
    """
    atoms = [node.atom for node in facts.nodes if node.atom and not node.unspecific]
    classes = [facts.prediction, facts.label, facts.focus.then]
    names = [*classes, facts.caption, facts.focus.name, *(node.atom for node in facts.nodes)]
    given = sorted(filter(None, names), key=len, reverse=True)
    text, found = narrative, []
    for name in given:  # names may hold digits and quotes of their own
        if re.search(r"""[\d"'“”]""", name) and not name.isdigit():
            text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "", text, flags=re.IGNORECASE)
    for quote in _QUOTE.findall(text):
        if normalize_atom(quote[1:-1]) not in ("", *map(normalize_atom, given)):
            found.append(f"{quote} is not a name in the facts.")
    text = _QUOTE.sub("", text)
    found += [f"{unit} is not in the facts; use names." for unit in _UNIT.findall(text)]
    for number in _NUMBER.findall(_UNIT.sub("", text)):
        if not _is_given(number, facts):
            found.append(f"The number {number} is not in the facts.")
    proved = facts.focus.decisive or facts.chain_matters
    if not proved and (claim := _CAUSE.search(text)):
        found.append(f'No test found a cause, so "{claim[0]}" claims too much.')
    if atoms and not any(atom in narrative.casefold() for atom in atoms):
        found.append("No name of the circuit is used.")
    return list(dict.fromkeys(found))
