"""Loads batches of photos, decoding them in threads ahead of the model."""

import collections
import contextvars
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from bridge.assumptions import assume
from bridge.progress import Item, batched, progress

_PREFETCHED_BATCHES = 2
_MAX_WORKERS = 16


def check_batch_size(size: int | None) -> None:
    if size is not None and size < 1:
        raise ValueError(f"batch_size must be at least 1, not {size}.")


def load_batches(
    description: str,
    items: Sequence[Item],
    open_image: Callable[[Item], Any],
    preprocess: Callable[[Image.Image], np.ndarray],
    size: int,
) -> Iterator[tuple[list[Item], np.ndarray]]:
    """Yields batches of the items that `open_image` can read, with their preprocessed photos.

    The workers are threads: Pillow and torch release the interpreter lock, and forked workers
    can deadlock once JAX has started.
    """

    def load(item: Item) -> Any:
        image = open_image(item)
        try:
            return None if image is None else preprocess(image)
        except Exception as error:  # a user's function may fail on only some photos
            assume(f"Cannot preprocess a photo of size {image.size}, so it is left out.", error)
            return None

    queue: collections.deque[dict[Item, Future]] = collections.deque()
    chunks = batched(items, size)
    workers = min(os.cpu_count() or 1, _MAX_WORKERS)
    with ThreadPoolExecutor(workers) as pool, progress(description, len(items)) as bar:
        while True:
            while len(queue) <= _PREFETCHED_BATCHES and (chunk := next(chunks, None)):
                queue.append(
                    {i: pool.submit(contextvars.copy_context().run, load, i) for i in chunk}
                )
            if not queue:
                return
            loaded = {item: future.result() for item, future in queue.popleft().items()}
            readable = [item for item, tensor in loaded.items() if tensor is not None]
            for _, alike in itertools.groupby(readable, lambda item: loaded[item].shape):  # noqa: B023
                group = list(alike)
                yield group, np.stack([loaded[item] for item in group])
            bar.update(len(loaded))
