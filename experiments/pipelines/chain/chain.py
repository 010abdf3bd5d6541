"""Defines `Chain`: a prediction's circuit in words, as an explanation holds it."""

import dataclasses
from typing import Any

import numpy as np

from ...language.boxes import Box
from ...language.facts import Ablation, Edge, Focus, Node, Strength
from ...language.patches import PhotoPatch
from ...language.protocols import Verdict
from .clustering import Channel


@dataclasses.dataclass(frozen=True)
class ChainNode(Node):
    """A node, with the pictures and the atlas's entry that back its words."""

    box: Box  # the part of the picture that `here` is about
    heatmap: np.ndarray = dataclasses.field(repr=False, compare=False)  # over the picture
    entry: Channel | None = dataclasses.field(repr=False)  # None if it could not be described
    patches: list[PhotoPatch] = dataclasses.field(repr=False, compare=False)  # in other photos
    # For a node of the last layer, its share of each of the decision's leading concepts.
    concepts: dict[str, float] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Gives everything but the pictures, as plain values."""
        entry = self.entry
        return {
            "layer": self.layer,
            "channel": self.channel,
            "weight": self.weight,
            "atom": self.atom,
            "unspecific": self.unspecific,
            "here": self.here,
            "box": self.box,
            "name": entry and entry.name,
            "named": [meaning._asdict() for meaning in entry.named] if entry else [],
            "score": entry and entry.score,
            "share": self.share,
            "place": self.place,
            "concepts": self.concepts,
            "cpe": entry and entry.cpe,
            "meanings": {m.atom: m.probability for m in entry.meanings} if entry else {},
        }


@dataclasses.dataclass(frozen=True)
class Chain:
    """A prediction's circuit in words."""

    measure: str  # what the nodes were chosen by: "relevance", "gradient" or "activation"
    caption: str | None
    nodes: list[ChainNode]
    edges: list[Edge]
    focus: Focus
    ablation: Ablation
    strength: Strength
    narrative: str
    narrator: str  # "template", or the language model's name
    objections: list[str]  # what the narrative says without backing; empty if it passed
    verdict: Verdict | None
    notes: list[str]  # steps that failed, and what was done instead

    @property
    def here(self) -> list[str | None]:
        """Each node's word for what it fires on in this photo."""
        return [node.here for node in self.nodes]

    @property
    def boxes(self) -> list[Box]:
        """For each node, the part of the picture that its word is about."""
        return [node.box for node in self.nodes]

    def to_json(self) -> dict[str, Any]:
        """Gives everything but the pictures, as plain values."""
        plain = ("measure", "caption", "narrative", "narrator", "objections", "notes", "here")
        return {
            **{name: getattr(self, name) for name in plain},
            "nodes": [node.to_json() for node in self.nodes],
            "edges": [edge._asdict() for edge in self.edges],
            "focus": self.focus.to_json(),
            "strength": self.strength._asdict(),
            "ablation": self.ablation._asdict(),
            "verdict": self.verdict
            and {**dataclasses.asdict(self.verdict), "total": self.verdict.total},
        }
