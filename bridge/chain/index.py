"""Which probe images stand for which channel: the part of an atlas that needs no words."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bridge.cache.store import write_json
from bridge.chain.channels import Layer
from bridge.chain.survey import Probe, Survey
from bridge.inputs.annotations import Annotations
from bridge.inputs.folders import Photo
from bridge.inputs.tables import read_json
from coe_jax.files import check_version

FORMAT_VERSION = 1
RANKINGS = ("relevance", "activation", "mutual_information")
MASKS = ("layer", "heatmap")
_REFERENCE_IMAGES = 96


class ProbeImage(NamedTuple):
    key: str
    label: int
    name: str
    path: str

    @property
    def probe(self) -> Probe:
        return Probe(self.key, self.label)


@dataclasses.dataclass(frozen=True)
class AtlasIndex:
    model: str
    fingerprint: str
    ranking: str
    masks: str
    layers: list[Layer]
    images: list[ProbeImage]
    top: list[list[int]]  # per channel, positions in `images`, strongest first
    circuit_shares: list[float]  # per channel, the share of images whose circuit it is in

    @property
    def reference(self) -> list[str]:
        """A sample of the images. Keys are hashes, so it is random, yet the same every time."""
        return sorted({image.key for image in self.images})[:_REFERENCE_IMAGES]

    def save(self, path: Path, descriptions: dict[str, Any]) -> None:
        index = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        index["layers"] = [layer._asdict() for layer in self.layers]
        index["images"] = [image._asdict() for image in self.images]
        write_json(path, {"format_version": FORMAT_VERSION, **descriptions, "index": index})

    @classmethod
    def load(cls, path: Path) -> "AtlasIndex":
        stored = read_json(path)
        check_version(path, stored.get("format_version"), FORMAT_VERSION)
        index = stored["index"]
        index["layers"] = [Layer(**layer) for layer in index["layers"]]
        index["images"] = [ProbeImage(**image) for image in index["images"]]
        return cls(**index)


def check_options(ranking: str, masks: str, annotated: bool) -> None:
    if ranking not in RANKINGS:
        raise ValueError(f"ranking must be one of {', '.join(RANKINGS)}, not {ranking!r}.")
    if masks not in MASKS:
        raise ValueError(f"masks must be one of {', '.join(MASKS)}, not {masks!r}.")
    if masks == "heatmap" and ranking != "relevance":
        raise ValueError("Heatmap masks need relevance; use masks=layer with this ranking.")
    if annotated != (ranking == "mutual_information"):
        raise ValueError("Ranking by mutual_information needs annotations, and only it uses them.")


def build_index(
    survey: Survey,
    photos: Sequence[Photo],
    labels: Sequence[int],
    ranking: str,
    masks: str,
    annotations: Annotations | None,
) -> AtlasIndex:
    """Surveys the photos. Copies of one photo count once."""
    keys = survey.views.extractor.identify(photos)
    unique: dict[str, tuple[Probe, Photo]] = {}
    for key, label, photo in zip(keys, labels, photos, strict=True):
        unique.setdefault(key, (survey.probe(key, label), photo))
    probes = survey.run([probe for probe, _ in unique.values()])
    if not probes:
        raise ValueError("None of the probe images can be read.")
    photos = [unique[probe.image][1] for probe in probes]
    present = None if annotations is None else annotations.of(photos) > 0
    top = np.asarray(survey.top(probes, present).images)
    classifier = survey.views.classifier
    return AtlasIndex(
        classifier.name,
        classifier.fingerprint,
        ranking,
        masks,
        survey.numbering.layers,
        [ProbeImage(*probe, p.name, str(p.path)) for probe, p in zip(probes, photos, strict=True)],
        [row[row >= 0].tolist() for row in top],
        survey.circuit_shares(probes).round(4).tolist(),
    )
