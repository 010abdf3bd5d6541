"""Implements the five language steps as requests to an endpoint."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ...workdir.hashing import digest
from ..atoms import ATOMS_PER_PATCH, Atoms, normalize_atom
from ..errors import ItemError
from ..facts import Facts
from ..patches import ChannelPatches, PhotoPatch
from ..protocols import CRITERIA, Candidates, Verdict
from ..story import elsewhere, steps_of
from . import prompts
from .client import ChatRequest, Client

_MAX_ATOM_LENGTH = 60
_CAPTION_WORDS = 40
_CALLS_PER_IMAGE = 3  # caption, filter and narrative
_TILE = 128


def contact_sheet(pictures: Sequence[Image.Image]) -> Image.Image:
    """Lays pictures out as the numbered tiles of one picture.

    Fifteen tiles fill the 512 pixels that a low-detail image is shown at.
    """
    columns = math.ceil(len(pictures) ** 0.5)
    sheet = Image.new("RGB", (columns * _TILE, -(-len(pictures) // columns) * _TILE), "white")
    for index, picture in enumerate(pictures):
        corner = index % columns * _TILE, index // columns * _TILE
        sheet.paste(picture.resize((_TILE - 2, _TILE - 2)), corner)
        ImageDraw.Draw(sheet).text(
            corner, str(index + 1), "white", font_size=16, stroke_width=2, stroke_fill="black"
        )
    return sheet


def in_order(items: Sequence[Any], count: int) -> list[Any]:
    """Sorts a reply's items by `number`, and raises unless those are exactly 1 to `count`."""
    ordered = sorted(items, key=lambda item: item.number)
    if [item.number for item in ordered] != list(range(1, count + 1)):
        raise ValueError(f"it does not answer each of the numbers 1 to {count} once")
    return ordered


def _read_atoms(reply: prompts.Description, count: int) -> Atoms:
    """Returns three normalised atoms for each patch of a reply.

    Atoms beyond three are dropped, and a patch with fewer repeats its own.
    """
    rows = []
    for patch in in_order(reply.patches, count):
        atoms = [a for a in map(normalize_atom, patch.atoms) if 0 < len(a) <= _MAX_ATOM_LENGTH]
        if not atoms:
            raise ValueError(f"patch {patch.number} has no short atom")
        rows.append((atoms * ATOMS_PER_PATCH)[:ATOMS_PER_PATCH])
    return rows


def _text(text: str, words: int | None = None) -> str:
    """Returns a reply's text on one line, cut to at most `words` words. Raises if it is empty."""
    if not text.strip():
        raise ValueError("its text is empty")
    return " ".join(text.split()[:words])


def _of_the_photo(facts: Facts) -> dict[str, Any]:
    """Returns the narrator's data on the focus and on the concepts, which both presets get."""
    focus = facts.focus
    return {
        "focus": {
            "parts": [{"name": part.name, "place": part.where} for part in focus.parts],
            "decisive": focus.decisive,
            "prediction_when_occluded": focus.then,
        },
        "beliefs": [
            {"name": belief.concept, "seen": belief.seen, "really": belief.mistaken}
            for belief in facts.beliefs
        ],
        "lacking": list(facts.lacking),
    }


def _by_step(facts: Facts) -> dict[str, Any]:
    """Returns the narrator's data by default: the steps, and the words from elsewhere."""
    return {
        "chain": [
            {"stage": stage, "name": word, "place": place, "share": f"{share:.0%}"}
            for stage, word, place, share in steps_of(facts)
        ],
        "elsewhere": elsewhere(facts) or [],
    }


def _by_channel(facts: Facts) -> dict[str, Any]:
    """Returns the narrator's data for the paper's preset: every node, with its relevance."""
    links = [
        {
            "layer": node.layer,
            "channel": node.channel,
            "name": node.atom,
            "relevance": round(node.weight, 2),
        }
        for node in facts.nodes
    ]
    return {"chain": links}


class RemoteSteps:
    """All five language steps, through one client whose caps they share.

    Replies cost money, and are cached by what was asked. Whatever changes a request's instruction,
    data or `pictures_key` makes users pay for it again.
    """

    def __init__(self, client: Client, view_key: str):
        self._client, self._view_key = client, view_key
        self.name = client.endpoint.model
        self._own_prompts = client.endpoint.own_prompts
        self._describe = self._own_prompts.get("describe", prompts.DESCRIBE)
        self.key = digest(client.key, self._describe)

    def _description(self, channel: ChannelPatches) -> ChatRequest:
        """Builds the request for the atoms of one channel's patches."""
        count, sheet = len(channel.patches), self._client.endpoint.contact_sheet

        def pictures() -> list[Image.Image]:
            cut = [shown.masked() for shown in channel.patches]
            return [contact_sheet(cut)] if sheet else cut

        layout = "numbered tiles of one picture" if sheet else "one picture each, in order"
        return ChatRequest(
            self._describe.replace("{N}", str(count)),
            {"patches": count, "numbered_from": 1, "layout": layout},
            prompts.Description,
            lambda reply: _read_atoms(reply, count),
            1 if sheet else count,
            pictures,
            digest(self._view_key, [shown.patch for shown in channel.patches]),
        )

    def check_budget(self, channels: Sequence[ChannelPatches], images: int) -> None:
        """Estimates what the work would cost, and raises if that is over the budget."""
        self._client.check_budget([*map(self._description, channels)], images * _CALLS_PER_IMAGE)

    def describe(self, channels: Sequence[ChannelPatches]) -> Iterator[Atoms | ItemError]:
        """Asks the language model for the atoms of each channel's patches."""
        return self._client.ask_all([*map(self._description, channels)])

    def _ask_about(self, picture: Image.Image, request: ChatRequest) -> Any:
        """Sends a request together with one picture, and returns its result."""
        shown = request._replace(
            images=1, pictures=lambda: [picture], pictures_key=digest(np.asarray(picture))
        )
        return self._client.ask(shown)

    def caption(self, picture: Image.Image) -> str:
        """Asks the language model for a photo's caption."""

        def read(reply: prompts.Caption) -> str:
            return _text(reply.caption, _CAPTION_WORDS)

        instruction = self._own_prompts.get("caption", prompts.CAPTION)
        return self._ask_about(picture, ChatRequest(instruction, {}, prompts.Caption, read))

    def choose(self, caption: str, nodes: Sequence[Candidates]) -> list[str]:
        """Asks the language model which atom of each node suits the caption."""
        listed = [{"number": i, "meanings": node.atoms} for i, node in enumerate(nodes, 1)]

        def read(reply: prompts.Choices) -> list[str]:
            return [normalize_atom(choice.atom) for choice in in_order(reply.choices, len(nodes))]

        instruction = self._own_prompts.get("filter", prompts.CHOOSE)
        return self._client.ask(
            ChatRequest(instruction, {"caption": caption, "nodes": listed}, prompts.Choices, read)
        )

    def narrate(self, facts: Facts, objections: Sequence[str]) -> str:
        """Asks the language model for a narrative of the facts."""
        by_channel = facts.preset == "paper"
        data = {
            "prediction": facts.prediction,
            "label": facts.label,
            "caption": facts.caption,
            **_of_the_photo(facts),
            **(_by_channel(facts) if by_channel else _by_step(facts)),
            "chain_matters": facts.chain_matters,
            "objections": list(objections),
        }
        ours = prompts.NARRATE_BY_CHANNEL if by_channel else prompts.NARRATE
        instruction = self._own_prompts.get("narrate", ours)
        return self._client.ask(
            ChatRequest(instruction, data, prompts.Narrative, lambda reply: _text(reply.narrative))
        )

    def judge(self, photo: PhotoPatch, label: str | None, prediction: str, text: str) -> Verdict:
        """Asks the language model to score a narrative against its photo."""

        def read(reply: prompts.Grades) -> Verdict:
            grades = {name: getattr(reply, name) for name in CRITERIA}
            scores = {name: grade.score for name, grade in grades.items()}
            return Verdict(**scores, evidence={name: g.evidence for name, g in grades.items()})

        data = {"label": label, "prediction": prediction, "explanation": text}
        instruction = self._own_prompts.get("judge", prompts.JUDGE)
        return self._ask_about(
            photo.picture(), ChatRequest(instruction, data, prompts.Grades, read)
        )
