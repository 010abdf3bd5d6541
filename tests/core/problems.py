"""Seeded problems, and float64 oracles for them."""

from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    features: np.ndarray
    targets: np.ndarray
    head_weight: np.ndarray
    head_bias: np.ndarray


def make(seed=0, images=200, features=12, concepts=20, classes=4):
    random = np.random.default_rng(seed)
    mixing = random.normal(size=(features, features)) * np.geomspace(1, 0.1, features)[:, None]
    inputs = np.maximum(random.normal(size=(images, features)) @ mixing + 0.5, 0)
    targets = inputs @ random.normal(size=(features, concepts))
    targets = targets / targets.std(0) + 0.5 * random.normal(size=targets.shape)
    targets = (targets - targets.mean(0)) / targets.std(0)
    head = random.normal(size=(classes, features)), random.normal(size=classes)
    return Case(*(np.float32(array) for array in (inputs, targets, *head)))


def logits(case):
    return np.float64(case.features) @ np.float64(case.head_weight).T + case.head_bias


def assert_exact(cbm, case):
    expected = logits(case)
    np.testing.assert_allclose(cbm.logits(case.features), expected, atol=1e-4 * abs(expected).max())


def objective(weight, bias, features, targets, penalty, l1_ratio=0.99):
    """Eq. 3 and 4."""
    weight = np.float64(weight)
    inverse = np.linalg.pinv(weight)
    error = ((features @ weight.T + np.float64(bias) - targets) ** 2).sum(1).mean()
    return error + penalty * (l1_ratio * abs(inverse).sum() + (1 - l1_ratio) * (inverse**2).sum())


def r2(predicted, targets):
    return 1 - ((np.float64(predicted) - targets) ** 2).mean(0) / np.float64(targets).var(0)
