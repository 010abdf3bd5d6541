"""Asks questions whose answers are known, and repairs a model from a few photos of other places.

python -m benchmarks.questions --data=data/ --workdir=run/ --parts=phrases,repair --model=dinov2

"phrases" and "repair" use the model that `benchmarks.real` trains on `actions`. "planted" uses the
cues of `benchmarks.audit`, with a logistic head on the frozen ResNet-18.
"""

import functools
import shutil
import time
from pathlib import Path

import numpy as np
from absl import app, flags
from coe_experiments import RepairFailedError, Run
from coe_experiments.cues.checks.edit import name_of_function
from coe_experiments.pipelines.audit.auditing import AuditRun, plan_audit
from coe_experiments.workdir import models
from coe_experiments.workdir.settings import AuditInputs, UserQuestion
from PIL import Image, ImageFilter
from sklearn.linear_model import LogisticRegression

from benchmarks import cues, planted, tuned
from benchmarks.opened import opened

DATA = flags.DEFINE_string("data", None, "The data sets' folder.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "For photos, models and pages.", required=True)
MODEL = flags.DEFINE_enum("model", "resnet", ["resnet", "dinov2"], "The architecture.")
PARTS = flags.DEFINE_list("parts", ["phrases", "absent", "repair", "planted"], "Which to run.")
DRAWS = flags.DEFINE_integer("draws", 5, "Of the examples for a repair.")
KINDS = flags.DEFINE_list("cues", None, "Which planted cues; by default all.")

PRESENT = ["rock", "water", "asphalt road"]
ABSENT = ["giraffe", "violin", "sofa", "laptop", "pumpkin", "candle", "bookshelf", "teapot"]
ABSENT += ["penguin", "tractor", "chessboard", "wedding cake", "cactus", "stethoscope", "lava"]
ABSENT += ["fireplace", "sunflower", "staircase", "barcode", "a pile of coins"]
_PER_CLASS, _EXAMPLES = 5, 8


def actions_run(root):
    photos, checkpoint = tuned.prepared(DATA.value, "actions", root, MODEL.value)
    folder = root / "actions" / MODEL.value
    if MODEL.value == "resnet":
        return Run(folder, f"timm:{tuned.MODEL}", checkpoint=checkpoint), photos
    model, preprocess = tuned.opened(MODEL.value, 6)
    return Run(folder, model, checkpoint=checkpoint, preprocess=preprocess), photos


def timed(name, function):
    start = time.process_time()
    result = function()
    print(f"\n## {name} ({time.process_time() - start:.0f} CPU s)", flush=True)
    return result


def phrases(root):
    run, photos = actions_run(root)
    audit = timed("audit", lambda: run.audit(photos))
    with_cause = sum(len(group["photos"]) for group in audit.errors if group["finding"] is not None)
    errors = sum(len(group["photos"]) for group in audit.errors)
    print(f"{audit.verdict}\n{with_cause} of {errors} errors have a cause.")
    print(f"{len(audit.doubtful_labels)} doubtful labels, {len(audit.counter_examples)} others.")
    timed("a fit after it", run.fit)
    for phrase in PRESENT:
        print(timed(phrase, functools.partial(run.ask, phrase=phrase)).text)


def absent(root):
    run, photos = actions_run(root)
    for phrase in ABSENT:
        answer = run.ask(photos, phrase=phrase)
        found = sum(row["found"] for row in answer.classes)
        print(f"{answer.text.splitlines()[0]} ({found} photos)", flush=True)


def repair(root):
    """Scores each repair on the photos of other places that it was not given."""
    run, photos = actions_run(root)
    run.extract(photos)
    elsewhere, classes = Path(DATA.value) / "actions-elsewhere", sorted((photos / "val").iterdir())

    def labelled(folder):
        names, features = run.features(folder)
        labels = [[one.name for one in classes].index(Path(name).parts[0]) for name in names]
        return np.array(names), features, np.array(labels)

    (_, taught, taught_labels), (_, usual, usual_labels) = (
        labelled(photos / split) for split in ("train", "val")
    )
    names, features, labels = labelled(elsewhere)
    old = opened(run, photos)[0].classifier.head
    for draw in range(DRAWS.value):
        order = np.random.default_rng(draw).permutation(len(names))
        given = np.concatenate(
            [order[labels[order] == k][:_PER_CLASS] for k in range(len(classes))]
        )
        folder, output = root / "actions" / "examples", root / "actions" / "refitted.pt"
        shutil.rmtree(folder, ignore_errors=True)
        output.unlink(missing_ok=True)
        for name in names[given]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(elsewhere / name, folder / name)
        weights = np.r_[np.ones(len(taught)), np.full(len(given), len(taught) / len(given))]
        peer = LogisticRegression(max_iter=5000).fit(
            np.r_[taught, features[given]], np.r_[taught_labels, labels[given]], weights
        )
        heads = {"as trained": old, "logistic": (peer.coef_, peer.intercept_)}
        try:
            done = run.repair(output=output, examples=folder)
            heads["repaired"] = done.head
        except RepairFailedError as error:
            done = error.repair
        print(f"\nDraw {draw}: {done.failure or 'passed'}; cross-validated {done.examples}")
        for name, (weight, bias) in heads.items():
            there = np.delete((features @ weight.T + bias).argmax(axis=1) == labels, given).mean()
            here = np.mean((usual @ weight.T + bias).argmax(axis=1) == usual_labels)
            print(f"  {name}: {there:.1%} in other places, {here:.1%} in the usual ones")


def blurred(photo):
    return photo.filter(ImageFilter.GaussianBlur(4))


def planted_cues(root):
    """Asks for each cue by eight photos that are not audited, or for blur by a function.

    Only the question is run, and not the audit that `Run.ask` would begin with.
    """
    bench, clean = planted.Bench("resnet", root / "planted"), root / "clean"
    cued_class = planted.write_clean(DATA.value, "awa", clean)
    kinds = cues.DEVELOPED | cues.HELD_OUT
    for name in KINDS.value or [kind for kind in kinds if kind != "colour cast"]:
        case = planted.plant(clean, root / "cases" / name, cued_class, kinds[name], "strong")
        model, classes = bench.trained(case.images / "train")
        examples, random = root / "cases" / name / "examples", np.random.default_rng(1)
        examples.mkdir(exist_ok=True)
        for path in sorted((clean / "scored" / cued_class).iterdir())[:_EXAMPLES]:
            kinds[name](Image.open(path), 1, random)[0].save(examples / path.name)
        question = UserQuestion(examples=str(examples))
        if name == "blur":
            question = UserQuestion(edit=name_of_function(blurred))

        run = Run(root / "planted", model, preprocess=bench.preprocess, class_names=list(classes))
        classifier, dataset = opened(run, case.images)
        plan = plan_audit(dataset, classifier.cached, AuditInputs(questions=(question,)))
        _, answer = AuditRun(plan, None, {}).asked(plan.questions[0], [])
        features, _ = bench.labelled(case.stamped)
        flips = classes[classifier.classifier.logits(features).argmax(axis=1)] == cued_class
        print(f"\n## {name}, which gives {flips.sum()} of {len(flips)} others the cued class")
        print(answer.text, flush=True)


def main(_):
    models.load_encoder = functools.cache(models.load_encoder)
    parts = {"phrases": phrases, "absent": absent, "repair": repair, "planted": planted_cues}
    for name in PARTS.value:
        parts[name](Path(WORKDIR.value).absolute())


if __name__ == "__main__":
    app.run(main)
