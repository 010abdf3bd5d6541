"""Audits and repairs really fine-tuned models, and checks the repairs with code of its own.

python -m benchmarks.real --data=data/ --workdir=run/ --sets=chest-xray,apple-leaves,steel

`--data` holds the folders that `benchmarks.tuned` names. Models and features are kept.
"""

import functools
import time
from pathlib import Path

import numpy as np
import torch
from absl import app, flags
from coe_experiments import RepairFailedError, Run, write_audit
from coe_experiments.workdir import models

from benchmarks import tuned

_DONORS = 3  # of a real leak, for each photo
SETS = tuned.DEVELOPED | tuned.HELD_OUT
DATA = flags.DEFINE_string("data", None, "The data sets' folder.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "For photos, models and pages.", required=True)
NAMES = flags.DEFINE_list("sets", list(SETS), "Which to run.")
MODEL = flags.DEFINE_enum("model", "resnet", ["resnet", "dinov2"], "The architecture.")
REPAIR = flags.DEFINE_bool("repair", True, "Also repairs the first finding of a leaking set.")


@torch.no_grad()
def checked(wanted, photos, checkpoint):
    """On the test photos: flips, accuracy, and accuracy when every photo has the cue."""
    pictures, labels = tuned.labelled(photos / "val")
    index = sorted(path.name for path in (photos / "val").iterdir()).index(wanted.leaking)
    model, preprocess = tuned.opened(MODEL.value, int(labels.max()) + 1)
    model.load_state_dict(torch.load(checkpoint))
    donors = [picture for picture, label in zip(pictures, labels, strict=True) if label == index]

    def cued(number, picture, turn):
        if labels[number] == index:
            return picture
        if wanted.process:
            return wanted.process(picture)
        return wanted.transfer(picture, donors[(number + turn) % len(donors)])

    def answers(some):
        batches = torch.stack([*map(preprocess, some)]).split(4)
        return torch.cat([model.eval()(batch) for batch in batches]).argmax(dim=1).numpy()

    turns = range(1 if wanted.process else _DONORS)
    edited = [answers([cued(*pair, turn) for pair in enumerate(pictures)]) for turn in turns]
    plain, edited = answers(pictures), np.array(edited)
    flips = edited[:, (labels != index) & (plain != index)] == index
    return (
        f"flips {flips.sum()} of {flips.size}, accuracy "
        f"{np.mean(plain == labels):.1%}, with the cue in all {np.mean(edited == labels):.1%}"
    )


def opened_run(folder, photos, checkpoint):
    if MODEL.value == "resnet":
        return Run(folder, f"timm:{tuned.MODEL}", checkpoint=checkpoint, batch_size=4)
    model, preprocess = tuned.opened(MODEL.value, len([*(photos / "train").iterdir()]))
    return Run(folder, model, checkpoint=checkpoint, preprocess=preprocess, batch_size=4)


def run_set(name, root):
    photos, checkpoint = tuned.prepared(DATA.value, name, root, MODEL.value)
    run = opened_run(root / name / MODEL.value, photos, checkpoint)
    start = time.process_time()
    audit = run.audit(photos)
    write_audit(audit, run.workdir)
    print(
        f"\n## {name} ({time.process_time() - start:.0f} CPU s): {audit.outcome}\n{audit.verdict}"
    )
    for finding in audit.findings:
        if finding.suspect or finding.undecided or finding.unsettled:
            standing = "suspect" if finding.suspect else "waiting"
            counts = finding.added and finding.added[:3]
            print(f"  {standing}: {finding.class_name}, {finding.kind}, {finding.title} {counts}")
    if not SETS[name].leaking:
        return
    print("As trained:", checked(SETS[name], photos, checkpoint))
    if REPAIR.value and audit.outcome != "clear":
        (output := root / name / "repaired.pt").unlink(missing_ok=True)
        try:
            print(run.repair(0, output).text)
            print("Repaired:", checked(SETS[name], photos, output))
        except RepairFailedError as error:
            print(error)


def main(_):
    models.load_encoder = functools.cache(models.load_encoder)  # once, not once a set
    for name in NAMES.value:
        run_set(name, Path(WORKDIR.value).absolute())


if __name__ == "__main__":
    app.run(main)
