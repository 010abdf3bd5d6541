"""Names a model's channels, measures how many meanings each has, and writes a browsable atlas.

coe atlas --model=timm:resnet18.a1_in1k --images=photos/ --workdir=run/

With --num_shards, a job only caches its share of the photos; a last call without it finishes.
"""

from absl import flags

from .language.errors import BackendError
from .launching.app import launch
from .options import shared, values
from .reports.atlas import PAGE, summary

shared.takes(*shared.OF_THE_MODEL, *shared.OF_THE_ATLAS, *shared.OF_THE_BACKEND, *shared.OF_SHARDS)

_DESCRIBE = flags.DEFINE_bool("describe", True, "If false, channels are described on demand.")


@values.in_turn
def _build_whole_atlas() -> None:
    """Builds the whole atlas, describes its channels unless told not to, and prints a summary."""
    run = values.open_run()
    atlas = run.atlas(**vars(values.atlas_arguments()), backend=values.backend())
    if _DESCRIBE.value:
        atlas.describe()
    print(summary(atlas))
    print(f"Atlas: {run.workdir / PAGE}")
    if atlas.failures:
        raise BackendError(
            f"{len(atlas.failures)} channels were not described. Run again to ask for only those."
        )


def main() -> None:
    """Builds the atlas or, with shard flags, surveys one share of the photos."""
    if values.shard() == (0, 1):
        return _build_whole_atlas()
    given = vars(values.atlas_arguments())
    count = values.open_run().survey(**given, shard=values.shard(), backend=values.backend())
    print(f"{count} images are surveyed. Once every shard is, run again without shard flags.")


if __name__ == "__main__":
    launch(main, stages={"Channels": 2, "Describing": 10})
