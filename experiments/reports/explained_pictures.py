"""Draws the pictures of one explanation, and stores them beside its JSON."""

import contextlib
import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..language.boxes import cut, peak_box
from ..language.patches import CROP_SIDES, PhotoPatch
from ..pipelines.chain.chain import ChainNode
from ..pipelines.explanation import Explanation
from ..workdir.formats import read_stored
from ..workdir.owner import Owner
from ..workdir.paths import without_folders
from ..workdir.records import from_plain, to_plain
from .pictures import overlay, shade, thumbnail

FORMAT_VERSION = 1
_PATCHES = 4  # of a node


class PatchPicture(NamedTuple):
    """The picture of one patch that a channel responds to, with the shade that lies over it."""

    source: str
    photo: str  # its name
    shade: str | None


class NodePictures(NamedTuple):
    """The pictures of one node of a circuit: its heatmap in two sizes, and some patches."""

    heatmap: str
    icon: str
    patches: list[PatchPicture]


def _patch(patch: PhotoPatch) -> PatchPicture:
    """Crops a patch around the peak of its map, and makes its thumbnail and its shade."""
    box = peak_box(patch.map, CROP_SIDES).box
    values = np.asarray(cut(Image.fromarray(patch.map), box))
    source = thumbnail(cut(patch.picture(), box), 160)
    return PatchPicture(source, without_folders(patch.name), shade(values))


def _node(node: ChainNode, photo: Image.Image) -> NodePictures:
    """Draws a node's heatmap over the photo, and the pictures of its first few patches."""
    drawn = overlay(photo, node.heatmap)
    patches = [*map(_patch, node.patches[:_PATCHES])]
    return NodePictures(thumbnail(drawn, 224), thumbnail(drawn, 64), patches)


def pictures_file(explanation_file: str) -> str:
    """Names the file that holds an explanation's pictures."""
    return f"explanations/pictures/{Path(explanation_file).name}"


@dataclasses.dataclass(frozen=True)
class ExplainedPictures:
    """All the pictures on one explanation's page, each as a data URL."""

    photo: str
    small_photo: str
    heatmap: str | None
    nodes: list[NodePictures]
    concepts: dict[str, str]  # a shade over the photo, for each concept that has a map
    trials: list[list[str]]  # for each "what if": before, after and control, or none
    focus_trial: list[str] = dataclasses.field(default_factory=list)  # likewise
    look_alikes: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, explanation: Explanation) -> "ExplainedPictures":
        """Draws all the pictures of an explanation."""
        photo, heatmap, chain = explanation.picture, explanation.heatmap, explanation.chain
        return cls(
            photo=thumbnail(photo, 448),
            small_photo=thumbnail(photo, 224),
            heatmap=None if heatmap is None else thumbnail(overlay(photo, heatmap), 448),
            nodes=[_node(node, photo) for node in chain.nodes] if chain else [],
            concepts={name: shade(values) for name, values in explanation.concept_maps.items()},
            trials=[
                [thumbnail(picture, 224) for picture in what_if.pictures]
                for what_if in explanation.what_ifs
            ],
            focus_trial=[thumbnail(picture, 224) for picture in explanation.trial.pictures],
            look_alikes=[thumbnail(alike.picture, 224) for alike in explanation.look_alikes],
        )

    def store(self, owner: Owner, explanation_file: str) -> None:
        """Writes the pictures into the JSON file that belongs to `explanation_file`."""
        stored = {"format_version": FORMAT_VERSION, **to_plain(self)}
        owner.write_json(pictures_file(explanation_file), stored)

    @classmethod
    def load(cls, workdir: Path, explanation_file: str) -> "ExplainedPictures | None":
        """Reads an explanation's pictures, if it has any that can be read."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            stored = read_stored(workdir / pictures_file(explanation_file), FORMAT_VERSION)
            del stored["format_version"]
            return from_plain(cls, stored)
        return None
