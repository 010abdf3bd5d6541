"""Lays a circuit out as a graph: a column per layer, then the concepts and the class."""

import dataclasses
import textwrap
from typing import Any, NamedTuple

from .pages import class_page, concept_page

_WIDTH, _HEIGHT = 168, 46
_COLUMN, _ROW, _TOP = 246, 56, 24
_LETTERS = 17
LEAST_SHARE = 0.01  # a link with a smaller share is not drawn


class GraphBox(NamedTuple):
    """One card in the graph, which stands for a node, a concept or the predicted class."""

    x: int
    y: int
    title: str
    detail: str
    node: int | None  # its position in the chain
    page: str | None = None  # the page that it links to, if it is not a node


class Link(NamedTuple):
    """A curve between two cards: its SVG path, the share that it carries, and its description."""

    path: str
    share: float
    text: str


@dataclasses.dataclass
class Graph:
    """The layout of a circuit's graph: its columns' headings, its cards and their links."""

    headings: list[str]
    cards: list[GraphBox] = dataclasses.field(default_factory=list)
    links: list[Link] = dataclasses.field(default_factory=list)
    card_size = _WIDTH, _HEIGHT
    column = _COLUMN

    @property
    def size(self) -> tuple[int, int]:
        """Returns the width and the height that hold all the cards."""
        right, bottom = max(card.x for card in self.cards), max(card.y for card in self.cards)
        return right + _WIDTH + 2, bottom + _HEIGHT + 2

    def add(
        self, column: int, title: str, detail: str, node: int | None = None, page: str | None = None
    ) -> GraphBox:
        """Adds a card at the bottom of a column, with its title cut to fit, and returns it."""
        x = 1 + column * _COLUMN
        y = _TOP + _ROW * sum(card.x == x for card in self.cards)
        letters = _LETTERS if node is not None else _LETTERS + 6
        short = textwrap.wrap(title, letters, max_lines=1, placeholder="…")
        self.cards.append(GraphBox(x, y, "".join(short), detail, node, page))
        return self.cards[-1]

    def link(self, source: GraphBox, target: GraphBox, share: float) -> None:
        """Joins two cards by a curve, unless the size of the share is below `LEAST_SHARE`."""
        if abs(share) >= LEAST_SHARE:
            left, right = source.x + _WIDTH, target.x
            start, end, middle = source.y + _HEIGHT / 2, target.y + _HEIGHT / 2, (left + right) / 2
            path = f"M{left} {start}C{middle} {start} {middle} {end} {right} {end}"
            text = f"{share:.0%} of {target.title} comes through {source.title}"
            self.links.append(Link(path, share, text))


def circuit_graph(explanation: dict[str, Any]) -> Graph | None:
    """Lays out the circuit of a stored explanation, if it has one."""
    chain, prediction = explanation["chain"], explanation["prediction"]
    if chain is None or not chain["nodes"]:
        return None
    nodes = chain["nodes"]
    layers = list(dict.fromkeys(node["layer"] for node in nodes))
    graph, cards = Graph([*layers, "decision"]), []
    for position, node in enumerate(nodes):
        name, detail = node["here"] or "no word", f"channel {node['channel']}"
        cards.append(graph.add(layers.index(node["layer"]), name, detail, node=position))
    for edge in chain["edges"]:
        graph.link(cards[edge["source"]], cards[edge["target"]], edge["share"])
    decision = graph.add(len(layers), prediction, "the prediction", page=class_page(prediction))
    for card, node in zip(cards, nodes, strict=True):
        if node["layer"] == layers[-1] and chain["measure"] != "activation":
            graph.link(card, decision, node["share"] or 0)
    for concept in dict.fromkeys(concept for node in nodes for concept in node["concepts"]):
        target = graph.add(len(layers), concept, "a concept", page=concept_page(concept))
        for card, node in zip(cards, nodes, strict=True):
            graph.link(card, target, node["concepts"].get(concept, 0))
    return graph
