"""Explains a fine-tuned model's errors and right answers, on sheets for a reader to check.

python -m benchmarks.accounts --data=data/ --workdir=run/ --model=dinov2

The model is trained on `actions`. Its errors come from `actions-elsewhere`, and its right answers
from both that and the test photos. Photos with even numbers were in view during the design, and so
was a first draw of those with odd ones.
"""

import textwrap
from pathlib import Path

import numpy as np
from absl import app, flags
from coe_experiments import Run, write_explanations
from coe_experiments.pipelines.resolving import Resolver
from PIL import Image, ImageChops, ImageDraw

from benchmarks import tuned
from bridge.progress import batched, spread

DATA = flags.DEFINE_string("data", None, "The data sets' folder.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "For models, pages and sheets.", required=True)
MODEL = flags.DEFINE_enum("model", "resnet", ["resnet", "dinov2"], "The architecture.")
FIT = flags.DEFINE_bool("fit", True, "Fits concepts first.")
HELD_OUT = flags.DEFINE_bool("held_out", True, "Takes only photos that served in no design.")
ERRORS = flags.DEFINE_integer("errors", 20, "How many errors.")
RIGHT = flags.DEFINE_integer("right", 10, "How many right answers.")

_SIDE, _WIDTH, _ACROSS, _PER_SHEET = 240, 670, 2, 10


def tile(explanation, number):
    """The photo with its focus outlined, beside the text."""
    shown = Image.new("RGB", (_WIDTH, _SIDE + 4), "white")
    picture, inside = explanation.picture.resize((_SIDE, _SIDE)), Image.new("1", (_SIDE, _SIDE))
    contours = []
    for contour in filter(None, explanation.focus.outline.replace("Z", "").split("M")):
        points = np.array([point.split() for point in contour.split("L")], float) * _SIDE / 100
        contours.append([*map(tuple, points), tuple(points[0])])
        ImageDraw.Draw(filling := Image.new("1", inside.size)).polygon(contours[-1], fill=1)
        inside = ImageChops.logical_xor(inside, filling)
    dimmed = picture.point(lambda level: level * 0.55) if contours else picture
    shown.paste(Image.composite(picture, dimmed, inside))
    draw = ImageDraw.Draw(shown)
    for contour in contours:
        draw.line(contour, "yellow", 1)
    text = textwrap.fill(f"{number}. {explanation.text}", 48)
    draw.text((_SIDE + 6, 2), text, "black", font_size=18)
    return shown


def write_sheets(explanations, stem):
    tiles = [tile(explanation, number) for number, explanation in enumerate(explanations)]
    for number, some in enumerate(batched(tiles, _PER_SHEET)):
        width, height = some[0].size
        sheet = Image.new("RGB", (_ACROSS * width, -(-len(some) // _ACROSS) * height), "white")
        for index, one in enumerate(some):
            sheet.paste(one, (index % _ACROSS * width, index // _ACROSS * height))
        sheet.save(f"{stem}-{number}.png")


def chosen_photos(run, photos, classes):
    """Some errors and some right answers, each evenly spread over the classes."""
    paths = sorted([*Path(DATA.value).glob("actions-elsewhere/*/*"), *photos.glob("val/*/*")])
    paths = [path for path in paths if int(path.stem.split("_")[-1]) % 2 == HELD_OUT.value]
    models = Resolver(run.folder).model().cached
    answers = np.array(classes)[models.logits(models.extract(paths).keys).argmax(axis=1)]
    is_right = answers == [path.parent.name for path in paths]
    paths = np.array(paths)
    chosen = []
    for pool, count in ((paths[~is_right], ERRORS.value), (paths[is_right], RIGHT.value)):
        in_view = spread(pool, count) if HELD_OUT.value else []
        chosen += spread([path for path in pool if path not in in_view], count)
    return chosen


def main(_):
    root = Path(WORKDIR.value).absolute()
    photos, checkpoint = tuned.prepared(DATA.value, "actions", root, MODEL.value)
    classes = sorted(path.name for path in (photos / "train").iterdir())
    folder = root / "actions" / f"{MODEL.value}-{'fitted' if FIT.value else 'alone'}"
    model, preprocess = tuned.opened(MODEL.value, len(classes))
    run = Run(folder, model, checkpoint=checkpoint, preprocess=preprocess, class_names=classes)
    if FIT.value:
        run.fit(photos)
    explanations = []
    for path in chosen_photos(run, photos, classes):
        explanations.append(run.explain(path, label=path.parent.name))
        print(f"{path.name}: {explanations[-1].text}", flush=True)
    write_explanations(explanations, folder)
    write_sheets(explanations, folder)
    print(f"The longest has {max(len(one.text.split()) for one in explanations)} words.")


if __name__ == "__main__":
    app.run(main)
