"""A CPU multiplies in full float32 whatever it is told, so only the jaxpr shows a missing flag."""

import jax
import numpy as np
import pytest
from jax.extend.core import ClosedJaxpr, Jaxpr

import coe_jax
from tests.core import problems


def products(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation.params["precision"]
        inner = jax.tree.leaves(
            equation.params, is_leaf=lambda p: isinstance(p, Jaxpr | ClosedJaxpr)
        )
        for value in inner:
            if isinstance(value, Jaxpr | ClosedJaxpr):
                yield from products(getattr(value, "jaxpr", value))


def explain(case):
    cbm = coe_jax.from_projection(case.targets[:20, :12], case.targets[0], *case[2:])
    module = coe_jax.BottleneckModule(cbm)
    return (cbm.local_contributions(case.features).sum() + module(case.features).sum()) ** 2


KERNELS = {
    "default": lambda case: coe_jax.fit(*case),
    "paper": lambda case: coe_jax.fit(*case, preset="paper"),
    "subspace": lambda case: coe_jax.fit(*case._replace(targets=case.targets[:, :6])),
    "explain": explain,
    "gradient": jax.grad(explain),
    "cosines": lambda case: coe_jax.cosine_similarity(case.features, case.head_weight),
    "information": lambda case: coe_jax.mutual_information(case.features > 1, case.targets > 0),
}


@pytest.mark.parametrize("name", KERNELS)
def test_every_product_asks_for_full_precision(name):
    found = list(products(jax.make_jaxpr(KERNELS[name])(problems.make()).jaxpr))
    assert found and set(found) == {(jax.lax.Precision.HIGHEST,) * 2}


def test_fit_works_when_the_user_enables_float64():
    case = problems.make(concepts=6)
    with jax.enable_x64(True):
        problems.assert_exact(coe_jax.fit(*map(np.float64, case)), case)
