"""Finds what each class rests on, and proves on pixels what it should not be relying on.

coe audit --model=timm:resnet18 --checkpoint=tuned.pt --images=photos/ --workdir=run/

Give the training photos too. It needs no concepts, and does what it can without labels.
"""

import sys

from absl import flags

from .launch import launch
from .options import classes, model, testing
from .reports.audit import write_audit

for group in (model, classes, testing):
    flags.adopt_module_key_flags(group)

SUSPECT_STATUS = 3
_FAIL = flags.DEFINE_bool(
    "fail_on_suspect", False, f"Exits with status {SUSPECT_STATUS} if there is a suspect."
)


def main() -> None:
    run = model.open_run()
    audit = run.audit(
        model.IMAGES.value, classes=classes.chosen(), test_images=testing.TEST_IMAGES.value
    )
    print(f"{audit.text}\n\nPage: {write_audit(audit, run.workdir)}")
    if _FAIL.value and audit.suspects:
        sys.exit(SUSPECT_STATUS)


if __name__ == "__main__":
    launch(main, stages={"Features": 1, "Auditing": 5})
