"""Fine-tunes a ResNet-18 on photos with a flaw, audits and questions it, and repairs it.

python examples/ship_or_not.py FOLDER

docs/tutorial.md has the steps.
"""

import sys
from pathlib import Path

import torch
from coe_experiments import Run, flawed, write_audit


def main(folder):
    # Your own photos, model and class names go here.
    photos = flawed.photos()
    model, classes = flawed.fine_tuned(photos["train"]), flawed.CLASSES

    run = Run(folder / "tuned", model, class_names=classes)
    before = run.audit(photos)
    write_audit(before, run.workdir)
    print(before.text, f"Open {run.workdir / 'index.html'}", sep="\n\n", end="\n\n")

    answer = run.ask(phrase="logo")
    print(answer.text, end="\n\n")

    repair = run.repair(finding=0, output=folder / "fixed.pt", examples=flawed.counter_examples())
    print(repair.text, end="\n\n")

    model.load_state_dict(torch.load(repair.output))
    after = Run(folder / "fixed", model, class_names=classes).audit(photos)
    print(after.verdict)
    return before, answer, repair, after


if __name__ == "__main__":
    main(Path(sys.argv[1]))
