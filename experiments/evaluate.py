"""Reruns the papers' experiments, and writes JSON, tables and plots to WORKDIR/evaluation.

coe evaluate --arrays=arrays.npz --workdir=run/
coe evaluate --dataset=cub --images=CUB_200_2011/images --workdir=run/
coe evaluate --experiment=cpe --model=timm:resnet18.a1_in1k --images=photos/ --workdir=run/

Tables that `coe concepts` left in the work folder are used unless others are given.
"""

import argparse
from pathlib import Path

from absl import flags

from bridge.bottleneck.from_arrays import array_data
from bridge.chain.building import AtlasBuilder, AtlasOptions
from bridge.chain.descriptions import Descriptions
from bridge.chain.index import RANKINGS
from bridge.evaluation import benchmark, bottlenecks, channels, judging, ratings
from bridge.evaluation.results import Results
from bridge.inputs.folders import Photo
from bridge.language.regions import RegionScorer
from bridge.models.lazy import require_bridge
from bridge.workspace import Workspace

from .launch import launch
from .options import annotations, bank, chain, language, model, scoring
from .reports.evaluation import write_results, write_study

for group in (model, bank, scoring, chain, language):
    flags.adopt_module_key_flags(group)

_PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.flags"))}
_EXPERIMENT = flags.DEFINE_enum(
    "experiment",
    "methods",
    ["methods", "sweeps", "cpe", "descriptions", "judge", "ratings", "agreement"],
    "methods and sweeps are CBM-zero's; the others are the chain's.",
)
flags.DEFINE_enum(
    "dataset", None, list(_PRESETS), "Reads the paper's settings for a data set first."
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
_STABILITY = flags.DEFINE_bool("stability", True, "Refits every method on three halves.")
_ENCODERS = flags.DEFINE_list("encoders", [], "sweeps: encoders to score the concepts with.")
_MODELS = flags.DEFINE_list("models", [], "cpe: models to compare, in place of --model.")
_RANKINGS = flags.DEFINE_list(
    "rankings", [], f"cpe: rankings to compare, of {', '.join(RANKINGS)}."
)
_CHANNELS = flags.DEFINE_integer(
    "channels", None, "Channels to describe per layer; all by default.", 1
)
_SAMPLES = flags.DEFINE_integer("samples", 50, "judge, ratings: images, and pairs of channels.", 1)
_RATINGS = flags.DEFINE_list("ratings", [], "agreement: the files that raters saved.")


def _from_bank(space: Workspace, given: str | None, name: str) -> str | None:
    path = space.folder / "bank" / f"{name}.csv"
    return given or (str(path) if path.exists() else None)


def _benchmark(space: Workspace) -> benchmark.Benchmark:
    validity, threshold = (
        _from_bank(space, scoring.VALIDITY.value, "validity"),
        scoring.THRESHOLD.value,
    )
    if scoring.ARRAYS.value:
        names = bank.CONCEPTS.value, model.CLASS_NAMES.value
        return benchmark.from_arrays(
            array_data(scoring.ARRAYS.value, *names, None, validity, threshold)
        )
    table = annotations.ANNOTATIONS.value
    if _ANNOTATED.value and not (table := _from_bank(space, table, "annotations")):
        raise ValueError(
            "--annotated needs --annotations, or a bank from coe concepts that has them."
        )
    if validity is None:
        raise ValueError("X-Factuality needs --validity, or a bank from coe concepts that has one.")
    inputs = benchmark.PhotoBenchmark(
        space.inherit("images", model.IMAGES.value),
        bank.CONCEPTS.value,
        validity,
        threshold,
        scoring.TEST_IMAGES.value,
        _from_bank(space, _TEST_LIST.value, "test"),
        table,
        _from_bank(space, _CERTAINTY.value, "certainty"),
        _HIDDEN.value,
    )
    return benchmark.from_photos(space, inputs)


def _sweeps(space: Workspace) -> Results:
    if _ENCODERS.value and scoring.ARRAYS.value:
        raise ValueError("--encoders needs photos to encode, not --arrays.")
    data = _benchmark(space)
    others = {name: benchmark.with_encoder(space, data, name) for name in _ENCODERS.value}
    return bottlenecks.sweep_settings(data, others)


def _photos(space: Workspace) -> tuple[list[Photo], list[Photo]]:
    images = space.inherit("images", model.IMAGES.value or space.settings.get("probe_images"))
    return benchmark.split_photos(images, scoring.TEST_IMAGES.value, _TEST_LIST.value)


def _atlas(space: Workspace, ranking: str | None = None) -> Descriptions:
    """Built in the cache only, so the work folder's own atlas stays as it is."""
    given = chain.atlas_arguments() | ({"ranking": ranking} if ranking else {})
    if given["ranking"] != "mutual_information":
        given["annotations"] = None
    builder, backend = AtlasBuilder(space), language.backend()
    options = AtlasOptions(**{name: value for name, value in given.items() if value is not None})
    return builder.descriptions(builder.build(_photos(space)[0], options), backend)


def _entropies(space: Workspace) -> Results:
    spaces = [model.open_workspace(model=name) for name in _MODELS.value] or [space]
    atlases = [_atlas(one, ranking) for one in spaces for ranking in _RANKINGS.value or [""]]
    named = {(atlas.index.model, atlas.index.ranking): atlas for atlas in atlases}
    return channels.compare_entropies(named, _CHANNELS.value)


def _on_the_chain(space: Workspace, experiment: str) -> Results:
    atlas, test = _atlas(space), _photos(space)[1]
    extra = getattr(language.backend(), "vocabulary", None) or ()
    scorer = RegionScorer(space.views, space.encoder, atlas.index.reference, extra)
    if experiment == "descriptions":
        return channels.compare_descriptions(atlas, scorer, test, _CHANNELS.value)
    cases = judging.judged_cases(
        space, atlas, channels.single_labels(atlas, scorer), test, _SAMPLES.value
    )
    if experiment == "ratings":
        numbers = channels.described_sample(atlas, _CHANNELS.value)
        pages = write_study(
            ratings.blinded_study(atlas, numbers, cases, _SAMPLES.value), space.folder
        )
        print("Send raters these pages, and not the key beside them:", *pages, sep="\n")
    return judging.judge_results(cases, atlas.language.name)


def main() -> None:
    require_bridge("matplotlib")
    space, experiment = model.open_workspace(), _EXPERIMENT.value
    if experiment == "methods":
        results = bottlenecks.compare_methods(_benchmark(space), _STABILITY.value)
    elif experiment == "sweeps":
        results = _sweeps(space)
    elif experiment == "cpe":
        results = _entropies(space)
    elif experiment == "agreement":
        results = ratings.agreement(
            space.folder / "evaluation" / "ratings" / "key.json", _RATINGS.value
        )
    else:
        results = _on_the_chain(space, experiment)
    text, page = write_results(results, space.folder / "evaluation" / experiment)
    print(f"{text}\nPage: {page}")


def _preset_first(arguments: list[str]) -> list[str]:
    """So that flags on the command line override the preset's."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--dataset")
    preset = _PRESETS.get(parser.parse_known_args(arguments[1:])[0].dataset)
    return [arguments[0], *([f"--flagfile={preset}"] if preset else []), *arguments[1:]]


if __name__ == "__main__":
    launch(main, _preset_first)
