"""Whether CPE counts a channel's meanings, on channels that are built from 1 to 5 kinds of photo.

python -m benchmarks.meanings --images=awa/train --workdir=run/

`--images` holds a folder of at least 15 photos for each kind. A kind is found if one of the
channel's 3k leading atoms has a word of its folder's name; `--answers` gives further words.
"""

from collections import OrderedDict, defaultdict

import numpy as np
import torch
from absl import app, flags
from coe_experiments import Run
from coe_experiments.inputs.folders import list_photos
from coe_experiments.language.atoms import stems
from coe_experiments.language.patches import PATCHES_PER_CHANNEL
from scipy import stats
from torch import nn
from torchvision import transforms

from bridge.photos.decoding import open_photo

IMAGES = flags.DEFINE_string("images", None, "Class folders of photos.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "For the cache.", required=True)
CHANNELS = flags.DEFINE_integer("channels", 20, "For each number of kinds.")
ANSWERS = flags.DEFINE_list("answers", [], "FOLDER=WORD pairs, for a name that is no plain word.")

MOST_KINDS = 5
_SIDE = 32
PREPROCESS = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor()])


def recogniser(paths, fires):
    """A model whose layer "found" has this activation, (photos, channels), on these photos."""
    pool = nn.AvgPool2d(224 // _SIDE)
    pixels = torch.stack([pool(PREPROCESS(open_photo(path))).flatten() for path in paths])
    weight = torch.linalg.pinv(pixels.double()) @ torch.tensor(2 * fires - 1.0)
    read = nn.Conv2d(3, fires.shape[1], _SIDE, bias=False)
    read.weight.data = weight.T.float().reshape(read.weight.shape)
    torch.manual_seed(0)
    steps = {"pool": pool, "read": read, "found": nn.ReLU(), "flat": nn.Flatten()}
    return nn.Sequential(OrderedDict(**steps, fc=nn.Linear(fires.shape[1], 2)))


def main(_):
    by_kind, random = defaultdict(list), np.random.default_rng(0)
    for photo in list_photos(IMAGES.value):
        by_kind[photo.folder].append(photo.path)
    kinds = sorted(by_kind)
    paths = [path for kind in kinds for path in by_kind[kind][:PATCHES_PER_CHANNEL]]
    counts = np.repeat(np.arange(1, MOST_KINDS + 1), CHANNELS.value)
    chosen = [random.choice(len(kinds), count, replace=False) for count in counts]
    fires = np.zeros((len(paths), len(chosen)))
    for channel, own in enumerate(chosen):
        for kind, rows in zip(
            own, np.array_split(range(PATCHES_PER_CHANNEL), len(own)), strict=True
        ):
            rows = kind * PATCHES_PER_CHANNEL + random.permutation(PATCHES_PER_CHANNEL)[rows]
            fires[rows, channel] = 1 + random.random(len(rows))

    run = Run(WORKDIR.value, recogniser(paths, fires), preprocess=PREPROCESS)
    channels = run.atlas(paths, layers=["found"], ranking="activation").describe()
    answers = [set(stems(kind)) for kind in kinds]
    for folder, word in (pair.split("=") for pair in ANSWERS.value):
        answers[kinds.index(folder)] |= set(stems(word))
    found = defaultdict(list)
    for channel, own in zip(channels, chosen, strict=True):
        leading = {stem for one in channel.meanings[: 3 * len(own)] for stem in stems(one.atom)}
        for kind in own:
            found[kinds[kind]].append(not leading.isdisjoint(answers[kind]))
    entropies = np.array([channel.cpe for channel in channels])
    for count in range(1, MOST_KINDS + 1):
        example = channels[np.flatnonzero(counts == count)[0]].name
        print(f"{count} kinds: CPE {entropies[counts == count].mean():.3f}, such as {example}")
    print(f"Rank correlation: {stats.spearmanr(counts, entropies).statistic:.3f}")
    print(f"Kinds found: {np.mean(np.concatenate(list(found.values()))):.1%}")
    print({kind: round(float(np.mean(own)), 2) for kind, own in sorted(found.items())})


if __name__ == "__main__":
    app.run(main)
