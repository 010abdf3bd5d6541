"""Makes an exact bottleneck in which each class reads only a few concepts.

Any Ã of full row rank can be made exact, by W = W₀ + Ã⁺(A − Ã·W₀). What the few concepts cannot
express then hides inside their scores, so Ã is chosen to move those scores as little as it can.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from coe_jax.arrays import inverse_spread, matmul, noise
from coe_jax.bottleneck.model import ConceptBottleneck, relative_residual
from coe_jax.bottleneck.moments import Moments
from coe_jax.bottleneck.outputs import EXCLUSIVE, deviation

_STEPS = 80
_RATE = 0.15
_REFINEMENTS = 2
_FEW = 10  # concepts a class; beyond that, the search would tune concepts against each other
_MOST_DENSE = 0.95


class Sparse(NamedTuple):
    """A projection W, and an Ã that was chosen with it."""

    weight: Float[Array, "concepts features"]  # W
    class_weight: Float[Array, "classes concepts"]  # Ã, zero outside each class's few concepts


def check_per_class(per_class: int) -> None:
    """Raises unless `concepts_per_class` is a whole number from 1."""
    if per_class != int(per_class) or per_class < 1:
        raise ValueError(f"concepts_per_class must be a whole number from 1, not {per_class}.")


def check_sparse(per_class: int, classes: int, concepts: int) -> None:
    """Raises unless `concepts_per_class` is valid, and each class can have a concept of its own."""
    check_per_class(per_class)
    if concepts < classes:
        raise ValueError(
            f"concepts_per_class needs a concept of its own for each of the {classes} classes, "
            f"but there are {concepts}. Add concepts, or explain fewer classes."
        )


def _support(strength: Array, per_class: int) -> Int[Array, "classes per_class"]:
    """Picks each class's strongest concepts. No two share their first, which gives Ã full rank."""

    def claim(taken: Array, row: Array) -> tuple[Array, Array]:
        """Picks one class's concepts, and marks its first as taken."""
        first = jnp.argmax(jnp.where(taken, -jnp.inf, row))
        _, chosen = jax.lax.top_k(row.at[first].set(jnp.inf), per_class)
        return taken.at[first].set(True), chosen

    _, support = jax.lax.scan(claim, jnp.zeros(strength.shape[1], bool), strength)
    return support


def _gram_solve(class_weight: Array, right: Array) -> Array:
    """Returns (Ã·Ãᵀ)⁻¹ times `right`."""
    factor = jax.lax.linalg.cholesky(matmul(class_weight, class_weight.T))
    return jax.scipy.linalg.cho_solve((factor, True), right)


def _sparse_class_weight(
    weight: Array, head_weight: Array, moments: Moments, per_class: int, outputs: str
) -> Array:
    """Returns an Ã over the `per_class` concepts that vary most with each class's logit.

    Its entries are tuned so that exact logits move the concepts' scores as little as possible.
    """
    classes, concepts = len(head_weight), len(weight)
    scale = inverse_spread(moments.target_mean, moments.target_variance)
    covariation = matmul(deviation(head_weight, outputs), moments.cross_covariance.T) * scale
    # What speaks against one rival speaks for another. Any other output needs both signs.
    has_rivals = classes > 1 and outputs == EXCLUSIVE
    support = _support(covariation if has_rivals else jnp.abs(covariation), per_class)
    rows = jnp.arange(classes)[:, None]
    signs = jnp.where(covariation[rows, support] < 0, -1, 1).astype(jnp.float32)

    # In these coordinates, a row's squared length is the variance of the score that it gives.
    variances, directions = jnp.linalg.eigh(moments.feature_covariance)
    root = directions * jnp.sqrt(jnp.maximum(variances, 0))
    scores, logits = matmul(weight, root), matmul(head_weight, root)

    def expanded(log_sizes: Array) -> Array:
        """Returns the whole Ã, from the logarithms of the sizes of its chosen entries."""
        return (
            jnp.zeros((classes, concepts), jnp.float32)
            .at[rows, support]
            .set(signs * jnp.exp(log_sizes))
        )

    def movement(log_sizes: Array) -> Array:
        """Returns the variance that exactness adds to the scores, weighted as classes use them."""
        class_weight = expanded(log_sizes)
        missing = _gram_solve(class_weight, logits - matmul(class_weight, scores))
        added = jnp.sum(matmul(class_weight.T, missing) ** 2, axis=1)
        use = jax.nn.softmax(log_sizes, axis=1)
        return jnp.sum(use * (added * scale**2)[support])

    # The start leans on each class's own concept, so that it is far from singular.
    shape = 0.2 * noise(support.shape, 0) + (jnp.arange(per_class) == 0)
    lengths = jnp.linalg.norm(matmul(expanded(shape), scores), axis=1)
    start = shape + jnp.log((jnp.linalg.norm(logits, axis=1) + 1e-6) / (lengths + 1e-6))[:, None]
    optimizer = optax.adam(optax.cosine_decay_schedule(_RATE, _STEPS))

    def step(_: Array, state: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        log_sizes, optimizer_state = state
        update, optimizer_state = optimizer.update(jax.grad(movement)(log_sizes), optimizer_state)
        return log_sizes + update, optimizer_state

    log_sizes, _ = jax.lax.fori_loop(0, _STEPS, step, (start, optimizer.init(start)))
    return expanded(log_sizes)


def _blend_towards_dense(dense: Array, few: Array, per_class: int) -> Array:
    """Widens a sparse Ã to `per_class` entries a row, by the dense Ã's largest.

    The more of the dense Ã's other entries those cover, the further the values move towards it.
    """
    _, columns = jax.lax.top_k(jnp.where(few != 0, jnp.inf, jnp.abs(dense)), per_class)
    kept = jnp.zeros(dense.shape, bool).at[jnp.arange(len(dense))[:, None], columns].set(True)
    rest = jnp.where(few != 0, 0, dense**2)
    covered = jnp.sum(rest * kept, axis=1, keepdims=True) / rest.sum(axis=1, keepdims=True).clip(
        1e-30
    )
    # Some of `few` stays, since the dense Ã has no full rank where the head has none.
    share = jnp.minimum(covered**2, _MOST_DENSE)
    return few + share * (kept * dense - few)


def sparsify(
    dense: Sparse, head_weight: Array, moments: Moments, per_class: int, outputs: str
) -> Sparse:
    """Turns a dense fit into an exact one with at most `per_class` concepts for each class.

    `moments` are those of the dense fit. The result tends towards that fit as `per_class` grows.
    """
    weight, few = dense.weight, min(per_class, _FEW, max(len(dense.weight) // 2, 1))
    class_weight = _sparse_class_weight(weight, head_weight, moments, few, outputs)
    if per_class > few:
        class_weight = _blend_towards_dense(dense.class_weight, class_weight, per_class)
    for _ in range(1 + _REFINEMENTS):
        missing = head_weight - matmul(class_weight, weight)
        weight += matmul(class_weight.T, _gram_solve(class_weight, missing))
    return Sparse(weight, class_weight)


def sparse_bottleneck(
    sparse: Sparse, bias: Array, head_weight: Array, head_bias: Array
) -> ConceptBottleneck:
    """Builds the bottleneck as `rewrite_head` does, but with the Ã that `sparsify` chose."""
    weight, class_weight = sparse
    class_bias = head_bias - matmul(class_weight, bias)
    residual = relative_residual(class_weight, weight, head_weight)
    return ConceptBottleneck(
        weight, bias, class_weight, class_bias, head_weight, head_bias, residual=residual
    )
