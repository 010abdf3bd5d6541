"""Runs one of the papers' experiments on your own model or data, into WORKDIR/evaluation.

coe evaluate --arrays=arrays.npz --workdir=run/
coe evaluate --dataset=cub --images=CUB_200_2011/images --workdir=run/
coe evaluate --experiment=cpe --model=timm:resnet18.a1_in1k --images=photos/ --workdir=run/

Tables that `coe concepts` left in the work folder are used unless others are given.
"""

from absl import flags

from bridge.errors import require_bridge

from .launching.app import launch
from .options import shared, values
from .pipelines.arguments import FitArguments
from .presets import FILES, preset_flags
from .running.experiments import EXPERIMENTS, ExperimentArguments, evaluate
from .workdir.settings import RANKINGS

shared.takes(*shared.OF_THE_MODEL, *shared.OF_A_FIT, *shared.OF_THE_ATLAS, *shared.OF_THE_BACKEND)
shared.takes(shared.CIRCUIT, *shared.OF_EXPERIMENTS)

_EXPERIMENT = flags.DEFINE_enum(
    "experiment",
    "methods",
    EXPERIMENTS,
    "methods, sweeps and controls are CBM-zero's; the others are the chain's.",
)
_DATASET = flags.DEFINE_enum(
    "dataset", None, list(FILES), "The paper's settings for a data set, where no flag gives others."
)
_HIDDEN = flags.DEFINE_integer(
    "mlp_hidden",
    None,
    "Trains a head with this many hidden units (0: linear) on the frozen encoder.",
    0,
)
_ANNOTATED = flags.DEFINE_bool("annotated", False, "Takes targets from the bank's annotations.")
_TEST_LIST = flags.DEFINE_string(
    "test_list", None, "File that names the test photos within --images."
)
_CERTAINTY = flags.DEFINE_string("certainty", None, "Per-image certainty table, for Table 3.")
_MAX_IMAGES = flags.DEFINE_integer(
    "max_images", None, "methods: of each split of --arrays; by default what fits.", 10
)
_STABILITY = flags.DEFINE_bool("stability", True, "Refits every method on three halves.")
_RANKINGS = flags.DEFINE_list(
    "rankings", None, f"cpe: rankings to compare, of {', '.join(RANKINGS)}."
)

# The flags that only some experiments read.
_OF_A_BANK = shared.ARRAYS, shared.CONCEPTS, shared.ANNOTATIONS, shared.TEST_IMAGES
_SCORED = (
    *_OF_A_BANK,
    _DATASET,
    _HIDDEN,
    _ANNOTATED,
    _TEST_LIST,
    shared.VALIDITY,
    shared.VALIDITY_THRESHOLD,
)
_OF_AN_ATLAS = (
    *shared.OF_THE_ATLAS,
    *shared.OF_THE_BACKEND,
    shared.TEST_IMAGES,
    _TEST_LIST,
)
_JUDGED = (*_OF_AN_ATLAS, shared.CIRCUIT, shared.SAMPLES)
_READS: dict[str, tuple[flags.FlagHolder, ...]] = {
    "methods": (*_SCORED, _CERTAINTY, _MAX_IMAGES, _STABILITY),
    "sweeps": (*_SCORED, shared.ENCODERS),
    "controls": _OF_A_BANK,
    "cpe": (*_OF_AN_ATLAS, shared.CHANNELS, shared.MODELS, _RANKINGS),
    "descriptions": (*_OF_AN_ATLAS, shared.CHANNELS),
    "judge": _JUDGED,
    "ratings": (*_JUDGED, shared.CHANNELS, shared.RATED, shared.PAIRS),
    "agreement": (shared.RATINGS,),
}


def _refuse_unused(experiment: str) -> None:
    """Raises if a flag was given that the experiment ignores, or that clashes with another."""
    read = {flag.name for flag in _READS[experiment]}
    unread = [flag for group in _READS.values() for flag in group if flag.name not in read]
    if experiment == "agreement":
        unread += (*shared.OF_PHOTOS, shared.CLASS_NAMES)
    shared.refuse(unread, f"with --experiment={experiment}")
    if shared.ARRAYS.value:
        of_photos = shared.TEST_IMAGES, shared.ANNOTATIONS, _ANNOTATED, _TEST_LIST, _CERTAINTY
        shared.refuse([*shared.OF_PHOTOS, *of_photos, _HIDDEN, shared.ENCODERS], "with --arrays")
    else:
        shared.refuse([_MAX_IMAGES], "without --arrays")
    if shared.MODELS.value:
        shared.refuse([shared.MODEL], "with --models")
    if _RANKINGS.value:
        shared.refuse([shared.RANKING], "with --rankings")
    if shared.TEST_IMAGES.value:
        shared.refuse([_TEST_LIST], "with --test_images")


def _apply_preset() -> None:
    """Sets the flags of the --dataset preset, and raises if the flags then clash.

    Flags that the user gave keep their values. If a model was given, the preset trains no black
    box.
    """
    preset = preset_flags(_DATASET.value) if _DATASET.value else {}
    if any(flag.value for flag in (shared.MODEL, shared.CHECKPOINT)):
        preset.pop("mlp_hidden", None)
    for name, value in preset.items():
        if flags.FLAGS[name].using_default_value:
            flags.FLAGS[name].parse(value)
    if _HIDDEN.value is not None:
        shared.refuse(
            [shared.MODEL, *shared.OF_THE_CLASSIFIER], "with --mlp_hidden, which trains a model"
        )
    if _ANNOTATED.value or shared.ANNOTATIONS.value:
        advice = "where annotations are the targets (see --noannotated)"
        shared.refuse([shared.ENCODERS, shared.CONCEPTS], advice)


def _arguments() -> ExperimentArguments:
    """Gathers the flags' values as an experiment's arguments."""
    fit = FitArguments(
        arrays=shared.ARRAYS.value,
        images=shared.IMAGES.value,
        test_images=shared.TEST_IMAGES.value,
        concepts=shared.CONCEPTS.value,
        annotations=shared.ANNOTATIONS.value,
        validity=shared.VALIDITY.value,
        validity_threshold=shared.VALIDITY_THRESHOLD.value,
    )
    return ExperimentArguments(
        experiment=_EXPERIMENT.value,
        fit=fit,
        mlp_hidden=_HIDDEN.value,
        annotated=_ANNOTATED.value,
        test_list=_TEST_LIST.value,
        certainty=_CERTAINTY.value,
        max_images=_MAX_IMAGES.value,
        stability=_STABILITY.value,
        encoders=shared.ENCODERS.value or (),
        atlas=values.atlas_arguments(),
        circuit=shared.CIRCUIT.value,
        models=shared.MODELS.value or (),
        rankings=_RANKINGS.value or (),
        channels=shared.CHANNELS.value,
        samples=shared.SAMPLES.value,
        rated=shared.RATED.value,
        pairs=shared.PAIRS.value,
        ratings=shared.RATINGS.value or (),
    )


@values.in_turn
def main() -> None:
    """Runs the experiment, and prints its tables and the path of its page."""
    require_bridge("matplotlib")
    _refuse_unused(_EXPERIMENT.value)
    _apply_preset()
    text, page = evaluate(values.open_run().folder, _arguments(), values.backend())
    print(f"{text}\nPage: {page}")


if __name__ == "__main__":
    launch(main)
