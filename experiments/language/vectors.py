"""Scales embeddings on the host, where one photo's few rows do not repay a compiled kernel."""

import numpy as np
from numpy.typing import ArrayLike


def unit_vectors(vectors: ArrayLike) -> np.ndarray:
    """Scales vectors, along the last axis, to a length of 1."""
    values = np.asarray(vectors, np.float32)
    return values / np.linalg.norm(values, axis=-1, keepdims=True).clip(min=1e-30)
