"""Finds what each class rests on, and proves on pixels what it should not be relying on.

coe audit --model=timm:resnet18 --checkpoint=tuned.pt --images=photos/ --workdir=run/

Give the training photos too. It needs no concepts, and does what it can without labels.
"""

import sys

from absl import flags

from .launching.app import launch
from .options import shared, values
from .pipelines.audit.findings import NO_VERDICT, REVIEW, SUSPECT
from .reports.audit import PAGE

shared.takes(*shared.OF_THE_MODEL, shared.CLASSES, shared.TEST_IMAGES)

_STATUS = {SUSPECT: 3, NO_VERDICT: 4, REVIEW: 5}
_FAIL = flags.DEFINE_bool(
    "fail_on_suspect",
    False,
    "Exits with status 3 if there is a suspect, 4 without a verdict, and 5 if a review is due.",
)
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
    if _FAIL.value and audit.outcome in _STATUS:
        sys.exit(_STATUS[audit.outcome])


if __name__ == "__main__":
    launch(
        main, stages={"Features": 2, "Regions": 1, "Measuring": 0.3, "Searching": 3, "Auditing": 6}
    )
