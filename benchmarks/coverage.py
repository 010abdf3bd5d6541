"""How often `bootstrap`'s 90% intervals hold the population's weights.

python -m benchmarks.coverage --arrays=cifar100/arrays.npz

The population's weights are those of the same fit, at the sample's λ and ridge, on all of it.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from absl import app, flags

import coe_jax

LEADING = 12  # of each class's weights, by their true size


class Population(NamedTuple):
    draw: Callable  # from a count to features and targets
    head: np.ndarray
    moments: list


def synthetic(random, features, concepts=100, classes=5):
    """Features whose variances fall as 1/rank, and targets that they explain half of."""
    spreads = 2 / np.sqrt(features * np.arange(1, features + 1))
    mixing = spreads[:, None] * random.normal(size=(features, features))
    reading = random.normal(size=(features, concepts))
    reading /= np.linalg.norm(mixing @ reading, axis=0)

    def draw(count):
        rows = random.normal(size=(count, features)) @ mixing
        return rows, 0.7 * rows @ reading + 0.714 * random.normal(size=(count, concepts))

    moments = [coe_jax.stream_moments(draw(20_000) for _ in range(n)) for n in (4, 1)]
    return Population(draw, random.normal(size=(classes, features)), moments)


def of_arrays(random, arrays, features, concepts=400, classes=20):
    """All the arrays' images, with some of their features, concepts and classes."""
    rows, embeddings = (
        np.concatenate([arrays[f"{split}_{name}"] for split in ("train", "test")])
        for name in ("features", "image_embeddings")
    )
    columns, head = random.permutation(rows.shape[1])[:features], arrays["head_weight"]
    texts = random.permutation(arrays["text_embeddings"])[:concepts]
    rows = np.float32(rows[:, columns])
    targets = np.array(coe_jax.concept_targets(coe_jax.cosine_similarity(embeddings, texts)))

    def draw(count):
        # An image that is drawn twice is two observations, so its rows must not be identical.
        drawn = random.integers(len(rows), size=count)
        return rows[drawn] * (1 + 1e-5 * random.normal(size=(count, features))), targets[drawn]

    halves = np.array_split(np.arange(len(rows)), 2)
    moments = [coe_jax.Moments.of(rows[half], targets[half]) for half in halves]
    return Population(draw, random.permutation(head)[:classes, columns], moments)


def coverage(population, rows, samples, resamples=64):
    """The shares of all weights, and of the leading ones, that lie within their intervals."""
    shares = []
    for seed in range(samples):
        features, targets = population.draw(rows)
        cbm = coe_jax.fit(features, targets, population.head, None)
        bars = coe_jax.bootstrap(cbm, features, targets, resamples=resamples, seed=seed)
        chosen = {"penalty": cbm.diagnostics.penalty, "shrinkage": cbm.diagnostics.shrinkage}
        whole = coe_jax.fit_moments(*population.moments, population.head, None, **chosen)
        truth = np.asarray(whole.global_importance())
        covered = np.asarray((bars.low <= truth) & (truth <= bars.high))
        leading = np.take_along_axis(covered, np.argsort(-abs(truth))[:, :LEADING], axis=1)
        shares.append((covered.mean(), leading.mean()))
    return np.mean(shares, axis=0)


def main(_):
    arrays, random = dict(np.load(flags.FLAGS.arrays)), np.random.default_rng(flags.FLAGS.seed)
    for name, features in itertools.product(("synthetic", "arrays"), (64, 256)):
        is_real = name == "arrays"
        population = of_arrays(random, arrays, features) if is_real else synthetic(random, features)
        for rows in (250, 2500):
            overall, leading = coverage(population, rows, flags.FLAGS.samples)
            print(f"{name}, {features} features, {rows} rows: {overall:.1%}; leading {leading:.1%}")


if __name__ == "__main__":
    flags.DEFINE_string("arrays", None, "As for coe fit --arrays.", required=True)
    flags.DEFINE_integer("samples", 3, "Drawn from each population, at each size.")
    flags.DEFINE_integer("seed", 1, "Of the populations and the samples.")
    app.run(main)
