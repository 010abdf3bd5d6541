"""Keeps what the head ignores out of the explanation.

Split the whitened features into the directions that the head reads and the rest, so that
V = [V₁ V₂]. Exact logits force Ã·V₂ = 0, and Ã meets that by playing unrelated concepts off
against each other. Taking from V₂ its part within the span of V₁ lifts the constraint: Ã then
depends only on how concepts move with the logits. This is a column operation on V, so its rank
and the logits stay as they are. It costs some concept accuracy.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coe_jax.arrays import inner, matmul
from coe_jax.bottleneck.spectra import row_space


def decouple(weight: Array, head: Array) -> Float[Array, "concepts rank"]:
    """Returns V with V₂ made orthogonal to V₁, for a head in V's coordinates."""
    rows = row_space(head)
    read = matmul(weight, rows.T)
    ignored = weight - matmul(read, rows)
    # Rows beyond the head's rank are zero; a one on their diagonal keeps the system regular.
    gram = inner(read, read) + jnp.diag(1 - jnp.sum(rows**2, axis=1).round())
    factor = jax.lax.linalg.cholesky(gram, symmetrize_input=False)
    overlap = jax.scipy.linalg.cho_solve((factor, True), inner(read, ignored))
    return weight - matmul(read, overlap)
