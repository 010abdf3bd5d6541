"""A fit's data from a classifier and folders of photos."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from bridge.bottleneck.data import (
    UNLABELLED,
    FitData,
    Reader,
    Split,
    choose_classes,
    positions_among,
)
from bridge.cache.store import ArrayStore, digest
from bridge.extraction import Extractor
from bridge.inputs.annotations import Annotations, read_validity
from bridge.inputs.classes import Classes
from bridge.inputs.folders import Photo
from bridge.models.lazy import LazyClassifier, LazyEncoder
from coe_jax.bottleneck.fitting import MIN_IMAGES, check_enough_concepts
from coe_jax.files import PathLike


def check_enough_photos(count: int) -> None:
    if count < MIN_IMAGES:
        raise ValueError(f"A fit needs at least {MIN_IMAGES} readable images, but has {count}.")


def _reader(store: ArrayStore, keys: Sequence[str]) -> Reader:
    return lambda rows: store.read([keys[row] for row in rows], "rows")


@dataclasses.dataclass(frozen=True)
class PhotoSource:
    """The models that turn photos into features and targets."""

    extractor: Extractor
    classifier: LazyClassifier
    targets: LazyEncoder | Annotations
    labels: Mapping[str, int]  # class folder to output

    def _split(self, photos: Sequence[Photo], outputs: list[int]) -> tuple[Split, str]:
        keys = self.extractor.identify(photos)
        features = self.extractor.features(self.classifier, keys)
        stores = [features]
        if isinstance(self.targets, LazyEncoder):
            stores.append(self.extractor.embeddings(self.targets, keys))
        # Dropping a photo from every list at once keeps the rows aligned.
        kept = [i for i, key in enumerate(keys) if all(key in store for store in stores)]
        photos, keys = [photos[i] for i in kept], [keys[i] for i in kept]
        labels = positions_among(outputs, [self.labels.get(p.folder or "", UNLABELLED) for p in photos])
        annotated = self.targets.of(photos) if isinstance(self.targets, Annotations) else None
        paired = _reader(stores[1], keys) if annotated is None else annotated.__getitem__
        content = digest(keys, [str(photo.path) for photo in photos], labels, annotated)
        return Split(_reader(features, keys), paired, labels, photos), content

    def data(
        self,
        train: Sequence[Photo],
        test: Sequence[Photo],
        concepts: list[str],
        everything: Classes,
        wanted: Sequence[str | int] | None,
        validity: PathLike | None,
        validity_threshold: float,
    ) -> FitData:
        """Extracts what is missing, after every check that can be made without it."""
        classes, outputs, head = choose_classes(everything, self.classifier.head, wanted)
        check_enough_concepts(len(concepts), head[0])  # type: ignore[arg-type]
        table = None
        if validity is not None:
            table = read_validity(validity, classes, concepts, validity_threshold)
        provenance = {"model": self.classifier.name, "fingerprint": self.classifier.fingerprint}
        texts: np.ndarray | None = None
        training, train_key = self._split(train, outputs)
        check_enough_photos(len(training))
        testing, test_key = self._split(test, outputs)
        if isinstance(self.targets, LazyEncoder):
            texts = self.extractor.texts(self.targets, concepts)
            provenance["encoder"] = self.targets.name
        skipped = sorted(
            str(photo.path) for photo in (*train, *test) if photo.path in self.extractor.unreadable
        )
        record = {**provenance, "model_classes": len(everything), "skipped": skipped}
        key = digest(record, train_key, test_key, texts, concepts, classes.aliases, outputs, table)
        return FitData(
            training, testing or None, head, texts, concepts, classes, outputs, table, record, key
        )
