"""Lays a circuit out as a graph: a column per layer, then the concepts and the class."""

import dataclasses
import textwrap
from typing import Any, NamedTuple

from .pages import class_page, concept_page

_WIDTH, _HEIGHT = 168, 46
_COLUMN, _ROW, _TOP = 246, 56, 24
_LETTERS = 17
LEAST_SHARE = 0.01  # a link with a smaller share is drawn only if it is a card's strongest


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

    def link(self, target: GraphBox, sources: list[tuple[GraphBox, float]]) -> None:
        """Joins cards, each with its share, to a target. The strongest is always drawn."""
        strongest = max((share for _, share in sources), default=0)
        for source, share in sources:
            if abs(share) >= LEAST_SHARE or share == strongest:
                left, right, middle = (
                    source.x + _WIDTH,
                    target.x,
                    (source.x + _WIDTH + target.x) / 2,
                )
                start, end = source.y + _HEIGHT / 2, target.y + _HEIGHT / 2
                path = f"M{left} {start}C{middle} {start} {middle} {end} {right} {end}"
                amount = "Under 1%" if 0 <= share < LEAST_SHARE else f"{share:.0%}"
                text = f"{amount} of {target.title} comes through {source.title}"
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
    for position, card in enumerate(cards):
        incoming = [edge for edge in chain["edges"] if edge["target"] == position]
        graph.link(card, [(cards[edge["source"]], edge["share"]) for edge in incoming])
    last = [pair for pair in zip(cards, nodes, strict=True) if pair[1]["layer"] == layers[-1]]
    decision = graph.add(len(layers), prediction, "the prediction", page=class_page(prediction))
    if chain["measure"] != "activation":
        graph.link(decision, [(card, node["share"] or 0) for card, node in last])
    for concept in dict.fromkeys(concept for node in nodes for concept in node["concepts"]):
        target = graph.add(len(layers), concept, "a concept", page=concept_page(concept))
        graph.link(target, [(card, node["concepts"].get(concept, 0)) for card, node in last])
    return graph
