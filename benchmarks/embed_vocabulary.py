"""Rewrites the default encoder's embeddings of the built-in words, which ship with the package.

python -m benchmarks.embed_vocabulary --workdir=run/ --images=imagenet-1000/images

The mean embedding of the cells of those varied photos ships too.
"""

from pathlib import Path

import numpy as np
from absl import app, flags
from coe_experiments.language.local.regions import embed_cells
from coe_experiments.language.vocabulary import embeddings, words
from coe_experiments.workdir.cache import Cache
from coe_experiments.workdir.extraction import Extractor
from coe_experiments.workdir.models import LazyEncoder
from coe_experiments.workdir.settings import DEFAULT_ENCODER

from bridge.photos.decoding import open_photo
from bridge.progress import spread

WORKDIR = flags.DEFINE_string("workdir", None, "For the cache.", required=True)
IMAGES = flags.DEFINE_string("images", None, "Varied photos.", required=True)
_PHOTOS, _GRID = 200, (14, 14)


def usual_cell(encoder):
    photos = spread(sorted(Path(IMAGES.value).iterdir()), _PHOTOS)
    inputs = (encoder.inputs(open_photo(path))[None] for path in photos)
    cells = [embed_cells(encoder, encoder.image_tokens(one), _GRID)[0] for one in inputs]
    return embeddings.mean_cell(np.array(cells, np.float32))


def main(_):
    cache, texts = Cache(WORKDIR.value), [entry.text for entry in words.entries()]
    encoder = LazyEncoder(cache, DEFAULT_ENCODER)
    rows = Extractor(cache).texts(encoder, texts)
    # A few columns are far larger than the others, so one byte would be too coarse.
    levels = np.round(rows / np.abs(rows).max(axis=1, keepdims=True) * 1023).astype(np.int16)
    path = Path(embeddings.__file__).with_name(embeddings.SHIPPED_FILE)
    np.savez_compressed(path, words=texts, embeddings=levels, usual_cell=usual_cell(encoder.loaded))
    print(f"{len(texts)} words in {path}")


if __name__ == "__main__":
    app.run(main)
