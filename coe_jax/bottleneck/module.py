"""Offers the bottleneck as a layer of a Flax model."""

from flax import nnx
from jax import Array

from coe_jax.arrays import as_float, matmul
from coe_jax.bottleneck.model import ConceptBottleneck
from coe_jax.composing import row_kernel


class BottleneckModule(nnx.Module):
    """Stands in for a model's last `nnx.Linear` and gives the same logits.

    The four arrays are `nnx.Param`s. Training them leaves the original head behind.

    Args:
        cbm: The bottleneck whose W, h, Ã and b̃ become the parameters.

    >>> import numpy as np
    >>> from coe_jax import from_projection
    >>> layer = BottleneckModule(from_projection([[2]], [0], [[3]], [1]))
    >>> layer(np.array([2.0])).round().tolist()
    [7.0]
    """

    def __init__(self, cbm: ConceptBottleneck):
        self.weight = nnx.Param(cbm.weight)
        self.bias = nnx.Param(cbm.bias)
        self.class_weight = nnx.Param(cbm.class_weight)
        self.class_bias = nnx.Param(cbm.class_bias)

    @row_kernel
    def concepts(self, features: Array) -> Array:
        """Returns the concept scores W·f + h.

        Args:
            features: (..., features), the inputs of the classifier's last layer.

        Returns:
            (..., concepts).
        """
        return matmul(as_float(features), self.weight[...].T) + self.bias[...]

    @row_kernel
    def classify(self, concepts: Array) -> Array:
        """Returns the logits for concept scores, which may have been edited.

        Args:
            concepts: (..., concepts).

        Returns:
            (..., classes).
        """
        return matmul(as_float(concepts), self.class_weight[...].T) + self.class_bias[...]

    def __call__(self, features: Array) -> Array:
        """Returns the logits, computed from the concept scores alone.

        Args:
            features: (..., features), the inputs of the classifier's last layer.

        Returns:
            (..., classes).
        """
        return self.classify(self.concepts(features))
