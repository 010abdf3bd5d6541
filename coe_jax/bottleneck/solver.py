"""Minimises Eq. 3 with the penalty of Eq. 4, in one compiled loop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from coe_jax.arrays import inner, matmul, noise
from coe_jax.bottleneck.problem import Problem
from coe_jax.bottleneck.rank import GuardedWeight, guarded_inverse_gram
from coe_jax.bottleneck.spectra import singular_factors


class _Descent(NamedTuple):
    """The state of `descend` between two steps."""

    weight: Float[Array, "concepts rank"]
    inverse_gram: Float[Array, "rank rank"]  # of the weight before its last move
    repairs: Int[Array, ""]
    optimizer_state: optax.OptState


def elastic_net(inverse: Array, l1_ratio: Array) -> Float[Array, ""]:
    """Returns the elastic-net penalty of Eq. 4 on `inverse`, which is W⁺."""
    return jnp.sum(l1_ratio * jnp.abs(inverse) + (1 - l1_ratio) * inverse**2)


def gradient(
    problem: Problem,
    weight: Array,
    inverse_gram: Array,
    penalty: Array,
    l1_ratio: Array,
    smoothing: float = 0.1,
) -> Float[Array, "concepts rank"]:
    """Returns the objective's gradient, written out so that it reuses the rank check's (VᵀV)⁻¹.

    The kink of |x| is rounded over `smoothing` times a typical entry. Left sharp, it turns
    rounding in the inputs into changes of several percent in the explanation.
    """
    unmix = matmul(problem.inverse_basis, inverse_gram)
    inverse = matmul(weight, unmix.T)  # (W⁺)ᵀ
    rounded = inverse**2 + smoothing**2 * jnp.mean(inverse**2, axis=0)
    sign = inverse * jax.lax.rsqrt(jnp.where(rounded > 0, rounded, 1))  # 0 for an unused feature
    pull = penalty * (l1_ratio * sign + 2 * (1 - l1_ratio) * inverse)
    direct = matmul(pull, unmix)
    through_gram = matmul(inverse_gram, inner(weight, direct))
    quadratic = 2 * problem.curvature - through_gram - through_gram.T
    return matmul(weight, quadratic) + direct - 2 * problem.target


def _unit_penalties(problem: Problem) -> tuple[Array, Array]:
    """Returns the expected ‖W⁺‖₁ and ‖W⁺‖², per direction, if V has random orthonormal columns."""
    concepts, rank = problem.target.shape
    lengths = jnp.linalg.norm(problem.inverse_basis, axis=1)
    l1 = lengths.sum() * (2 * concepts / jnp.pi) ** 0.5 / rank
    l2 = jnp.sum(lengths**2) / rank
    return l1, l2


def singular_floor(problem: Problem, penalty: Array, l1_ratio: Array) -> Float[Array, ""]:
    """Estimates the singular value of V at which a direction that predicts nothing settles.

    At singular value s it adds s² to the error, and l1/s or l2/s² to the penalty.
    """
    l1, l2 = _unit_penalties(problem)
    under_l1 = jnp.cbrt(penalty * l1_ratio * l1 / 2)
    under_l2 = (penalty * (1 - l1_ratio) * l2) ** 0.25
    return jnp.maximum(under_l1, under_l2)


def penalty_for_floor(problem: Problem, floor: Array, l1_ratio: Array) -> Array:
    """Returns the penalty whose `singular_floor` is `floor`."""
    l1, l2 = _unit_penalties(problem)
    return 1 / jnp.maximum(l1_ratio * l1 / (2 * floor**3), (1 - l1_ratio) * l2 / floor**4)


def descend(
    problem: Problem,
    start: Array,
    optimizer: optax.GradientTransformation,
    penalty: Array,
    l1_ratio: Array,
    steps: Array,
    seed: Array,
) -> GuardedWeight:
    """Takes `steps` steps of the optimiser from `start`, checking the rank after each."""

    def move(state: _Descent) -> _Descent:
        slope = gradient(problem, state.weight, state.inverse_gram, penalty, l1_ratio)
        update, optimizer_state = optimizer.update(slope, state.optimizer_state, state.weight)
        return state._replace(weight=state.weight + update, optimizer_state=optimizer_state)

    def step(index: Array, state: _Descent) -> _Descent:
        weight, inverse_gram, repairs = guarded_inverse_gram(state.weight, seed + index)
        checked = _Descent(weight, inverse_gram, state.repairs + repairs, state.optimizer_state)
        # One more round than `steps`, without a move, checks the last step's result.
        return jax.lax.cond(index < steps, move, lambda same: same, checked)

    initial = _Descent(
        weight=start,
        inverse_gram=jnp.zeros_like(problem.curvature),
        repairs=jnp.int32(0),
        optimizer_state=optimizer.init(start),
    )
    final = jax.lax.fori_loop(0, steps + 1, step, initial)
    return GuardedWeight(final.weight, final.inverse_gram, final.repairs)


def minimize(
    problem: Problem, penalty: Array, l1_ratio: Array, steps: Array, seed: Array
) -> GuardedWeight:
    """Minimises the problem over V, from the ridge solution with small singular values lifted."""
    concepts, rank = problem.target.shape
    floor = singular_floor(problem, penalty, l1_ratio)
    floor = jnp.maximum(floor, 5e-3 * jnp.linalg.norm(problem.target))
    entry = floor / concepts**0.5  # a typical entry of a column that long
    # The jitter, not rounding, decides where directions that predict nothing point.
    jitter = noise(problem.target.shape, seed)
    jittered = problem.target + 0.03 * entry * jitter
    left, values, right = singular_factors(jittered, floor)
    start = matmul(left * jnp.maximum(values, floor), right)

    def cosine_decay(count: Any) -> Array:
        return 0.3 * entry * (1 + jnp.cos(jnp.pi * count / steps))

    optimizer = optax.chain(
        # The slope just after a repair is huge, and would freeze Adam's step sizes.
        optax.clip_by_global_norm(2 * floor * rank**0.5),
        # An eps this large lets steps shrink with the slope near the optimum.
        optax.adam(cosine_decay, b1=0.7, b2=0.9, eps=entry),
    )
    return descend(problem, start, optimizer, penalty, l1_ratio, steps, seed)
