"""Writes a checkpoint whose last layer ignores a shortcut, or has learnt from a few new photos.

coe repair --workdir=run/ --finding=0 --output=fixed.safetensors
coe repair --workdir=run/ --examples=elsewhere/ --output=fixed.safetensors
"""

import sys

from absl import flags

from .launching.app import launch
from .options import shared, values
from .pipelines.audit.repair import RepairFailedError
from .running.run import Run

shared.takes(shared.OUTPUT, shared.EXAMPLES)

_FAILED_STATUS = 3
_FINDING = flags.DEFINE_integer("finding", None, "Its number in the audit; by default 0.", 0)
_CONCEPT = flags.DEFINE_string("concept", None, "One of the fit's concepts.")
_CHANNEL = flags.DEFINE_string("channel", None, "LAYER:NUMBER, or an input of the last layer.")


@values.in_turn
def main() -> None:
    """Repairs the model and prints the result. A repair that fails its check exits with 3."""
    run = Run(values.workdir())
    try:
        done = run.repair(
            _FINDING.value,
            shared.OUTPUT.value,
            concept=_CONCEPT.value,
            channel=_CHANNEL.value,
            examples=shared.EXAMPLES.value,
        )
    except RepairFailedError as error:
        print(error.repair.text)
        sys.exit(_FAILED_STATUS)
    print(done.text)


if __name__ == "__main__":
    launch(main)
