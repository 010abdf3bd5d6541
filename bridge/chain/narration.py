"""From a circuit to a checked narrative."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from bridge.chain.channels import Patch
from bridge.chain.circuits import Circuit
from bridge.chain.clustering import Channel
from bridge.chain.descriptions import Descriptions
from bridge.chain.facts import Ablation, Facts, Node
from bridge.chain.grounding import objections
from bridge.chain.views import AtlasPatch
from bridge.errors import ItemError
from bridge.language.backend import Candidates, Language, Verdict
from bridge.language.template import compose

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Chain:
    """A prediction's circuit in words."""

    measure: str  # what the nodes were chosen by: "relevance" or "activation"
    caption: str | None
    nodes: list[Node]
    ablation: Ablation
    narrative: str
    narrator: str  # "template", or the language model's name
    objections: list[str]  # what the narrative says without backing; empty if it passed
    verdict: Verdict | None
    notes: list[str]  # steps that failed, and what was done instead
    channels: list[Channel | None] = dataclasses.field(repr=False)  # per node, its atlas entry
    heatmaps: np.ndarray = dataclasses.field(repr=False)  # per node, over the explained picture
    patches: list[list[AtlasPatch]] = dataclasses.field(repr=False)  # per node, strongest first

    def to_json(self) -> dict[str, Any]:
        nodes = [
            {
                **node._asdict(),
                "cpe": channel and channel.cpe,
                "meanings": {m.atom: m.probability for m in channel.meanings} if channel else {},
            }
            for node, channel in zip(self.nodes, self.channels, strict=True)
        ]
        plain = ("measure", "caption", "narrative", "narrator", "objections", "notes")
        return {
            **{name: getattr(self, name) for name in plain},
            "nodes": nodes,
            "ablation": self.ablation._asdict(),
            "verdict": self.verdict
            and {**dataclasses.asdict(self.verdict), "total": self.verdict.total},
        }


class Narration:
    """The language steps for one image. A step that fails is noted, and the others go on."""

    def __init__(self, atlas: Descriptions, image: str, circuit: Circuit):
        self._atlas, self._image, self._circuit = atlas, image, circuit
        self._language: Language = atlas.language
        self.channels = [atlas.channels.get(number) for number in circuit.numbers]
        self.notes: list[str] = []

    def _note(self, text: str) -> None:
        logger.warning("%s", text)
        self.notes.append(text)

    def _attempt(self, step: Callable[[], Result], instead: str) -> Result | None:
        try:
            return step()
        except ItemError as error:
            self._note(f"{instead} {error}")
            return None

    def caption(self) -> str | None:
        return self._attempt(
            lambda: self._language.caption(self._atlas.survey.views[self._image]),
            "There is no caption, so each node shows its commonest atom.",
        )

    def verdict(self, facts: Facts, text: str) -> Verdict | None:
        return self._attempt(
            lambda: self._language.judge(self._image, facts.label, facts.prediction, text),
            "The judge failed.",
        )

    def filtered_atoms(self, caption: str | None) -> list[str | None]:
        """One atom per node. An answer counts only if it is exactly one of the node's atoms."""
        described = {i: c for i, c in enumerate(self.channels) if c is not None and c.meanings}
        atoms: list[str | None] = [None] * len(self.channels)
        candidates = [
            Candidates(
                [meaning.atom for meaning in channel.meanings],
                [meaning.probability for meaning in channel.meanings],
                Patch(self._image, self._circuit.regions[i]),
            )
            for i, channel in described.items()
        ]
        chosen = None
        if candidates and caption is not None:
            chosen = self._attempt(
                lambda: self._language.choose(caption, candidates),
                "The filter failed, so each node shows its commonest atom.",
            )
        for position, (i, channel) in enumerate(described.items()):
            own = candidates[position].atoms
            atoms[i] = answer = own[0] if chosen is None else chosen[position]
            if answer is not None and answer not in own:
                atoms[i] = own[0]
                self._note(
                    f"The filter chose {answer[:60]!r} for {channel.layer} channel "
                    f"{channel.channel}, which is not among its atoms; the commonest is shown."
                )
        return atoms

    def nodes(self, atoms: Sequence[str | None]) -> list[Node]:
        circuit = self._circuit
        return [
            Node(*self._atlas.place(number), weight, atom, self._atlas.unspecific(number))
            for number, weight, atom in zip(circuit.numbers, circuit.weights, atoms, strict=True)
        ]

    def narrative(self, facts: Facts) -> tuple[str, str, list[str]]:
        """The text, its author and the objections to it, after one more try if it had any."""
        layers = [layer.name for layer in self._atlas.index.layers]
        author = self._language.name if self._language.writes_narratives else "template"
        instead = "The narrator failed, so a template wrote the narrative."
        text = self._attempt(lambda: self._language.narrate(facts, []), instead)
        if text is None:
            text, author = compose(facts), "template"
        if (faults := objections(text, facts, layers)) and author != "template":
            instead = "The narrator's second try failed."
            text = self._attempt(lambda: self._language.narrate(facts, faults), instead) or text
        return text, author, objections(text, facts, layers)


def narrate(
    atlas: Descriptions,
    image: str,
    circuit: Circuit,
    prediction: str,
    label: str | None,
    judge: bool,
) -> Chain:
    """Its channels must have been described, or tried."""
    steps = Narration(atlas, image, circuit)
    caption = steps.caption()
    nodes = steps.nodes(steps.filtered_atoms(caption))
    facts = Facts(prediction, label, caption, nodes, circuit.ablation)
    text, author, faults = steps.narrative(facts)
    verdict = steps.verdict(facts, text) if judge else None
    notes = [atlas.failures[number] for number in circuit.numbers if number in atlas.failures]
    return Chain(
        "relevance" if atlas.survey.relevance else "activation",
        caption,
        nodes,
        circuit.ablation,
        text,
        author,
        faults,
        verdict,
        notes + steps.notes,
        steps.channels,
        circuit.heatmaps,
        [atlas.pictures(number) for number in circuit.numbers],
    )
