"""Makes a concept bank in WORKDIR/bank, which later commands in that work folder use.

coe concepts --source=conceptnet --path=assertions.csv.gz --class_names=classes.txt --workdir=run/
coe concepts --source=llm --llm_model=gpt-4o --class_names=classes.txt --workdir=run/
coe concepts --source=cub --path=CUB_200_2011/ --workdir=run/
coe concepts --source=vocabulary --images=photos/ --workdir=run/
"""

from absl import flags

from bridge.errors import require_bridge

from .inputs.banks.attributes import awa_bank, cub_bank
from .inputs.banks.bank import SIMILARITY_MODEL, Bank
from .inputs.banks.conceptnet import conceptnet_bank
from .inputs.classes import UNLABELLED, class_key, folder_labels
from .inputs.folders import Photo, list_splits
from .language.endpoint.client import Client
from .language.text_models import SentenceEncoder
from .launch import launch
from .options import endpoint, model
from .pipelines.concepts.builtin_bank import MIN_SIZE, bank_without_model
from .pipelines.folder import WorkFolder

for group in (model, endpoint):
    flags.adopt_module_key_flags(group)

_SOURCE = flags.DEFINE_enum(
    "source",
    "vocabulary",
    ["vocabulary", "conceptnet", "llm", "cub", "awa"],
    "Where concepts come from.",
)
_PATH = flags.DEFINE_string("path", None, "ConceptNet's dump, or the CUB or AwA folder.")
_SIZE = flags.DEFINE_integer("size", MIN_SIZE, "How many words to take from the vocabulary.", 1)


def _classes(folder: WorkFolder) -> list[str]:
    """The given names; else those of the class folders, by the model's names if there is one."""
    settings = folder.settings
    if settings.class_names:
        return list(settings.class_names)
    photos: list[Photo] = []
    if model.IMAGES.value or settings.images:
        photos = list_splits(folder.images(model.IMAGES.value))[0]
    if not settings.model:
        return [class_key(name) for name in sorted({p.folder for p in photos if p.folder})]
    classes = folder.classes(photos)
    outputs = sorted(set(folder_labels(classes, photos)) - {UNLABELLED}) or range(len(classes))
    return [classes.names[output] for output in outputs]


def _bank(folder: WorkFolder) -> Bank:
    source = _SOURCE.value
    if source in ("conceptnet", "cub", "awa") and not _PATH.value:
        raise ValueError(f"--source={source} needs --path.")
    if source in ("cub", "awa"):
        return {"cub": cub_bank, "awa": awa_bank}[source](_PATH.value or "")
    classes = _classes(folder)
    if source == "vocabulary":
        photos = list_splits(folder.images(model.IMAGES.value))[0]
        words = bank_without_model(
            photos, classes, _SIZE.value, extractor=folder.extractor, encoder=folder.encoder
        )
        return Bank(words, source)
    if not classes:
        raise ValueError(
            "Name the classes with --class_names, --model, or class folders in --images."
        )
    embed = SentenceEncoder(folder.cache, SIMILARITY_MODEL)
    if source == "conceptnet":
        return conceptnet_bank(_PATH.value or "", classes, embed)
    require_bridge("openai")
    from .pipelines.concepts.generated_bank import generated_bank

    return generated_bank(Client(endpoint.endpoint(), folder.cache), classes, embed)


def main() -> None:
    folder = model.open_folder()
    images = folder.images(model.IMAGES.value) if model.IMAGES.value else folder.settings.images
    bank = _bank(folder)
    made_from = {"path": _PATH.value, "model": folder.settings.model, "images": images}
    files = bank.write(folder.path, made_from)
    folder.remember(concepts=tuple(bank.concepts), concepts_file=str(files[0]), images=images)
    print(
        f"{len(bank.concepts)} concepts"
        + (f"; validity: {bank.labelled_by}" if bank.labelled_by else "")
    )
    print("\n".join(map(str, files)))


if __name__ == "__main__":
    launch(main)
