"""Measures how far an explanation agrees with outside knowledge."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from coe_jax.arrays import ArrayLike, as_float, check_shape, top_k
from coe_jax.composing import row_kernel


@row_kernel
def x_factuality(importance: ArrayLike, valid: ArrayLike, k: int = 10) -> Float[Array, " classes"]:
    """Returns the share of each class's `k` most important concepts that are valid for it (Eq. 8).

    Args:
        importance: (classes, concepts), signed, such as `global_importance()`.
        valid: (classes, concepts); true or positive where a concept is valid.
        k: How many concepts to score. Static under `jit`.

    Returns:
        (classes,), from 0 to 1.

    >>> x_factuality([[3.0, -9.0, 2.0]], [[True, True, False]], k=2).tolist()
    [0.5]
    """
    importance, valid = as_float(importance), as_float(valid)
    check_shape("importance", importance, classes=None, concepts=None)
    classes, concepts = importance.shape
    check_shape("valid", valid, classes=classes, concepts=concepts)
    if not 1 <= k <= concepts:
        raise ValueError(f"k must lie between 1 and the {concepts} concepts, not {k}.")
    _, top = top_k(jnp.asarray(importance), k)
    return jnp.take_along_axis(valid > 0, top, axis=1).mean(axis=1)
