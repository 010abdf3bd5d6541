"""Scores candidate budgets of the default rule, with no validity table and no test split.

python -m benchmarks.budgets --arrays=cifar100/arrays.npz,other.npz

The score is held-out R² times agreement: the overlap of each class's top ten concepts with the
ten whose targets are highest on the images predicted as that class.
"""

import itertools

import jax
import numpy as np
from absl import app, flags

import coe_jax
from coe_jax.bottleneck import selection, splits

ARRAYS = flags.DEFINE_list("arrays", None, "Files as for coe fit --arrays.", required=True)


def score(arrays):
    cosines = coe_jax.cosine_similarity(arrays["train_image_embeddings"], arrays["text_embeddings"])
    features, targets = arrays["train_features"], np.array(coe_jax.concept_targets(cosines))
    cbm = coe_jax.fit(features, targets, arrays["head_weight"], arrays["head_bias"])
    predicted = np.array(cbm.predict(features))
    means = np.array([targets[predicted == k].mean(axis=0) for k in range(len(cbm.head_bias))])
    typical = means >= np.sort(means, axis=1)[:, -10:-9]
    agreement = coe_jax.x_factuality(cbm.global_importance(), typical).mean()
    variances = targets[splits.held_out_images(features)].var(axis=0)
    return agreement * np.average(cbm.diagnostics.r2, weights=variances)


def main(_):
    sets = [dict(np.load(path)) for path in ARRAYS.value]
    for budgets in itertools.product((0.01, 0.05), (0.0075, 0.03)):
        selection._SHRINKAGE_BUDGET, selection._PENALTY_BUDGET = budgets
        jax.clear_caches()
        print(budgets, " ".join(f"{score(arrays):.3f}" for arrays in sets))


if __name__ == "__main__":
    app.run(main)
