"""Running models over photos and texts, computing only what the cache lacks."""

import collections
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bridge.cache.files import file_keys
from bridge.cache.store import ArrayStore, Cache, digest
from bridge.inputs.folders import Photo
from bridge.inputs.photos import UnreadableImageError, open_photo
from bridge.models.lazy import LazyClassifier, LazyEncoder
from bridge.progress import batched, progress

logger = logging.getLogger(__name__)

_PREFETCHED_BATCHES = 2


class Extractor:
    """Fills a work folder's cache. Photos are identified by their content."""

    def __init__(self, cache: Cache, batch_size: int | None = None):
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
        self.cache, self._batch_size = cache, batch_size
        self.unreadable: dict[Path, str] = {}
        self._paths: dict[str, list[Path]] = {}
        self._recalled: dict[str, Path] = {}

    def batch_size(self, device: Any) -> int:
        # On a CPU, batches that outgrow its caches are slower.
        return self._batch_size or (8 if device.type == "cpu" else 64)

    def identify(self, photos: Sequence[Photo]) -> list[str]:
        """One key per photo, by which the other methods find it."""
        keys = file_keys(self.cache, [photo.path for photo in photos])
        for key, photo in zip(keys, photos, strict=True):
            if photo.path not in (paths := self._paths.setdefault(key, [])):
                paths.append(photo.path)
        return keys

    def open(self, key: str) -> Image.Image | None:
        """The photo, or `None` after reporting, once, why it cannot be read."""
        paths = self._paths[key]
        if all(path in self.unreadable for path in paths):
            return None
        for path in paths:
            try:
                return open_photo(path)
            except UnreadableImageError as error:
                logger.warning("%s. Skipping it.", error)
                self.unreadable[path] = str(error)
        return None

    def recall(self, keys: Sequence[str], paths: Sequence[Path]) -> None:
        """Notes where photos were when an earlier run identified them."""
        for key, path in zip(keys, paths, strict=True):
            self._recalled.setdefault(key, path)

    def require(self, key: str) -> Image.Image:
        """The photo, or an error if it is no longer where and what it was."""
        if key not in self._paths:
            path = self._recalled[key]
            if self.identify([Photo(path, path.name, None)]) != [key]:
                raise ValueError(
                    f"{path} has moved or changed since the atlas was built; rebuild it."
                )
        return open_photo(self._paths[key][0])

    def any_readable(self, keys: Sequence[str]) -> bool:
        """Asked before a model loads, so that broken files do not load it on every run."""
        return any(self.open(key) is not None for key in keys)

    def batches(
        self,
        description: str,
        keys: Sequence[str],
        preprocess: Callable[[Image.Image], Any],
        size: int,
        open_image: Callable[[str], Image.Image | None] | None = None,
    ) -> Iterator[tuple[list[str], Any]]:
        """Preprocessed batches of the readable photos, decoded ahead of the model.

        The workers are threads: Pillow and torch release the interpreter lock, and forked
        workers can deadlock once JAX has started.
        """
        import torch

        def load(key: str) -> Any:
            image = (open_image or self.open)(key)
            return None if image is None else preprocess(image)

        queue: collections.deque[dict[str, Future]] = collections.deque()
        chunks = batched(keys, size)
        workers = min(os.cpu_count() or 1, 16)
        with ThreadPoolExecutor(workers) as pool, progress(description, len(keys)) as bar:
            while True:
                while len(queue) <= _PREFETCHED_BATCHES and (chunk := next(chunks, None)):
                    queue.append({key: pool.submit(load, key) for key in chunk})
                if not queue:
                    return
                loaded = {key: future.result() for key, future in queue.popleft().items()}
                if readable := [key for key, tensor in loaded.items() if tensor is not None]:
                    yield readable, torch.stack([loaded[key] for key in readable])
                bar.update(len(loaded))

    def features(self, classifier: LazyClassifier, keys: Sequence[str]) -> ArrayStore:
        """A store with `rows` for every readable photo: the inputs of the head."""
        return self._filled("features", classifier, keys, lambda model: model.features)

    def embeddings(self, encoder: LazyEncoder, keys: Sequence[str]) -> ArrayStore:
        """A store with `rows` for every readable photo: its embedding."""
        return self._filled("embeddings", encoder, keys, lambda model: model.images)

    def _filled(
        self, kind: str, lazy: LazyClassifier | LazyEncoder, keys: Sequence[str], step: Callable
    ) -> ArrayStore:
        store = self.cache.arrays(kind, lazy.fingerprint)
        if self.any_readable(todo := store.missing(keys)):
            model, run = lazy.loaded, step(lazy.loaded)
            size = self.batch_size(model.device)
            with store.writer() as add:
                for done, batch in self.batches(kind.capitalize(), todo, model.preprocess, size):
                    add(done, {"rows": run(batch).float().cpu().numpy()})
        return store

    def texts(self, encoder: LazyEncoder, texts: Sequence[str]) -> np.ndarray:
        """(texts, width)."""
        store = self.cache.arrays("texts", encoder.fingerprint)
        keys = [digest(text) for text in texts]
        if todo := store.missing(keys):
            by_key, model = dict(zip(keys, texts, strict=True)), encoder.loaded
            with store.writer() as add, progress("Texts", len(todo)) as bar:
                for batch in batched(todo, 4 * self.batch_size(model.device)):
                    rows = model.texts([by_key[key] for key in batch])
                    add(batch, {"rows": rows.float().cpu().numpy()})
                    bar.update(len(batch))
        return store.read(keys, "rows")
