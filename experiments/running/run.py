"""Defines `Run`, the Python entry point, which has a method for each command."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from bridge.assumptions import noting
from bridge.encoders import check_encoder
from bridge.models.hardware import use_hardware
from bridge.photos.sources import Images
from bridge.progress import logger
from coe_jax.files import PathLike

from ..inputs.banks.bank import Bank
from ..inputs.classes import ClassChoice
from ..inputs.folders import list_photos, paths_of
from ..inputs.lists import Names, name_list, read_classes
from ..language.backend import Backend
from ..language.endpoint.backend import Endpoint
from ..language.local.backend import LocalBackend
from ..pipelines.arguments import (
    AtlasArguments,
    AuditArguments,
    FitArguments,
    ModelArguments,
    QuestionArguments,
)
from ..pipelines.audit.findings import Answer, Audit
from ..pipelines.audit.repair import Repair
from ..pipelines.chain.atlas import Atlas
from ..pipelines.concepts.builtin_bank import MIN_SIZE
from ..pipelines.concepts.maps import ConceptMaps, concept_maps
from ..pipelines.concepts.named import ConceptFit
from ..pipelines.display import Table
from ..pipelines.explanation import Explanation
from ..pipelines.folder import WorkFolder
from ..pipelines.hosts import turn_in
from ..pipelines.resolving import Resolver
from ..reports.site import follow_results
from ..workdir.staleness import notice
from . import audits, banks, chains, explanations, fits
from .sweeps import Sweep, share_of

Job = Mapping[str, Any] | FitArguments
Method = TypeVar("Method", bound=Callable)


def _command(method: Method) -> Method:
    """Makes a method wait for its turn in the work folder, and note its own assumptions.

    It stops at once if a user's file is in the way. A shard of a job does not wait.
    """

    @functools.wraps(method)
    def checked(self: "Run", *args: Any, **kwargs: Any) -> Any:
        with turn_in(self.workdir, kwargs.get("shard", (0, 1))), noting():
            return method(self, *args, **kwargs)

    return cast(Method, checked)


def _check_one_photo(path: str, advice: str = "") -> None:
    """Raises if a path is a folder, or a table of several photos."""
    if Path(path).is_dir():
        raise ValueError(f"{path} is a folder{advice}.")
    if (count := len(list_photos(path))) > 1:
        raise ValueError(f"{count} photos were given, in place of one{advice}.")


class Run:
    """A classifier and its work folder. Every method computes only what the folder lacks.

    Settings that are left out are those of the last call in this folder. An empty text, such as
    `validity=""`, clears one. The folder's pages follow each fit, audit and atlas that is stored.

    Args:
        workdir: Where results and the cache go.
        model: "timm:NAME", "torchvision:NAME", "hf:NAME_OR_FOLDER", "python:MODULE:FACTORY",
            "open_clip:ARCHITECTURE:WEIGHTS", an `nn.Module`, or a function that returns one. A
            module is copied, never changed.
        checkpoint: Fine-tuned weights for that architecture, with any number of classes.
        preprocess: From a PIL image to a tensor, in place of the model's own. Or changes to that,
            as in "size=128 mean=0.5 std=0.5".
        weights: The part of the checkpoint that is the model, if it holds more.
        levels: For photos of more than 8 bits, "BLACK:WHITE", or "each" for every photo's own.
        class_names: The model's classes in output order, as a list or a file.
        encoder: "hf:NAME" or "open_clip:ARCHITECTURE:WEIGHTS". SigLIP by default.
        trust_encoder: Uses its built-in words even if it cannot tell the classes by their names.
        batch_size: Images per pass; by default 8 on a CPU and 64 on a GPU.
        logits: The key or position of the output that holds the class scores, if there are several.
        outputs: What the last layer gives: "exclusive" classes, as at first; "independent" labels;
            or the "values" of a regression. The last two can be fitted and explained.
        multi_label: If the outputs are independent labels, the one to explain. The model then
            has two classes, such as "no rust" and "rust".
        device: Where torch runs: "auto", "cpu", "cuda" or "cuda:N". Like `precision`, it holds
            for the whole process.
        precision: Of the encoder and the captioner: "float32", "bfloat16", or "auto" for whichever
            is faster.
    """

    def __init__(
        self,
        workdir: PathLike,
        model: Any = None,
        *,
        checkpoint: PathLike | None = None,
        preprocess: Any = None,
        class_names: Names | None = None,
        encoder: str | None = None,
        trust_encoder: bool | None = None,
        batch_size: int | None = None,
        logits: str | int | None = None,
        outputs: str | None = None,
        multi_label: str | int | None = None,
        device: str | None = None,
        precision: str | None = None,
        weights: str | None = None,
        levels: str | None = None,
    ):
        use_hardware(device, precision)
        if encoder:
            check_encoder(encoder)
        given = ModelArguments(
            model=model,
            checkpoint=checkpoint,
            preprocess=preprocess,
            class_names=None if class_names is None else name_list(class_names, read_classes),
            encoder=encoder,
            trust_encoder=trust_encoder,
            batch_size=batch_size,
            logits=logits,
            outputs=outputs,
            multi_label=multi_label,
            weights=weights,
            levels=levels,
        )
        self.folder = WorkFolder(workdir, given, on_change=follow_results)
        self.workdir: Path = self.folder.path

    def __repr__(self) -> str:
        return f"<Run in {self.workdir}>"

    @_command
    def extract(
        self,
        images: Images | None = None,
        concepts: Names | None = None,
        *,
        shard: tuple[int, int] = (0, 1),
    ) -> int:
        """Caches features and embeddings. Returns the number of images that could be read.

        Args:
            images: As for `fit`.
            concepts: A bank to embed as well.
            shard: `(i, n)` takes every nth image from the ith, so that jobs can share a folder.
        """
        resolver = Resolver(self.folder)
        bank = None if concepts is None else resolver.bank(concepts)
        request, options = resolver.photos(images, bank), resolver.settings.fit_options
        intake, count = fits.extract_share(resolver.model(), request, shard, options)
        if bank is not None:
            intake.model.extractor.texts(intake.model.encoder, bank.names[shard[0] :: shard[1]])
        self.folder.accept(request, intake)
        return count

    @_command
    def features(self, images: Images) -> tuple[list[str], np.ndarray]:
        """Returns the names of the readable photos, and their features, for use with `coe_jax`.

        Args:
            images: A folder, or one photo.
        """
        resolver = Resolver(self.folder)
        photos, models = list_photos(resolver.located(images)), resolver.model().cached
        rows, keys = models.extract(paths_of(photos))
        return [photos[row].name for row in rows], models.features(keys)

    def fit(
        self,
        images: Images | None = None,
        concepts: Names | None = None,
        *,
        annotations: PathLike | None = None,
        classes: ClassChoice | None = None,
        test_images: Images | None = None,
        validity: PathLike | None = None,
        validity_threshold: float | None = None,
        **options: Any,
    ) -> ConceptFit:
        """Fits CBM-zero, and writes `model.npz` and `metrics.json`.

        Args:
            images: A flat folder, class folders, or `train` and `val` or `test` folders of those;
                a CSV file of paths and labels; or photos in memory. See docs/data.md.
            concepts: The concept bank, as a list or a file. By default the last one used here,
                or else one chosen from the built-in vocabulary.
            annotations: A table of concept values per image or class, in place of the encoder.
            classes: The classes to explain, or "all". By default those of the class folders.
            test_images: Photos to score the fit on, if they are not inside `images`.
            validity: A table of the concepts that hold for each class, for X-Factuality.
            validity_threshold: The least weight in that table that counts as valid; at first 0.
            **options: `preset`, `penalty`, `l1_ratio`, `shrinkage`, `concepts_per_class`, `solver`,
                `steps`, `seed` and `outputs` of `coe_jax.fit`; `power`, for the paper's targets
                on whole photos; `places`, to insist on or forgo learning from regions; and
                `resamples`, for error bars. Naming a preset resets the others.
        """
        given = dataclasses.replace(
            FitArguments.of(options),
            images=images,
            concepts=concepts,
            annotations=annotations,
            classes=classes,
            test_images=test_images,
            validity=validity,
            validity_threshold=validity_threshold,
        )
        return self.fit_job(given)

    def fit_arrays(
        self,
        arrays: PathLike | Mapping[str, Any],
        concepts: Names | None = None,
        *,
        classes: ClassChoice | None = None,
        validity: PathLike | None = None,
        validity_threshold: float | None = None,
        **options: Any,
    ) -> ConceptFit:
        """Fits CBM-zero as `fit` does, but from arrays that you already have.

        Args:
            arrays: An `.npz` file, a folder of `.npy` or `.npz` shards, or a mapping, with
                the keys listed in docs/formats.md.
            concepts: The concepts' names, if the arrays lack them.
            classes: The classes to explain; by default all.
            validity: As for `fit`.
            validity_threshold: As for `fit`.
            **options: As for `fit`.
        """
        given = dataclasses.replace(
            FitArguments.of(options),
            arrays=arrays,
            concepts=concepts,
            classes=classes,
            validity=validity,
            validity_threshold=validity_threshold,
        )
        return self.fit_job(given)

    @_command
    def fit_each(self, jobs: Sequence[Job], *, shard: tuple[int, int] = (0, 1)) -> Table:
        """Fits each job that is not done, keeps the fits under `fits`, and returns `list_jobs`.

        A job that fails does not stop the others. With several hosts, all must call this.

        Args:
            jobs: Each holds arguments of `fit` and perhaps a `checkpoint`, or of `fit_arrays`.
                Photos and arrays are given by their paths.
            shard: `(i, n)` takes the ith of n shares, so that processes can divide the jobs.
        """
        Sweep(self.folder).run(share_of([*map(FitArguments.of, jobs)], *shard))
        return self.list_jobs(jobs, shard=shard)

    def list_jobs(self, jobs: Sequence[Job], *, shard: tuple[int, int] = (0, 1)) -> Table:
        """Lists each job with its last `status`, "done" or why not, and its `folder` in `fits`.

        Args:
            jobs: As for `fit_each`, and so is `shard`.
        """
        share = share_of([*map(FitArguments.of, jobs)], *shard)
        return Table(
            {**job.given(), "status": record.status, "folder": record.folder}
            for job, record in zip(share, Sweep(self.folder).records(share), strict=True)
        )

    @_command
    def fit_job(self, job: Job) -> ConceptFit:
        """Fits one job, and stores it as the work folder's own fit.

        With several hosts, all must call this.

        Args:
            job: As for `fit_each`.
        """
        given = FitArguments.of(job)
        if given.checkpoint or given.outputs:  # later calls are about this model too
            model = self.folder.given.for_job(given)
            self.folder = WorkFolder(self.workdir, model, on_change=follow_results)
        return fits.fit_own(self.folder, Resolver(self.folder).fit(given))

    @_command
    def make_bank(
        self,
        source: str = "vocabulary",
        *,
        images: Images | None = None,
        path: PathLike | None = None,
        size: int = MIN_SIZE,
        endpoint: Endpoint | None = None,
        concepts: Names | None = None,
    ) -> tuple[Bank, list[Path]]:
        """Writes a concept bank to `bank`, for later fits here. Returns it, and its files.

        Args:
            source: "vocabulary", "conceptnet", "llm", "cub" or "awa".
            images: As for `fit`. The vocabulary's words are chosen by these photos.
            path: ConceptNet's dump, or the CUB or AwA folder.
            size: How many words to take from the vocabulary.
            endpoint: The language model that "llm" asks.
            concepts: A bank for "llm" to rate, in place of one that it proposes.
        """
        request = Resolver(self.folder).new_bank(source, images, path, size, concepts)
        return banks.make_bank(self.folder, request, endpoint)

    def load_fit(self) -> ConceptFit:
        """Reads the work folder's fit. Raises if there is none, and warns if it is out of date."""
        return fits.with_notice(self.folder, fits.required(self.folder, self.folder.stored_fit()))

    @_command
    def concept_maps(self, image: Images, concepts: Sequence[str] | None = None) -> ConceptMaps:
        """Maps where each concept acts in a photo, as (concepts, rows, columns).

        The maps lie over the photo as the model sees it.

        The array's `method` says how to read it. With "exact", for a model that averages a
        spatial map, a map's mean is the concept's score. With "relevance", for any other, it
        shows which places the score draws on, and takes one backward pass per concept.

        Args:
            image: The photo.
            concepts: Their names; by default all of the fit's, in its order.
        """
        resolver = Resolver(self.folder)
        model = resolver.model()
        fit = fits.required(self.folder, fits.fit_of(self.folder, model))
        _check_one_photo(path := resolver.located(image))
        (key,) = model.extractor.identify(paths_of(list_photos(path)))
        return concept_maps(fit, model.cached.cells, model.extractor.require(key), concepts)

    @_command
    def audit(
        self,
        images: Images | None = None,
        *,
        classes: ClassChoice | None = None,
        test_images: Images | None = None,
        subject: PathLike | None = None,
        metadata: PathLike | None = None,
        decisions: PathLike | None = None,
    ) -> Audit:
        """Audits the model for shortcuts, and writes `audit.json`.

        It finds the cues that each class may rest on, and tries each on other photos.

        Args:
            images: As for `fit`. Give the training photos too: that is where a cue was learnt.
            classes: The classes to audit, or "all". A fit's choice does not count here.
            test_images: Photos to count errors on, if they are not inside `images`.
            subject: Where each photo's subject is: a table of boxes, or a folder of masks.
            metadata: A table of what else is known of each photo, such as its site or device.
            decisions: The `decisions.json` that the audit's page saves.
        """
        given = AuditArguments(
            images=images,
            test_images=test_images,
            classes=classes,
            subject=subject,
            metadata=metadata,
            decisions=decisions,
        )
        return audits.audit(self.folder, Resolver(self.folder).audit(given))

    def load_audit(self) -> Audit:
        """Reads the work folder's audit, with the answers so far. Raises if there is none."""
        if (audit := self.folder.stored_audit()) is None:
            raise ValueError(f"{self.workdir} holds no audit; run coe audit first.")
        if outdated := notice(self.folder.changed_inputs(audit.made_from)):
            logger.warning("%s", outdated)
        return audit

    @_command
    def ask(
        self,
        images: Images | None = None,
        *,
        phrase: str | None = None,
        examples: Images | None = None,
        edit: Callable | str | None = None,
        example_masks: PathLike | None = None,
    ) -> Answer:
        """Asks whether the model relies on a thing, which is given in one of three ways.

        The answer joins the work folder's audit, which is run first if there is none of these
        photos. Later audits ask the question again.

        Args:
            images: As for `audit`.
            phrase: Words for the thing, such as "water".
            examples: From 4 to 32 photos that have it.
            edit: A function that puts it into a PIL image, or "python:MODULE:FUNCTION".
            example_masks: Where it lies in the examples: a folder of masks, or a table of boxes.
        """
        resolver = Resolver(self.folder)
        given = QuestionArguments(
            phrase=phrase, examples=examples, edit=edit, example_masks=example_masks
        )
        return audits.ask(self.folder, resolver.ask(images, resolver.question(given)))

    @_command
    def forget(
        self,
        *,
        phrase: str | None = None,
        examples: Images | None = None,
        edit: Callable | str | None = None,
    ) -> Audit:
        """Drops a question that was asked, and audits again without it.

        Args:
            phrase: As it was given to `ask`, and so are `examples` and `edit`.
        """
        resolver = Resolver(self.folder)
        given = QuestionArguments(phrase=phrase, examples=examples, edit=edit)
        return audits.audit(self.folder, resolver.forget(resolver.question(given)))

    @_command
    def repair(
        self,
        finding: int | None = None,
        output: PathLike | None = None,
        *,
        concept: str | None = None,
        channel: str | int | None = None,
        examples: Images | None = None,
    ) -> Repair:
        """Writes a checkpoint with a mended last layer, and `repair.json`.

        That layer ignores a finding, a concept or a channel, or has learnt from a few new photos.
        A repair that fails its own check writes no checkpoint, and raises `RepairFailedError`.

        Args:
            finding: A position in the audit's findings. Without `examples`, the default is 0, if
                that is a suspect.
            output: A new `.safetensors` or `.pt` file; by default one in the work folder.
            concept: One of the fit's concepts, in place of a finding.
            channel: "LAYER:NUMBER", or the number of one of the last layer's inputs.
            examples: A few photos from where the model fails, labelled as `images` are.
        """
        request = Resolver(self.folder).repair(finding, concept, channel, examples, output)
        return audits.repair(self.folder, request)

    @_command
    def atlas(
        self,
        images: Images | None = None,
        *,
        layers: Sequence[str] | None = None,
        ranking: str | None = None,
        masks: str | None = None,
        annotations: PathLike | None = None,
        backend: Backend | None = None,
        preset: str | None = None,
    ) -> Atlas:
        """Finds every channel's patches, and writes `atlas.json`. Describes nothing yet.

        Args:
            images: The probe photos; the more varied, the better.
            layers: Module names. By default a CNN's stages, or four of a transformer's MLPs.
            ranking: "relevance" (the default), "activation" or "mutual_information"; or
                "gradient", for a model that no relevance rules cover.
            masks: "layer" (the default) takes a patch from the layer's own map. "heatmap" takes
                it from the pixels' relevance, as the paper does, at one more pass per patch.
            annotations: The table of concepts that "mutual_information" needs.
            backend: `LocalBackend()`, the default, an `Endpoint` or a `CustomBackend`.
            preset: "paper" is the paper's method, for this atlas and the explanations from it:
                see docs/chain.md. Naming a preset resets `ranking` and `masks`.
        """
        given = AtlasArguments(
            images=images,
            layers=layers,
            ranking=ranking,
            masks=masks,
            annotations=annotations,
            preset=preset,
        )
        request = Resolver(self.folder).atlas(given)
        _, opened = chains.build_atlas(self.folder, request, backend or LocalBackend())
        return opened.atlas

    @_command
    def survey(
        self,
        images: Images | None = None,
        *,
        shard: tuple[int, int] = (0, 1),
        layers: Sequence[str] | None = None,
        ranking: str | None = None,
        masks: str | None = None,
        annotations: PathLike | None = None,
        backend: Backend | None = None,
        preset: str | None = None,
    ) -> int:
        """Does `atlas`'s per-image work for one shard. Returns the number of readable images.

        Args:
            images: As for `atlas`, and so are `layers`, `ranking`, `masks`, `annotations`,
                `backend` and `preset`.
            shard: `(i, n)` takes every nth image from the ith, so that jobs can share a folder.
        """
        given = AtlasArguments(
            images=images,
            layers=layers,
            ranking=ranking,
            masks=masks,
            annotations=annotations,
            preset=preset,
        )
        request = Resolver(self.folder).atlas(given)
        return chains.survey_share(self.folder, request, backend or LocalBackend(), shard)

    @_command
    def load_atlas(self, backend: Backend | None = None) -> Atlas:
        """Opens the atlas that explanations use, or builds one from the known photos if need be.

        Args:
            backend: As for `atlas`.
        """
        resolver = Resolver(self.folder)
        model, request = resolver.model(), resolver.known_atlas()
        self.folder.remember(resolver.settings, model)
        _, opened = chains.current_atlas(self.folder, model, request, backend or LocalBackend())
        return opened.atlas

    @_command
    def explain(
        self,
        image: Images,
        *,
        label: str | int | None = None,
        against: str | int | None = None,
        chain: bool = True,
        judge: bool = False,
        backend: Backend | None = None,
        circuit: str | None = None,
        preset: str | None = None,
        layers: Sequence[str] | None = None,
        ranking: str | None = None,
    ) -> Explanation:
        """Explains one photo's prediction. A fit, an atlas and an audit add to it, if they exist.

        Args:
            image: The photo.
            label: Its true class. By default that of its folder, if that names a class. Among
                independent labels or values, it names the one to explain.
            against: A class to set the prediction against. By default the label if the model
                is wrong, and otherwise the runner-up.
            chain: Whether to trace a circuit too.
            judge: Whether the back end also scores the narrative.
            backend: `LocalBackend()`, the default, an `Endpoint` or a `CustomBackend`.
            circuit: "grown" traces a wrong prediction against its label, and adds channels until
                removing them matters. "paper" keeps each layer's leaders for the prediction.
                By default it follows the preset.
            preset: As for `atlas`, which is built for it if the work folder has photos.
            layers: As for `atlas`. An atlas of other layers is left out.
            ranking: Likewise.
        """
        request = Resolver(self.folder).explain(
            image,
            label=label,
            against=against,
            chain=chain,
            judge=judge,
            circuit=circuit,
            traced=AtlasArguments(layers=layers, ranking=ranking, preset=preset),
        )
        _check_one_photo(request.images, "; use explain_all")
        return explanations.explain(self.folder, request, backend or LocalBackend())[0]

    @_command
    def explain_all(
        self,
        images: Images,
        *,
        label: str | int | None = None,
        against: str | int | None = None,
        chain: bool = True,
        judge: bool = False,
        backend: Backend | None = None,
        circuit: str | None = None,
        preset: str | None = None,
        layers: Sequence[str] | None = None,
        ranking: str | None = None,
    ) -> list[Explanation]:
        """Explains every readable photo in a folder.

        Args:
            images: The folder. The other arguments are as for `explain`.
        """
        request = Resolver(self.folder).explain(
            images,
            label=label,
            against=against,
            chain=chain,
            judge=judge,
            circuit=circuit,
            traced=AtlasArguments(layers=layers, ranking=ranking, preset=preset),
        )
        return explanations.explain(self.folder, request, backend or LocalBackend())
