"""Turns a photo's circuit into words, and checks the narrative against the facts."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from bridge.progress import logger

from ...cues.masks import peak_weights, weight_within
from ...language.backend import Steps
from ...language.boxes import box_whereabouts, peak_box
from ...language.errors import ItemError
from ...language.facts import Facts, Node
from ...language.grounding import objections
from ...language.local import marks
from ...language.local.namer import RegionNamer
from ...language.local.pixels import MEASURED, main_colour
from ...language.patches import PhotoPatch, under_heatmap
from ...language.protocols import Candidates, Verdict
from ...language.template import Template
from ...workdir.numbering import Numbering, Unit
from ...workdir.views import Views
from ..cause.examining import Examination
from .atlas import Atlas
from .chain import Chain, ChainNode
from .circuits import Circuit
from .clustering import Channel

Result = TypeVar("Result")
_ON_FOCUS = 0.6  # a node may take its name from the focus if this share of its region lies there


class CheckedNarrative(NamedTuple):
    """A narrative, its narrator's name, and the claims in it that the facts do not back."""

    text: str
    author: str
    objections: list[str]


class Traced(NamedTuple):
    """One photo's circuit, before any word is chosen for its nodes."""

    photo: PhotoPatch
    measure: str
    circuit: Circuit
    units: list[Unit]
    numbering: Numbering


class Narration:
    """Runs the language steps for one image. A step that fails is noted, and the others go on.

    Without an `atlas`, the nodes have no `entries`, and are named from this photo alone.
    """

    def __init__(
        self,
        traced: Traced,
        entries: Sequence[Channel | ItemError | None],
        *,
        atlas: Atlas | None,
        views: Views,
        steps: Steps,
        namer: RegionNamer,
        preset: str,
    ):
        self._photo, self._measure, self.circuit, self._units, self._numbering = traced
        self._atlas, self._steps = atlas, steps
        self._namer, self._preset = namer, preset
        name, image = self._photo.name, self._photo.patch.image
        # Where each node acts in this photo, as its heatmap shows it.
        self._regions = [
            PhotoPatch(name, under_heatmap(image, heatmap), views.open)
            for heatmap in self.circuit.heatmaps
        ]
        self._peaks = [peak_box(region.map) for region in self._regions]
        self.channels = [None if isinstance(entry, ItemError) else entry for entry in entries]
        self._named = [
            [m.atom for m in channel.named] if channel else [] for channel in self.channels
        ]
        self.notes = [str(entry) for entry in entries if isinstance(entry, ItemError)]

    def _note(self, text: str) -> None:
        """Logs a warning, and keeps it for the chain's notes."""
        logger.warning("%s", text)
        self.notes.append(text)

    def _attempt(self, step: Callable[[], Result], instead: str) -> Result | None:
        """Runs a step. On an `ItemError`, notes `instead` with the error, and returns None."""
        try:
            return step()
        except ItemError as error:
            self._note(f"{instead} {error}")
            return None

    def caption(self) -> str | None:
        """Captions the photo, if the back end has a use for that."""
        if not self._steps.wants_caption:
            return None
        return self._attempt(
            lambda: self._steps.captioner.caption(self._photo.picture()),
            "There is no caption, so each node keeps its commonest meaning.",
        )

    def verdict(self, facts: Facts, text: str) -> Verdict | None:
        """Has the judge score a narrative. Returns None if the judge fails."""
        return self._attempt(
            lambda: self._steps.judge.judge(self._photo, facts.label, facts.prediction, text),
            "The judge failed.",
        )

    def _candidates(self) -> dict[int, Candidates]:
        """Returns the filter's candidate atoms, by the position of each node with a meaning."""
        candidates = {}
        for position, channel in enumerate(self.channels):
            if channel is not None and channel.meanings:
                candidates[position] = Candidates(
                    [meaning.atom for meaning in channel.meanings],
                    [meaning.probability for meaning in channel.meanings],
                    self._regions[position],
                    self._other_patches(position),
                )
        return candidates

    def filtered_atoms(self, caption: str | None) -> list[str | None]:
        """Has the filter choose the atom of each node that fits this photo.

        An answer counts only if it is exactly one of the node's atoms. Otherwise, or if the filter
        fails, the commonest is kept. A node gets None if it has no atom or the filter chooses none.
        """
        candidates = self._candidates()
        answers = None
        lacks_caption = self._steps.wants_caption and caption is None
        if candidates and not lacks_caption:
            answers = self._attempt(
                lambda: self._steps.filter.choose(caption or "", list(candidates.values())),
                "The filter failed, so each node keeps its commonest meaning.",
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
                    "not among its atoms; its commonest is kept."
                )
        return atoms

    def _is_late(self, position: int) -> bool:
        """Says whether a node lies in the deeper half of the circuit's layers."""
        layers = [layer.name for layer in self._numbering.layers]
        return self._units[position].layer in layers[len(layers) // 2 :]

    def _word_here(self, position: int, examined: Examination) -> str | None:
        """Names what a node fires on in this photo: a mark, a thing, or a colour or texture.

        A mark comes first, since an encoder would read its letters. An early channel sees too
        little to fire on a thing, unless that is the user's own word.
        """
        region, is_late = self._regions[position], self._is_late(position)
        place, cue_name = peak_weights(region.map), examined.cause.cue_name
        if is_late and cue_name in marks.NAMES and weight_within(place, examined.mask) >= _ON_FOCUS:
            return cue_name
        thing = examined.places.name_at(place, own_only=not is_late)
        if is_late and thing is None:
            under = [
                part for part in examined.cause.parts if weight_within(place, part) >= _ON_FOCUS
            ]
            thing = examined.places.name_of_region(under[0]) if under and not cue_name else None
        word = thing or self._namer.look(region, () if is_late else self._named[position])
        return word or main_colour(region.picture(), place > 0)

    def _node(self, position: int, atom: str | None, here: str | None) -> Node:
        """Builds the `Node` at a position of the circuit, with its atom and its word here."""
        unit, peak = self._units[position], self._peaks[position]
        return Node(
            layer=unit.layer,
            channel=unit.channel,
            weight=self.circuit.weights[position],
            atom=atom,
            unspecific=self._atlas is not None and self._atlas.unspecific(*unit),
            share=self.circuit.shares[position],
            place=box_whereabouts(peak.box) if peak.holds_most else None,
            here=here,
            elsewhere=self._named[position],
            is_thing=here is not None and here not in MEASURED,
        )

    def _with_pictures(self, position: int, node: Node) -> ChainNode:
        """Adds a node's box, heatmap, atlas entry and patches to it."""
        return ChainNode(
            **vars(node),
            box=self._peaks[position].box,
            heatmap=self.circuit.heatmaps[position],
            entry=self.channels[position],
            patches=self._other_patches(position),
        )

    def facts(
        self,
        of_photo: Facts,
        atoms: Sequence[str | None],
        here: Sequence[str | None],
        caption: str | None,
    ) -> Facts:
        """Adds the circuit, with these words for its nodes, to the other facts of its photo."""
        nodes = [
            self._node(position, *words)
            for position, words in enumerate(zip(atoms, here, strict=True))
        ]
        return of_photo._replace(
            caption=caption,
            measure=self._measure,
            nodes=nodes,
            edges=self.circuit.edges,
            strength=self.circuit.strength,
            preset=self._preset,
        )

    def narrative(self, facts: Facts) -> CheckedNarrative:
        """Has the narrator write the narrative, and checks it against the facts.

        A narrator whose text draws objections gets one more try. If its first try fails, a template
        writes the text.
        """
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
        return CheckedNarrative(text, narrator.name, objections(text, facts))

    def _other_patches(self, position: int) -> list[PhotoPatch]:
        """Lists a node's patches from photos other than the explained one.

        Patches of the meanings in the channel's name come first, one of each meaning in turn. The
        rest follow, strongest first.
        """
        if self._atlas is None:
            return []
        patches, channel = self._atlas.patches(*self._units[position]), self.channels[position]
        turns = itertools.zip_longest(*(m.patches for m in channel.named)) if channel else ()
        order = [i for turn in turns for i in turn if i is not None] + [*range(len(patches))]
        explained = self._photo.patch.image
        return [patches[i] for i in dict.fromkeys(order) if patches[i].patch.image != explained]

    def chain(self, examined: Examination, judge: bool) -> Chain:
        """Runs every language step in turn, and returns the finished chain."""
        caption = self.caption()
        here = [self._word_here(position, examined) for position in range(len(self._units))]
        atoms = self.filtered_atoms(caption)
        if self._atlas is None and self._preset == "paper":  # its narrative tells the atoms
            atoms = here
        facts = self.facts(examined.facts, atoms, here, caption)
        narrative = self.narrative(facts)
        verdict = self.verdict(facts, narrative.text) if judge else None
        return Chain(
            measure=self._measure,
            caption=caption,
            nodes=[self._with_pictures(*pair) for pair in enumerate(facts.nodes)],
            ablation=self.circuit.ablation,
            narrative=narrative.text,
            narrator=narrative.author,
            objections=narrative.objections,
            verdict=verdict,
            notes=self.notes,
            focus=facts.focus,
            strength=facts.strength,
            edges=self.circuit.edges,
        )
