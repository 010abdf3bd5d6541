"""Rewrites a classifier's last layer, exactly, as a sum over named concepts (CBM-zero).

coe fit --model=timm:resnet18.a1_in1k --images=photos/ --concepts=bank.txt --workdir=run/
coe fit --arrays=arrays.npz --workdir=run/

Flags that are left out are those of the last fit in the work folder. --validity= clears one.
"""

from pathlib import Path

from absl import flags

from coe_jax.bottleneck.fitting import PRESETS

from .launch import launch
from .options import annotations, bank, classes, model, scoring
from .reports.fit import summary, write_report
from .workdir.settings import load_settings

for group in (model, bank, classes, annotations, scoring):
    flags.adopt_module_key_flags(group)

_PRESET = flags.DEFINE_enum(
    "preset", None, PRESETS, "paper is Eq. 3 and 4 as printed. Resets the next six."
)
_POWER = flags.DEFINE_float("power", None, "Takes the paper's targets, with this power t.")
_PENALTY = flags.DEFINE_float("penalty", None, "λ, in place of the preset's.")
_L1_RATIO = flags.DEFINE_float("l1_ratio", None, "α, the penalty's share of ℓ1; at first 0.99.")
_SHRINKAGE = flags.DEFINE_float("shrinkage", None, "Ridge, in place of the preset's.")
_PER_CLASS = flags.DEFINE_integer(
    "concepts_per_class", None, "Makes the exact sum this short, at a cost in R². 0 clears it.", 0
)
_PLACES = flags.DEFINE_bool(
    "places", None, "Learns from regions of photos; by default up to 10,000 photos."
)
_OPTIONS = (_PRESET, _POWER, _PENALTY, _L1_RATIO, _SHRINKAGE, _PER_CLASS, _PLACES)


def _arrays(workdir: Path) -> str | None:
    """The given file; or the last fit's, unless a flag asks for photos."""
    of_photos = model.MODEL, model.IMAGES, scoring.TEST_IMAGES, annotations.ANNOTATIONS
    given = [flag.name for flag in of_photos if flag.value]
    if scoring.ARRAYS.value and given:
        raise ValueError(f"--arrays takes the place of --{given[0]}; give only one.")
    if scoring.ARRAYS.value or given or model.CHECKPOINT.value:
        return scoring.ARRAYS.value
    last = load_settings(workdir).settings.fit_inputs.arrays
    return last if last and Path(last).is_absolute() else None


def main() -> None:
    run = model.open_run()
    shared = (scoring.VALIDITY, scoring.THRESHOLD, *_OPTIONS)
    options = {
        "classes": classes.chosen(),
        **{f.name: f.value for f in shared if f.value is not None},
    }
    if arrays := _arrays(run.workdir):
        fit = run.fit_arrays(arrays, bank.CONCEPTS.value, **options)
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
