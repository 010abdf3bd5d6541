"""From a circuit to a checked narrative."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bridge.progress import logger, progress
from bridge.relevance.channels import Unit

from ...language.backend import Steps
from ...language.errors import ItemError
from ...language.facts import Ablation, Facts, Node
from ...language.grounding import objections
from ...language.patches import Patch, PhotoPatch, whole
from ...language.protocols import Candidates, Verdict
from ...language.template import Template
from ...workdir.cache import Cache
from ...workdir.models import LazyClassifier
from ...workdir.views import Views
from .atlas import Atlas
from .circuits import Circuit, find_circuit
from .clustering import Channel
from .survey import Survey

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
    patches: list[list[PhotoPatch]] = dataclasses.field(repr=False)  # per node, strongest first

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


class Narrative(NamedTuple):
    text: str
    author: str
    objections: list[str]


class Narration:
    """The language steps for one image. A step that fails is noted, and the others go on."""

    def __init__(
        self,
        photo: PhotoPatch,
        circuit: Circuit,
        units: Sequence[Unit],
        entries: Sequence[Channel | ItemError],
        *,
        atlas: Atlas,
        views: Views,
        steps: Steps,
    ):
        self._photo, self.circuit, self._units = photo, circuit, units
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
            "There is no caption, so each node shows its commonest atom.",
        )

    def verdict(self, facts: Facts, text: str) -> Verdict | None:
        return self._attempt(
            lambda: self._steps.judge.judge(self._photo, facts.label, facts.prediction, text),
            "The judge failed.",
        )

    def _candidates(self) -> dict[int, Candidates]:
        """By the position of each node that has atoms."""
        candidates = {}
        for position, channel in enumerate(self.channels):
            if channel is not None and channel.meanings:
                region = Patch(self._photo.patch.image, self.circuit.regions[position])
                candidates[position] = Candidates(
                    [meaning.atom for meaning in channel.meanings],
                    [meaning.probability for meaning in channel.meanings],
                    PhotoPatch(self._photo.name, region, self._views.open),
                )
        return candidates

    def filtered_atoms(self, caption: str | None) -> list[str | None]:
        """One atom per node. An answer counts only if it is exactly one of the node's atoms."""
        candidates = self._candidates()
        answers = None
        if candidates and caption is not None:
            answers = self._attempt(
                lambda: self._steps.filter.choose(caption, list(candidates.values())),
                "The filter failed, so each node shows its commonest atom.",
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
                    "not among its atoms; the commonest is shown."
                )
        return atoms

    def nodes(self, atoms: Sequence[str | None]) -> list[Node]:
        return [
            Node(*unit, weight, atom, self._atlas.unspecific(*unit))
            for unit, weight, atom in zip(self._units, self.circuit.weights, atoms, strict=True)
        ]

    def narrative(self, facts: Facts) -> Narrative:
        """A narrator whose text draws objections gets one more try."""
        layers = [layer.name for layer in self._atlas.layers]
        narrator = self._steps.narrator
        instead = "The narrator failed, so a template wrote the narrative."
        text = self._attempt(lambda: narrator.narrate(facts, []), instead)
        if text is None:
            narrator = Template()
            text = narrator.narrate(facts, [])
        faults = objections(text, facts, layers)
        if faults:
            instead = "The narrator's second try failed."
            text = self._attempt(lambda: narrator.narrate(facts, faults), instead) or text
        return Narrative(text, narrator.name, objections(text, facts, layers))

    def chain(self, prediction: str, label: str | None, judge: bool) -> Chain:
        """Takes every step in turn."""
        caption = self.caption()
        nodes = self.nodes(self.filtered_atoms(caption))
        facts = Facts(prediction, label, caption, nodes, self.circuit.ablation)
        narrative = self.narrative(facts)
        verdict = self.verdict(facts, narrative.text) if judge else None
        return Chain(
            measure=self.circuit.measure,
            caption=caption,
            nodes=nodes,
            ablation=self.circuit.ablation,
            narrative=narrative.text,
            narrator=narrative.author,
            objections=narrative.objections,
            verdict=verdict,
            notes=self.notes,
            channels=self.channels,
            heatmaps=self.circuit.heatmaps,
            patches=[self._atlas.patches(*unit) for unit in self._units],
        )


class Storyteller:
    """Finds photos' circuits and has their channels described, ready for narrating."""

    def __init__(
        self,
        atlas: Atlas,
        *,
        cache: Cache,
        classifier: LazyClassifier,
        views: Views,
        survey: Survey,
        steps: Steps,
    ):
        self._atlas, self._cache, self._classifier = atlas, cache, classifier
        self._views, self._survey, self._steps = views, survey, steps

    def begin(self, photos: Sequence[tuple[str, str]], rounds: int = 1) -> list[Narration]:
        """One per pair of a photo's key and name. Channels that several share are described once.

        `rounds` is how often each will be narrated, for an endpoint's estimate of the cost.
        """
        circuits = {}
        with progress("Circuits", len(photos)) as bar:
            for key, _ in photos:
                circuits[key] = find_circuit(self._cache, self._classifier, self._survey, key)
                bar.update()
        unit_of = self._survey.numbering.unit
        needed = [unit_of(number) for circuit in circuits.values() for number in circuit.numbers]
        entries = dict(zip(needed, self._atlas.entries(needed, rounds * len(photos)), strict=True))
        narrations = []
        for key, name in photos:
            units = [unit_of(number) for number in circuits[key].numbers]
            narration = Narration(
                PhotoPatch(name, whole(key), self._views.open),
                circuits[key],
                units,
                [entries[unit] for unit in units],
                atlas=self._atlas,
                views=self._views,
                steps=self._steps,
            )
            narrations.append(narration)
        return narrations
