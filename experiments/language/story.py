"""Reduces a circuit to the few steps that a language model tells, from simple to complex."""

from typing import NamedTuple

from .atoms import names_class, stems
from .facts import Facts, Node

_WORDS_PER_STAGE, _ELSEWHERE = 2, 2


class Step(NamedTuple):
    """One step of a narrative: what some nodes of one layer respond to in this photo."""

    stage: int  # from 1
    word: str | None  # None if they have no word that is new
    place: str | None
    share: float  # of the layer's positive score


def _key(word: str) -> frozenset[str]:
    """Returns a word's stems as a set, so that variants of one word compare equal."""
    return frozenset(stems(word))


def _opening(facts: Facts) -> set[frozenset[str]]:
    """Returns the keys of the focus's names, if the first sentence gives them as the cause."""
    return {*map(_key, facts.focus.names)} if facts.focus.decisive else set()


def _stage(facts: Facts, stage: int, nodes: list[Node], told: set[frozenset[str]]) -> list[Step]:
    """Returns one layer's steps: up to two words that are new, which it adds to `told`.

    A stage without a new word gets one step, which still says where it acts, and how much.
    """
    by_word: dict[str | None, list[Node]] = {}
    for node in nodes:
        by_word.setdefault(node.here, []).append(node)

    def step(word: str | None) -> Step:
        """Merges the nodes that have this word into one step."""
        places = {node.place for node in by_word[word]}
        share = sum(node.share for node in by_word[word])
        return Step(stage, word, places.pop() if len(places) == 1 else None, share)

    heaviest = sorted(by_word, key=lambda word: -step(word).share)
    steps: list[Step] = []
    for word in filter(None, heaviest):
        is_new = _key(word) not in told and not names_class(word, facts.prediction)
        if is_new and len(steps) < _WORDS_PER_STAGE:
            told.add(_key(word))
            steps.append(step(word))
    return steps or [step(next(filter(None, heaviest), None))._replace(word=None)]


def _by_layer(facts: Facts) -> list[list[Node]]:
    """Groups the nodes by layer, without those that lead for nearly every photo."""
    layers: dict[str, list[Node]] = {}
    for node in facts.nodes:
        if not node.unspecific:
            layers.setdefault(node.layer, []).append(node)
    return list(layers.values())


def steps_of(facts: Facts) -> list[Step]:
    """Returns the steps that a narrative tells, from the first layer to the last.

    No word comes twice, and the predicted class's own name is not among them. A stage that has no
    new word is passed over, unless it is the last.
    """
    told, layers = _opening(facts), enumerate(_by_layer(facts), 1)
    steps = [step for stage, nodes in layers for step in _stage(facts, stage, nodes, told)]
    return [step for step in steps[:-1] if step.word] + steps[-1:]


def elsewhere(facts: Facts) -> list[str] | None:
    """Returns up to two untold words from the name that the probe photos gave a last-layer node.

    Returns `None` if no such name suits this photo, since the probe photos then say little about
    it.
    """
    layers = _by_layer(facts)
    last = layers[-1] if layers else []
    alike = [node for node in last if node.atom in node.elsewhere]
    if not alike:
        return None
    told = _opening(facts) | {_key(step.word) for step in steps_of(facts) if step.word}
    words = {_key(word): word for word in alike[0].elsewhere}
    new = [word for key, word in words.items() if key not in told]
    return [word for word in new if not names_class(word, facts.prediction)][:_ELSEWHERE]
