"""Caches a classifier's features and an encoder's embeddings, for `coe fit` to use.

coe extract --model=timm:resnet18.a1_in1k --images=photos/ --workdir=run/
"""

from .launching.app import launch
from .options import shared, values

shared.takes(*shared.OF_THE_MODEL, shared.CONCEPTS, *shared.OF_SHARDS)


def main() -> None:
    """Caches the photos, or one shard of them, and prints how many could be read."""
    run = values.open_run()
    count = run.extract(shared.IMAGES.value, shared.CONCEPTS.value, shard=values.shard())
    print(f"{count} images are cached in {run.workdir}")


if __name__ == "__main__":
    launch(main, stages={"Features": 1, "Regions": 4, "Embeddings": 4, "Texts": 1})
