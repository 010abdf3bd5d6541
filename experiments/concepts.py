"""Makes a concept bank in WORKDIR/bank, which later commands in that work folder use.

coe concepts --source=conceptnet --path=assertions.csv.gz --class_names=classes.txt --workdir=run/
coe concepts --source=llm --llm_model=gpt-4o --class_names=classes.txt --workdir=run/
coe concepts --source=llm --llm_model=gpt-4o --concepts=bank.txt --images=photos/ --workdir=run/
coe concepts --source=cub --path=CUB_200_2011/ --workdir=run/
coe concepts --source=vocabulary --images=photos/ --workdir=run/
"""

from absl import flags

from .launching.app import launch
from .options import shared, values
from .pipelines.concepts.builtin_bank import MIN_SIZE
from .pipelines.resolving import BANK_SOURCES

shared.takes(*shared.OF_THE_MODEL, shared.CONCEPTS, *shared.OF_THE_ENDPOINT)

_SOURCE = flags.DEFINE_enum("source", "vocabulary", BANK_SOURCES, "Where concepts come from.")
_PATH = flags.DEFINE_string("path", None, "ConceptNet's dump, or the CUB or AwA folder.")
_SIZE = flags.DEFINE_integer("size", MIN_SIZE, "How many words to take from the vocabulary.", 1)


def main() -> None:
    """Makes a bank from the chosen source, and prints its size and its files."""
    source = _SOURCE.value
    where = f"with --source={source}"
    shared.refuse([_PATH] if source in ("vocabulary", "llm") else [], where)
    shared.refuse([] if source == "vocabulary" else [_SIZE], where)
    shared.refuse([] if source == "llm" else [shared.CONCEPTS, *shared.OF_THE_ENDPOINT], where)
    made, files = values.open_run().make_bank(
        source,
        images=shared.IMAGES.value,
        path=_PATH.value,
        size=_SIZE.value,
        endpoint=values.endpoint() if source == "llm" else None,
        concepts=shared.CONCEPTS.value,
    )
    validity = f"; validity: {made.labelled_by}" if made.labelled_by else ""
    print(f"{len(made.concepts)} concepts{validity}", *files, sep="\n")


if __name__ == "__main__":
    launch(main)
