"""Trains as the paper does: Adam on W and h from a random start, with Algorithm 1 at each step.

The gradient comes from the moments, so it is that of all the images. The paper draws 10,000 for
each step, which is the same thing up to that many.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from coe_jax.arrays import inner, matmul
from coe_jax.bottleneck.model import left_inverse
from coe_jax.bottleneck.moments import Moments
from coe_jax.bottleneck.rank import make_full_rank, rank_tolerance
from coe_jax.bottleneck.solver import elastic_net
from coe_jax.bottleneck.spectra import is_conditioned_within

STEPS = 1000
CURVE_POINTS = 100
_RATE = 0.1
_CHECK_EVERY = 10  # steps
_PATIENCE = 3  # checks without progress, after which the rate falls tenfold
_MOST_FALLS = 3
_MOST_STARTS = 16
_SEED_STRIDE = 65_537  # between the seeds of one fit's starts


class Invertible(NamedTuple):
    """A W of full rank, its pseudo-inverse, and how often Algorithm 1 has repaired it."""

    weight: Float[Array, "concepts features"]  # W
    inverse: Float[Array, "features concepts"]  # W⁺
    repairs: Int[Array, ""]


class Trained(NamedTuple):
    """The outcome of `train`: an `Invertible`'s fields, and the loss on the way."""

    weight: Float[Array, "concepts features"]
    inverse: Float[Array, "features concepts"]
    repairs: Int[Array, ""]
    losses: Float[Array, " points"]  # before every `curve_stride`th step; NaN once it has stopped


def curve_stride(steps: Array | int) -> Array | int:
    """Returns the number of steps between two points of the loss curve."""
    return (steps + CURVE_POINTS - 1) // CURVE_POINTS


class _Progress(NamedTuple):
    """The best loss so far, the checks without progress, and how often the rate has fallen."""

    best: Float[Array, ""]
    stalled: Int[Array, ""]
    falls: Int[Array, ""]

    def after(self, loss: Array) -> "_Progress":
        """Returns the progress after a check that saw this loss."""
        stalled = jnp.where(loss < self.best, 0, self.stalled + 1)
        falls = self.falls + (stalled == _PATIENCE)
        return _Progress(jnp.minimum(loss, self.best), stalled % _PATIENCE, falls)


class _Training(NamedTuple):
    """The state of one run of Adam between two steps."""

    step: Int[Array, ""]
    projection: Invertible
    bias: Float[Array, " concepts"]
    optimizer_state: optax.OptState
    progress: _Progress
    losses: Float[Array, " points"]


class _Starts(NamedTuple):
    """The state of `train` between two random starts."""

    made: Int[Array, ""]
    last: Trained
    has_frozen: Bool[Array, ""]


def _has_full_rank(current: Invertible) -> Array:
    """Says whether bounds on W's condition number show its rank to be full.

    The Frobenius norms cost nothing, but their product is at least the number of features, which a
    large W's tolerance does not allow. Only then is the tighter bound computed.
    """
    limit = 1 / rank_tolerance(current.weight)

    def tightened(state: tuple[Array, Array, Invertible]) -> tuple[Array, Array, Invertible]:
        *_, given = state
        return is_conditioned_within(given.weight, given.inverse, limit), jnp.bool_(True), given

    is_plain = jnp.linalg.norm(current.weight) * jnp.linalg.norm(current.inverse) < limit
    start = is_plain, jnp.bool_(False), current
    return jax.lax.while_loop(lambda state: ~(state[0] | state[1]), tightened, start)[0]


def invertible(weight: Array, key: Array) -> Invertible:
    """Returns W with its pseudo-inverse, after repairing it by Algorithm 1 if it has lost rank.

    The SVD is skipped if the rank is shown to be full without it. It sits in a `while_loop`,
    because `vmap` would turn a `cond` into an SVD at every step.
    """

    def repair(state: tuple[Invertible, Array]) -> tuple[Invertible, Array]:
        # Given `weight` itself, XLA would hoist the SVD out of the loop.
        lifted = make_full_rank(state[0].weight, key)
        changed = jnp.any(lifted != weight).astype(jnp.int32)
        return Invertible(lifted, left_inverse(lifted), changed), jnp.bool_(False)

    as_it_is = Invertible(weight, left_inverse(weight), jnp.int32(0))
    start = as_it_is, ~_has_full_rank(as_it_is)
    return jax.lax.while_loop(lambda state: state[1], repair, start)[0]


def penalty_gradient(projection: Invertible, l1_ratio: Array) -> Float[Array, "concepts features"]:
    """Returns the gradient of Eq. 4 with respect to W, by the derivative of a left inverse."""
    weight, inverse, _ = projection
    pull = l1_ratio * jnp.sign(inverse) + 2 * (1 - l1_ratio) * inverse
    direct = inner(pull, matmul(inverse, inverse.T))
    within = matmul(pull, inverse.T)
    return direct - matmul(weight, matmul(inverse, direct)) - inner(inverse, within)


def _attempt(
    moments: Moments, penalty: Array, l1_ratio: Array, steps: Array, key: Array
) -> _Training:
    """Runs Adam from one random start, for `steps` steps or until the rate has fallen thrice."""
    concepts, features = moments.cross_covariance.shape
    weight_key, bias_key, repair_key = jax.random.split(key, 3)
    reach, adam = features**-0.5, optax.scale_by_adam()

    def error(weight: Array, bias: Array) -> Array:
        return moments.squared_error(weight, bias).sum()

    def step(state: _Training) -> _Training:
        current, progress, count = state.projection, state.progress, state.step + 1
        loss, slopes = jax.value_and_grad(error, argnums=(0, 1))(current.weight, state.bias)
        loss += penalty * elastic_net(current.inverse, l1_ratio)
        slopes = slopes[0] + penalty * penalty_gradient(current, l1_ratio), slopes[1]
        moves, optimizer_state = adam.update(slopes, state.optimizer_state)
        rate = jnp.float32(_RATE) / 10**progress.falls
        weight, bias = optax.tree.add_scale((current.weight, state.bias), -rate, moves)
        moved = invertible(weight, jax.random.fold_in(repair_key, count))
        moved = moved._replace(repairs=current.repairs + moved.repairs)
        progress = optax.tree.where(count % _CHECK_EVERY == 0, progress.after(loss), progress)
        is_due = jnp.arange(CURVE_POINTS) * curve_stride(steps) == state.step
        losses = jnp.where(is_due, loss, state.losses)
        return _Training(count, moved, bias, optimizer_state, progress, losses)

    def goes_on(state: _Training) -> Array:
        return (state.step < steps) & (state.progress.falls < _MOST_FALLS)

    weight = jax.random.uniform(weight_key, (concepts, features), jnp.float32, -reach, reach)
    bias = jax.random.uniform(bias_key, (concepts,), jnp.float32, -reach, reach)
    start = _Training(
        step=jnp.int32(0),
        projection=invertible(weight, repair_key),
        bias=bias,
        optimizer_state=adam.init((weight, bias)),
        progress=_Progress(jnp.float32(jnp.inf), jnp.int32(0), jnp.int32(0)),
        losses=jnp.full(CURVE_POINTS, jnp.nan, jnp.float32),
    )
    return jax.lax.while_loop(goes_on, step, start)


def train(moments: Moments, penalty: Array, l1_ratio: Array, steps: Array, seed: Array) -> Trained:
    """Trains W by Adam, for at most `steps` steps a start. Needs as many concepts as features.

    A nearly square W can pass close to a singular one, whose gradient freezes Adam. A run that
    has then stopped, and does worse than the targets' means, starts again.
    """

    def start(state: _Starts) -> _Starts:
        key = jax.random.key(seed + state.made.astype(seed.dtype) * _SEED_STRIDE)
        end = _attempt(moments, penalty, l1_ratio, steps, key)
        error = moments.squared_error(end.projection.weight, end.bias).sum()
        has_frozen = (end.step < steps) & (error > moments.target_variance.sum())
        return _Starts(state.made + 1, Trained(*end.projection, end.losses), has_frozen)

    def starts_again(state: _Starts) -> Array:
        return state.has_frozen & (state.made < _MOST_STARTS)

    zeros = jnp.zeros_like(moments.cross_covariance)
    untrained = Trained(zeros, zeros.T, jnp.int32(0), jnp.zeros(CURVE_POINTS, jnp.float32))
    none_yet = _Starts(jnp.int32(0), untrained, jnp.bool_(True))
    return jax.lax.while_loop(starts_again, start, none_yet).last
