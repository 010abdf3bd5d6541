"""A narrative composed from the facts alone."""

from collections.abc import Sequence

from .facts import Facts, Node

_FIRST, _NEXT, _LAST = "It starts in {}, where", "Then in {},", "Finally in {},"


def _listed(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def _quoted(nodes: Sequence[Node]) -> str:
    return _listed([f'"{atom}"' for atom in dict.fromkeys(node.atom for node in nodes)][:3])


def _layer(nodes: Sequence[Node]) -> str:
    by_atom: dict[str | None, list[Node]] = {}
    for node in nodes:
        by_atom.setdefault(node.atom, []).append(node)
    clauses = []
    for atom, group in by_atom.items():
        channels = _listed([str(node.channel) for node in group])
        weights = ", ".join(f"{node.weight:.2f}" for node in group)
        noun, verb = ("channel", "responds") if len(group) == 1 else ("channels", "respond")
        meaning = "something unnamed" if atom is None else f'"{atom}"'
        clauses.append(f"{noun} {channels} ({weights}) {verb} to {meaning}")
    return "; ".join(clauses)


def compose(facts: Facts) -> str:
    sentences = [f'The model predicts "{facts.prediction}"']
    if facts.label is None:
        sentences[0] += "; there is no label to compare with."
    else:
        sentences[0] += (
            ", which is right." if facts.correct else f', but the label is "{facts.label}".'
        )
    specific = [node for node in facts.nodes if not node.unspecific]
    layers = list(dict.fromkeys(node.layer for node in specific))
    for position, layer in enumerate(layers):
        opening = _LAST if layer == layers[-1] else _NEXT
        if position == 0:
            opening = _FIRST
        nodes = [node for node in specific if node.layer == layer]
        sentences.append(f"{opening.format(layer)} {_layer(nodes)}.")
    for node in facts.nodes:
        if node.unspecific:
            meaning = "" if node.atom is None else f' ("{node.atom}")'
            sentences.append(
                f"In {node.layer}, channel {node.channel}{meaning} leads for nearly every "
                "image, so it says little about this one."
            )
    last_two = reversed(layers[-2:])
    deepest = [node for layer in last_two for node in specific if node.layer == layer and node.atom]
    if deepest:
        role = "misled the model towards" if facts.correct is False else "speaks for"
        sentences.append(f'Evidence of {_quoted(deepest)} is what {role} "{facts.prediction}".')
    if not facts.nodes:
        sentences.append("No channel of the chosen layers supports this prediction.")
    elif facts.ablation.drop <= facts.ablation.random_drop:
        sentences.append(
            "Removing these channels lowers the logit no more than removing random ones, so "
            "they are a weak account of the decision."
        )
    return " ".join(sentences)


class Template:
    """The narrator that needs no language model."""

    name = "template"

    def narrate(self, facts: Facts, objections: Sequence[str]) -> str:
        return compose(facts)
