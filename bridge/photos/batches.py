"""Loads batches of photos, decoding them in threads ahead of the model."""

import collections
import contextvars
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from bridge.assumptions import assume
from bridge.progress import Item, batched, progress

_PREFETCHED_BATCHES = 2

Preprocess = Callable[[Image.Image], np.ndarray]


def check_batch_size(size: int | None) -> None:
    if size is not None and size < 1:
        raise ValueError(f"batch_size must be at least 1, not {size}.")


def cores_given() -> int:
    """Counts the cores that this process may run on, which a scheduler may have limited."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _preprocessed(preprocess: Preprocess, image: Any) -> np.ndarray | None:
    """Preprocesses a photo. Returns `None` if there is none, or if the function fails on it."""
    try:
        return None if image is None else preprocess(image)
    except Exception as error:  # a user's function may fail on only some photos
        assume(f"Cannot preprocess a photo of size {image.size}, so it is left out.", error)
        return None


def _stacked(
    items: Sequence[Item], inputs: Sequence[np.ndarray | None]
) -> list[tuple[list[Item], np.ndarray]]:
    """Stacks each run of inputs of one shape into a batch, and leaves out those that are `None`."""
    readable = [(item, one) for item, one in zip(items, inputs, strict=True) if one is not None]
    runs = [list(run) for _, run in itertools.groupby(readable, lambda pair: pair[1].shape)]
    return [([item for item, _ in run], np.stack([one for _, one in run])) for run in runs]


def load_for_models(
    description: str,
    items: Sequence[Item],
    open_image: Callable[[Item], Any],
    preprocessings: Sequence[Preprocess],
    size: int,
) -> Iterator[tuple[int, list[Item], np.ndarray]]:
    """Decodes each photo once, and yields batches for several models in turn.

    Later batches are decoded, preprocessed and stacked while the caller works on one. The workers
    are threads: Pillow and torch release the interpreter lock, and forked workers can deadlock once
    JAX has started.

    Yields:
        A position in `preprocessings`, items that `open_image` could read, and their inputs.
    """

    def load(item: Item) -> list[np.ndarray | None]:
        image = open_image(item)
        return [_preprocessed(preprocess, image) for preprocess in preprocessings]

    def collect(chunk: Sequence[Item], loading: Sequence[Future]) -> list[Any]:
        by_model = zip(*(future.result() for future in loading), strict=True)
        return [
            (model, *batch)
            for model, inputs in enumerate(by_model)
            for batch in _stacked(chunk, inputs)
        ]

    workers, chunks = cores_given(), batched(items, size)
    ahead = _PREFETCHED_BATCHES + workers // size  # so that every worker has a photo
    queue: collections.deque[tuple[int, Future]] = collections.deque()
    with (
        ThreadPoolExecutor(workers) as loaders,
        ThreadPoolExecutor(1) as collector,
        progress(description, len(items)) as bar,
    ):
        while True:
            while len(queue) <= ahead and (chunk := next(chunks, None)):
                loading = [loaders.submit(contextvars.copy_context().run, load, i) for i in chunk]
                queue.append((len(chunk), collector.submit(collect, chunk, loading)))
            if not queue:
                return
            count, collected = queue.popleft()
            yield from collected.result()
            bar.update(count)


def load_batches(
    description: str,
    items: Sequence[Item],
    open_image: Callable[[Item], Any],
    preprocess: Preprocess,
    size: int,
) -> Iterator[tuple[list[Item], np.ndarray]]:
    """Yields batches of the items that `open_image` can read, with their preprocessed photos."""
    for _, done, batch in load_for_models(description, items, open_image, [preprocess], size):
        yield done, batch
