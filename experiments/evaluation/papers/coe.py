"""Reproduces the tables and figures of the CoE supplement, and those it cites from the paper."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence

from bridge.progress import spread

from ...language.protocols import RUBRIC
from ...workdir.paths import without_folders
from .. import judging, ratings
from ..entropies import COUNTED, Described, compare_entropies
from ..results import Illustration, Need, Plot, Results, ResultTable
from .coe_setup import FULL, VIT, CoeSetup
from .items import PaperItem

TITLE = (
    "CoE: Chain-of-Explanation via Automatic Visual Concept Circuit Description and "
    "Polysemanticity Quantification"
)
_UNKNOWN = "This list is made from the supplement, which does not say what it holds."
_OWN_WORDS = "The wording is ours. It follows the paper's rules."
_BASELINE = "Single labels, chosen as CLIP-Dissect does, stand in for MILAN's descriptions."
_SHOWN_CHANNELS, _SHOWN_PHOTOS, _SHOWN_ATOMS = 5, 4, 6
_RATERS = Need(
    "Ratings by people",
    False,
    "Send raters the pages of Figures S6 and S7, and give the files that they save as --ratings.",
)
_OWN_MODELS = [
    Need(
        f"A classifier trained on {name}",
        False,
        "Run coe evaluate --experiment=judge --preset=paper --backend=openai with that model and "
        "its photos.",
    )
    for name in ("Places365", "chest X-rays")
]

WriteStudy = Callable[[ratings.RatingStudy], object]


class _ItemRunner:
    """Runs the CoE paper's items. Each public method fills in the `Results` of one item."""

    def __init__(
        self, setup: CoeSetup, clip: str, rating_files: Sequence[str], write_study: WriteStudy
    ):
        self._setup, self._clip, self._rating_files = setup, clip, rating_files
        self._write_study, self.hosted = write_study, getattr(setup.backend, "model", None)

    def _described(self, results: Results, model: str, ranking: str = "relevance") -> Described:
        """Returns a model's described channels, and notes the departures from the paper."""
        setup = self._setup
        described, probes = setup.described(model, ranking)
        assert setup.probes is not None
        source = "/".join(setup.probes.parts[-2:])
        results.departures.append(
            f"The probes are {probes:,} photos of {source}; the paper has ImageNet's 50,000."
        )
        results.departures.append(COUNTED)
        if setup.sizes.channels:
            results.departures.append(
                f"At most {setup.sizes.channels} channels a layer are described."
            )
        if setup.sizes.masks != FULL.masks:
            results.departures.append(
                "Patches are cut by the layer's map, not the pixels' heatmap."
            )
        if self.hosted is None:
            results.departures.append(
                "An encoder with a fixed vocabulary describes the patches, in place of GPT-4o. Its "
                "CPE cannot be compared with the paper's, only with its own."
            )
        else:
            results.departures.append(f"The language model is {self.hosted}, with our own prompts.")
        return described

    def _main(self, results: Results) -> str:
        """Returns the deepest model that loads, and notes a departure if it is not ResNet-152."""
        model = self._setup.main_model
        if model is None:
            raise ValueError("None of the models can be loaded. Name others with --models.")
        results.needs.append(self._setup.model_need(self._setup.models[-1]))
        if "resnet152" not in model:
            results.departures.append(f"The model is {without_folders(model)}, and not ResNet-152.")
        return model

    def _present(self, results: Results, models: Sequence[str]) -> list[str]:
        """Returns those of the models that load, and records each model as a need."""
        results.needs += map(self._setup.model_need, models)
        return [model for model in models if self._setup.model_need(model).present]

    def along_channels(self, version: str, results: Results) -> None:
        """Plots one version of CPE along each layer's channels (Figures 3 and S3)."""
        described = self._described(results, self._main(results))
        columns = "Layer", "Channels", "Padded", "Clustered", "Naive"
        rows = [{name: row[name] for name in columns} for row in described.layer_rows()]
        results.tables.append(ResultTable("", "", rows))
        results.plots.append(described.along_channels(version)._replace(name=""))

    def clustering(self, results: Results) -> None:
        """Shows one channel's atoms before and after synonyms are clustered (Figure S1)."""
        by_layer = self._described(results, self._main(results)).by_layer()
        last = [*by_layer.values()][-1]
        channel = max(
            last, key=lambda entry: sum(len(meaning.synonyms) for meaning in entry.meanings)
        )
        results.departures.append("The channel is the last layer's with the most merged atoms.")
        counts = Counter(itertools.chain(*channel.patch_atoms))
        naive = [(atom, count / counts.total()) for atom, count in counts.most_common()]
        merged = [
            (" = ".join([m.atom, *m.synonyms]), m.count / counts.total()) for m in channel.meanings
        ]
        where = f"{channel.layer}, channel {channel.channel}"
        results.examples += [
            Illustration(f"{where}: naive", text=f"CPE {channel.naive_cpe:.3f}", bars=naive),
            Illustration(
                f"{where}: clustered", text=f"CPE {channel.clustered_cpe:.3f}", bars=merged
            ),
        ]

    def atom_counts(self, results: Results) -> None:
        """Reports each layer's atoms per channel, before and after clustering (Figure S2)."""
        rows = self._described(results, self._main(results)).layer_rows()
        columns, layers = ("Atoms", "After clustering"), [row["Layer"] for row in rows]
        table = [{name: row[name] for name in ("Layer", "Channels", *columns)} for row in rows]
        series = {name: (layers, [row[name] for row in rows]) for name in columns}
        results.tables.append(ResultTable("", "", table))
        results.plots.append(Plot("", "Layer", "Distinct atoms a channel", series))

    def _compare(
        self, results: Results, models: Sequence[str], rankings: Sequence[str]
    ) -> list[Plot]:
        """Adds a table of CPE by model and ranking, and returns the plots by model and by layer."""
        wanted = itertools.product(self._present(results, models), rankings)
        compared = compare_entropies({pair: self._described(results, *pair) for pair in wanted})
        results.tables += [table for table in compared.tables[:1] if table.rows]
        return [plot._replace(name="") for plot in compared.plots if plot.series]

    def depths(self, results: Results) -> None:
        """Plots mean CPE against the model's depth, for each ranking (Figure S4)."""
        rankings = ["relevance", "activation"]
        if self._setup.annotations.exists():
            rankings.append("mutual_information")
        results.plots += self._compare(results, self._setup.models, rankings)[:1]

    def architectures(self, resnet: str, results: Results) -> None:
        """Plots CPE by layer for a ResNet and for CLIP's image tower (Figure S5)."""
        results.plots += self._compare(results, [resnet, self._clip], ["relevance"])[1:]

    def channels(self, results: Results) -> None:
        """Shows the patches and atoms of a few channels, from low CPE to high (Table S4)."""
        model = self._main(results)
        ordered = sorted(self._described(results, model).channels, key=lambda entry: entry.cpe or 0)
        atlas = self._setup.study(model, "relevance").atlas
        for entry in (*spread(ordered[:-1], _SHOWN_CHANNELS - 1), ordered[-1]):
            patches = [patch.masked() for patch in atlas.patches(entry.layer, entry.channel)]
            likeliest = sorted(entry.meanings, key=lambda meaning: -meaning.probability)
            bars = [(meaning.atom, meaning.probability) for meaning in likeliest[:_SHOWN_ATOMS]]
            title = f"{entry.layer}, channel {entry.channel}: CPE {entry.cpe:.3f}"
            text = "" if entry.name else "No word was shown to fit these patches."
            results.examples.append(Illustration(title, patches, text, bars))

    def _cases(
        self, results: Results, model: str, count: int, paper: int = 0
    ) -> list[judging.JudgedCase]:
        """Returns up to `count` explained and judged photos, and notes the departures.

        `paper` is the number of photos that the paper uses.
        """
        self._described(results, model)
        cases, source = self._setup.cases(model, count), self._setup.labelled
        assert source is not None
        size = f"; the paper has {paper} of ImageNet's" if len(cases) < paper else ""
        results.departures.append(f"{len(cases)} photos of {'/'.join(source.parts[-2:])}{size}.")
        if self.hosted is None:
            results.departures.append(
                "The captioner and the filter are local, and a template narrates."
            )
        return cases

    def explanations(self, methods: Sequence[str], results: Results) -> None:
        """Shows a few photos' explanations by each of `methods` (Tables S8 and S9)."""
        if len(methods) > 1:
            results.departures.append(_BASELINE)
        for case in self._cases(results, self._main(results), _SHOWN_PHOTOS):
            for method in methods:
                title = f"{method}: {case.prediction}, labelled {case.label}"
                results.examples.append(Illustration(title, [case.picture], case.texts[method]))

    def judged(self, model: str | None, results: Results) -> None:
        """Tabulates the judge's scores on `model`, or else the main one (Tables S6 and S7)."""
        results.departures.append(_BASELINE)
        models = self._present(results, [model]) if model else [self._main(results)]
        for name in models:
            cases = self._cases(results, name, self._setup.sizes.samples, FULL.samples)
            results.tables += judging.judge_results(cases, str(self.hosted)).tables

    def rating_page(self, page: str, results: Results) -> None:
        """Writes the pages for raters, and shows the first question of one (Figures S6 and S7)."""
        model, sizes = self._main(results), self._setup.sizes
        cases = self._cases(results, model, sizes.rated, FULL.rated)
        channels = self._described(results, model).channels
        atlas = self._setup.study(model, "relevance").atlas
        blinded = ratings.blinded_study(atlas, channels, cases, sizes.pairs)
        self._write_study(blinded)
        text = f"Send raters evaluation/ratings/rate-{page}.html, and not the key beside it."
        if page == "channels":
            results.departures.append(f"{sizes.pairs} pairs, and none of MILAN's channels.")
            results.examples.append(
                Illustration("The first pair", [*itertools.chain(*blinded.pairs[0]["rows"])], text)
            )
        else:
            results.departures.append(_BASELINE)
            results.examples.append(
                Illustration("The first photo", [blinded.cases[0]["picture"]], text)
            )

    def rated(self, table: str, results: Results) -> None:
        """Adds the named table of scores from the raters' saved files (Tables 2 and 4)."""
        key = self._setup.workdir / "evaluation" / "ratings" / "key.json"
        agreed = ratings.agreement(key, self._rating_files)
        results.departures.append("The departures of Figures S6 and S7 hold here too.")
        results.tables += [candidate for candidate in agreed.tables if candidate.name == table]
        if not results.tables:
            results.needs.append(_RATERS)


def _prompt(name: str, results: Results) -> None:
    """Shows the text of one of our prompts, by its name in `prompts` (Tables S1 to S3)."""
    from ...language.endpoint import prompts

    results.departures.append(_OWN_WORDS)
    results.examples.append(Illustration("Our prompt", text=getattr(prompts, name)))


def _rubric(results: Results) -> None:
    """Tabulates the criteria by which explanations are scored (Table S5)."""
    results.departures.append(_OWN_WORDS)
    rows = [{"Criterion": name.capitalize(), "Scores": text} for name, text in RUBRIC.items()]
    results.tables.append(ResultTable("", "", rows))


def items(
    setup: CoeSetup, clip: str, rating_files: Sequence[str], write: WriteStudy
) -> list[PaperItem]:
    """Lists the CoE paper's tables and figures, each with its needs and the step that runs it."""
    steps, bound = _ItemRunner(setup, clip, rating_files, write), functools.partial
    how = "Put ImageNet's validation photos, in class folders, in imagenet/val under --data."
    probes = Need("Probe photos", setup.probes is not None, how)
    labelled = Need("Labelled photos", setup.labelled is not None, how)
    hosted = Need(
        "A hosted judge",
        steps.hosted is not None,
        "Give --backend=openai --llm_model=gpt-4o. The local judge shares its encoder with the "
        "filter that it would judge, so it is not used here.",
    )
    annotated = Need(
        "The probes' annotations",
        setup.annotations.exists(),
        "For mutual information, put a table of images and concepts in --data/annotations.csv.",
    )
    raters, main = _RATERS._replace(present=bool(rating_files)), setup.wanted(setup.models[-1])
    resnet = next((model for model in setup.models if "resnet50" in model), setup.models[-1])

    def item(
        number: str,
        title: str,
        claim: str,
        run: Callable[[Results], None],
        required: Sequence[Need] = (probes,),
        others: Sequence[Need] = (main,),
    ) -> PaperItem:
        """Makes an item that runs only if all its `required` needs are present."""
        can_run = all(need.present for need in required)
        return PaperItem(number, title, claim, [*required, *others], run if can_run else None)

    def prompt(number: str, task: str, name: str) -> PaperItem:
        """Makes the item for a table that shows a prompt."""
        claim = "It gives the prompt's template."
        return PaperItem(
            f"Table {number}", f"The prompt for {task}", claim, (), bound(_prompt, name)
        )

    both, judged = (probes, labelled), (probes, labelled, hosted)
    return [
        *(PaperItem(n, "In the main paper", _UNKNOWN) for n in ("Figure 1", "Figure 2", "Table 1")),
        item(
            "Figure 3",
            "CPE along the channels",
            "Stages 1 and 4 are the least polysemantic.",
            bound(steps.along_channels, "cpe"),
        ),
        PaperItem("Table 3", "In the main paper", _UNKNOWN),
        prompt("S1", "describing a channel", "DESCRIBE"),
        prompt("S2", "narrating a circuit", "NARRATE_BY_CHANNEL"),
        prompt("S3", "judging an explanation", "JUDGE"),
        item(
            "Figure S1",
            "One channel's atoms, before and after clustering",
            "Synonyms such as barrier and fence merge, and CPE falls.",
            steps.clustering,
        ),
        item(
            "Figure S2",
            "Atoms a channel, by layer",
            "Clustering removes 3.5 on average. It leaves 18.3 in stage 3, the most, and 12.7 in "
            "stage 4, the fewest.",
            steps.atom_counts,
        ),
        item(
            "Figure S3",
            "CPE without padding, along the channels",
            "Some channels with few, evenly shared atoms get a CPE of 1.",
            bound(steps.along_channels, "clustered_cpe"),
        ),
        item(
            "Figure S4",
            "CPE against the model's depth, by ranking",
            "By activation it falls with depth, and by relevance it does not. It is lowest by "
            "mutual information.",
            steps.depths,
            others=[annotated, *map(setup.wanted, setup.models)],
        ),
        item(
            "Figure S5",
            "ResNet-50 beside CLIP's image tower",
            "CLIP's is the more polysemantic. Both are lowest in stage 4.",
            bound(steps.architectures, resnet),
            others=[setup.wanted(resnet), setup.wanted(clip)],
        ),
        item(
            "Table S4",
            "Channels, from low CPE to high",
            "Their patches look more mixed as CPE rises.",
            steps.channels,
        ),
        PaperItem("Table S5", "The criteria", "Three criteria, each from 0 to 2.", (), _rubric),
        item(
            "Figure S6",
            "The page for comparing channels",
            "Each of 300 pairs was compared by three people.",
            bound(steps.rating_page, "channels"),
            both,
        ),
        item(
            "Figure S7",
            "The page for rating explanations",
            "Three explanations of each of 100 photos were rated by three people.",
            bound(steps.rating_page, "explanations"),
            both,
        ),
        item(
            "Table 2",
            "People's agreement with CPE",
            "They agree on 75% of the pairs.",
            bound(steps.rated, "pairs"),
            [raters],
            (),
        ),
        item(
            "Table 4",
            "People's scores for explanations",
            "CoE beats the baseline, and CoE without filtering, on all three criteria.",
            bound(steps.rated, "explanations"),
            [raters],
            (),
        ),
        item(
            "Table S6",
            "The judge's scores on other models",
            "Out of 6, CoE against its baseline scores 4.92 to 3.48 on ViT-B/16, 5.04 to 3.12 on "
            "Places365, and 5.31 to 4.73 on chest X-rays.",
            bound(steps.judged, VIT),
            judged,
            [setup.wanted(VIT), *_OWN_MODELS],
        ),
        item(
            "Table S7",
            "The judge's scores beside single labels",
            "Out of 6, CoE scores 5.06, and CLIP-Dissect's labels 3.31.",
            bound(steps.judged, None),
            judged,
        ),
        item(
            "Table S8",
            "Explanations of right and wrong predictions",
            "Nearly all their concepts are related to the photo.",
            bound(steps.explanations, ["CoE"]),
            both,
        ),
        item(
            "Table S9",
            "Explanations beside the baseline's",
            "The baseline names things that the photo lacks, and CoE does not.",
            bound(steps.explanations, ["Single labels", "CoE"]),
            both,
        ),
    ]
