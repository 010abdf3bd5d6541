"""Carries out a request for an atlas."""

from bridge.progress import logger

from ..language.backend import Backend
from ..pipelines.chain.building import AtlasBuilder, OpenAtlas
from ..pipelines.folder import WorkFolder
from ..pipelines.intake.intake import take_in, take_in_share
from ..pipelines.model import OpenModel
from ..pipelines.requests import AtlasRequest
from ..pipelines.resolving import check_known_photos
from .fits import table_digests


def build_atlas(
    folder: WorkFolder, request: AtlasRequest, backend: Backend, circuit: str | None = None
) -> tuple[OpenModel, OpenAtlas]:
    """Surveys the probe photos, and stores the atlas as the work folder's.

    Also returns the model, which those photos may have shown should be read otherwise.
    """
    model = folder.open_model(request.model)
    model.check_rivals("An atlas")
    intake = take_in(model, request)
    builder, options = AtlasBuilder(intake.model), request.options
    tables = table_digests(folder, {"annotations": options.annotations})
    probes = intake.dataset.train.sample(request.most_probes)
    index = builder.build(probes, options, intake.provenance(request, tables))
    folder.accept(request, intake, tables)
    stored = folder.stored_atlas()
    opened = builder.open(
        index, backend, options.preset, circuit, stored=stored, store=folder.store_atlas
    )
    opened.atlas.save()
    return intake.model, opened


def survey_share(
    folder: WorkFolder, request: AtlasRequest, backend: Backend, shard: tuple[int, int]
) -> int:
    """Caches what an atlas needs of every nth photo. Returns how many could be read."""
    model = folder.open_model(request.model)
    model.check_rivals("An atlas")
    intake = take_in_share(model, request)
    probes = intake.dataset.train.shard(*shard)
    count = AtlasBuilder(intake.model).prepare(probes, request.options, backend)
    folder.accept(request, intake)
    return count


def stored_atlas(
    folder: WorkFolder,
    model: OpenModel,
    request: AtlasRequest,
    backend: Backend,
    circuit: str | None = None,
) -> OpenAtlas | None:
    """Opens the work folder's atlas, if it is current, of this model, and as the request has it."""
    builder, stored, options = AtlasBuilder(model), folder.stored_atlas(), request.options
    if stored is None or not builder.is_of_this_model(stored.index):
        return None
    if options != folder.remembered().atlas or folder.changed_inputs(stored.made_from):
        return None
    return builder.open(
        stored.index, backend, options.preset, circuit, stored=stored, store=folder.store_atlas
    )


def current_atlas(
    folder: WorkFolder,
    model: OpenModel,
    request: AtlasRequest,
    backend: Backend,
    circuit: str | None = None,
) -> tuple[OpenModel, OpenAtlas]:
    """Opens the work folder's atlas. If it has none that is current, builds one."""
    if opened := stored_atlas(folder, model, request, backend, circuit):
        return model, opened
    check_known_photos(request.images, folder.path)
    logger.info("There is no current atlas; surveying the photos in %s for one.", request.images)
    return build_atlas(folder, request, backend, circuit)
