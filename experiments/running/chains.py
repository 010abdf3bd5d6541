"""Carries out a request for an atlas or for explanations."""

from typing import Any

from bridge.assumptions import assume, note
from bridge.errors import UnsupportedArchitectureError
from bridge.photos.decoding import open_photo
from bridge.progress import logger

from ..inputs.folders import list_photos
from ..language.backend import Backend
from ..pipelines.audit.what_if import WhatIfs
from ..pipelines.chain.atlas import Atlas
from ..pipelines.chain.building import AtlasBuilder, OpenAtlas
from ..pipelines.concepts.explainer import ConceptExplainer
from ..pipelines.concepts.from_photos import PhotoFitter
from ..pipelines.explanation import Explanation, explain_photos
from ..pipelines.folder import WorkFolder
from ..pipelines.intake.intake import take_in, take_in_share
from ..pipelines.model import OpenModel
from ..pipelines.requests import AtlasRequest, ExplainRequest
from ..pipelines.resolving import check_known_photos
from ..workdir.staleness import ATLAS, AUDIT, FIT, UNKNOWN, model_digests
from .fits import fit_of, table_digests


def build_atlas(
    folder: WorkFolder, request: AtlasRequest, backend: Backend, circuit: str | None = None
) -> tuple[OpenModel, OpenAtlas]:
    """Surveys the probe photos, and stores the atlas as the work folder's.

    Also returns the model, which those photos may have shown should be read otherwise.
    """
    intake = take_in(folder.open_model(request.model), request)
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
    intake = take_in_share(folder.open_model(request.model), request)
    probes = intake.dataset.train.shard(*shard)
    count = AtlasBuilder(intake.model).prepare(probes, request.options, backend)
    folder.accept(request, intake)
    return count


def current_atlas(
    folder: WorkFolder,
    model: OpenModel,
    request: AtlasRequest,
    backend: Backend,
    circuit: str | None = None,
) -> tuple[OpenModel, OpenAtlas]:
    """Opens the work folder's atlas. If it has none that is current, builds one."""
    builder, stored, options = AtlasBuilder(model), folder.stored_atlas(), request.options
    is_current = (
        stored is not None
        and builder.is_of_this_model(stored.index)
        and options.preset == folder.remembered().atlas.preset
        and not folder.changed_inputs(stored.made_from)
    )
    if stored is not None and is_current:
        return model, builder.open(
            stored.index, backend, options.preset, circuit, stored=stored, store=folder.store_atlas
        )
    check_known_photos(request.images, folder.path)
    logger.info("There is no current atlas; surveying the photos in %s for one.", request.images)
    return build_atlas(folder, request, backend, circuit)


def _keep_new_words(folder: WorkFolder, atlas: Atlas) -> None:
    """Saves the atlas if it has changed, as when an explanation has described channels.

    It does not if that would drop the descriptions of another describer.
    """
    stored, now = folder.stored_atlas(), atlas.stored()
    has_other_words = stored and stored.describer != now.describer and stored.channels
    if not has_other_words and stored != now:
        atlas.save()


def _provenance(
    folder: WorkFolder, request: ExplainRequest, model: OpenModel, built_on: list[str]
) -> dict[str, Any]:
    """Returns an explanation's record of its origin: the photos, request and inputs' digests.

    `built_on` lists the work folder's results that it uses.
    """
    remembered = folder.remembered()
    digests = model_digests(model.to_remember)
    digests |= {name: remembered.digests.get(name, UNKNOWN) for name in built_on}
    photos = remembered.images, remembered.probe_images if ATLAS in built_on else None
    images = ", ".join(dict.fromkeys(filter(None, photos))) or None
    return {"images": images, "request": request.to_json(), "digests": digests}


def explain(folder: WorkFolder, request: ExplainRequest, backend: Backend) -> list[Explanation]:
    """Explains every readable photo, with the work folder's fit, atlas and audit."""
    photos, model = list_photos(request.images), folder.open_model(request.model)
    # Neither a photo that cannot be read nor a typo should wait for the atlas.
    if len(photos) == 1:
        open_photo(photos[0].path)
    if fit_of(folder, model, quietly=True) is None and not request.chain:
        raise ValueError(f"{folder.path} holds no fit, so there is only the chain to explain by.")
    for name in (request.label, request.against):
        if name is not None:
            model.classes().index(name)
    folder.remember(request.memory.after, model)

    opened = None
    if request.chain:
        try:
            model, opened = current_atlas(folder, model, request.atlas, backend, request.circuit)
            note(opened.index.assumptions)
        except UnsupportedArchitectureError as error:
            if folder.stored_fit() is None:
                raise
            assume(f"Explaining by concepts alone. {error}")
    fit, models, classes = fit_of(folder, model), model.cached, model.classes()
    suspects = folder.suspects(model.classifier.fingerprint)
    built_on = [name for name, used in ((FIT, fit), (ATLAS, opened), (AUDIT, suspects)) if used]
    explanations = explain_photos(
        model.to_explain(request.images, photos, request.label),
        models,
        concepts=ConceptExplainer(fit, PhotoFitter(models), models.cells) if fit else None,
        against=None if request.against is None else classes.index(request.against),
        chains=opened.chains if opened else None,
        what_ifs=WhatIfs(suspects, models, classes.names),
        judge=request.judge,
        provenance=_provenance(folder, request, model, built_on),
    )
    if not explanations:
        raise ValueError("None of the images can be read.")
    if opened is not None:
        _keep_new_words(folder, opened.atlas)
    return explanations
