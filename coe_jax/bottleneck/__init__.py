"""Implements CBM-zero, which rewrites a linear head exactly as a sum over named concepts."""

from coe_jax.bottleneck.adam import curve_stride
from coe_jax.bottleneck.assessment import (
    Decisions,
    Factuality,
    compare_decisions,
    concept_r2,
    factuality,
)
from coe_jax.bottleneck.fitting import (
    MIN_IMAGES,
    PRESETS,
    STEPS,
    check_enough_concepts,
    check_exact,
    checked_inputs,
    resolve_settings,
    solve_checked,
)
from coe_jax.bottleneck.method import Method
from coe_jax.bottleneck.model import EXACT, ConceptBottleneck
from coe_jax.bottleneck.moments import blend_places, of_concepts
from coe_jax.bottleneck.outputs import (
    EXCLUSIVE,
    INDEPENDENT,
    OUTPUTS,
    VALUES,
    check_outputs,
    class_directions,
    class_logits,
    class_scores,
    decide,
    per_class,
    probabilities,
)
from coe_jax.bottleneck.presence import (
    Lexicon,
    weighted_presence,
    word_presence,
    word_z_scores,
    word_z_scores_in_photos,
)
from coe_jax.bottleneck.program import Solution, SolverInputs, SolverSettings
from coe_jax.bottleneck.reliability import Reliability, look_alike_scores, rank_reliability
from coe_jax.bottleneck.resampling import chosen_settings, intervals, refitted_importance
from coe_jax.bottleneck.selection import ridge_r2
from coe_jax.bottleneck.sparsity import check_per_class
from coe_jax.bottleneck.splits import (
    copies_matter,
    fifths_with_copies,
    find_originals,
    held_out_images,
    held_out_rows,
)
from coe_jax.bottleneck.storage import to_bytes
from coe_jax.bottleneck.streaming import accumulate, row_batches
from coe_jax.bottleneck.summary import (
    MOST_FOR,
    Summary,
    class_affinity,
    model_affinity,
    remainder_shares,
    summarize,
)
from coe_jax.bottleneck.sweeps import solve_many
from coe_jax.bottleneck.targets import (
    PAPER_POWER,
    ExponentialRule,
    JoinedRule,
    PowerRule,
    TargetRule,
    check_power,
    suits_a_power,
)

__all__ = [
    "EXACT",
    "EXCLUSIVE",
    "INDEPENDENT",
    "MIN_IMAGES",
    "MOST_FOR",
    "OUTPUTS",
    "PAPER_POWER",
    "PRESETS",
    "STEPS",
    "VALUES",
    "ConceptBottleneck",
    "Decisions",
    "ExponentialRule",
    "Factuality",
    "JoinedRule",
    "Lexicon",
    "Method",
    "PowerRule",
    "Reliability",
    "Solution",
    "SolverInputs",
    "SolverSettings",
    "Summary",
    "TargetRule",
    "accumulate",
    "blend_places",
    "check_enough_concepts",
    "check_exact",
    "check_outputs",
    "check_per_class",
    "check_power",
    "checked_inputs",
    "chosen_settings",
    "class_affinity",
    "class_directions",
    "class_logits",
    "class_scores",
    "compare_decisions",
    "concept_r2",
    "copies_matter",
    "curve_stride",
    "decide",
    "factuality",
    "fifths_with_copies",
    "find_originals",
    "held_out_images",
    "held_out_rows",
    "intervals",
    "look_alike_scores",
    "model_affinity",
    "of_concepts",
    "per_class",
    "probabilities",
    "rank_reliability",
    "refitted_importance",
    "remainder_shares",
    "resolve_settings",
    "ridge_r2",
    "row_batches",
    "solve_checked",
    "solve_many",
    "suits_a_power",
    "summarize",
    "to_bytes",
    "weighted_presence",
    "word_presence",
    "word_z_scores",
    "word_z_scores_in_photos",
]
