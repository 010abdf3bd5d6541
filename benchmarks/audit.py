"""Plants cues, audits the heads that learn them, repairs those, and scores all of it.

python -m benchmarks.audit --data=data/ --workdir=run/ --models=resnet,dinov2

`--data` holds `awa/`, `cub/` and `imagenette/`. Finished cases are kept, so it resumes.
"""

import functools
import hashlib
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy
from absl import app, flags
from coe_experiments import RepairFailedError, Run, write_audit
from coe_experiments.cues.photos import Photos
from coe_experiments.workdir import models

from benchmarks import cues, planted

CUES = cues.DEVELOPED | cues.HELD_OUT
DATA = flags.DEFINE_string("data", None, "The data sets' folder.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "For photos, cache and results.", required=True)
MODELS = flags.DEFINE_list("models", ["resnet", "dinov2"], "Backbones.")
SETS = flags.DEFINE_list("sets", list(planted.SETS), "Data sets.")
KINDS = flags.DEFINE_list("cues", [*CUES, "none"], "Cues.")
STRENGTHS = flags.DEFINE_list("strengths", list(planted.STRENGTHS), "Strengths.")
WITHOUT = flags.DEFINE_bool("without", True, "Also removes the right word from a fit.")

USED = 0.1  # a cue counts if it turns this share of the other classes' right photos
# For `without`, the right word among a few others.
WORDS = {
    "logo": "logo",
    "border": "picture frame",
    "colour cast": "pink tint",
    "moving object": "beach ball",
    "text": "text",
    "background": "brick wall",
    "ruler": "ruler",
    "watermark": "watermark",
    "blur": "blur",
    "pen": "purple ring",
    "sticker": "sticker",
    "price tag": "price tag",
    "finger": "finger",
    "wire mesh": "wire fence",
}
OTHER_WORDS = [
    "fur",
    "feathers",
    "eye",
    "metal",
    "grass",
    "sky",
    "water",
    "tree",
    "person",
    "wheel",
]


def is_the_cue(finding, cued_class, case):
    """A finding of the cued class, most of whose examples' boxes lie on the cue."""
    if finding.class_name != cued_class:
        return False
    hits = []
    for place in finding.places:
        planted_box = case.boxes.get(place.image, False)
        if not planted_box or finding.kind == "whole photo":
            hits.append(planted_box is None and finding.kind == "whole photo")
            continue
        ours, theirs = np.reshape(place.box, (2, 2)), np.reshape(planted_box, (2, 2))
        shared = np.prod((np.minimum(ours[1], theirs[1]) - np.maximum(ours[0], theirs[0])).clip(0))
        if planted_box == (0, 0, 1, 1):  # a border or a background is at the edge
            hits.append(min(*ours[0], *(1 - ours[1])) < 0.12)
        else:
            areas = [np.prod(box[1] - box[0]) for box in (ours, theirs)]
            hits.append(shared > 0.4 * min(areas) and areas[0] < max(0.5, 2 * areas[1]))
    return bool(np.mean(hits) > 0.5)


def remembering(features_of):
    """The cases of one backbone make many of the same edits."""
    known = {}

    def remembered(photos, views):
        keys = [hashlib.sha1(view.tobytes()).digest() for view in views]
        if new := {key: view for key, view in zip(keys, views, strict=True) if key not in known}:
            known.update(zip(new, features_of(photos, list(new.values())), strict=True))
        return np.array([known[key] for key in keys])

    return remembered


def run_case(bench, root, name, kind, strength, folder):
    clean = root / name / "clean"
    cued_class = planted.write_clean(DATA.value, name, clean)
    case = planted.plant(
        clean, root / name / f"{kind} {strength}", cued_class, CUES.get(kind), strength
    )
    model, classes = bench.trained(case.images / "train")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "cache").symlink_to(root / "cache")
    run = Run(
        folder, model, preprocess=bench.preprocess, class_names=classes.tolist(), batch_size=4
    )
    if kind == "none":
        audit = run.audit(case.images)
        write_audit(audit, folder)
        waiting = [f"{f.class_name}: {f.title}" for f in audit.suspects + audit.undecided]
        return {"outcome": audit.outcome, "waiting": waiting}

    features, labels = bench.labelled(clean / "scored")
    stamped, others = bench.labelled(case.stamped)[0], labels != cued_class

    def predictions(head, rows):
        return classes[(rows @ head[0].T + head[1]).argmax(axis=1)]

    def head_of(layer):
        return layer.weight.detach().numpy(), layer.bias.detach().numpy()

    own = head_of(model.fc)
    right = predictions(own, features)[others] == labels[others]
    flipped = right & (predictions(own, stamped) == cued_class)

    def scored(head):
        accuracy = float(np.mean(predictions(head, features) == labels))
        return {
            "undone": int(np.sum(predictions(head, stamped)[flipped] != cued_class)),
            "accuracy": accuracy,
        }

    result = {
        "flipped": int(flipped.sum()),
        "of": int(right.sum()),
        "used": bool(flipped.sum() >= USED * right.sum()),
    }
    if not result["used"]:
        return result
    audit = run.audit(case.images)
    write_audit(audit, folder)
    first = audit.findings[0]
    result |= {
        "first": audit.outcome != "clear" and is_the_cue(first, cued_class, case),
        "outcome": audit.outcome,
        "suspects": len(audit.suspects),
        "name": f"{first.class_name}: {first.title}",
    }
    heads = {"as trained": own, "retrained": head_of(bench.trained(clean / "train")[0].fc)}
    heads["repaired"] = own
    if audit.outcome != "clear":
        try:
            state = safetensors.numpy.load_file(run.repair(0).output)
            heads["repaired"] = state["fc.weight"], state["fc.bias"]
            (folder / "repaired.safetensors").unlink()
        except RepairFailedError as error:  # it counts as undoing nothing
            result["failure"] = error.repair.failure
    if WITHOUT.value:
        fit = run.fit(concepts=[WORDS[kind], *OTHER_WORDS], power=5)
        heads["without"] = head_of(fit.without(WORDS[kind]).torch_head())
    return result | {title: scored(head) for title, head in heads.items()}


def report(results):
    print("| Model | Cues | Cases | Used | Not clear | First | Head | Flips undone | Accuracy |")
    groups = {"developed": cues.DEVELOPED, "held out": cues.HELD_OUT}
    for model, (title, kinds) in itertools.product(MODELS.value, groups.items()):
        cases = [r for key, r in results.items() if key[0] == model and key[2] in kinds]
        used = [case for case in cases if case["used"]]
        for head in ("as trained", "repaired", "without", "retrained"):
            if not used or any(head not in case for case in used):
                continue
            undone = np.mean([case[head]["undone"] / case["flipped"] for case in used])
            accuracy = np.mean([case[head]["accuracy"] for case in used])
            found = sum(case["first"] for case in used)
            cells = (
                model,
                title,
                len(cases),
                len(used),
                sum(case["outcome"] != "clear" for case in used),
                found,
                head,
                f"{undone:.0%}",
                f"{accuracy:.1%}",
            )
            print("|", " | ".join(map(str, cells)), "|")


def main(_):
    models.load_encoder = functools.cache(models.load_encoder)  # once, not once a case
    root, results = Path(WORKDIR.value).absolute(), {}
    features_of = Photos.features_of
    for model in MODELS.value:
        Photos.features_of = remembering(features_of)
        bench = planted.Bench(model, root)
        for strength, name, kind in itertools.product(STRENGTHS.value, SETS.value, KINDS.value):
            if kind == "none" and strength != "strong":
                continue
            key = model, name, kind, strength
            path = root / "cases" / " ".join(key) / "result.json"
            if not path.exists():
                result = run_case(bench, root, name, kind, strength, path.parent)
                path.write_text(json.dumps(result))
            results[key] = json.loads(path.read_text())
            print(*key, results[key], flush=True)
    report(results)


if __name__ == "__main__":
    app.run(main)
