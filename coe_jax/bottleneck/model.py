"""Defines the concept bottleneck, and what it says about the classifier (Eq. 5 to 7)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from coe_jax.arrays import ArrayLike, as_float, check_finite, check_shape, is_traced, matmul
from coe_jax.bottleneck.method import Method
from coe_jax.bottleneck.outputs import (
    EXCLUSIVE,
    VALUES,
    check_outputs,
    decide,
    deviation,
    is_changed,
    per_class,
)
from coe_jax.bottleneck.problem import RANK_TOLERANCE
from coe_jax.composing import STATIC, kernel, pytree, row_kernel

# Logits through concepts count as exact within this share of the largest logit.
EXACT = 1e-4
Function = TypeVar("Function", bound=Callable)


class Diagnostics(NamedTuple):
    """A fit's held-out R², its objective, and the settings that it used."""

    r2: Float[Array, " concepts"]  # of a fit without the held-out images, on those images
    objective: Float[Array, ""]  # Eq. 3, without the shrinkage term, on all images
    penalty: Float[Array, ""]  # λ
    l1_ratio: Float[Array, ""]  # α
    shrinkage: Float[Array, ""]
    repairs: Int[Array, ""]  # how often Algorithm 1 ran


class Exactness(NamedTuple):
    """How far the logits through concepts differ from the head's own."""

    max_difference: Float[Array, ""]
    relative_difference: Float[Array, ""]  # as a share of the largest logit
    changed_predictions: Int[Array, ""]


def of_each_fit(function: Function) -> Function:
    """Decorates a function of one bottleneck, so that it maps over stacked ones too.

    Each of them gets the same other arguments.
    """

    @functools.wraps(function)
    def mapped(cbm: "ConceptBottleneck", *args: Any, **kwargs: Any) -> Any:
        if cbm.weight.ndim == 2:
            return function(cbm, *args, **kwargs)
        return jax.vmap(lambda fit: mapped(fit, *args, **kwargs))(cbm)

    return cast(Function, mapped)


@pytree
@dataclasses.dataclass(frozen=True)
class ConceptBottleneck:
    """A linear head A·f + b, rewritten as Ã·(W·f + h) + b̃. A pytree.

    Made by `fit`, `from_projection` or `load`. Methods take features with any leading axes.
    Its `outputs` say whether the head's rows are rival classes, independent labels or values.
    Among rivals, a single logit has one row, which speaks for class 1 and against class 0.
    If several are stacked, as by `vmap` or `scan`, each result has their axes in front.

    >>> cbm = from_projection([[2, 0], [0, 1]], [0, 0], [[4, 0], [0, 2]], None)
    >>> features = [1, 3]
    >>> cbm.concepts(features).tolist()
    [2.0, 3.0]
    >>> cbm.logits(features).round().tolist()
    [4.0, 6.0]
    >>> int(cbm.predict(features))
    1
    >>> cbm.global_importance().round().tolist()
    [[1.0, -1.0], [-1.0, 1.0]]
    >>> cbm.local_contributions(features).round().tolist()
    [-2.0, 3.0]
    >>> cbm.contrast(0, 1).round().tolist()
    [2.0, -2.0]
    >>> int(cbm.exactness(features).changed_predictions)
    0
    """

    weight: Float[Array, "concepts features"]  # W
    bias: Float[Array, " concepts"]  # h
    class_weight: Float[Array, "classes concepts"]  # Ã = A·W⁺
    class_bias: Float[Array, " classes"]  # b̃ = b − Ã·h
    head_weight: Float[Array, "classes features"]  # A
    head_bias: Float[Array, " classes"]  # b
    diagnostics: Diagnostics | None = None
    # With `concepts_per_class`: what `diagnostics.r2` would have been without it.
    dense_r2: Float[Array, " concepts"] | None = None
    residual: Float[Array, ""] | None = None  # of Ã·W = A, as a share of the largest entry of A
    outputs: str = dataclasses.field(default=EXCLUSIVE, metadata=STATIC)
    # How it was fitted, which `bootstrap` repeats. `steps` is `None` if they were traced.
    method: Method | None = dataclasses.field(default=None, metadata=STATIC)
    steps: int | None = dataclasses.field(default=None, metadata=STATIC)

    @property
    def exact(self) -> Bool[Array, ""]:
        """Says whether it reproduces the head.

        Check it under `jit` and `vmap`, where nothing raises.
        """
        if self.residual is None:
            return relative_residual(self.class_weight, self.weight, self.head_weight) <= EXACT
        return self.residual <= EXACT

    @row_kernel
    @of_each_fit
    def concepts(self, features: ArrayLike) -> Float[Array, "*images concepts"]:
        """Returns the concept scores W·f + h.

        Args:
            features: (..., features), the inputs of the classifier's last layer.

        Returns:
            (..., concepts), in the units of the targets.
        """
        return _affine("features", features, self.weight, self.bias)

    @row_kernel
    @of_each_fit
    def classify(self, concepts: ArrayLike) -> Float[Array, "*images classes"]:
        """Returns the logits for concept scores, which may have been edited.

        Args:
            concepts: (..., concepts).

        Returns:
            (..., classes).
        """
        return _affine("concepts", concepts, self.class_weight, self.class_bias)

    @row_kernel
    @of_each_fit
    def logits(self, features: ArrayLike) -> Float[Array, "*images classes"]:
        """Returns the head's logits, computed from the concept scores alone (Eq. 5).

        Args:
            features: (..., features), the inputs of the classifier's last layer.

        Returns:
            (..., classes).
        """
        return self.classify(self.concepts(features))

    @row_kernel
    @of_each_fit
    def head_logits(self, features: ArrayLike) -> Float[Array, "*images classes"]:
        """Returns A·f + b, the original head's own logits.

        Args:
            features: (..., features), the inputs of the classifier's last layer.

        Returns:
            (..., classes).
        """
        return _affine("features", features, self.head_weight, self.head_bias)

    @row_kernel
    @of_each_fit
    def predict(self, features: ArrayLike) -> Array:
        """Returns the model's answer.

        Args:
            features: (..., features), the inputs of the classifier's last layer.

        Returns:
            (...), class numbers. A single logit gives 1 where it is positive, and otherwise 0.
            Independent labels give (..., labels) of such ones and zeros, and values themselves.
        """
        return decide(self.logits(features), self.outputs)

    @kernel
    @of_each_fit
    def global_importance(self) -> Float[Array, "classes concepts"]:
        """Returns Γ of Eq. 6: how far one unit of a concept lifts a class above the mean class.

        For outputs that are not exclusive, it is how far it lifts the output itself.

        Returns:
            (classes, concepts), signed.
        """
        return deviation(self.class_weight, self.outputs)

    @kernel
    @of_each_fit
    def offsets(self) -> Float[Array, " classes"]:
        """Returns B of Eq. 6: the part of each logit's deviation that no concept carries.

        For outputs that are not exclusive, it is that part of the output itself.

        Returns:
            (classes,).
        """
        return deviation(self.class_bias, self.outputs)

    @row_kernel
    @of_each_fit
    def local_contributions(
        self, features: ArrayLike, classes: ArrayLike | None = None
    ) -> Float[Array, "*images concepts"]:
        """Returns γ of Eq. 6: how far each concept lifts a class above the mean on these images.

        Args:
            features: (..., features), the inputs of the classifier's last layer.
            classes: The class to explain, one for all or one per image; by default the predicted,
                or the likeliest of independent labels. Of several values, one must be named.

        Returns:
            (..., concepts). With the class's offset they sum to its logit minus the mean logit.
            For a single-logit head they sum to the logit, or to its negative if class 0 is
            asked for. Where outputs are not exclusive, they sum to the output itself.
        """
        scores = self.concepts(features)
        if classes is not None:
            return self._rows(classes) * scores
        if len(self.class_weight) == 1:
            return self.class_weight[0] * scores
        if self.outputs == VALUES:
            raise ValueError("The head has several values; say which to explain, with classes.")
        return self._rows(decide(self.classify(scores))) * scores

    @row_kernel
    @of_each_fit
    def contrast(self, i: ArrayLike, j: ArrayLike) -> Float[Array, "*pairs concepts"]:
        """Returns how far one unit of each concept lifts class `i` above class `j` (Eq. 7).

        Args:
            i: A class number, or an array of them.
            j: Another, or an array that broadcasts with `i`.

        Returns:
            (..., concepts), one row for each pair.
        """
        difference = self._rows(i) - self._rows(j)
        is_pair = len(self.class_weight) == 1 and self.outputs == EXCLUSIVE
        return difference / 2 if is_pair else difference

    @kernel
    @of_each_fit
    def exactness(self, features: ArrayLike) -> Exactness:
        """Compares `logits` with A·f + b on the given features.

        Args:
            features: (..., features), the inputs of the classifier's last layer.

        Returns:
            The `max_difference` between logits, that as a `relative_difference` to the largest
            logit, and the number of `changed_predictions`, which is 0 for values.
        """
        original, rewritten = self.head_logits(features), self.logits(features)
        difference = jnp.abs(rewritten - original).max()
        largest = jnp.maximum(jnp.abs(original).max(), jnp.finfo(original.dtype).tiny)
        changed = is_changed(original, rewritten, self.outputs)
        return Exactness(difference, difference / largest, changed.sum())

    def _rows(self, classes: ArrayLike) -> Array:
        """Returns these classes' rows of Γ. An unknown class raises, or gives NaN if traced."""
        rows = per_class(self.global_importance(), self.outputs)
        classes = jnp.asarray(classes)
        outside = (classes < 0) | (classes >= len(rows))
        if not is_traced(outside) and outside.any():
            raise ValueError(f"Classes run from 0 to {len(rows) - 1}, but got {classes[outside]}.")
        return jnp.where(outside[..., None], jnp.nan, rows[classes])


def _affine(name: str, inputs: ArrayLike, weight: Array, bias: Array) -> Array:
    """Returns inputs·weightᵀ + bias. Raises, calling the inputs `name`, if their width is wrong."""
    inputs = as_float(inputs)
    if inputs.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"The last axis of {name} must have length {weight.shape[1]}, "
            f"but their shape is {inputs.shape}."
        )
    return matmul(inputs, weight.T) + bias


def checked_head(
    head_weight: ArrayLike, head_bias: ArrayLike | None, features: int
) -> tuple[Array, Array]:
    """Checks A and b, and returns them as float32, with zeros for a head without a bias."""
    weight = as_float(head_weight)
    check_shape("head_weight", weight, classes=None, features=features)
    bias = as_float([0] * len(weight) if head_bias is None else head_bias)
    check_shape("head_bias", bias, classes=len(weight))
    check_finite("head_weight", weight)
    check_finite("head_bias", bias)
    return weight, bias


def _column_lengths(weight: Array, units: Array | None) -> Array:
    """Returns a positive length for each column of W, by which to scale it before inverting."""
    weight, units = jax.lax.stop_gradient((weight, units))
    lengths = jnp.linalg.norm(weight, axis=0)
    if units is not None:
        # An unused feature's column is only rounding, which must not be scaled up to count.
        lengths = jnp.maximum(lengths, 0.1 * jnp.mean(lengths * units) / units)
    return jnp.where(lengths > 0, lengths, 1)


def relative_residual(class_weight: Array, weight: Array, head_weight: Array) -> Array:
    """Returns the largest entry of |Ã·W − A|, as a share of the largest of |A|."""
    residual = jnp.abs(head_weight - matmul(class_weight, weight)).max(axis=(-2, -1))
    largest = jnp.abs(head_weight).max(axis=(-2, -1))
    return jax.lax.stop_gradient(residual / jnp.maximum(largest, jnp.finfo(largest.dtype).tiny))


def left_inverse(weight: Array) -> Array:
    """Returns W⁺ for a W of full column rank, by a QR factorisation."""
    columns, triangle = jnp.linalg.qr(weight)
    return jax.scipy.linalg.solve_triangular(triangle, columns.T)


@functools.partial(jax.jit, static_argnames="has_full_rank")
def rewrite_head(
    weight: Array,
    bias: Array,
    head_weight: Array,
    head_bias: Array,
    units: Array | None = None,
    has_full_rank: bool = False,
) -> ConceptBottleneck:
    """Builds the bottleneck for this W and h, by solving Ã·W = A.

    `units` are the features' spreads, where they are known. A W whose columns are known to be
    independent, by `has_full_rank`, needs no SVD.
    """
    # Scaling columns leaves the solution alone and takes the features' units out of the inverse.
    lengths = _column_lengths(weight, units)
    balanced, head = weight / lengths, head_weight / lengths
    # pinv's default cut-off grows with the number of concepts and would drop real directions.
    inverse = (
        left_inverse(balanced) if has_full_rank else jnp.linalg.pinv(balanced, rtol=RANK_TOLERANCE)
    )
    solution = matmul(head, inverse)
    solution += matmul(head - matmul(solution, balanced), inverse)  # iterative refinement
    class_bias = head_bias - matmul(solution, bias)
    residual = relative_residual(solution, balanced, head)
    return ConceptBottleneck(
        weight, bias, solution, class_bias, head_weight, head_bias, residual=residual
    )


@kernel
def from_projection(
    weight: ArrayLike,
    bias: ArrayLike,
    head_weight: ArrayLike,
    head_bias: ArrayLike | None,
    *,
    outputs: str = EXCLUSIVE,
) -> ConceptBottleneck:
    """Wraps a W and h that were fitted elsewhere.

    Raises if W's rows do not span A's. Under a JAX transformation that cannot be known, so
    check `exact` there.

    Args:
        weight: (concepts, features), W.
        bias: (concepts,), h.
        head_weight: (classes, features), the last layer's A.
        head_bias: (classes,), its b, or `None`.
        outputs: "exclusive", "independent" or "values"; see `fit`.

    Returns:
        The bottleneck, without `diagnostics`.

    >>> cbm = from_projection([[2.0, 0.0], [0.0, 4.0]], [0.0, 0.0], [[1.0, 1.0]], [0.0])
    >>> cbm.class_weight.tolist()
    [[0.5, 0.25]]
    """
    check_outputs(outputs)
    weight, bias = as_float(weight), as_float(bias)
    check_shape("weight", weight, concepts=None, features=None)
    check_shape("bias", bias, concepts=len(weight))
    check_finite("weight", weight)
    check_finite("bias", bias)
    head_weight, head_bias = checked_head(head_weight, head_bias, weight.shape[1])
    model = rewrite_head(weight, bias, head_weight, head_bias)
    if not is_traced(model) and not model.exact:
        raise ValueError(
            "The rows of weight do not span those of head_weight, so the logits would change "
            f"(relative residual {model.residual:.1e}). If there are at least as many concepts "
            "as features, make_full_rank repairs that."
        )
    return dataclasses.replace(model, outputs=outputs)
