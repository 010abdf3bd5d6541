"""Rewrites the default encoder's embeddings of the built-in words, which ship with the package.

python -m benchmarks.embed_vocabulary --workdir=run/
"""

from pathlib import Path

import numpy as np
from absl import app, flags
from coe_experiments.language.vocabulary import embeddings, words
from coe_experiments.workdir.cache import Cache
from coe_experiments.workdir.extraction import Extractor
from coe_experiments.workdir.models import LazyEncoder
from coe_experiments.workdir.settings import DEFAULT_ENCODER

WORKDIR = flags.DEFINE_string("workdir", None, "For the cache.", required=True)


def main(_):
    cache, texts = Cache(WORKDIR.value), [entry.text for entry in words.entries()]
    rows = Extractor(cache).texts(LazyEncoder(cache, DEFAULT_ENCODER), texts)
    # A few columns are far larger than the others, so one byte would be too coarse.
    levels = np.round(rows / np.abs(rows).max(axis=1, keepdims=True) * 1023).astype(np.int16)
    path = Path(embeddings.__file__).with_name(embeddings.SHIPPED_FILE)
    np.savez_compressed(path, words=texts, embeddings=levels)
    print(f"{len(texts)} words in {path}")


if __name__ == "__main__":
    app.run(main)
