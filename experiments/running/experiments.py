"""Runs the experiment that the arguments of `coe evaluate` name, and stores its results."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bridge.assumptions import note
from bridge.progress import logger
from coe_jax.bottleneck import EXCLUSIVE

from ..evaluation import benchmark, bottlenecks, controls, entropies, judging, ratings, sweeps
from ..evaluation.chain_study import ChainStudy
from ..evaluation.comparison import of_every_image
from ..evaluation.results import Results
from ..inputs.classes import folder_classes
from ..inputs.dataset import PhotoSet
from ..inputs.folders import Splits
from ..inputs.labels import distinct_labels, readings
from ..inputs.lists import read_concepts
from ..inputs.tables import name_key
from ..language.backend import Backend
from ..pipelines.arguments import AtlasArguments, FitArguments
from ..pipelines.concepts.data import FitData
from ..pipelines.concepts.fitting import Pictures, fit_data
from ..pipelines.concepts.from_arrays import array_data
from ..pipelines.folder import WorkFolder
from ..pipelines.intake.intake import take_in
from ..pipelines.model import OpenModel
from ..pipelines.requests import Memory, PhotosRequest
from ..pipelines.resolving import Resolver, atlas_options, overridden
from ..reports.experiments import write_results, write_study
from ..workdir.models import LazyEncoder
from ..workdir.names import BANK_FILE
from ..workdir.records import to_plain
from ..workdir.settings import AtlasOptions, FitInputs, FitOptions
from ..workdir.staleness import BANK, Digests, file_input, model_digests
from .fits import open_job, table_digests

EXPERIMENTS = (
    "methods",
    "sweeps",
    "controls",
    "cpe",
    "descriptions",
    "judge",
    "ratings",
    "agreement",
)
_SAMPLES = 50


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExperimentArguments:
    """The flags of `coe evaluate`, whose --help says what each means."""

    experiment: str
    # CBM-zero's experiments:
    fit: FitArguments
    mlp_hidden: int | None
    annotated: bool
    test_list: str | None
    certainty: str | None
    max_images: int | None
    stability: bool
    encoders: Sequence[str]
    # The chain's:
    atlas: AtlasArguments
    circuit: str | None
    models: Sequence[str]
    rankings: Sequence[str]
    channels: int | None
    samples: int | None
    rated: int | None
    pairs: int | None
    ratings: Sequence[str]


def _made_for_another_bank(path: Path) -> ValueError:
    """Builds the error for a table in the work folder that is not for the concepts in use."""
    flag = "test_list" if path.stem == "test" else path.stem
    return ValueError(
        f"{path} was made for another bank than the concepts in use. Give the right table as "
        f"--{flag}, or this one if it does hold for them."
    )


class _Experiment:
    """The runner of one experiment, with a public method for each name in `EXPERIMENTS`.

    It leaves the work folder's settings as they are.

    Attributes:
        origin: What its results are to name as their origin. It grows as inputs are read.
        digests: The digests of the files that have been read.
        of_the_folder: The digests of the model and the bank, if they are the work folder's own.
    """

    def __init__(self, folder: WorkFolder, given: ExperimentArguments, backend: Backend):
        self._folder, self._given, self._backend = folder, given, backend
        self._resolver, self._bank = Resolver(folder), folder.path / BANK_FILE
        self.origin: dict[str, Any] = {}
        self.digests: Digests = {}
        self.of_the_folder: Digests = {}

    def _table(self, given: Any, name: str) -> str | None:
        """Finds the given table, or else the one of that name in the work folder's bank."""
        path = self._bank.with_stem(name)
        if not given and path.exists():
            if not self._folder.remembered().uses_bank(str(self._bank)):
                raise _made_for_another_bank(path)
            given = path
        self.digests |= table_digests(
            self._folder, {f"{name} table": given and str(Path(given).absolute())}
        )
        return str(given) if given else None

    def _check_validity(self, concepts: Sequence[str]) -> None:
        """Raises if the bank's validity table is used, and lacks one of these concepts.

        Such a concept would be valid for no class.
        """
        table = self._bank.with_stem("validity")
        if not self._given.fit.validity and table.exists():
            known = {name_key(name) for name in read_concepts(self._bank)}
            if not known.issuperset(map(name_key, concepts)):
                raise _made_for_another_bank(table)

    def _note_model(self, model: OpenModel) -> None:
        """Adds a model to the origin, with its digests if it is the work folder's own."""
        note(model.classifier.assumptions)
        earlier = self.origin.get("model")
        names = [earlier, model.classifier.name] if earlier else [model.classifier.name]
        self.origin |= {
            "model": ", ".join(dict.fromkeys(names)),
            "checkpoint": model.settings.checkpoint,
        }
        digests, latest = model_digests(model.to_remember), self._folder.remembered().digests
        if digests.items() <= latest.items():
            self.of_the_folder |= digests

    def _splits(self, images: str, test_list: str | None) -> Splits:
        """Splits photos into training and test photos, and adds their path to the origin."""
        self.origin["images"] = images
        test_images: Any = self._given.fit.test_images
        return Splits(*benchmark.split_photos(images, test_images, test_list), [])

    def _labelled_photos(
        self, resolver: Resolver, images: str, splits: Splits
    ) -> tuple[OpenModel, PhotoSet]:
        """Labels some photos with a model's classes, as any command does."""
        model = resolver.model()
        request = PhotosRequest(
            model=model.settings, images=images, memory=Memory(resolver.settings)
        )
        model.check_rivals("An experiment")
        intake = take_in(model, request, splits)
        self.digests |= intake.digests
        self._note_model(intake.model)
        return intake.model, intake.dataset

    def _arrays(self) -> FitData:
        """Reads the data of --arrays, and records the file's path and digest."""
        fit, names = self._given.fit, self._folder.given.class_names
        if self._folder.given.outputs not in (None, EXCLUSIVE) or self._folder.given.multi_label:
            raise ValueError(
                "Experiments on arrays compare exclusive classes, and no other outputs."
            )
        inputs = {
            "array_concepts": fit.concepts,
            "array_classes": names and names.names,
            "validity": self._table(fit.validity, "validity"),
            "validity_threshold": fit.validity_threshold,
        }
        path = str(Path(str(fit.arrays)).expanduser().absolute())
        data = array_data(path, overridden(FitInputs(), inputs))
        self._check_validity(data.concepts)
        self.origin["arrays"] = path
        self.digests[file_input("arrays", path, self._folder.path)] = str(data.arrays_digest)
        return benchmark.checked(data)

    def _concepts(self) -> Sequence[str]:
        """Reads the given concepts, or else the work folder's, and adds the bank to the origin."""
        bank = self._resolver.bank(self._given.fit.concepts)
        if bank is None:
            raise ValueError(
                f"No bank was given (--concepts), and {self._folder.path} has none stored."
            )
        self._check_validity(bank.names)
        self.origin["bank"] = bank.file
        if self._given.fit.concepts is None and (
            latest := self._folder.remembered().digests.get(BANK)
        ):
            self.of_the_folder[BANK] = latest
        return bank.names

    def _photos(self) -> tuple[OpenModel, benchmark.Benchmark]:
        """Reads photos as a benchmark, with the user's model or a head that is trained here."""
        given, annotations = self._given, self._given.fit.annotations
        validity = self._table(given.fit.validity, "validity")
        if given.annotated and not (annotations := self._table(annotations, "annotations")):
            raise ValueError(
                "--annotated needs --annotations, or a bank from coe concepts that has them."
            )
        if validity is None:
            raise ValueError(
                "X-Factuality needs --validity, or a bank from coe concepts that has one."
            )
        concepts = () if annotations else self._concepts()
        images = self._resolver.images(given.fit.images)
        splits = self._splits(images, self._table(given.test_list, "test"))
        if given.mlp_hidden is None:
            model, dataset = self._labelled_photos(self._resolver, images, splits)
        else:
            model, self.origin["model"] = self._resolver.model(), "a trained head"
            labels = distinct_labels(splits.train + splits.test)
            reading = readings(folder_classes(splits.train), labels)[0]
            dataset = PhotoSet.labelled(images, splits.train, splits.test, reading)
        inputs = benchmark.PhotoBenchmark(
            dataset,
            concepts,
            validity,
            given.fit.validity_threshold or 0,
            annotations,
            self._table(given.certainty, "certainty"),
            given.mlp_hidden or 0,
        )
        self.origin["encoder"] = model.encoder.name
        classifier = model.classifier if given.mlp_hidden is None else None
        return model, benchmark.from_photos(inputs, model.extractor, model.encoder, classifier)

    def methods(self) -> Results:
        """Compares CBM-zero with its rivals."""
        if not self._given.fit.arrays:
            return bottlenecks.compare_methods(self._photos()[1], self._given.stability)
        data = self._arrays()
        sample = benchmark.from_arrays(data, self._given.max_images)
        results = bottlenecks.compare_methods(sample, self._given.stability)
        if sample.note:
            results.tables.append(of_every_image(fit_data(data, FitOptions())))
        return results

    def sweeps(self) -> Results:
        """Varies the power, the penalty and the encoder."""
        cache, others = self._folder.cache, self._given.encoders
        if self._given.fit.arrays:
            return sweeps.sweep_settings(cache, self._arrays(), {})
        model, photos = self._photos()
        by_encoder = {}
        for name in dict.fromkeys([model.encoder.name, *others]) if others else ():
            encoded = benchmark.with_encoder(photos, model.extractor, LazyEncoder(cache, name))
            by_encoder[name] = benchmark.as_fit_data(encoded)
        return sweeps.sweep_settings(cache, benchmark.as_fit_data(photos), by_encoder)

    def controls(self) -> Results:
        """Tests the fit that `coe fit` would make with these flags."""
        job = open_job(self._folder, self._resolver.fit(self._given.fit), is_own=False)
        self.origin |= job.data.provenance
        self.digests |= job.provenance["digests"]
        if job.pictures:
            self._note_model(self._resolver.model())
        pictures = job.pictures and Pictures(job.pictures.present)
        return controls.run_controls(job.data, lambda data: fit_data(data, job.options, pictures))

    def _study(self, name: str = "", ranking: str = "") -> tuple[ChainStudy, PhotoSet]:
        """Builds an atlas of the training photos. Also returns the test photos.

        Args:
            name: Another model than the work folder's.
            ranking: In place of --ranking.
        """
        given, resolver = self._given, self._resolver
        if name:
            arguments = dataclasses.replace(self._folder.given, model=name)
            resolver = Resolver(WorkFolder(self._folder.path, arguments))
        atlas = dataclasses.replace(given.atlas, ranking=ranking or given.atlas.ranking)
        if atlas.ranking != "mutual_information":
            atlas = dataclasses.replace(atlas, annotations=None)
        images = resolver.images(atlas.images, are_probes=True)
        model, dataset = self._labelled_photos(
            resolver, images, self._splits(images, given.test_list)
        )
        self.origin["encoder"] = model.encoder.name
        options = atlas_options(AtlasOptions(), atlas)
        study = ChainStudy(
            model, dataset.train, options, self._backend, given.channels, given.circuit
        )
        return study, dataset.test

    def cpe(self) -> Results:
        """Compares the Concept Polysemanticity Entropy (CPE) of some models and rankings."""
        described = {}
        for name in self._given.models or [""]:
            for ranking in self._given.rankings or [""]:
                study, _ = self._study(name, ranking)
                described[study.index.model, study.index.ranking] = study.described
        return entropies.compare_entropies(described)

    def descriptions(self) -> Results:
        """Scores how well the channels' words predict their responses to the test photos."""
        study, test = self._study()
        return study.descriptions(test)

    def _judged(self, cases: Sequence[judging.JudgedCase]) -> Results:
        """Tabulates the judge's scores for some cases, under the name of the back end's model."""
        return judging.judge_results(cases, getattr(self._backend, "model", "local"))

    def judge(self) -> Results:
        """Has the back end score three ways of naming a circuit's nodes."""
        study, test = self._study()
        return self._judged(study.cases(test, self._given.samples or _SAMPLES))

    def ratings(self) -> Results:
        """Does what `judge` does, and writes blinded pages on which people can do the same."""
        given = self._given
        study, test = self._study()
        count = given.samples or _SAMPLES
        cases = study.cases(test, count)
        rated = study.cases(test, given.rated) if given.rated else cases
        channels = entropies.described_sample(study.atlas, given.channels)
        blinded = ratings.blinded_study(study.atlas, channels, rated, given.pairs or count)
        pages = "\n".join(map(str, write_study(blinded, self._folder.path)))
        logger.info("Send raters these pages, and not the key beside them:\n%s", pages)
        return self._judged(cases)

    def agreement(self) -> Results:
        """Scores the files that raters have saved."""
        key = self._folder.path / "evaluation" / "ratings" / "key.json"
        return ratings.agreement(key, self._given.ratings)


def evaluate(folder: WorkFolder, given: ExperimentArguments, backend: Backend) -> tuple[str, Path]:
    """Runs an experiment, and stores it. Returns its tables as Markdown, and its page's path."""
    experiment = _Experiment(folder, given, backend)
    results = getattr(experiment, given.experiment)()
    folder.record(experiment.digests)
    digests = experiment.digests | experiment.of_the_folder
    made_from = experiment.origin | {"request": to_plain(given), "digests": digests}
    return write_results(results, folder.path, f"evaluation/{given.experiment}", made_from)
