"""Holds the methods that the papers compare with. They serve `coe evaluate`, and are not public."""

from coe_jax.rivals import cbm_zero, registry, sparse, training
from coe_jax.rivals.cbm_zero import DEPARTURE, paper_solver
from coe_jax.rivals.methods import Explainer, Images, Task, Trainer
from coe_jax.rivals.scores import soft_wpmi

__all__ = [
    "DEPARTURE",
    "Explainer",
    "Images",
    "Task",
    "Trainer",
    "cbm_zero",
    "paper_solver",
    "registry",
    "soft_wpmi",
    "sparse",
    "training",
]
