"""Shows what the work folder's cache holds, and frees what can be computed again.

coe cache --workdir=run/
coe cache --workdir=run/ --prune=regions

Results, pages and an endpoint's replies always stay. No other command should be running there.
"""

from pathlib import Path

from absl import flags

from .launching.app import launch
from .options import shared, values
from .workdir.upkeep import PRUNABLE, cache_sizes, prune

shared.takes()

_PRUNE = flags.DEFINE_list("prune", [], f"all, or some of {', '.join(PRUNABLE)}.")


def main() -> None:
    """Prunes the kinds that --prune names, and prints the size of each kind that is left."""
    folder = Path(values.workdir()).expanduser()
    before = cache_sizes(folder).total()
    prune(folder, _PRUNE.value)
    sizes = cache_sizes(folder)
    for kind, size in sizes.most_common():
        print(f"{size / 1e6:10.1f} MB  {kind:12}{PRUNABLE.get(kind, 'always kept')}")
    freed = f", after freeing {(before - sizes.total()) / 1e6:.1f} MB" if _PRUNE.value else ""
    print(f"{sizes.total() / 1e6:10.1f} MB  in all{freed}")


if __name__ == "__main__":
    launch(main)
