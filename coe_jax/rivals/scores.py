"""Computes the rivals' concept scores: activation vectors, projections and channel labels."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from coe_jax.arrays import inner, inverse_spread, matmul, unit_rows

_CAV_EXAMPLES = 50


class Projection(NamedTuple):
    """Label-free CBM's map from features to concepts."""

    weight: Float[Array, "concepts features"]
    quality: Float[Array, " concepts"]  # `cubed_similarity` on held-out images


class _Duals(NamedTuple):
    """The last two iterates of the SVM's dual variables."""

    current: Array
    previous: Array


class _Ascent(NamedTuple):
    """The state of a projection's training, with its best checkpoint so far."""

    weight: Array
    optimizer_state: optax.OptState
    best: Projection


@jax.jit
def linear_svm(inputs: Array, signs: Array, cost: float, steps: int = 500) -> Array:
    """Fits a hinge-loss SVM by accelerated projection on its dual. Returns weights, then bias."""
    signed = jnp.concatenate([inputs, jnp.ones((len(inputs), 1))], axis=1) * signs[:, None]
    gram = matmul(signed, signed.T)
    rate = 1 / (jnp.linalg.norm(gram) + 1e-30)

    def step(age: Array, duals: _Duals) -> _Duals:
        ahead = duals.current + age / (age + 3) * (duals.current - duals.previous)
        moved = ahead + rate * (1 - matmul(gram, ahead))
        return _Duals(current=jnp.clip(moved, 0, cost), previous=duals.current)

    zeros = jnp.zeros(len(inputs))
    duals = jax.lax.fori_loop(0, steps, step, _Duals(zeros, zeros))
    return matmul(duals.current, signed)


def activation_vectors(
    embeddings: np.ndarray, present: np.ndarray, cost: float
) -> Float[Array, "concepts width"]:
    """Learns PCBM's concept activation vectors (CAVs), each of length 1.

    Each separates 50 images with a concept from 50 without. It is zero if either side is empty.
    """
    random = np.random.default_rng(0)
    rows = np.zeros((present.shape[1], 2 * _CAV_EXAMPLES), int)
    signs = np.zeros(rows.shape, np.float32)

    def draw(among: np.ndarray) -> np.ndarray:
        """Draws the rows of 50 of the marked images."""
        shuffled = random.permutation(np.flatnonzero(among))
        return np.resize(shuffled, _CAV_EXAMPLES)  # repeats images if there are too few

    for concept, column in enumerate(present.T):
        if column.any() and not column.all():
            rows[concept] = np.concatenate([draw(column), draw(~column)])
            signs[concept] = np.repeat([1, -1], _CAV_EXAMPLES)
    centred = embeddings - embeddings.mean(axis=0)
    svm_per_concept = jax.vmap(linear_svm, in_axes=(0, 0, None))
    weights_and_biases = svm_per_concept(centred[rows], signs, cost)
    return unit_rows(weights_and_biases[:, :-1])


def cubed_similarity(predicted: Array, targets: Array) -> Float[Array, " concepts"]:
    """Returns Label-free CBM's measure: the cosine, over images, of centred and cubed columns."""

    def prepare(columns: Array) -> Array:
        mean = columns.mean(axis=0)
        spread = jax.lax.stop_gradient(inverse_spread(mean, columns.var(axis=0)))
        return unit_rows(((columns - mean) * spread).T ** 3)

    return jnp.sum(prepare(predicted) * prepare(targets), axis=1)


@jax.jit
def label_free_projection(
    features: Array, targets: Array, held_features: Array, held_targets: Array, steps: int = 60
) -> Projection:
    """Learns a projection that maximises `cubed_similarity`, from a ridge start.

    Returns the checkpoint that does best on the held-out images.
    """
    scale = jnp.sqrt(features.var(axis=0).mean())
    centred = (features - features.mean(axis=0)) / scale
    gram = inner(centred, centred) / len(centred) + 0.3 * jnp.eye(centred.shape[1])
    cross = inner(centred, targets - targets.mean(axis=0))
    start = unit_rows(jnp.linalg.solve(gram, cross).T)
    optimizer = optax.adam(0.03 / centred.shape[1] ** 0.5)

    def loss(weight: Array) -> Array:
        return -cubed_similarity(matmul(centred, weight.T), targets).sum()

    def step(_: Array, state: _Ascent) -> _Ascent:
        quality = cubed_similarity(matmul(held_features, state.weight.T), held_targets)
        better = quality.mean() > state.best.quality.mean()
        slope = jax.grad(loss)(state.weight)
        update, optimizer_state = optimizer.update(slope, state.optimizer_state)
        best = Projection(
            weight=jnp.where(better, state.weight, state.best.weight),
            quality=jnp.where(better, quality, state.best.quality),
        )
        return _Ascent(state.weight + update, optimizer_state, best)

    unscored = Projection(start, quality=jnp.full(len(start), -1.0))
    state = _Ascent(start, optimizer.init(start), best=unscored)
    return jax.lax.fori_loop(0, steps, step, state).best


@jax.jit
def soft_wpmi(
    activations: Array, word_scores: Array, sharpness: float = 0.3
) -> Float[Array, "channels words"]:
    """Scores each word against each channel's most activating images, as CLIP-Dissect does.

    It takes the top fifth of the images, and at most 100.

    `word_scores` are z-scores; the default sharpness equals the usual 10 on cosines that spread
    by 0.03.
    """
    probabilities = jax.nn.softmax(sharpness * word_scores, axis=1)
    count = min(100, max(1, len(activations) // 5))
    _, top = jax.lax.top_k(activations.T, count)
    belongs = jnp.linspace(0.998, 0.97, count)[:, None]

    def log_likelihood(images: Array) -> Array:
        return jnp.log1p(belongs * (probabilities[images] - 1)).sum(axis=0)

    given_word = jax.lax.map(log_likelihood, top)
    return given_word - jax.nn.logsumexp(given_word, axis=0) + jnp.log(len(top))
