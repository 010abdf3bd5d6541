"""Finds what a classifier relies on, and changes its last layer to drop a shortcut."""

from coe_jax.audit.marks import (
    COMPARED,
    MASK_SIDE,
    TEMPLATE,
    THRESHOLDS,
    alike,
    bearing,
    best_matches,
    common_edges,
    find_mark,
    find_moving_mark,
    lined_up,
)
from coe_jax.audit.peculiarity import cell_peculiarity, centred_cells, usual_cells
from coe_jax.audit.unlearning import EditedFeatures, refit, unlearn

__all__ = [
    "COMPARED",
    "MASK_SIDE",
    "TEMPLATE",
    "THRESHOLDS",
    "EditedFeatures",
    "alike",
    "bearing",
    "best_matches",
    "cell_peculiarity",
    "centred_cells",
    "common_edges",
    "find_mark",
    "find_moving_mark",
    "lined_up",
    "refit",
    "unlearn",
    "usual_cells",
]
