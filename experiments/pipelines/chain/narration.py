"""From a circuit to a checked narrative."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bridge.progress import logger

from ...inputs.classes import UNLABELLED
from ...language.backend import Steps
from ...language.boxes import WHOLE, map_whereabouts, share_inside
from ...language.errors import ItemError
from ...language.facts import Ablation, Edge, Facts, Focus, Node, Strength
from ...language.grounding import objections
from ...language.local.scoring import MEASURED
from ...language.patches import Patch, PhotoPatch
from ...language.protocols import Candidates, Verdict
from ...language.template import Template
from ...workdir.numbering import Unit
from ...workdir.views import Views
from .atlas import Atlas
from .circuits import Circuit
from .clustering import Channel
from .covering import Covered

Result = TypeVar("Result")
_ON_FOCUS = 0.6  # a node names the focus if this share of its region lies there


@dataclasses.dataclass(frozen=True)
class Chain:
    """A prediction's circuit in words."""

    measure: str  # what the nodes were chosen by: "relevance", "gradient" or "activation"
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
    patches: list[list[PhotoPatch]] = dataclasses.field(repr=False)  # per node, strongest first
    focus: Focus
    strength: Strength
    edges: list[Edge]
    shares: list[float]  # per node, of its layer's positive score
    places: list[str | None]  # per node, in words
    # For each of the decision's leading concepts, each last-layer node's share of it.
    concept_shares: dict[str, dict[int, float]]

    def to_json(self) -> dict[str, Any]:
        nodes = [
            {
                **node._asdict(),
                "name": channel and channel.name,
                "score": channel and channel.score,
                "share": self.shares[position],
                "place": self.places[position],
                "concepts": {
                    concept: shares[position]
                    for concept, shares in self.concept_shares.items()
                    if position in shares
                },
                "cpe": channel and channel.cpe,
                "meanings": {m.atom: m.probability for m in channel.meanings} if channel else {},
            }
            for position, (node, channel) in enumerate(zip(self.nodes, self.channels, strict=True))
        ]
        plain = ("measure", "caption", "narrative", "narrator", "objections", "notes")
        return {
            **{name: getattr(self, name) for name in plain},
            "nodes": nodes,
            "edges": [edge._asdict() for edge in self.edges],
            "focus": self.focus._asdict(),
            "strength": self.strength._asdict(),
            "ablation": self.ablation._asdict(),
            "verdict": self.verdict
            and {**dataclasses.asdict(self.verdict), "total": self.verdict.total},
        }


class Narrative(NamedTuple):
    text: str
    author: str
    objections: list[str]


class Traced(NamedTuple):
    """All that is known of one photo before any word is chosen."""

    photo: PhotoPatch
    measure: str
    circuit: Circuit
    units: list[Unit]
    covered: Covered


class Narration:
    """The language steps for one image. A step that fails is noted, and the others go on."""

    def __init__(
        self,
        traced: Traced,
        entries: Sequence[Channel | ItemError],
        *,
        atlas: Atlas,
        views: Views,
        steps: Steps,
    ):
        self._photo, self._measure, self.circuit, self._units, self._covered = traced
        self._atlas, self._views, self._steps = atlas, views, steps
        self.channels = [None if isinstance(entry, ItemError) else entry for entry in entries]
        self.notes = [str(entry) for entry in entries if isinstance(entry, ItemError)]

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
            lambda: self._steps.captioner.caption(self._photo.picture()),
            "There is no caption, so each node shows its name.",
        )

    def verdict(self, facts: Facts, text: str) -> Verdict | None:
        return self._attempt(
            lambda: self._steps.judge.judge(self._photo, facts.label, facts.prediction, text),
            "The judge failed.",
        )

    def _candidates(self) -> dict[int, Candidates]:
        """By the position of each node that has a name."""
        candidates = {}
        for position, channel in enumerate(self.channels):
            if channel is not None and channel.name is not None:
                region = Patch(self._photo.patch.image, self.circuit.regions[position])
                candidates[position] = Candidates(
                    list(channel.supported),
                    list(channel.supported.values()),
                    PhotoPatch(self._photo.name, region, self._views.open),
                    self._other_patches(self._units[position]),
                )
        return candidates

    def filtered_atoms(self, caption: str | None) -> list[str | None]:
        """One atom per node. An answer counts only if it is exactly one of the node's atoms."""
        candidates = self._candidates()
        answers = None
        if candidates and caption is not None:
            answers = self._attempt(
                lambda: self._steps.filter.choose(caption, list(candidates.values())),
                "The filter failed, so each node shows its name.",
            )
        if answers is None:
            answers = [node.atoms[0] for node in candidates.values()]
        if len(answers) != len(candidates):
            raise ValueError(f"The filter gave {len(answers)} answers for {len(candidates)} nodes.")
        atoms: list[str | None] = [None] * len(self.channels)
        for (position, node), answer in zip(candidates.items(), answers, strict=True):
            atoms[position] = answer
            if answer is not None and answer not in node.atoms:
                atoms[position] = node.atoms[0]
                layer, channel = self._units[position]
                self._note(
                    f"The filter chose {answer[:60]!r} for {layer} channel {channel}, which is "
                    "not among its atoms; its name is shown."
                )
        return atoms

    def _focus(self, nodes: Sequence[Node], class_names: Sequence[str]) -> Focus:
        """Unless it is a mark or a tint, it is named by the deepest node that acts there."""
        covered, name = self._covered, self._covered.name
        if name is None and covered.decisive:
            layers = [layer.name for layer in self._atlas.layers]
            late = layers[len(layers) // 2 :]
            there = [
                node
                for node, region in zip(nodes, self.circuit.regions, strict=True)
                if node.atom not in (None, *MEASURED) and node.layer in late and not node.unspecific
                if share_inside(region, covered.box, covered.around) >= _ON_FOCUS
            ]
            there.sort(key=lambda node: (-layers.index(node.layer), -node.weight))
            name = there[0].atom if there else None
        box = WHOLE if covered.around else covered.box
        tests = covered.share, covered.control_share, covered.decisive
        return Focus(name, covered.where, box, *tests, class_names[covered.then])

    def facts(
        self, atoms: Sequence[str | None], caption: str | None, names: Sequence[str], label: int
    ) -> Facts:
        """`names` are the classes', and `label` is one's position or `UNLABELLED`."""
        circuit = self.circuit
        nodes = [
            Node(*unit, weight, atom, self._atlas.unspecific(*unit))
            for unit, weight, atom in zip(self._units, circuit.weights, atoms, strict=True)
        ]
        return Facts(
            prediction=names[circuit.decision.prediction],
            label=None if label == UNLABELLED else names[label],
            caption=caption,
            measure=self._measure,
            nodes=nodes,
            places=[map_whereabouts(region) for region in circuit.regions],
            edges=circuit.edges,
            strength=circuit.strength,
            focus=self._focus(nodes, names),
        )

    def narrative(self, facts: Facts) -> Narrative:
        """A narrator whose text draws objections gets one more try."""
        narrator = self._steps.narrator
        instead = "The narrator failed, so a template wrote the narrative."
        text = self._attempt(lambda: narrator.narrate(facts, []), instead)
        if text is None:
            narrator = Template()
            text = narrator.narrate(facts, [])
        faults = objections(text, facts)
        if faults:
            instead = "The narrator's second try failed."
            text = self._attempt(lambda: narrator.narrate(facts, faults), instead) or text
        return Narrative(text, narrator.name, objections(text, facts))

    def _other_patches(self, unit: Unit) -> list[PhotoPatch]:
        own = self._photo.patch.image
        return [shown for shown in self._atlas.patches(*unit) if shown.patch.image != own]

    def chain(self, names: Sequence[str], label: int, judge: bool) -> Chain:
        """Takes every step in turn."""
        caption = self.caption()
        facts = self.facts(self.filtered_atoms(caption), caption, names, label)
        narrative = self.narrative(facts)
        verdict = self.verdict(facts, narrative.text) if judge else None
        return Chain(
            measure=self._measure,
            caption=caption,
            nodes=facts.nodes,
            ablation=self.circuit.ablation,
            narrative=narrative.text,
            narrator=narrative.author,
            objections=narrative.objections,
            verdict=verdict,
            notes=self.notes,
            channels=self.channels,
            heatmaps=self.circuit.heatmaps,
            patches=[self._other_patches(unit) for unit in self._units],
            focus=facts.focus,
            strength=facts.strength,
            edges=facts.edges,
            shares=self.circuit.shares,
            places=facts.places,
            concept_shares={},
        )
