"""Reproduces the tables and figures of the CBM-zero paper."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bridge.photos.decoding import open_photo
from coe_jax.rivals import registry

from ...workdir.paths import without_folders
from .. import bottlenecks, sweeps
from ..benchmark import as_fit_data
from ..factuality import accuracy_plot, against_k
from ..results import Illustration, Need, Results, ResultTable
from . import cbm_zero_figures as printed
from .cbm_zero_setup import KINDS, METHODS, CbmZeroSetup, Measured
from .data_sets import DataSet, data_sets
from .items import PaperItem

TITLE = "CBM-zero: Concept Bottleneck Model with Zero Performance Loss"
_OURS = "The row CBM-zero is the paper's method, and coe-jax is this package's default fit."
_DIAGRAM = "A diagram, with no measurement."
_OWN_PHOTOS = (
    "The paper does not say which photos it shows. A bar is a concept's part of the prediction's "
    "lead over the mean class, in percent. Nothing has checked that the thing is in the photo."
)

Step = Callable[[Results, CbmZeroSetup, DataSet], None]


def _plus_minus(scores: Sequence[float]) -> str | None:
    """Formats the X-Factuality of (accuracy, mean, spread) as "mean ± spread", if it is there."""
    return "{:.3f} ± {:.3f}".format(*scores[1:]) if len(scores) > 1 else None


def _compared(results: Results, setup: CbmZeroSetup, data_set: DataSet) -> Measured:
    """Returns the methods' measurements on a data set, and notes their departures."""
    measured = setup.compared(data_set)
    rivals = [rival for rival in registry.registered() if rival.name in measured["methods"]]
    results.departures += [_OURS, *bottlenecks.departures(rivals)]
    return measured


def _scores(results: Results, setup: CbmZeroSetup, data_set: DataSet) -> None:
    """Adds a data set's accuracy and X-Factuality, ours beside the paper's (Tables 1 and 2).

    The rows go into the one table that joins the data sets.
    """
    measured, theirs = _compared(results, setup, data_set), printed.SCORES[data_set.name]
    ours = {"Black box": [measured["black_box"]]}
    ours |= {
        name: measured["methods"][name]["scores"] for name in METHODS if name in measured["methods"]
    }
    rows = [
        {
            "Data set": data_set.title,
            "Method": name,
            "Accuracy": scores[0],
            "Accuracy, paper": theirs.get(name, [None])[0],
            "X-Factuality@10": _plus_minus(scores),
            "X-Factuality@10, paper": _plus_minus(theirs.get(name, ())),
        }
        for name, scores in ours.items()
    ]
    encoder = "" if data_set.arrays else f", with {without_folders(setup.encoders[0])}"
    _join(results, rows, f"{data_set.title}{encoder}: {measured['note']}")


def _join(results: Results, rows: list[dict[str, Any]], note: str = "") -> None:
    """Appends rows and a note to the results' last table, which is started if there is none."""
    before = results.tables.pop() if results.tables else ResultTable("", "", [])
    results.tables.append(ResultTable("", "", before.rows + rows, f"{before.note} {note}".strip()))


def _trade_off(results: Results, setup: CbmZeroSetup, data_set: DataSet) -> None:
    """Plots accuracy against X-Factuality, as measured here and as in the paper (Figure 3)."""
    methods = _compared(results, setup, data_set)["methods"]
    ours = {name: method["scores"] for name, method in methods.items()}
    theirs = {name: row for name, row in printed.SCORES[data_set.name].items() if len(row) > 1}
    results.plots.append(accuracy_plot(f"{data_set.title}, here", ours))
    results.plots.append(accuracy_plot(f"{data_set.title}, in the paper", theirs))  # type: ignore[arg-type]


def _curves(results: Results, setup: CbmZeroSetup, data_set: DataSet) -> None:
    """Plots each method's X-Factuality against k (Figure A.1)."""
    methods = _compared(results, setup, data_set)["methods"]
    curves = {name: method["curve"] for name, method in methods.items()}
    results.plots.append(against_k(data_set.title, curves, spread=True))


def _beside_the_papers(
    heading: str, ours: Mapping[str, dict[str, str]], theirs: Mapping[str, Sequence[str]]
) -> ResultTable:
    """Tabulates how the top ten concepts were annotated: our rows, and then the paper's."""
    rows = [{heading: name, **shares} for name, shares in ours.items()]
    for name, shares in theirs.items():
        rows.append(
            {heading: f"{name}, paper", **dict(zip(bottlenecks.MARKS, shares, strict=False))}
        )
    return ResultTable("", "", rows, "In percent of each test image's top ten concepts.")


def _local_quality(results: Results, setup: CbmZeroSetup, data_set: DataSet) -> None:
    """Tabulates how each method's top concepts for a photo were annotated (Table 3)."""
    methods = _compared(results, setup, data_set)["methods"]
    ours = {name: method["local"] for name, method in methods.items()}
    results.tables.append(_beside_the_papers("Method", ours, printed.LOCAL))


def _present_encoders(results: Results, setup: CbmZeroSetup) -> list[str]:
    """Returns the encoders that load, and records each wanted or used one as a need."""
    wanted = [need.what for need in setup.wanted_encoders]
    results.needs += map(setup.encoder_need, dict.fromkeys([*wanted, *setup.encoders]))
    return [name for name in setup.encoders if setup.encoder_need(name).present]


def _encoder_quality(results: Results, setup: CbmZeroSetup, data_set: DataSet) -> None:
    """Tabulates how each encoder's top concepts for a photo were annotated (Table A.1)."""
    ours = {}
    for name in _present_encoders(results, setup):
        benchmark = setup.encoded(data_set, name)
        assert benchmark.certainty is not None
        ours[name] = bottlenecks.composition(
            benchmark.task.cosines(benchmark.test), benchmark.certainty
        )
    results.tables.append(_beside_the_papers("Encoder", ours, printed.ENCODERS))


def _contrasts(results: Results, setup: CbmZeroSetup, data_set: DataSet) -> None:
    """Shows two classes' leading concepts, and those that tell them apart (Figure 4)."""
    contrast = setup.compared(data_set)["contrast"]
    if not contrast["is_wanted"]:
        pair = " and ".join(printed.PAIRS[data_set.name])
        results.departures.append(f"{data_set.title}: the most alike classes stand in for {pair}.")
    results.examples += [
        Illustration(title, bars=bars) for title, bars in contrast["charts"].items()
    ]


def _examples(kind: str, results: Results, setup: CbmZeroSetup, data_set: DataSet) -> None:
    """Shows the local explanations of a few test photos of one kind (Figures A.5 to A.13)."""
    photos = data_set.test_photos(setup.benchmark(data_set))
    results.departures.append(_OWN_PHOTOS)
    for example in setup.compared(data_set)["examples"][kind]:
        pictures = [open_photo(photos[example["row"]])] if example["row"] in photos else []
        title = f"Predicted: {example['prediction']}"
        text = f"Test image {example['row']}, labelled {example['label']}."
        results.examples.append(Illustration(title, pictures, text, example["bars"]))


def _sweep(results: Results, setup: CbmZeroSetup, data_set: DataSet, sweep: sweeps.Sweep) -> None:
    """Runs one of `coe evaluate`'s sweeps, and adds its rows to those of the other data sets."""
    swept = sweeps.run_sweeps(setup.cache, {data_set.title: sweep})
    results.departures.append(sweeps.DEPARTURE)
    for table in swept.tables:
        _join(results, [{"Data set": data_set.title} | row for row in table.rows])
    results.plots += swept.plots


def _powers(results: Results, setup: CbmZeroSetup, data_set: DataSet) -> None:
    """Runs the sweep over the power t on a data set (Figure A.2)."""
    _sweep(results, setup, data_set, sweeps.over_powers(as_fit_data(setup.benchmark(data_set))))


def _penalties(results: Results, setup: CbmZeroSetup, data_set: DataSet) -> None:
    """Runs the sweep over the penalty λ on a data set (Figure A.3)."""
    results.departures.append("The values of λ around 2/d are ours.")
    _sweep(results, setup, data_set, sweeps.over_penalties(as_fit_data(setup.benchmark(data_set))))


def _encoders(results: Results, setup: CbmZeroSetup, data_set: DataSet) -> None:
    """Runs the sweep over the encoders that load, on a data set (Figure A.4)."""
    results.departures.append("The black box stays the same. Only the concepts' encoder changes.")
    names = _present_encoders(results, setup)
    by_encoder = {name: as_fit_data(setup.encoded(data_set, name)) for name in names}
    _sweep(results, setup, data_set, sweeps.over_encoders(by_encoder))


def _departures(setup: CbmZeroSetup, data_set: DataSet) -> list[str]:
    """Lists the departures from the paper that hold for every measurement on a data set."""
    benchmark, title = setup.benchmark(data_set), data_set.title
    train, test = benchmark.task.train, benchmark.test
    sizes = f"{len(train.labels):,} training and {len(test.labels):,} test images"
    if benchmark.task.classes != data_set.classes:
        sizes += f", from {benchmark.task.classes} of its {data_set.classes} classes"
    departures = [f"{title}: {sizes}."]
    if data_set.arrays:
        departures.append(f"{title}: the encoder and the black box are those that made its arrays.")
    elif (encoder := setup.encoders[0]) != next(iter(printed.ENCODERS)):
        departures.append(
            f"{title}: the encoder is {without_folders(encoder)}, and not CLIP ViT-L/14."
        )
    if not bottlenecks.suits_the_paper(benchmark):
        departures.append(
            f"{title}: the encoder's cosines are often negative, unlike CLIP's. Their fifth power "
            "keeps the sign, and so stresses the worst matches too."
        )
    if data_set.is_annotated and not data_set.has_image_annotations and not data_set.arrays:
        departures.append(
            f"{title}: with no annotations by image, the targets are each class's attributes. "
            "Those are also the validity table, so X-Factuality shows only how much of that "
            "survives a method, and cannot be compared with the paper's."
        )
    return departures


def items(data: Path, workdir: Path, encoders: Sequence[str] | None = None) -> list[PaperItem]:
    """Lists the CBM-zero paper's tables and figures, each with its needs and how it is run."""
    setup, sets = CbmZeroSetup(workdir, encoders), data_sets(data)
    every, encoded = " ".join(sets), " ".join(name for name in sets if name != "cub")

    def item(number: str, title: str, claim: str, names: str, step: Step) -> PaperItem:
        """Makes an item that runs `step` on each present data set among the words of `names`."""
        wanted = [sets[name] for name in names.split()]
        needs = {data_set: _need(data_set, step) for data_set in wanted}

        def run_on(results: Results, data_set: DataSet) -> None:
            """Notes a data set's departures and its need of an encoder, and runs the step on it."""
            results.departures += _departures(setup, data_set)
            if not data_set.arrays:
                results.needs.append(setup.encoder_need(setup.wanted_encoders[0].what))
            step(results, setup, data_set)

        def run(results: Results) -> None:
            """Runs the step on each data set that is present, and notes any failure."""
            for data_set in wanted:
                if needs[data_set].present:
                    results.attempt(data_set.title, functools.partial(run_on, results, data_set))

        compares_encoders = step in (_encoders, _encoder_quality)
        models = setup.wanted_encoders if compares_encoders else setup.wanted_encoders[:1]
        has_photos = any(not data_set.arrays for data_set in wanted)
        return PaperItem(
            number, title, claim, [*needs.values(), *(models if has_photos else ())], run
        )

    def local(number: str, name: str, kind: str = "any") -> PaperItem:
        """Makes the item for a figure of local explanations on one data set."""
        title = f"Local explanations on {sets[name].title}"
        if kind != "any":
            title += f", {kind}"
        claim = "It shows the ten largest contributions for a few photos."
        return item(f"Figure {number}", title, claim, name, functools.partial(_examples, kind))

    best = "CBM-zero keeps the black box's accuracy, and has the best X-Factuality"
    return [
        PaperItem("Figure 1", "The idea", _DIAGRAM),
        PaperItem("Figure 2", "The method", _DIAGRAM),
        item(
            "Table 1",
            "Accuracy and X-Factuality on general data sets",
            f"{best} except on CIFAR-100.",
            "cifar10 cifar100 imagenet",
            _scores,
        ),
        item(
            "Table 2",
            "Accuracy and X-Factuality on fine-grained data sets",
            f"{best} except on AwA2.",
            "cub awa2 food101",
            _scores,
        ),
        item(
            "Figure 3",
            "Accuracy against X-Factuality, with its spread over the classes",
            "CBM-zero lies nearest the top right corner on five of six data sets.",
            every,
            _trade_off,
        ),
        item(
            "Table 3",
            "Local explanations beside each photo's annotations",
            "A third of CBM-zero's top ten are definitely present, twice the next method's share.",
            "cub",
            _local_quality,
        ),
        item(
            "Figure 4",
            "Two classes' concepts, and what tells them apart",
            "Shape tells hamburgers from hot dogs, colour oranges from lemons, and stripes zebras "
            "from horses.",
            " ".join(printed.PAIRS),
            _contrasts,
        ),
        item(
            "Figure A.1",
            "X-Factuality against k, with its spread over the classes",
            "It extends Tables 1 and 2 to other k.",
            every,
            _curves,
        ),
        item(
            "Table A.1",
            "Encoders' cosines beside each photo's annotations",
            "No CLIP model finds CUB's attributes: at most a tenth of its top ten are definitely "
            "present.",
            "cub",
            _encoder_quality,
        ),
        item("Figure A.2", "The power t", "t = 5 is best on every data set.", encoded, _powers),
        item(
            "Figure A.3",
            "The penalty λ",
            "λ = 2/d is generally best, and the choice matters little.",
            every,
            _penalties,
        ),
        item("Figure A.4", "The encoder", "CLIP ViT-L/14 is always best.", encoded, _encoders),
        local("A.5", "cifar10"),
        local("A.6", "cifar100"),
        local("A.7", "cub"),
        local("A.8", "awa2"),
        local("A.9", "food101"),
        *(local(f"A.{number}", "imagenet", kind) for number, kind in enumerate(KINDS, 10)),
    ]


def _need(data_set: DataSet, step: Step) -> Need:
    """Returns what a step needs of a data set. Some also need its photos or their annotations."""
    need, folder = data_set.need, data_set.folders[0]
    if step in (_local_quality, _encoder_quality):
        return Need(
            f"{need.what}, with annotations by image",
            need.present and data_set.has_image_annotations,
            f"Unpack the whole data set as {folder}/ under --data, with images.txt and "
            "attributes/image_attribute_labels.txt.",
        )
    if step is _encoders and data_set.arrays:
        how = f"Other encoders need the photos in {folder}/, in place of arrays.npz."
        return Need(f"{need.what}, as photos", False, how)
    return need
