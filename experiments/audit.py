"""Finds what each class rests on, and proves on pixels what it should not be relying on.

coe audit --model=timm:resnet18 --checkpoint=tuned.pt --images=photos/ --workdir=run/

Give the training photos too. It needs no concepts, and does what it can without labels.
"""

from absl import flags

from .launching.app import launch
from .options import shared, values
from .reports.audit import PAGE

shared.takes(*shared.OF_THE_MODEL, shared.CLASSES, shared.TEST_IMAGES, shared.FAIL_ON_SUSPECT)

_SUBJECT = flags.DEFINE_string("subject", None, "A table of subjects' boxes, or a folder of masks.")
_METADATA = flags.DEFINE_string("metadata", None, "A table of each photo's site, device or date.")
_DECISIONS = flags.DEFINE_string("decisions", None, "The decisions.json that the page saves.")


@values.in_turn
def main() -> None:
    """Audits the model and prints the result, which sets the exit status if that is asked for."""
    run = values.open_run()
    audit = run.audit(
        shared.IMAGES.value,
        classes=values.chosen_classes(),
        test_images=shared.TEST_IMAGES.value,
        subject=_SUBJECT.value,
        metadata=_METADATA.value,
        decisions=_DECISIONS.value,
    )
    print(f"{audit.text}\n\nPage: {run.workdir / PAGE}")
    values.exit_with(audit.outcome)


if __name__ == "__main__":
    launch(
        main, stages={"Features": 2, "Regions": 1, "Measuring": 0.3, "Searching": 3, "Auditing": 6}
    )
