"""The photos of an audit or a repair, and the model that looks at them."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from bridge.progress import batched
from coe_jax.bottleneck.model import deviation, per_class, probabilities

from ...inputs.classes import UNLABELLED
from ...inputs.folders import Photo, paths_of
from ...inputs.manifests import is_table
from ...workdir.extraction import Extractor
from ...workdir.models import LazyClassifier
from ...workdir.places import Places
from ...workdir.views import Views
from ..concepts.data import check_enough_images
from ..concepts.from_photos import Plan

Head = tuple[np.ndarray, np.ndarray]
_ROWS_AT_ONCE = 4096


def class_scores(features: np.ndarray, head: Head) -> np.ndarray:
    """(..., classes): each logit minus the mean logit."""
    weight, bias = (np.asarray(per_class(deviation(part))) for part in head)
    return features @ weight.T + bias


@dataclasses.dataclass(frozen=True)
class Material:
    """Every readable photo, the training photos first. Classes go by position."""

    photos: list[Photo]
    names: list[str]  # the paths under the audited folder
    keys: list[str]
    labels: np.ndarray  # UNLABELLED where there is none
    is_test: np.ndarray
    class_names: list[str]
    outputs: list[int]
    head: Head  # of those classes
    extractor: Extractor
    classifier: LazyClassifier
    views: Views
    places: Places

    def features(self, rows: Iterable[int]) -> np.ndarray:
        store = self.extractor.feature_store(self.classifier)
        return store.read([self.keys[row] for row in rows], "rows")

    @functools.cached_property
    def _decisions(self) -> tuple[np.ndarray, np.ndarray]:
        predicted, chances = [], []
        for rows in batched(range(len(self.keys)), _ROWS_AT_ONCE):
            batch = probabilities(self.features(rows) @ self.head[0].T + self.head[1])
            predicted.append(batch.argmax(axis=1))
            chances.append(batch.max(axis=1))
        return np.concatenate(predicted), np.concatenate(chances)

    @property
    def predicted(self) -> np.ndarray:
        return self._decisions[0]

    @property
    def confidence(self) -> np.ndarray:
        return self._decisions[1]

    @functools.cached_property
    def assumed(self) -> np.ndarray:
        """Each photo's label, or else its prediction."""
        return np.where(self.labels == UNLABELLED, self.predicted, self.labels)

    def members(self, index: int) -> np.ndarray:
        """The photos that the model rightly gives to a class, as far as labels tell."""
        return np.flatnonzero((self.predicted == index) & (self.assumed == index))

    def outsiders(self, index: int) -> np.ndarray:
        """Photos of other classes, in a fixed random order with the test photos first."""
        rows = np.flatnonzero((self.predicted != index) & (self.assumed != index))
        rows = np.random.default_rng(index).permutation(rows)
        return rows[np.argsort(~self.is_test[rows], kind="stable")]

    def view(self, row: int) -> Image.Image:
        return self.views.open(self.keys[row])

    def cells(self, rows: Iterable[int]) -> np.ndarray:
        """(photos, cells, width)."""
        return self.places.read([self.keys[row] for row in rows])

    def features_of(self, views: Sequence[Image.Image]) -> np.ndarray:
        """Of views that may have been edited."""
        model = self.classifier.loaded
        import torch

        rows = []
        for batch in batched(views, self.extractor.batch_size(model.device)):
            rows.append(model.features(torch.stack([model.inputs_of(view) for view in batch])))
        return torch.cat(rows).float().cpu().numpy()


def _name(photo: Photo, root: str, is_own: bool) -> str:
    """A test photo that was given apart goes by its whole path."""
    if is_table(root) and is_own:
        return photo.name
    inside = photo.path.is_relative_to(root)
    return (photo.path.relative_to(root) if inside else photo.path).as_posix()


def gather(
    plan: Plan, *, extractor: Extractor, classifier: LazyClassifier, views: Views, places: Places
) -> Material:
    """Extracts what is missing."""
    photos = plan.sources.train + plan.sources.test
    keys = extractor.identify(paths_of(photos))
    places.prepare(keys)
    features = extractor.features(classifier, keys)
    kept = np.array([row for row, key in enumerate(keys) if key in features], int)
    check_enough_images(len(kept))
    own = len(plan.sources.train if plan.sources.inputs.test_images else photos)
    return Material(
        photos=[photos[row] for row in kept],
        names=[_name(photos[row], plan.sources.images, row < own) for row in kept],
        keys=[keys[row] for row in kept],
        labels=plan.labels[kept],
        is_test=kept >= len(plan.sources.train),
        class_names=plan.classes.names,
        outputs=plan.outputs,
        head=plan.head,
        extractor=extractor,
        classifier=classifier,
        views=views,
        places=places,
    )
