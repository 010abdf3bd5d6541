"""PCBM, PCBM-h, LaBo, Label-free CBM and CBM-zero, behind one interface.

Calling a method searches its settings on a validation fifth of the training images. It returns
a trainer, which fits any set of images with those settings.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coe_jax.arrays import inverse_spread, matmul
from coe_jax.bottleneck.fitting import fit, held_out_rows
from coe_jax.bottleneck.model import per_class
from coe_jax.bottleneck.targets import concept_targets, cosine_similarity
from coe_jax.rivals import training
from coe_jax.rivals.scores import activation_vectors, label_free_projection
from coe_jax.rivals.sparse import Head, sparse_head, zeroing_strength
from coe_jax.rivals.training import Schedule

_STRENGTHS = np.geomspace(0.06, 2e-5, 8)  # as shares of the strength that zeroes every weight
_LABEL_FREE_CUTOFF = 0.45


class Images(NamedTuple):
    features: np.ndarray  # the black box's
    embeddings: np.ndarray  # the image-text encoder's
    labels: np.ndarray
    annotations: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Images":
        return jax.tree.map(lambda array: array[rows], self)


class Task(NamedTuple):
    train: Images
    texts: np.ndarray
    head: tuple[np.ndarray, np.ndarray]

    @property
    def classes(self) -> int:
        return max(len(self.head[0]), 2)

    def split(self) -> tuple[Images, Images]:
        held = held_out_rows(len(self.train.labels))
        return self.train.take(~held), self.train.take(held)

    def cosines(self, images: Images) -> Array:
        return cosine_similarity(images.embeddings, self.texts)


class Explainer(NamedTuple):
    """Logits are `scores`·`weight`ᵀ + `bias`, plus whatever `residual` adds without concepts."""

    scores: Callable[[Images], Array]
    weight: Array
    bias: Array
    residual: Callable[[Images], Array] | None = None
    used: Array | None = None  # marks the concepts that were not dropped

    def logits(self, images: Images) -> Array:
        logits = matmul(self.scores(images), self.weight.T) + self.bias
        return logits if self.residual is None else logits + self.residual(images)

    def importance(self) -> Array:
        centred = self.weight - self.weight.mean(axis=0)
        return centred if self.used is None else jnp.where(self.used, centred, -jnp.inf)


class Trainer(NamedTuple):
    train: Callable[[Images], Explainer]
    settings: dict[str, float]


def _path(scores: Array, labels: np.ndarray, classes: int, length: int) -> list[Head]:
    onehot = jax.nn.one_hot(labels, classes)
    heads, weight, largest = (
        [],
        jnp.zeros((classes, scores.shape[1])),
        zeroing_strength(scores, onehot),
    )
    for share in _STRENGTHS[:length]:
        heads.append(sparse_head(scores, onehot, jnp.float32(share) * largest, weight))
        weight = heads[-1][0]
    return heads


def _with_sparse_head(
    task: Task, scorers: dict[float, Callable[[Images], tuple]], name: str
) -> Trainer:
    """Each scorer maps training images to a score function and the concepts that it uses."""
    train, validation = task.split()
    merits = {}
    for setting, scorer in scorers.items():
        scores = scorer(train)[0]
        for length, head in enumerate(
            _path(scores(train), train.labels, task.classes, len(_STRENGTHS)), 1
        ):
            logits = Explainer(scores, *head).logits(validation)
            merits[setting, length] = float(training.merit(logits, jnp.asarray(validation.labels)))
    setting, length = max(merits, key=merits.__getitem__)

    def fit_on(images: Images) -> Explainer:
        scores, used = scorers[setting](images)
        head = _path(scores(images), images.labels, task.classes, length)[-1]
        return Explainer(scores, *head, used=used)

    chosen = {name: setting} if name else {}
    return Trainer(fit_on, {**chosen, "strength_share": float(_STRENGTHS[length - 1])})


def pcbm(task: Task) -> Trainer:
    """On text vectors, or on activation vectors where there are annotations."""
    if task.train.annotations is None:
        return _with_sparse_head(task, {0: lambda _: (task.cosines, None)}, "")

    def scorer(cost: float) -> Callable[[Images], tuple]:
        def learn(images: Images) -> tuple:
            vectors = activation_vectors(
                images.embeddings, np.asarray(images.annotations) > 0, cost
            )
            return lambda other: matmul(jnp.asarray(other.embeddings), vectors.T), vectors.any(
                axis=1
            )

        return learn

    return _with_sparse_head(task, {cost: scorer(cost) for cost in (0.01, 0.1)}, "svm_cost")


def _hybrid(parameters: Head, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
    weight, bias = parameters
    return inputs[1] + matmul(inputs[0], weight.T) + bias, 1e-3 * jnp.mean(weight**2)


def pcbm_hybrid(task: Task, base: Trainer) -> Trainer:
    """PCBM, frozen, plus a linear residual on the embedding."""
    start = jnp.zeros((task.classes, task.texts.shape[1])), jnp.zeros(task.classes)
    parts = task.split()
    frozen = base.train(parts[0])
    training_set, validation = (((p.embeddings, frozen.logits(p)), p.labels) for p in parts)
    schedules = [Schedule(rate, 20) for rate in (1e-3, 1e-2)]
    schedule = training.search(_hybrid, start, training_set, validation, schedules)

    def fit_on(images: Images) -> Explainer:
        model = base.train(images)
        inputs = images.embeddings, model.logits(images)
        learnt = training.train(_hybrid, start, inputs, images.labels, schedule)
        return model._replace(residual=lambda other: _hybrid(learnt, (other.embeddings, 0))[0])  # type: ignore[arg-type]

    return Trainer(fit_on, {**base.settings, **schedule._asdict()})


def _labo(weight: Array, scores: Array) -> tuple[Array, float]:
    return matmul(scores, jax.nn.softmax(weight, axis=1).T), 0.0


def labo(task: Task) -> Trainer:
    def scores(images: Images) -> Array:
        return 100 * task.cosines(images)

    def start(images: Images) -> Array:
        # A concept's source class comes from the images: the validity table would leak the answer.
        onehot = jax.nn.one_hot(images.labels, task.classes)
        means = matmul(onehot.T, scores(images)) / onehot.sum(axis=0)[:, None]
        return jax.nn.one_hot(jnp.nanargmax(means, axis=0), task.classes).T

    parts = task.split()
    training_set, validation = ((scores(part), part.labels) for part in parts)
    schedules = [Schedule(rate, 150) for rate in (0.01, 0.05, 0.25, 1.0)]
    schedule = training.search(_labo, start(parts[0]), training_set, validation, schedules)

    def fit_on(images: Images) -> Explainer:
        weight = training.train(_labo, start(images), scores(images), images.labels, schedule)
        return Explainer(scores, jax.nn.softmax(weight, axis=1), jnp.zeros(task.classes))

    return Trainer(fit_on, schedule._asdict())


def label_free(task: Task) -> Trainer:
    def targets(images: Images) -> Any:
        return task.cosines(images) if images.annotations is None else images.annotations

    def scorer(cutoff: float) -> Callable[[Images], tuple]:
        def learn(images: Images) -> tuple:
            train, held = task._replace(train=images).split()
            weight, quality = label_free_projection(
                train.features, targets(train), held.features, targets(held)
            )
            used = quality >= jnp.minimum(cutoff, jnp.sort(quality)[-min(10, len(quality))])
            raw = matmul(jnp.asarray(images.features), weight.T)
            mean = raw.mean(axis=0)
            scale = inverse_spread(mean, raw.var(axis=0)) * used
            return (
                lambda other: (matmul(jnp.asarray(other.features), weight.T) - mean) * scale,
                used,
            )

        return learn

    cutoffs = _LABEL_FREE_CUTOFF, _LABEL_FREE_CUTOFF / 2
    return _with_sparse_head(task, {cutoff: scorer(cutoff) for cutoff in cutoffs}, "cutoff")


def zero_targets(task: Task, images: Images, reference: Images, power: float) -> Any:
    if images.annotations is not None:
        return images.annotations
    return concept_targets(task.cosines(images), power, reference=task.cosines(reference))


def cbm_zero(task: Task, power: float = 5, shuffled: bool = False, **options: Any) -> Trainer:
    """With `shuffled`, every image gets another image's concepts: the control."""

    def fit_on(images: Images) -> Explainer:
        targets = zero_targets(task, images, images, power)
        if shuffled:
            targets = targets[np.random.default_rng(0).permutation(len(targets))]
        cbm = fit(images.features, targets, *task.head, **options)
        weight, bias = per_class(cbm.class_weight), per_class(cbm.class_bias)
        return Explainer(lambda other: cbm.concepts(other.features), weight, bias)

    return Trainer(fit_on, {"power": power})
