"""Carries out a request for a concept bank, and writes its files."""

from pathlib import Path

from bridge.errors import require_bridge

from ..inputs.banks.attributes import awa_bank, cub_bank
from ..inputs.banks.bank import SIMILARITY_MODEL, Bank
from ..inputs.banks.conceptnet import conceptnet_bank
from ..inputs.classes import UNLABELLED, folder_classes
from ..inputs.folders import list_splits
from ..language.endpoint.backend import Endpoint
from ..language.text_models import SentenceEncoder
from ..pipelines.concepts.builtin_bank import bank_without_model
from ..pipelines.folder import WorkFolder
from ..pipelines.intake.intake import take_in
from ..pipelines.model import OpenModel
from ..pipelines.requests import BankRequest, PhotosRequest


def _class_names(model: OpenModel, request: BankRequest) -> list[str]:
    """Lists the names of the classes that a bank is for.

    They are the given names, or else the class folders', under the model's names if there is a
    model. Without photos, they are all of the model's.
    """
    settings, images = model.settings, request.images
    if settings.class_names:
        return list(settings.class_names)
    if not settings.model:
        return folder_classes(list_splits(images).train).names if images else []
    if images is None:
        return model.classes().names
    photos = PhotosRequest(model=settings, images=images, memory=request.memory)
    train = take_in(model, photos).dataset.train
    outputs = sorted(set(train.labels.tolist()) - {UNLABELLED}) or train.outputs
    return [train.classes.names[output] for output in outputs]


def _from_language_model(
    folder: WorkFolder, request: BankRequest, classes: list[str], endpoint: Endpoint | None
) -> Bank:
    """Has a language model rate concepts for each class: the given ones, or ones it proposes."""
    if endpoint is None:
        raise ValueError('The source "llm" needs an endpoint.')
    require_bridge("openai")
    from ..language.endpoint.client import Client
    from ..pipelines.concepts.generated_bank import proposed_concepts, rated_bank

    client = Client(endpoint, folder.cache)
    if request.bank is not None:
        return rated_bank(client, classes, list(request.bank.names))
    embed = SentenceEncoder(folder.cache, SIMILARITY_MODEL)
    return rated_bank(client, classes, proposed_concepts(client, classes, embed))


def _new_bank(folder: WorkFolder, request: BankRequest, endpoint: Endpoint | None) -> Bank:
    """Builds a bank from the source that the request names."""
    if request.source in ("cub", "awa"):
        return {"cub": cub_bank, "awa": awa_bank}[request.source](str(request.path))
    model = folder.open_model(request.model)
    classes = _class_names(model, request)
    if request.source == "vocabulary":
        photos = list_splits(str(request.images)).train
        words = bank_without_model(photos, classes, request.size, model.extractor, model.encoder)
        return Bank(words, request.source)
    if not classes:
        raise ValueError("Name the classes: --class_names, --model, or class folders in --images.")
    if request.source == "conceptnet":
        embed = SentenceEncoder(folder.cache, SIMILARITY_MODEL)
        return conceptnet_bank(str(request.path), classes, embed)
    return _from_language_model(folder, request, classes, endpoint)


def make_bank(
    folder: WorkFolder, request: BankRequest, endpoint: Endpoint | None
) -> tuple[Bank, list[Path]]:
    """Writes a new bank, and remembers it for later fits. Also returns its files."""
    bank = _new_bank(folder, request, endpoint)
    made_from = {"path": request.path, "model": request.model.model, "images": request.images}
    files = bank.write(folder.path, made_from | {"request": request.to_json()})
    settings = request.memory.after
    folder.remember(settings.replace(concepts=tuple(bank.concepts), concepts_file=str(files[0])))
    folder.changed()
    return bank, files
