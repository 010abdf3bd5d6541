"""The bottleneck as a layer of a Flax model."""

from flax import nnx
from jax import Array

from coe_jax.arrays import matmul
from coe_jax.bottleneck.model import ConceptBottleneck


class BottleneckModule(nnx.Module):
    """Stands in for a model's last `nnx.Linear` and gives the same logits.

    The four arrays are `nnx.Param`s. Training them leaves the original head behind.
    """

    def __init__(self, cbm: ConceptBottleneck):
        self.weight = nnx.Param(cbm.weight)
        self.bias = nnx.Param(cbm.bias)
        self.class_weight = nnx.Param(cbm.class_weight)
        self.class_bias = nnx.Param(cbm.class_bias)

    def concepts(self, features: Array) -> Array:
        """Concept scores, (..., concepts)."""
        return matmul(features, self.weight[...].T) + self.bias[...]

    def classify(self, concepts: Array) -> Array:
        """Logits from concept scores, (..., classes)."""
        return matmul(concepts, self.class_weight[...].T) + self.class_bias[...]

    def __call__(self, features: Array) -> Array:
        return self.classify(self.concepts(features))
