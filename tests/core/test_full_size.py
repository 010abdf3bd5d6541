"""The programs at ImageNet's size, lowered for accelerators and never run."""

import re

import jax
import numpy as np
import pytest
from jax.extend.core import ClosedJaxpr, Jaxpr

import coe_jax
from benchmarks import full_size
from coe_jax import chunks
from coe_jax.bottleneck import adam, spectra
from coe_jax.bottleneck.moments import weighted_moments
from tests.core import problems
from tests.core.test_moments import assert_moments


def svds(jaxpr, within=()):
    """Yields each SVD's shape, and the loops and calls that it lies in."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "svd":
            yield equation.invars[0].aval.shape, within
        is_jaxpr = lambda value: isinstance(value, Jaxpr | ClosedJaxpr)  # noqa: E731
        for inner in filter(is_jaxpr, jax.tree.leaves(equation.params, is_leaf=is_jaxpr)):
            names = equation.primitive.name, inner.debug_info.func_name
            yield from svds(getattr(inner, "jaxpr", inner), (*within, names))


@pytest.mark.parametrize("name", ["default", "adam", "sparse", "bootstrap"])
def test_only_a_repair_takes_an_svd_and_every_product_is_in_full_precision(name):
    program = full_size.traced(name)
    found = list(svds(program.jaxpr.jaxpr))
    assert all(("while", "repair") in within for _, within in found), found
    assert len(found) <= 2  # one that may be needed in each of the two fits
    for platform in ("cuda", "tpu"):
        text = program.lower(lowering_platforms=(platform,)).as_text()
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert products and all("[HIGHEST, HIGHEST]" in line for line in products)
        assert "callback" not in text


def conditioned(random, rows, columns, condition):
    left, right = (np.linalg.qr(random.normal(size=(n, columns)))[0] for n in (rows, columns))
    return np.float32(left * np.geomspace(1, 1 / condition, columns) @ right)


@pytest.mark.parametrize("condition", [1, 30, 1e3])
def test_the_bound_on_a_condition_number_is_true_and_tight(condition):
    matrix = conditioned(np.random.default_rng(0), 90, 64, condition)
    inverse = np.linalg.pinv(matrix)
    assert not spectra.is_conditioned_within(matrix, inverse, 0.99 * condition)
    assert spectra.is_conditioned_within(matrix, inverse, 1.1 * condition)


def test_adam_repairs_only_a_weight_that_has_lost_rank():
    sound = conditioned(np.random.default_rng(0), 600, 300, 5e3)  # beyond the Frobenius bound
    assert adam._has_full_rank(adam.Invertible(sound, np.linalg.pinv(sound), 0))
    sound[:, 0] = sound[:, 1]
    mended = adam.invertible(jax.numpy.asarray(sound), jax.random.key(0))
    assert mended.repairs == 1 and np.linalg.matrix_rank(mended.weight) == 300


@pytest.mark.parametrize("condition", [10, 1e4])
def test_factors_from_gram_matrices_are_an_svds(condition):
    matrix, floor = conditioned(np.random.default_rng(1), 50, 20, condition), np.float32(0.02)
    left, values, right = spectra.singular_factors(matrix, floor)
    true_left, true_values, true_right = np.linalg.svd(np.float64(matrix), full_matrices=False)
    expected = true_left * np.maximum(true_values, floor) @ true_right
    np.testing.assert_allclose(left * np.maximum(values, floor) @ right, expected, atol=1e-4)

    rows = np.asarray(spectra.row_space(np.concatenate([matrix.T, matrix.T[:3]])))
    assert np.count_nonzero(rows.any(axis=1)) == 20
    np.testing.assert_allclose(rows.T @ rows, true_left @ true_left.T, atol=2e-3)


def test_chunks_of_rows_give_the_moments_and_the_split_of_all(monkeypatch):
    case = problems.make(images=203)  # a shape that no other test has compiled
    counts = np.random.default_rng(0).poisson(1, 203)
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 32)
    found = weighted_moments(case.features, case.targets, np.float32(counts))
    assert_moments(found, *(np.repeat(rows, counts, axis=0) for rows in case[:2]))
    chunked, eager = jax.jit(coe_jax.fit)(*case), coe_jax.fit(*case)
    np.testing.assert_allclose(chunked.diagnostics.r2, eager.diagnostics.r2, atol=1e-3)


def test_a_gradient_through_a_fit_names_the_way_out():
    case = problems.make()

    def loss(features, guard):
        return coe_jax.fit(guard(features), *case[1:]).logits(features).sum()

    with pytest.raises(ValueError, match="stop_gradient"):
        jax.grad(loss)(case.features, lambda same: same)
    slopes = jax.grad(loss)(case.features, jax.lax.stop_gradient)
    np.testing.assert_allclose(slopes[0], case.head_weight.sum(axis=0), atol=1e-3)
