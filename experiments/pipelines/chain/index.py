"""Records which probe images stand for which channel: the part of an atlas without words."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bridge.protocols import Layer

from ...inputs.folders import Photo, class_folders
from ...workdir.hashing import digest
from .survey import Probe

_REFERENCE_IMAGES = 600
_UNSPECIFIC_SHARE = 0.8  # of the probe images, in whose circuits such a channel is


class ProbeImage(NamedTuple):
    """A probe photo of an atlas: its key in the cache, its label, its name and its path."""

    key: str
    label: int
    name: str
    path: str

    @property
    def probe(self) -> Probe:
        return Probe(self.key, self.label)


@dataclasses.dataclass(frozen=True)
class AtlasIndex:
    """An atlas without its words: its origin, its probe images, and each channel's best ones."""

    model: str
    fingerprint: str
    ranking: str
    masks: str
    layers: list[Layer]
    images: list[ProbeImage]
    top: list[list[int]]  # per channel, positions in `images`, strongest first
    circuit_shares: list[float]  # per channel, the share of images whose circuit it is in
    relevance_version: int | str
    checkpoint: str | None
    assumptions: Sequence[str]
    provenance: dict[str, Any]  # the `request` and the `digests` that it came from

    def is_unspecific(self, number: int) -> bool:
        """Says whether a channel is in the circuit of nearly every probe image."""
        return self.circuit_shares[number] >= _UNSPECIFIC_SHARE

    @property
    def reference(self) -> list[str]:
        """The keys of a sample of the probe images.

        Keys are hashes, so the sample is random, yet the same every time.
        """
        return sorted({image.key for image in self.images})[:_REFERENCE_IMAGES]

    @property
    def reference_probes(self) -> list[Probe]:
        """The images of `reference`, each with its label."""
        probe_of = {image.key: image.probe for image in self.images}
        return [probe_of[key] for key in self.reference]

    @property
    def photos(self) -> list[Photo]:
        """The probe images as `Photo`s, with the class folders that their names give."""
        folders = class_folders([image.name for image in self.images])
        pairs = zip(self.images, folders, strict=True)
        return [Photo(Path(image.path), image.name, folder) for image, folder in pairs]

    @functools.cached_property
    def content(self) -> str:
        """A digest that is equal for atlases with the same patches, wherever their files lie."""
        made_by = self.fingerprint, self.relevance_version, self.ranking, self.masks
        return digest(made_by, self.layers, [image.probe for image in self.images], self.top)

    def to_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields["layers"] = [layer._asdict() for layer in self.layers]
        fields["images"] = [image._asdict() for image in self.images]
        provenance = fields.pop("provenance")
        return fields | provenance

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "AtlasIndex":
        fields = dict(stored)
        fields["layers"] = [Layer(**layer) for layer in stored["layers"]]
        fields["images"] = [ProbeImage(**image) for image in stored["images"]]
        recorded = [name for name in stored if name in ("request", "digests")]
        provenance = {name: fields.pop(name) for name in recorded}
        return cls(**fields, provenance=provenance)
