"""How many nodes of the last two layers have a word, and sheets on which to check those words.

python -m benchmarks.nodes --probes=imagenette/train --images=photos/ --workdir=run/
"""

from pathlib import Path

from absl import app, flags
from coe_experiments import Run
from coe_experiments.language.local.pixels import MEASURED
from coe_experiments.reports.pictures import overlay
from PIL import Image, ImageDraw

from bridge.progress import batched

MODEL = flags.DEFINE_string("model", "timm:resnet18.a1_in1k", "The classifier.")
PROBES = flags.DEFINE_string("probes", None, "The atlas's photos.", required=True)
IMAGES = flags.DEFINE_string("images", None, "The photos to explain.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "For the cache and the sheets.", required=True)

_SIDE, _CAPTION, _ACROSS, _PER_SHEET = 186, 24, 8, 56


def tile(explanation, position, number):
    chain, picture = explanation.chain, explanation.picture
    heated = Image.blend(picture, overlay(picture, chain.nodes[position].heatmap), 0.4)
    shown = Image.new("RGB", (_SIDE, _SIDE + _CAPTION), "white")
    shown.paste(heated.resize((_SIDE - 2, _SIDE)))
    draw = ImageDraw.Draw(shown)
    draw.rectangle([edge * (_SIDE - 2) for edge in chain.boxes[position]], outline="yellow")
    draw.text((0, _SIDE), f"{number} {chain.here[position] or '-'}", "black", font_size=17)
    return shown


def main(_):
    run = Run(WORKDIR.value, MODEL.value)
    late = [layer.name for layer in run.atlas(PROBES.value).layers[-2:]]
    tiles, words = [], []
    for one in run.explain_all(IMAGES.value):
        print(f"{one.image}: {one.chain.narrative}\n")
        for position, node in enumerate(one.chain.nodes):
            if node.layer in late:
                tiles.append(tile(one, position, len(tiles)))
                words.append(one.chain.here[position])
    for number, some in enumerate(batched(tiles, _PER_SHEET)):
        width, height = some[0].size
        sheet = Image.new("RGB", (_ACROSS * width, -(-len(some) // _ACROSS) * height), "white")
        for index, one in enumerate(some):
            sheet.paste(one, (index % _ACROSS * width, index // _ACROSS * height))
        sheet.save(Path(WORKDIR.value) / f"nodes-{number}.png")
    measured = sum(word in MEASURED for word in words)
    print(f"{len(words) - words.count(None)} of {len(words)} have a word; {measured} are measured.")


if __name__ == "__main__":
    app.run(main)
