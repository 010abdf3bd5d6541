"""Implements LaBo, in which each logit is a softmax-weighted mean of the concepts' scores."""

import jax
import jax.numpy as jnp
from jax import Array

from coe_jax.arrays import matmul
from coe_jax.rivals import training
from coe_jax.rivals.methods import Explainer, Images, Task, Trainer
from coe_jax.rivals.registry import Rival, register

_SCHEDULES = [training.Schedule(rate, epochs=150) for rate in (0.01, 0.05, 0.25, 1.0)]


def _model(weight: Array, scores: Array) -> tuple[Array, float]:
    """Returns LaBo's logits, and a penalty of zero."""
    return matmul(scores, jax.nn.softmax(weight, axis=1).T), 0.0


def search(task: Task) -> Trainer:
    """Chooses LaBo's learning rate and epochs, and returns its trainer."""

    def scores(images: Images) -> Array:
        return 100 * task.cosines(images)

    def start(images: Images) -> Array:
        """Returns starting weights that put each concept in the class that matches it best."""
        # A concept's source class comes from the images: the validity table would leak the answer.
        onehot = jax.nn.one_hot(images.labels, task.classes)
        class_means = matmul(onehot.T, scores(images)) / onehot.sum(axis=0)[:, None]
        source_classes = jnp.nanargmax(class_means, axis=0)
        return jax.nn.one_hot(source_classes, task.classes).T

    train, validation = task.split()
    training_set = scores(train), train.labels
    validation_set = scores(validation), validation.labels
    schedule = training.search(_model, start(train), training_set, validation_set, _SCHEDULES)

    def fit_on(images: Images) -> Explainer:
        weight = training.train(_model, start(images), scores(images), images.labels, schedule)
        return Explainer(scores, jax.nn.softmax(weight, axis=1), jnp.zeros(task.classes))

    return Trainer(fit_on, schedule._asdict())


_DEPARTURE = (
    "LaBo takes cosines in place of inner products, and starts each concept in the class whose "
    "training images match it best."
)
register(Rival("LaBo", search, display_order=30, departure=_DEPARTURE))
