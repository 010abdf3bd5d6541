"""Provides the built-in words' embeddings, which take minutes to compute on a CPU.

Those of the default encoder ship with the package. Any other's are computed once for each user.
"""

import functools
import importlib.resources
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

import coe_jax
from bridge.photos.decoding import open_photo
from bridge.progress import logger
from coe_jax.files import ReadOnlyError

from ...workdir.cache import Cache, user_cache_folder
from ...workdir.cached import CachedModels
from ...workdir.extraction import Extractor
from ...workdir.models import LazyEncoder
from ..vectors import unit_vectors
from .words import entries

SHIPPED_FILE = "siglip.npz"
CENTRING = 0.8  # the share of the encoder's usual cell that is taken off an embedding
_PROBES = 4
# Varied photos that come with scikit-image.
_SAMPLES = ["astronaut.png", "brick.png", "camera.png", "chelsea.png", "coffee.png"]
_SAMPLES += ["coins.png", "grass.png", "gravel.png", "rocket.jpg"]


@functools.cache
def _shipped() -> np.ndarray:
    """Loads the default encoder's embeddings from the package, in the order of `entries`."""
    with (importlib.resources.files(__package__) / SHIPPED_FILE).open("rb") as file:
        stored = np.load(file)
        rows = dict(zip(stored["words"].tolist(), stored["embeddings"], strict=True))
    return np.array([rows[entry.text] for entry in entries()], np.float32)


def are_shipped(extractor: Extractor, encoder: LazyEncoder) -> bool:
    """Says whether the embeddings that ship with the package are this encoder's.

    It compares the embeddings of a few words, so a copy of the encoder under any name counts.
    """
    computed = extractor.texts(encoder, [entry.text for entry in entries()[:_PROBES]])
    shipped = _shipped()[:_PROBES]
    if computed.shape != shipped.shape:
        return False
    return bool(np.diag(coe_jax.cosine_similarity(computed, shipped)).min() > 0.99)


def vocabulary_embeddings(extractor: Extractor, encoder: LazyEncoder, every: int = 1) -> np.ndarray:
    """Returns the embeddings of `entries`, or of every nth of them, as (words, width).

    Their lengths mean nothing.
    """
    if are_shipped(extractor, encoder):
        return _shipped()[::every]
    texts = [entry.text for entry in entries()[::every]]
    try:
        return Extractor(Cache(user_cache_folder())).texts(encoder, texts)
    except ReadOnlyError:
        logger.info("%s is read-only; keeping the words in the work folder.", user_cache_folder())
        return extractor.texts(encoder, texts)


def mean_cell(cells: np.ndarray) -> np.ndarray:
    """Averages the directions of some pictures' cells, which are (pictures, cells, width)."""
    return unit_vectors(cells).mean(axis=(0, 1))


def usual_cell(
    models: CachedModels, embed: Callable[[Sequence[Image.Image], int], np.ndarray], side: int
) -> np.ndarray:
    """Returns the mean embedding of the cells of varied photos.

    Some words match every cell, and others, such as "sky", none. Taking this off evens them out.
    The default encoder's ships with the package. Any other's is taken from a few sample photos, of
    which `embed` gives `side`² cells each.
    """
    if are_shipped(models.extractor, models.encoder):
        with (importlib.resources.files(__package__) / SHIPPED_FILE).open("rb") as file:
            return np.load(file)["usual_cell"]

    def of_samples() -> np.ndarray:
        folder = importlib.resources.files("skimage") / "data"
        return mean_cell(embed([open_photo(str(folder / name)) for name in _SAMPLES], side))

    return models.cache.memoised(of_samples, "usual", models.encoder.fingerprint, side)()
