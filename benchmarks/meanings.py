"""Whether CPE counts a channel's meanings, on channels that are built from 1 to 5 kinds of photo.

python -m benchmarks.meanings --data=data/ --workdir=run/

`--images` gives a set of your own: a folder of at least 15 photos for each kind. The model has no
class names, and the atlas has the default settings for a layer's activations.
"""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from absl import app, flags
from coe_experiments import Run
from coe_experiments.inputs.folders import list_photos
from coe_experiments.language.patches import PATCHES_PER_CHANNEL
from scipy import stats
from torch import nn
from torchvision import transforms

from bridge.photos.decoding import open_photo

# Each is a list of folders of one kind of photo.
SETS = {
    "imagenette": ["imagenette/train/*"],
    "awa": ["awa/train/*"],
    "mixture": [
        *("imagenette/train/n03028079", "imagenette/train/n03445777"),
        *("awa/train/fox", "awa/train/zebra", "actions/train/diving", "actions/train/racing"),
        *("steel/train/scratches", "steel/train/crazing"),
        *("apple-leaves/train/apple_scab", "chest-xray/train/covid"),
    ],
    # These photos had no part in the design.
    "held out": [
        *("aerial/train/forest", "aerial/train/parking", "aerial/train/riverlake"),
        *("aerial/train/resident", "corn-leaves/train/Healthy", "chest-xray/train/normal"),
        *("cub/images/002.*", "cub/images/017.*", "cub/images/036.*"),
    ],
}

FLAGS = flags.FLAGS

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


def measure(name, kinds):
    random = np.random.default_rng(0)
    paths = [photo.path for kind in kinds for photo in list_photos(kind)[:PATCHES_PER_CHANNEL]]
    counts = np.repeat(np.arange(1, MOST_KINDS + 1), FLAGS.channels)
    chosen = [random.choice(len(kinds), count, replace=False) for count in counts]
    fires = np.zeros((len(paths), len(chosen)))
    for channel, own in enumerate(chosen):
        for kind, rows in zip(
            own, np.array_split(range(PATCHES_PER_CHANNEL), len(own)), strict=True
        ):
            rows = kind * PATCHES_PER_CHANNEL + random.permutation(PATCHES_PER_CHANNEL)[rows]
            fires[rows, channel] = 1 + random.random(len(rows))

    run = Run(FLAGS.workdir, recogniser(paths, fires), preprocess=PREPROCESS)
    channels = run.atlas(paths, layers=["found"], ranking="activation").describe()
    entropies = np.array([channel.cpe for channel in channels])
    means = [f"{entropies[counts == count].mean():.2f}" for count in range(1, MOST_KINDS + 1)]
    correlation = stats.spearmanr(counts, entropies).statistic
    print(f"| {name} | {' | '.join(means)} | {correlation:.2f} |")
    pure = zip(channels, chosen[: FLAGS.channels], strict=False)
    print({kinds[kind].name: channel.name for channel, (kind,) in pure}, flush=True)


def main(_):
    if FLAGS.images:
        measure(FLAGS.images, sorted(filter(Path.is_dir, Path(FLAGS.images).iterdir())))
        return
    for name in FLAGS.sets:
        measure(name, [kind for one in SETS[name] for kind in sorted(Path(FLAGS.data).glob(one))])


if __name__ == "__main__":
    flags.DEFINE_string("data", None, "The data sets' folder.")
    flags.DEFINE_list("sets", list(SETS), "Which to run.")
    flags.DEFINE_string("images", None, "Class folders of photos, in place of those sets.")
    flags.DEFINE_string("workdir", None, "For the cache.", required=True)
    flags.DEFINE_integer("channels", 20, "For each number of kinds.")
    app.run(main)
