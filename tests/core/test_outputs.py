"""Heads whose outputs are independent labels or values."""

import numpy as np
import pytest

import coe_jax
from tests.core import problems

CASE = problems.make()


@pytest.mark.parametrize("outputs", ["independent", "values"])
def test_an_output_is_explained_by_what_it_reads_alone(outputs, tmp_path):
    features, head = np.random.default_rng(0).normal(size=(200, 6)), 3 * np.eye(6)[:2]
    coe_jax.save(tmp_path / "a.npz", coe_jax.fit(features, features, head, [1, 2], outputs=outputs))
    cbm, logits = coe_jax.load(tmp_path / "a.npz"), features @ head.T + [1, 2]
    importance = np.asarray(cbm.global_importance())
    assert cbm.outputs == outputs and importance[0, 0] > 2 and abs(importance[0, 1]) < 0.1
    expected = logits if outputs == "values" else logits > 0
    np.testing.assert_allclose(cbm.predict(features), expected, atol=1e-4)
    total = cbm.local_contributions(features, np.ones(200, int)).sum(axis=1) + cbm.offsets()[1]
    np.testing.assert_allclose(total, logits[:, 1], atol=1e-4)
    assert cbm.exactness(features).changed_predictions == 0
    bars = coe_jax.bootstrap(cbm, features, features, resamples=8)
    assert bars.low[0, 0] > 2 and bars.low[0, 1] > -0.3


def test_a_sparse_fit_of_values_is_exact_without_centring():
    cbm = coe_jax.fit(*CASE, outputs="values", concepts_per_class=4)
    problems.assert_exact(cbm, CASE)
    assert np.count_nonzero(cbm.global_importance(), axis=1).max() == 4


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="outputs must be one of exclusive, independent, values"):
        coe_jax.fit(*CASE, outputs="regression")
