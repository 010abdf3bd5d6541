"""Makes a concept bank in WORKDIR/bank, which later commands in that work folder use.

coe concepts --source=conceptnet --path=assertions.csv.gz --class_names=classes.txt --workdir=run/
coe concepts --source=llm --llm_model=gpt-4o --class_names=classes.txt --workdir=run/
coe concepts --source=cub --path=CUB_200_2011/ --workdir=run/
coe concepts --source=vocabulary --images=photos/ --workdir=run/
"""

from absl import flags

from bridge.banks.attributes import awa_bank, cub_bank
from bridge.banks.bank import SIMILARITY_MODEL, Bank
from bridge.banks.builtin import MIN_SIZE, vocabulary_bank
from bridge.banks.conceptnet import conceptnet_bank
from bridge.inputs.classes import class_key
from bridge.inputs.folders import list_splits
from bridge.language.client import Client
from bridge.language.text_models import SentenceEncoder
from bridge.models.lazy import require_bridge
from bridge.workspace import Workspace

from .launch import launch
from .options import endpoint, model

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


def _classes(space: Workspace) -> list[str]:
    """The given names; else those of the class folders, by the model's names if there is one."""
    if names := space.settings.get("class_names"):
        return names
    images = model.IMAGES.value or space.settings.get("images")
    photos = list_splits(images)[0] if images else []
    folders = sorted({photo.folder for photo in photos if photo.folder})
    if not space.settings.get("model"):
        return [class_key(folder) for folder in folders]
    classes = space.classes(photos)
    outputs = sorted(set(space.labels(classes, photos)) - {-1}) or range(len(classes))
    return [classes.names[output] for output in outputs]


def _bank(space: Workspace) -> Bank:
    source = _SOURCE.value
    if source in ("conceptnet", "cub", "awa") and not _PATH.value:
        raise ValueError(f"--source={source} needs --path.")
    if source in ("cub", "awa"):
        return {"cub": cub_bank, "awa": awa_bank}[source](_PATH.value or "")
    classes = _classes(space)
    if source == "vocabulary":
        photos = list_splits(space.inherit("images", model.IMAGES.value))[0]
        return Bank(vocabulary_bank(space, photos, classes, _SIZE.value), source)
    if not classes:
        raise ValueError(
            "Name the classes with --class_names, --model, or class folders in --images."
        )
    embed = SentenceEncoder(space.cache, SIMILARITY_MODEL)
    if source == "conceptnet":
        return conceptnet_bank(_PATH.value or "", classes, embed)
    require_bridge("openai")
    from bridge.banks.generated import generated_bank

    return generated_bank(Client(endpoint.endpoint(), space.cache), classes, embed)


def main() -> None:
    space = model.open_workspace()
    bank = _bank(space)
    files = bank.write(space.folder / "bank")
    space.remember(concepts=bank.concepts, **space.located(images=model.IMAGES.value))
    print(
        f"{len(bank.concepts)} concepts"
        + (f"; validity: {bank.labelled_by}" if bank.labelled_by else "")
    )
    print("\n".join(map(str, files)))


if __name__ == "__main__":
    launch(main)
