"""Explains image classifiers by concepts, with functions that take and return arrays."""

from typing import TYPE_CHECKING, Any

from coe_jax.audit.patterns import cluster_places
from coe_jax.audit.trials import leak_auc, trial_outcome
from coe_jax.bottleneck.fitting import fit, fit_moments
from coe_jax.bottleneck.interventions import fewest_changes, remove_concepts
from coe_jax.bottleneck.metrics import x_factuality
from coe_jax.bottleneck.model import ConceptBottleneck, from_projection
from coe_jax.bottleneck.moments import Moments
from coe_jax.bottleneck.rank import make_full_rank
from coe_jax.bottleneck.resampling import bootstrap
from coe_jax.bottleneck.storage import load, load_with_metadata, save
from coe_jax.bottleneck.streaming import stream_embedding_moments, stream_moments
from coe_jax.bottleneck.sweeps import sweep
from coe_jax.bottleneck.targets import concept_targets, cosine_similarity, exponential_targets
from coe_jax.chain.atoms import common_atoms
from coe_jax.chain.circuit import select_circuit
from coe_jax.chain.entropy import atom_probabilities, cluster_atoms, cpe, mean_cpe
from coe_jax.chain.ranking import TopImages, mutual_information

if TYPE_CHECKING:
    from coe_jax.bottleneck.module import BottleneckModule

__all__ = [
    "BottleneckModule",
    "ConceptBottleneck",
    "Moments",
    "TopImages",
    "atom_probabilities",
    "bootstrap",
    "cluster_atoms",
    "cluster_places",
    "common_atoms",
    "concept_targets",
    "cosine_similarity",
    "cpe",
    "exponential_targets",
    "fewest_changes",
    "fit",
    "fit_moments",
    "from_projection",
    "leak_auc",
    "load",
    "load_with_metadata",
    "make_full_rank",
    "mean_cpe",
    "mutual_information",
    "remove_concepts",
    "save",
    "select_circuit",
    "stream_embedding_moments",
    "stream_moments",
    "sweep",
    "trial_outcome",
    "x_factuality",
]


def __getattr__(name: str) -> Any:
    # Flax's NNX is slow to import, and only this class needs it.
    if name == "BottleneckModule":
        from coe_jax.bottleneck.module import BottleneckModule

        return BottleneckModule
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
