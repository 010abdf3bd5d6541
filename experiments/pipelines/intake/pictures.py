"""Runs the trial of a model's pictures on a few of the user's photos, once for each work folder."""

from collections.abc import Sequence

from bridge.photos.sources import TRIAL_PHOTOS
from bridge.progress import spread
from bridge.trial import check_pictures

from ...inputs.folders import Photo, paths_of
from ...workdir.cached import CachedModels


def try_pictures(models: CachedModels, photos: Sequence[Photo]) -> None:
    """Raises unless what would be shown and edited of these photos is what the model sees."""

    def passes(keys: list[str]) -> bool:
        opened = [photo for key in keys if (photo := models.extractor.open(key)) is not None]
        check_pictures(models.classifier.loaded, opened)
        return True

    keys = models.extractor.identify(paths_of(spread(photos, TRIAL_PHOTOS)))
    models.cache.memoised(passes, "trials", models.classifier.fingerprint)(keys)
