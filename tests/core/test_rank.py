import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import coe_jax
from coe_jax.bottleneck import solver
from coe_jax.bottleneck.problem import Problem
from coe_jax.bottleneck.rank import guarded_inverse_gram

KEY = jax.random.key(0)


def with_spectrum(values, rows=9, seed=0):
    random = np.random.default_rng(seed)
    left = np.linalg.qr(random.normal(size=(rows, len(values))))[0]
    right = np.linalg.qr(random.normal(size=(len(values),) * 2))[0]
    return jnp.float32(left * values @ right)


def plain_problem(target):
    identity = jnp.eye(target.shape[1])
    return Problem(target, identity, identity, identity, identity)


def loss(problem, weight, penalty, l1_ratio):
    inverse = problem.inverse_basis @ jnp.linalg.pinv(weight)
    fit = jnp.sum((weight @ problem.curvature - 2 * problem.target) * weight)
    return fit + penalty * (l1_ratio * abs(inverse).sum() + (1 - l1_ratio) * (inverse**2).sum())


def test_only_vanishing_singular_values_change():
    values = np.linalg.svd(coe_jax.make_full_rank(with_spectrum([3, 2, 0, 0]), KEY))[1]
    np.testing.assert_allclose(values[:2], [3, 2], rtol=1e-5)
    assert (values[2:] > 1.4e-3).all() and (values[2:] < 3.1e-3).all()


def test_full_rank_is_unchanged_and_zero_is_repaired():
    weight = with_spectrum([3, 2, 1, 0.01])
    np.testing.assert_array_equal(coe_jax.make_full_rank(weight, KEY), weight)
    assert np.linalg.matrix_rank(coe_jax.make_full_rank(np.zeros((9, 4)), KEY)) == 4


def test_gradient_is_finite_at_repeated_singular_values():
    slope = jax.grad(lambda w: coe_jax.make_full_rank(w, KEY).sum())(with_spectrum([1, 1, 0, 0]))
    np.testing.assert_array_equal(slope, np.ones((9, 4)))


def test_written_gradient_is_autodiffs():
    weight, other = with_spectrum([2, 1, 0.7, 0.4]), with_spectrum([2, 1, 1, 0.5], 6, seed=2)
    problem = plain_problem(with_spectrum([1, 1, 1, 1], seed=1))._replace(
        curvature=other.T @ other, inverse_basis=other
    )
    inverse_gram = jnp.linalg.inv(weight.T @ weight)
    found = solver.gradient(problem, weight, inverse_gram, jnp.float32(0.3), jnp.float32(0.6), 0.0)
    np.testing.assert_allclose(found, jax.grad(loss, 1)(problem, weight, 0.3, 0.6), atol=1e-3)


@pytest.mark.parametrize("at", [5, 199])
def test_repair_fires_mid_fit_and_training_goes_on(at):
    problem = plain_problem(with_spectrum([2, 1.5, 1, 0.8]))

    def sabotage(updates, count, weight):
        # This step lands on a W whose first two columns are equal.
        moved = weight + updates
        return jnp.where(count == at, moved.at[:, 0].set(moved[:, 1]) - weight, updates), count + 1

    def train(*extra):
        optimizer = optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1), *extra)
        settings = jnp.float32(0.01), jnp.float32(0.5), jnp.int32(200), jnp.int32(0)
        return solver.descend(problem, problem.target, optimizer, *settings)

    calm, _, calm_repairs = train()
    weight, _, repairs = train(optax.GradientTransformation(lambda _: jnp.int32(0), sabotage))
    assert (calm_repairs, repairs) == (0, 1)
    assert np.linalg.svd(weight)[1][-1] > 1e-3
    if at == 5:
        assert loss(problem, weight, 0.01, 0.5) == pytest.approx(
            float(loss(problem, calm, 0.01, 0.5)), 1e-3
        )


def test_vmap_runs_no_svd_while_ranks_are_full(monkeypatch):
    from coe_jax.bottleneck import rank

    runs = []

    def counted(*arguments, lift=rank._lift):
        jax.debug.callback(lambda: runs.append(1))
        return lift(*arguments)

    monkeypatch.setattr(rank, "_lift", counted)
    guard = jax.jit(jax.vmap(guarded_inverse_gram, (0, None)))
    full, short = with_spectrum([2, 1, 1, 1]), with_spectrum([2, 1, 1, 0])
    assert guard(jnp.stack([full, full]), 0).repairs.tolist() == [0, 0]
    jax.effects_barrier()
    assert not runs
    assert guard(jnp.stack([full, short]), 0).repairs.tolist() == [0, 1]
    jax.effects_barrier()
    assert len(runs) == 1
