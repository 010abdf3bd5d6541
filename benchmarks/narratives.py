"""Whether a narrative gives a planted cue as the reason for the errors that it causes.

python -m benchmarks.narratives --data=data/ --workdir=run/

An error is the cue's if the same photo without the cue is right.
"""

from pathlib import Path

from absl import app, flags
from coe_experiments import Run

from benchmarks import cues, planted

CUES = cues.DEVELOPED | cues.HELD_OUT
DATA = flags.DEFINE_string("data", None, "The data sets' folder.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "For photos and the cache.", required=True)
SET = flags.DEFINE_enum("set", "cub", list(planted.SETS), "The data set.")
KINDS = flags.DEFINE_list("cues", list(CUES), "Cues.")
COUNT = flags.DEFINE_integer("count", 4, "Errors to explain, for each cue.")

NAMES = {
    "logo": ("logo", "sticker", "label", "watermark"),
    "border": ("border", "frame"),
    "colour cast": ("pink colour cast", "purple colour cast"),
    "moving object": ("ball", "disc", "wheel", "circle", "logo", "sticker"),
    "text": ("text", "label", "watermark"),
    "background": ("backdrop", "brick", "border"),
    "ruler": ("ruler",),
    "watermark": ("watermark", "text"),
    "blur": ("blur",),
}


def main(_):
    root = Path(WORKDIR.value).absolute()
    bench, clean = planted.Bench("resnet", root), root / SET.value / "clean"
    cued_class = planted.write_clean(DATA.value, SET.value, clean)
    for kind in KINDS.value:
        folder = root / SET.value / f"{kind} strong"
        case = planted.plant(clean, folder, cued_class, CUES[kind], "strong")
        model, classes = bench.trained(case.images / "train")
        weight, bias = (part.detach().numpy() for part in model.fc.parameters())
        features, labels = bench.labelled(clean / "scored")
        others, stamped = labels != cued_class, bench.labelled(case.stamped)[0]
        before, after = (classes[(f @ weight.T + bias).argmax(axis=1)] for f in (features, stamped))
        caused = (before == labels)[others] & (after == cued_class)
        paths = [p for p, own in zip(sorted(case.stamped.glob("*/*")), caused, strict=True) if own]
        run = Run(root, model, preprocess=bench.preprocess, class_names=classes.tolist())
        run.atlas(case.images)
        named = 0
        for path in (chosen := paths[:: max(len(paths) // COUNT.value, 1)][: COUNT.value]):
            explanation = run.explain(path)
            focus = explanation.focus
            named += focus.decisive and any(word in " ".join(focus.names) for word in NAMES[kind])
            print(" ", explanation.text)
        print(f"{kind}: named in {named} of {len(chosen)}", flush=True)


if __name__ == "__main__":
    app.run(main)
