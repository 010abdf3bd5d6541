"""Rewrites a classifier's last layer, exactly, as a sum over named concepts (CBM-zero).

coe fit --model=timm:resnet18.a1_in1k --images=photos/ --concepts=bank.txt --workdir=run/
coe fit --arrays=arrays.npz --workdir=run/
"""

from pathlib import Path
from typing import Any

from absl import flags

from bridge.inputs.lists import read_classes
from coe_jax.bottleneck.fitting import PRESETS

from .launch import launch
from .options import annotations, bank, model, scoring
from .reports.fit import summary, write_report

for group in (model, bank, annotations, scoring):
    flags.adopt_module_key_flags(group)

_CLASSES = flags.DEFINE_list(
    "classes", None, "Names, WordNet ids or outputs; a file of them; or all. Default: the folders'."
)
_PRESET = flags.DEFINE_enum("preset", "default", PRESETS, "paper is Eq. 3 and 4 as printed.")
_POWER = flags.DEFINE_float("power", 5, "The power t that cosines are raised to.")
_PENALTY = flags.DEFINE_float("penalty", None, "λ, in place of the preset's.")
_L1_RATIO = flags.DEFINE_float("l1_ratio", 0.99, "α, the penalty's share of ℓ1.")
_SHRINKAGE = flags.DEFINE_float("shrinkage", None, "Ridge, in place of the preset's.")


def _classes() -> Any:
    given = _CLASSES.value
    if given is None or len(given) != 1:
        return given
    return read_classes(given[0]) if Path(given[0]).suffix or "/" in given[0] else given[0]


def main() -> None:
    run = model.open_run()
    shared = (scoring.VALIDITY, scoring.THRESHOLD, _PRESET, _POWER, _PENALTY, _L1_RATIO, _SHRINKAGE)
    options = {"classes": _classes(), **{flag.name: flag.value for flag in shared}}
    if scoring.ARRAYS.value:
        for flag in (model.MODEL, model.IMAGES, scoring.TEST_IMAGES, annotations.ANNOTATIONS):
            if flag.value:
                raise ValueError(f"--arrays takes the place of --{flag.name}; give only one.")
        fit = run.fit_arrays(scoring.ARRAYS.value, bank.CONCEPTS.value, **options)
    else:
        fit = run.fit(
            model.IMAGES.value,
            bank.CONCEPTS.value,
            annotations=annotations.ANNOTATIONS.value,
            test_images=scoring.TEST_IMAGES.value,
            **options,
        )
    print(summary(fit))
    print(f"Report: {write_report(fit, run.workdir)}")


if __name__ == "__main__":
    launch(main)
