"""Provides the built-in words' embeddings, which take minutes to compute on a CPU.

Those of the default encoder ship with the package. Any other's are computed once for each user.
"""

import functools
import importlib.resources

import numpy as np

import coe_jax
from bridge.progress import logger
from coe_jax.files import ReadOnlyError

from ...workdir.cache import Cache, user_cache_folder
from ...workdir.extraction import Extractor
from ...workdir.models import LazyEncoder
from .words import entries

SHIPPED_FILE = "siglip.npz"
_PROBES = 4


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
