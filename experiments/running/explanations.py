"""Carries out a request for explanations, with whatever the work folder already holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bridge.assumptions import assume, note
from bridge.errors import UnsupportedArchitectureError
from bridge.photos.decoding import open_photo
from coe_jax.bottleneck import EXCLUSIVE

from ..inputs.classes import UNLABELLED
from ..inputs.folders import Photo, list_photos, paths_of
from ..language.backend import Backend, Context
from ..language.local.backend import word_scorer
from ..language.local.competence import Competence
from ..language.local.scoring import WordScorer
from ..pipelines.audit.what_if import WhatIfs
from ..pipelines.cause.examining import Examiner
from ..pipelines.cause.known import KnownPhotos
from ..pipelines.chain.building import AtlasBuilder, OpenAtlas
from ..pipelines.chain.explainer import ChainExplainer
from ..pipelines.concepts.explainer import ConceptExplainer
from ..pipelines.explaining import PhotoExplainer
from ..pipelines.explaining_outputs import OutputExplainer
from ..pipelines.explanation import Explanation
from ..pipelines.folder import WorkFolder
from ..pipelines.intake.intake import take_in_share
from ..pipelines.intake.outputs import with_used_outputs
from ..pipelines.intake.pictures import try_pictures
from ..pipelines.model import OpenModel
from ..pipelines.requests import ExplainRequest, PhotosRequest
from ..workdir.hashing import digest
from ..workdir.staleness import ATLAS, AUDIT, FIT, PHOTOS, UNKNOWN, file_input, model_digests
from .chains import current_atlas, stored_atlas
from .fits import fit_of


def _known_photos(
    folder: WorkFolder, model: OpenModel, request: ExplainRequest
) -> KnownPhotos | None:
    """Opens the work folder's training photos, or else its probe photos, if it has either."""
    settings = request.memory.after
    if (images := settings.images or settings.probe_images) is None:
        return None
    if not Path(images).exists():
        assume("The work folder's photos have moved, so none are shown beside this one.", images)
        return None
    listing = PhotosRequest(model=model.settings, images=images, memory=request.memory)
    content = settings.digests.get(file_input(PHOTOS, images, folder.path))
    return KnownPhotos(
        model.cached,
        lambda: take_in_share(model, listing).dataset.train,
        key=digest(content or images, model_digests(model.to_remember)),
        kind="training photos" if settings.images else "probe photos",
    )


def _context(model: OpenModel, keys: Sequence[str], known: KnownPhotos | None) -> Context:
    """Builds a back end's context without an atlas. The explained photos stand in for its probes.

    The encoder is tested on the known photos, or else on the explained ones.
    """

    def classes() -> dict[str, int]:
        tested = {photo.key: photo.label for photo in known.overall()} if known else {}
        return tested or dict.fromkeys(keys, UNLABELLED)

    return Context(model.cached, keys, Competence(model.cached, model.classes().names, classes))


def _atlas(
    folder: WorkFolder, model: OpenModel, request: ExplainRequest, backend: Backend
) -> tuple[OpenModel, OpenAtlas | None]:
    """Opens the work folder's atlas, if it has a current one. One is built only if asked for."""
    if request.builds_atlas:
        return current_atlas(folder, model, request.atlas, backend, request.circuit)
    opened = stored_atlas(folder, model, request.atlas, backend, request.circuit)
    if opened is None and folder.stored_atlas() is not None:
        assume("The work folder's atlas does not suit this explanation, and is left out.")
    return model, opened


def _chains_without_atlas(
    model: OpenModel,
    request: ExplainRequest,
    backend: Backend,
    context: Context,
    scorer: WordScorer,
) -> ChainExplainer | None:
    """Builds the explainer of circuits, unless the model cannot be traced."""
    builder, steps = AtlasBuilder(model), backend.open(context)
    try:
        return builder.without_atlas(request.atlas.options, steps, scorer, request.circuit)
    except UnsupportedArchitectureError as error:
        assume(f"There is no circuit. {error}")
        return None


def _keep_new_words(folder: WorkFolder, opened: OpenAtlas) -> None:
    """Saves the atlas if the explanations have described further channels.

    It does not if that would drop the descriptions of another describer.
    """
    stored = folder.stored_atlas()
    if stored is None or not opened.atlas.has_news_for(stored):
        return
    if not stored.channels or stored.describer == opened.chains.steps.describer.name:
        opened.atlas.save()


def _provenance(
    folder: WorkFolder, request: ExplainRequest, model: OpenModel, built_on: list[str]
) -> dict[str, Any]:
    """Returns an explanation's record of its origin: the photos, request and inputs' digests.

    `built_on` lists the work folder's results that it depends on.
    """
    remembered = folder.remembered()
    digests = model_digests(model.to_remember)
    digests |= {name: remembered.digests.get(name, UNKNOWN) for name in built_on}
    if compared := remembered.images or remembered.probe_images:
        name = file_input(PHOTOS, compared, folder.path)
        digests |= {name: remembered.digests[name]} if name in remembered.digests else {}
    photos = remembered.images, remembered.probe_images if ATLAS in built_on else None
    images = ", ".join(dict.fromkeys(filter(None, photos))) or None
    return {"images": images, "request": request.to_json(), "digests": digests}


def _explain_outputs(
    folder: WorkFolder,
    request: ExplainRequest,
    model: OpenModel,
    photos: list[Photo],
    backend: Backend,
) -> list[Explanation]:
    """Explains the independent labels or the values that a model gives some photos."""
    if request.against is not None or request.judge or request.circuit or request.builds_atlas:
        model.check_rivals("Setting classes against each other, or tracing a circuit,")
    fit, models, outputs = fit_of(folder, model), model.cached, model.classes()
    if not (keys := models.extract(paths_of(photos)).keys):
        raise ValueError("None of the images can be read.")
    needs_words = fit is None or fit.settings.get("encoder")
    explainer = OutputExplainer(
        models,
        outputs.names,
        model.output_kind,
        scorer=word_scorer(_context(model, keys, None), backend) if needs_words else None,
        concepts=ConceptExplainer(fit, models) if fit else None,
        chosen=None if request.label is None else outputs.index(request.label),
    )
    return explainer.explain(photos, _provenance(folder, request, model, [FIT] if fit else []))


def explain(folder: WorkFolder, request: ExplainRequest, backend: Backend) -> list[Explanation]:
    """Explains every readable photo, with the work folder's fit, atlas and audit if it has them."""
    photos, model = list_photos(request.images), folder.open_model(request.model)
    # Neither a photo that cannot be read nor a typo should wait for an atlas.
    if len(photos) == 1:
        open_photo(photos[0].path)
    model = with_used_outputs(model, photos if model.settings.class_names else [])
    try_pictures(model.cached, photos)
    fit_of(folder, model, quietly=True)
    for name in (request.label, request.against):
        if name is not None:
            model.classes().index(name)
    folder.remember(request.memory.after, model)
    if model.output_kind != EXCLUSIVE:
        return _explain_outputs(folder, request, model, photos, backend)

    opened = None
    if request.chain:
        model, opened = _atlas(folder, model, request, backend)
    fit, models, classes = fit_of(folder, model), model.cached, model.classes()
    dataset = model.to_explain(request.images, photos, request.label)
    if not (keys := models.extract(dataset.paths).keys):
        raise ValueError("None of the images can be read.")
    known, fingerprint = _known_photos(folder, model, request), model.classifier.fingerprint
    audit = folder.current_audit(fingerprint)
    suspects = folder.suspects(fingerprint) if audit else []

    chains, scorer = None, None
    if opened is not None:
        note(opened.index.assumptions)
        chains, scorer = opened.chains, opened.scorer
    elif request.chain or fit is None or fit.settings.get("encoder"):  # annotations need no encoder
        context = _context(model, keys, known)
        scorer = word_scorer(context, backend)
        if request.chain:
            chains = _chains_without_atlas(model, request, backend, context, scorer)

    explainer = PhotoExplainer(
        models,
        classes.names,
        Examiner(models, classes.names, scorer, known, suspects),
        concepts=ConceptExplainer(fit, models) if fit else None,
        chains=chains,
        what_ifs=WhatIfs(suspects, models, classes.names),
        against=None if request.against is None else classes.index(request.against),
        judge=request.judge,
        built_on=[name for name, used in ((FIT, fit), (ATLAS, opened), (AUDIT, audit)) if used],
    )
    depends_on = [name for name in explainer.built_on if name != AUDIT or suspects]
    explanations = explainer.explain(dataset, _provenance(folder, request, model, depends_on))
    if opened is not None:
        _keep_new_words(folder, opened)
    return explanations
