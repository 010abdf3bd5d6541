"""Compares local describers by how well a channel's atoms predict its held-out activation.

python -m benchmarks.describers --images=imagenet-1000/ --workdir=run/

Three fifths of the photos are probes. One fifth is for choosing, and one for reporting. Each cell
is a mean correlation, with that of the other channels' atoms in brackets. "Encoder only" scores
even the measured words with the encoder, and "Objects" is their share of the first layer's atoms.
"""

import itertools
from collections import Counter

import numpy as np
from absl import app, flags
from coe_experiments.evaluation.simulation import simulation_scores, word_scores
from coe_experiments.inputs.folders import paths_of
from coe_experiments.language.local.backend import LocalBackend, region_scorer
from coe_experiments.language.local.steps import pick_atoms, usable_words
from coe_experiments.language.local.vocabulary import HIGH_LEVEL, measured_words
from coe_experiments.language.patches import whole
from coe_experiments.pipelines.chain.building import probe_photos
from coe_experiments.pipelines.folder import WorkFolder
from coe_experiments.workdir.settings import AtlasOptions

from coe_jax.chain.atoms import COMMONALITY

IMAGES = flags.DEFINE_string("images", None, "A flat folder of varied photos.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "For the cache.", required=True)
MODEL = flags.DEFINE_string("model", "timm:resnet18.a1_in1k", "The classifier.")
SPLIT = flags.DEFINE_enum("split", "report", ["choose", "report"], "Which fifth to score on.")
MASKED = flags.DEFINE_integer("masked", 10, "Channels per layer for the slow masked-image method.")


def main(_):
    folder = WorkFolder(WORKDIR.value, MODEL.value)
    photos, builder, backend = probe_photos(IMAGES.value), folder.atlases, LocalBackend()
    probed = [photo for i, photo in enumerate(photos) if i % 5 < 3]
    index = builder.build(probed, folder.classes(probed), AtlasOptions())
    atlas, survey, _ = builder.open(index, backend)
    scorer = region_scorer(builder.context(index.reference), backend)
    fifth = photos[3 if SPLIT.value == "choose" else 4 :: 5]
    held_out = folder.extractor.identify(paths_of(fifth))
    probes = survey.run([survey.probe(image, -1) for image in held_out])
    activations = survey.read(probes, "activations")

    words = scorer.words
    encoded = np.arange(len(words)) < len(words) - len(measured_words())
    texts = [word.text for word in words]
    own, by_encoder = (word_scores(scorer, held_out, measured) for measured in (True, False))

    numbers = [n for n in range(len(survey.numbering)) if index.top[n]]
    channels = {n: atlas.patches(*survey.numbering.unit(n)) for n in numbers}
    patches = [shown.patch for channel in channels.values() for shown in channel]
    ends = np.cumsum([len(channel) for channel in channels.values()])[:-1]
    images = sorted({patch.image for patch in patches})
    of_image = dict(zip(images, scorer.scores([*map(whole, images)]), strict=True))
    z, cosines = scorer.scores(patches), scorer.cosines(scorer.regions.embed(patches), texts)
    contrasted = z - np.array([of_image[patch.image] for patch in patches])

    def per_channel(scores):
        return dict(zip(numbers, np.split(scores, ends), strict=True))

    def masked_image(number):
        cut = [shown.masked() for shown in channels[number]]
        return scorer.cosines(scorer.regions.embed_pictures(cut), texts)

    spans = map(survey.numbering.span, range(len(index.layers)))
    steps = [range(s.start, s.stop, (s.stop - s.start) // max(MASKED.value, 1)) for s in spans]
    sample = [n for n in itertools.chain(*steps) if n in channels] if MASKED.value else []
    everything = np.ones(len(words), bool)
    methods = {
        "masked image": ({n: masked_image(n) for n in sample}, everything, 0),
        "pooled tokens": (per_channel(cosines), everything, 0),
        "standardised per word": (per_channel(z), encoded, 0),
        "... minus the whole image": (per_channel(contrasted), encoded, 0),
        "standardised, shared words first": (per_channel(z), encoded, COMMONALITY),
        "... with measured words": (per_channel(z), everything, COMMONALITY),
        "... and no objects early (the default)": (per_channel(z), None, COMMONALITY),
    }
    high_level = {word.text for word in words if word.direction in HIGH_LEVEL}
    print(
        "| Describer |",
        " | ".join(layer.name for layer in index.layers),
        "| Encoder only | Objects |",
    )
    for name, (scores, usable, commonality) in methods.items():
        if not scores:
            continue
        counts = {}
        for n, rows in scores.items():
            layer = index.layers[survey.numbering.locate(n)[0]]
            allowed = usable_words(words, layer) if usable is None else usable
            counts[n] = Counter(itertools.chain(*pick_atoms(rows, words, allowed, commonality)))
        results = simulation_scores(counts, own, activations, survey.numbering)
        plain = simulation_scores(counts, by_encoder, activations, survey.numbering)
        first = sum((c for n, c in counts.items() if n < index.layers[0].channels), Counter())
        print(
            f"| {name} |",
            " | ".join(f"{r['correlation']:.2f} ({r['control']:.2f})" for r in results),
            "|",
            " / ".join(f"{r['correlation']:.2f}" for r in plain),
            f"| {sum(first[word] for word in high_level) / first.total():.0%} |",
        )


if __name__ == "__main__":
    app.run(main)
