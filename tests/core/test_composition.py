"""Every public kernel through JAX's transformations, modes and meshes. Meshes run this file."""

import operator
import os
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import coe_jax
from tests.conftest import ROOT

RANDOM = np.random.default_rng(0)
# Two batches of 48 rows, with values that bfloat16 holds exactly.
ROWS = (RANDOM.integers(-60, 60, (2, 48, 4)) / 32).astype(np.float32)
MIX, HEAD = (RANDOM.normal(size=shape).astype(np.float32) for shape in ((4, 6), (3, 4)))
W, H = MIX.T, np.zeros(6, np.float32)
CBM = coe_jax.from_projection(W, H, HEAD, None)
MOMENTS = coe_jax.Moments.of(ROWS[1], ROWS[1] @ MIX)
PAPER = {"preset": "paper", "steps": 2}
FITTED = coe_jax.fit(ROWS[0], ROWS[0] @ MIX, HEAD, None, **PAPER)


def wide(rows):
    """Six columns, without a product or a promotion of the test's own."""
    return jnp.concatenate([rows, abs(rows[:, :2])], axis=1)


def moments(rows):
    return coe_jax.Moments.of(rows, wide(rows))


def projection(rows):
    return coe_jax.from_projection(moments(rows).cross_covariance, H, HEAD, None)


class Case(NamedTuple):
    call: Callable  # of (48, 4) rows
    differentiable: bool = True
    gathers: str | None = None  # why it has to


KERNELS = {
    "BottleneckModule": Case(lambda x: coe_jax.BottleneckModule(CBM)(x)),
    "ConceptBottleneck.concepts": Case(CBM.concepts),
    "ConceptBottleneck.classify": Case(lambda x: CBM.classify(wide(x))),
    "ConceptBottleneck.logits": Case(CBM.logits),
    "ConceptBottleneck.head_logits": Case(CBM.head_logits),
    "ConceptBottleneck.predict": Case(CBM.predict, False),
    "ConceptBottleneck.local_contributions": Case(CBM.local_contributions),
    "ConceptBottleneck.contrast": Case(lambda x: CBM.contrast(CBM.predict(x), 1), False),
    "ConceptBottleneck.exactness": Case(lambda x: CBM.exactness(x).changed_predictions, False),
    "ConceptBottleneck.global_importance": Case(lambda x: projection(x).global_importance()),
    "ConceptBottleneck.offsets": Case(lambda x: projection(x).offsets()),
    "Moments.of": Case(moments),
    "Moments.merge": Case(lambda x: moments(x).merge(MOMENTS)),
    "Moments.z_scored": Case(lambda x: moments(x).z_scored(MOMENTS)),
    "Moments.squared_error": Case(lambda x: moments(x).squared_error(W, H)),
    "Moments.r2": Case(lambda x: moments(x).r2(H + 1)),
    "TopImages.update": Case(
        lambda x: coe_jax.TopImages.empty(4, 3).update(x, np.arange(48)),
        gathers="any device may hold a channel's best images",
    ),
    "atom_probabilities": Case(lambda x: coe_jax.atom_probabilities(abs(x) * 4)),
    "bootstrap": Case(lambda x: coe_jax.bootstrap(FITTED, x, wide(x), resamples=2)[:3], False),
    "cluster_atoms": Case(lambda x: coe_jax.cluster_atoms(abs(x), np.ones((4, 4), bool))),
    "common_atoms": Case(lambda x: coe_jax.common_atoms(jnp.stack([x, -x], 1), atoms=2), False),
    "concept_targets": Case(coe_jax.concept_targets),
    "cosine_similarity": Case(lambda x: coe_jax.cosine_similarity(x, W)),
    "cpe": Case(lambda x: coe_jax.cpe(abs(x) * 4)),
    "exponential_targets": Case(coe_jax.exponential_targets),
    "fewest_changes": Case(lambda x: jax.vmap(lambda f: coe_jax.fewest_changes(CBM, f))(x)),
    "fit": Case(
        lambda x: coe_jax.fit(x, wide(x), HEAD, None, seed=jax.random.key(1)).weight, False
    ),
    "fit_moments": Case(
        lambda x: coe_jax.fit_moments(moments(x), MOMENTS, HEAD, None, **PAPER).weight, False
    ),
    "from_projection": Case(lambda x: projection(x).class_weight),
    "leak_auc": Case(
        lambda x: coe_jax.leak_auc(x, np.arange(48) % 2, 2),
        False,
        gathers="each row is compared with every other",
    ),
    "make_full_rank": Case(lambda x: coe_jax.make_full_rank(moments(x).cross_covariance, 0)),
    "mean_cpe": Case(lambda x: coe_jax.mean_cpe([x[:, 0], x[:, 1]])),
    "mutual_information": Case(lambda x: coe_jax.mutual_information(x > 0, x > 1), False),
    "remove_concepts": Case(
        lambda x: coe_jax.remove_concepts(CBM, H + 1 - np.eye(6)[0]).head_logits(x)
    ),
    "select_circuit": Case(lambda x: coe_jax.select_circuit(x, 2)),
    "trial_outcome": Case(lambda x: coe_jax.trial_outcome(x[:, 0], x[:, 1], x[:, 2], 2)),
    "x_factuality": Case(lambda x: coe_jax.x_factuality(x, x > 1, 2), False),
}
ON_THE_HOST = {
    "TopImages.empty": "it takes no array",
    "cluster_places": "it reads its batches several times",
    "load": "it reads a file",
    "load_with_metadata": "it reads a file",
    "save": "it writes a file",
    "stream_embedding_moments": "it loops over batches; `Moments.of` and `merge` are its kernels",
    "stream_moments": "it loops over batches; `Moments.of` and `merge` are its kernels",
    "sweep": "it returns a list; `vmap` of `fit_moments` is its kernel",
}


def assert_same(found, expected):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(np.float64(ours), np.float64(theirs), rtol=2e-3, atol=2e-3)


def test_every_public_name_is_in_a_table():
    names = set()
    for name in coe_jax.__all__:
        members = vars(kind) if isinstance(kind := getattr(coe_jax, name), type) else {}
        methods = [m for m in members if m[0] != "_" and callable(getattr(kind, m, None))]
        is_whole = not methods or name == "BottleneckModule"
        names |= {name} if is_whole else {f"{name}.{method}" for method in methods}
    assert names == set(KERNELS) | set(ON_THE_HOST)


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_composes(name):
    call, differentiable, _ = KERNELS[name]

    def total(rows):
        return sum(x.sum() for x in jax.tree.leaves(call(rows)) if x.dtype == jnp.float32)

    def transformed(rows):
        scanned = jax.lax.scan(lambda _, one: (None, call(one)), None, rows)[1]
        return jax.vmap(call)(rows), scanned, jax.grad(total)(rows[0]) if differentiable else 0

    def narrow_and_broad(rows):
        return call(rows.astype(jnp.bfloat16)), call(rows)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        mapped, scanned, slopes = jax.jit(transformed)(ROWS)
    assert_same(scanned, mapped)
    assert np.isfinite(slopes).all()
    with jax.enable_x64():
        found = jax.jit(narrow_and_broad)(np.float64(ROWS[0]))
    assert_same(found, [jax.tree.map(operator.itemgetter(0), scanned)] * 2)
    assert all(x.dtype not in (jnp.bfloat16, jnp.float64) for x in jax.tree.leaves(found))


def test_the_methods_of_stacked_results_are_each_ones_own():
    def results(cbm, own, best):
        rows, removed = ROWS[0], np.arange(6) < 2
        return (
            [cbm.global_importance(), cbm.offsets(), cbm.contrast(0, 2), cbm.exact],
            [cbm.logits(rows), cbm.local_contributions(rows), cbm.exactness(rows)[2]],
            [coe_jax.remove_concepts(cbm, removed), coe_jax.fewest_changes(cbm, rows[0])],
            [own.merge(MOMENTS), own.z_scored(own), own.r2(own.squared_error(cbm.weight, H))],
            best.update(ROWS[1], np.arange(48)),
        )

    def parts(rows):
        return projection(rows), moments(rows), KERNELS["TopImages.update"].call(rows)

    stacked = jax.jit(jax.vmap(parts))(ROWS)
    found = jax.jit(results)(*stacked)
    assert_same(
        jax.tree.map(operator.itemgetter(1), found), jax.jit(lambda x: results(*parts(x)))(ROWS[1])
    )


def test_flax_and_orbax_store_results(tmp_path):
    import orbax.checkpoint

    results = {"cbm": FITTED, "moments": MOMENTS, "top": coe_jax.TopImages.empty(2)}
    empty = jax.tree.map(jnp.zeros_like, results)
    assert_same(serialization.from_bytes(empty, serialization.to_bytes(results)), results)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "results", results)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "results", empty)
    assert_same(restored["cbm"].global_importance(), FITTED.global_importance())


def on_meshes():
    faults = []
    for name, case in KERNELS.items():
        results = []
        for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
            with jax.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(kind,))):
                rows = jax.device_put(ROWS[0], jax.P("data"))
                program = jax.jit(case.call).lower(rows).compile()
                results.append(program(rows))
            if " all-gather(" in program.as_text() and not case.gathers:
                faults.append(f"{name} gathers its rows on an {kind.name} mesh")
        assert_same(results, [jax.jit(case.call)(ROWS[0])] * 2)
    sys.exit("\n".join(faults) or 0)


def test_rows_stay_on_their_devices():
    flags = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.core.test_composition"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | flags, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    on_meshes()
