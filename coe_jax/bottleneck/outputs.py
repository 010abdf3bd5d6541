"""Says what a head's outputs mean: rival classes, independent labels, or values."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from coe_jax.arrays import ArrayLike

EXCLUSIVE, INDEPENDENT, VALUES = OUTPUTS = "exclusive", "independent", "values"


def check_outputs(outputs: str) -> None:
    """Raises unless `outputs` is one of `OUTPUTS`."""
    if outputs not in OUTPUTS:
        raise ValueError(f"outputs must be one of {', '.join(OUTPUTS)}, not {outputs!r}.")


def decide(logits: Array, outputs: str = EXCLUSIVE) -> Array:
    """Returns the class with the largest logit; for a single logit, 1 where it is positive.

    Independent labels each give 1 where they are positive, and values are their own answer.
    """
    if outputs != EXCLUSIVE:
        return logits if outputs == VALUES else (logits > 0).astype(jnp.int32)
    if logits.shape[-1] == 1:
        return (logits[..., 0] > 0).astype(jnp.int32)
    return jnp.argmax(logits, axis=-1)


def is_changed(before: Array, after: Array, outputs: str) -> Array:
    """Marks the images whose class or set of labels differs between two sets of logits.

    Values decide nothing, so none of theirs is marked.
    """
    if outputs == VALUES:
        return jnp.zeros(before.shape[:-1], bool)
    differs = decide(before, outputs) != decide(after, outputs)
    return differs if outputs == EXCLUSIVE else differs.any(axis=-1)


def per_class(rows: ArrayLike, outputs: str = EXCLUSIVE) -> Array:
    """Returns one row per class: a single logit's row is class 1's, and its negative class 0's.

    Outputs that are not exclusive keep their own rows.
    """
    return jnp.concatenate([-rows, rows]) if len(rows) == 1 and outputs == EXCLUSIVE else rows


def deviation(rows: ArrayLike, outputs: str = EXCLUSIVE) -> Array:
    """Subtracts the mean row from each class's row, where only their differences count.

    A single logit already is such a difference, and outputs that are not exclusive have no rivals.
    """
    return rows if len(rows) == 1 or outputs != EXCLUSIVE else rows - rows.mean(axis=0)


def probabilities(logits: ArrayLike) -> np.ndarray:
    """Returns each class's probability, on the host: a softmax, or a single logit's sigmoid."""
    logits = np.asarray(logits, np.float64)
    if logits.shape[-1] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], axis=-1)
    raised = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return raised / raised.sum(axis=-1, keepdims=True)


def class_logits(features: ArrayLike, head: tuple[ArrayLike, ArrayLike]) -> np.ndarray:
    """Returns A·f + b, (..., classes), on the host. A single logit z becomes the pair (−z, z)."""
    logits = np.asarray(features) @ np.asarray(head[0]).T + np.asarray(head[1])
    return np.concatenate([-logits, logits], axis=-1) if logits.shape[-1] == 1 else logits


def class_scores(features: ArrayLike, head: tuple[ArrayLike, ArrayLike]) -> np.ndarray:
    """Returns each logit minus the mean logit (Eq. 6), (..., classes), on the host."""
    logits = class_logits(features, head)
    return logits - logits.mean(axis=-1, keepdims=True)


def class_directions(weight: ArrayLike) -> np.ndarray:
    """Returns how far each feature raises each of the `class_scores`.

    The result is (classes, features), on the host.
    """
    return np.asarray(per_class(deviation(np.asarray(weight))))
