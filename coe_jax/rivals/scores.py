"""The rivals' concept scores: activation vectors, label-free projections, and single labels."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from coe_jax.arrays import inner, inverse_spread, matmul, unit_rows

_CAV_EXAMPLES = 50


@jax.jit
def linear_svm(inputs: Array, signs: Array, cost: float, steps: int = 500) -> Array:
    """The weights, then the bias, of a hinge-loss SVM, by accelerated projection on its dual."""
    signed = jnp.concatenate([inputs, jnp.ones((len(inputs), 1))], axis=1) * signs[:, None]
    gram = matmul(signed, signed.T)
    rate = 1 / (jnp.linalg.norm(gram) + 1e-30)

    def step(age: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        ahead = state[0] + age / (age + 3) * (state[0] - state[1])
        return jnp.clip(ahead + rate * (1 - matmul(gram, ahead)), 0, cost), state[0]

    return matmul(jax.lax.fori_loop(0, steps, step, (jnp.zeros(len(inputs)),) * 2)[0], signed)


def activation_vectors(
    embeddings: np.ndarray, present: np.ndarray, cost: float
) -> Float[Array, "concepts width"]:
    """PCBM's unit CAVs, from 50 images with a concept and 50 without; zero if a side is empty."""
    random = np.random.default_rng(0)
    rows = np.zeros((present.shape[1], 2 * _CAV_EXAMPLES), int)
    signs = np.zeros(rows.shape, np.float32)
    for concept, column in enumerate(present.T):
        if column.any() and not column.all():
            sides = (random.permutation(np.flatnonzero(side)) for side in (column, ~column))
            rows[concept] = np.concatenate([np.resize(side, _CAV_EXAMPLES) for side in sides])
            signs[concept] = np.repeat([1, -1], _CAV_EXAMPLES)
    centred = embeddings - embeddings.mean(axis=0)
    return unit_rows(jax.vmap(linear_svm, (0, 0, None))(centred[rows], signs, cost)[:, :-1])


def cubed_similarity(predicted: Array, targets: Array) -> Float[Array, " concepts"]:
    """Label-free CBM's measure: the cosine, over images, of the centred and cubed columns."""

    def prepare(columns: Array) -> Array:
        mean = columns.mean(axis=0)
        spread = jax.lax.stop_gradient(inverse_spread(mean, columns.var(axis=0)))
        return unit_rows(((columns - mean) * spread).T ** 3)

    return jnp.sum(prepare(predicted) * prepare(targets), axis=1)


@jax.jit
def label_free_projection(
    features: Array, targets: Array, held_features: Array, held_targets: Array, steps: int = 60
) -> tuple[Float[Array, "concepts features"], Float[Array, " concepts"]]:
    """Maximises that measure from a ridge start. Returns the best checkpoint and its scores."""
    scale = jnp.sqrt(features.var(axis=0).mean())
    centred = (features - features.mean(axis=0)) / scale
    gram = inner(centred, centred) / len(centred) + 0.3 * jnp.eye(centred.shape[1])
    start = unit_rows(jnp.linalg.solve(gram, inner(centred, targets - targets.mean(axis=0))).T)
    optimizer = optax.adam(0.03 / centred.shape[1] ** 0.5)

    def step(_: Array, state: tuple) -> tuple:
        weight, moments, best, best_scores = state
        scores = cubed_similarity(matmul(held_features, weight.T), held_targets)
        better = scores.mean() > best_scores.mean()
        slope = jax.grad(lambda w: -cubed_similarity(matmul(centred, w.T), targets).sum())(weight)
        update, moments = optimizer.update(slope, moments)
        return (
            weight + update,
            moments,
            jnp.where(better, weight, best),
            jnp.where(better, scores, best_scores),
        )

    state = start, optimizer.init(start), start, jnp.full(len(start), -1.0)
    return jax.lax.fori_loop(0, steps, step, state)[2:]


@jax.jit
def soft_wpmi(
    activations: Array, word_scores: Array, sharpness: float = 0.3
) -> Float[Array, "channels words"]:
    """CLIP-Dissect's match between each channel's 100 most activating images and each word.

    `word_scores` are z-scores; the default sharpness equals the usual 10 on cosines that spread
    by 0.03.
    """
    probabilities = jax.nn.softmax(sharpness * word_scores, axis=1)
    top = jax.lax.top_k(activations.T, min(100, max(1, len(activations) // 5)))[1]
    belongs = jnp.linspace(0.998, 0.97, top.shape[1])[:, None]
    given_word = jax.lax.map(
        lambda rows: jnp.log1p(belongs * (probabilities[rows] - 1)).sum(0), top
    )
    return given_word - jax.nn.logsumexp(given_word, axis=0) + jnp.log(len(top))
