"""Runs models over photos and texts, and computes only what the cache lacks."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from bridge.assumptions import note
from bridge.photos.batches import Preprocess, check_batch_size, load_for_models
from bridge.photos.decoding import UnreadableImageError, open_photo
from bridge.photos.depth import EACH, Range
from bridge.progress import batched, logger, progress

from .cache import ArrayStore, Cache
from .files import Header, file_keys, photo_headers
from .hashing import digest
from .models import LazyClassifier, LazyEncoder

_TEXTS_PER_IMAGE = 4  # in a batch


def _unreadable_note(path: Path) -> str:
    """Words the note that a photo is left out because it cannot be read."""
    return f"{path.name} cannot be read, and is left out."


class _Pass(NamedTuple):
    """One model's work on photos, and the store that its rows go to."""

    store: ArrayStore
    preprocess: Preprocess
    step: Callable[[np.ndarray], np.ndarray]
    batch_size: int


class Extractor:
    """Opens photos by a key of their content, and fills the cache with what models make of them.

    `elsewhere` lists photos among which one that has moved may be found. `levels` chooses the black
    and white values of photos with more than 8 bits, from their ranges. The levels are part of such
    a photo's key.
    """

    def __init__(
        self,
        cache: Cache,
        batch_size: int | None = None,
        elsewhere: Callable[[], Sequence[Path]] = list,
        levels: Callable[[list[Range]], str] = lambda _: EACH,
    ):
        check_batch_size(batch_size)
        self._cache, self._batch_size, self._elsewhere = cache, batch_size, elsewhere
        self.unreadable: dict[Path, str] = {}
        self._paths: dict[str, list[Path]] = {}
        self._recalled: dict[str, Path] = {}
        self._levels_for, self._levels = levels, dict[str, str]()

    def batch_size(self, model: Any) -> int:
        """Returns the user's batch size, or else the model's default."""
        return self._batch_size or model.batch_size

    def _contents_and_headers(self, paths: Sequence[Path]) -> tuple[list[str], dict[str, Header]]:
        """Returns the files' content keys, and each readable photo's header by that key."""
        contents = file_keys(self._cache, paths)
        return contents, photo_headers(self._cache, contents, paths)

    def ranges(self, paths: Sequence[Path]) -> list[Range]:
        """Lists the ranges of pixel values of those photos that have more than 8 bits."""
        _, headers = self._contents_and_headers(paths)
        return [header.values for header in headers.values() if header.values]

    def readable(self, paths: Sequence[Path]) -> list[bool]:
        """Says whether each photo can be read, going by its header and the attempts so far."""
        contents, headers = self._contents_and_headers(paths)
        pairs = zip(contents, paths, strict=True)
        return [content in headers and path not in self.unreadable for content, path in pairs]

    def identify(self, paths: Sequence[Path]) -> list[str]:
        """Registers photos, and returns for each the key by which the other methods find it."""
        contents, headers = self._contents_and_headers(paths)
        deep = [header.values for header in headers.values() if header.values]
        levels = self._levels_for(deep) if deep else EACH
        keys = []
        for content, path in zip(contents, paths, strict=True):
            # Rows that were cached for an unreadable photo may come from a misreading too.
            header = headers.get(content, Header(None, was_misread=True))
            key = digest("read again", content) if header.was_misread else content
            if header.values and levels != EACH:
                key = digest(key, levels)
                self._levels[key] = levels
            keys.append(key)
            for name in {content, key}:  # stored results may know it by its content alone
                if path not in (known := self._paths.setdefault(name, [])):
                    known.append(path)
        return keys

    def open(self, key: str) -> Image.Image | None:
        """Opens a photo, or returns `None` if it cannot be read. The reason is logged once."""
        paths = self._paths[key]
        if all(path in self.unreadable for path in paths):
            note(map(_unreadable_note, paths))
            return None
        for path in paths:
            try:
                return open_photo(path, self._levels.get(key, EACH))
            except UnreadableImageError as error:
                logger.warning("%s. Skipping it.", error)
                note([_unreadable_note(path)])
                self.unreadable[path] = str(error)
        return None

    def recall(self, keys: Sequence[str], paths: Sequence[Path]) -> None:
        """Notes where photos were when an earlier run identified them."""
        for key, path in zip(keys, paths, strict=True):
            self._recalled.setdefault(key, path)

    def require(self, key: str) -> Image.Image:
        """Opens a photo, looking for it elsewhere if it has moved. Raises if it is not found."""
        if key not in self._paths and key in self._recalled:
            self.identify([self._recalled[key]])
        if key not in self._paths:
            self.identify(self._elsewhere())
        if key not in self._paths:
            photo = self._recalled.get(key, "A photo")
            raise ValueError(
                f"{photo} has moved or changed since this work folder saw it. Give "
                "the photos' present folder as images (--images); what is cached is kept."
            )
        paths = self._paths[key]
        return open_photo(next(filter(Path.exists, paths), paths[0]), self._levels.get(key, EACH))

    def any_readable(self, keys: Sequence[str]) -> bool:
        """Says whether at least one of some photos can be opened.

        This is asked before a model loads, so that broken files do not load it on every run.
        """
        return any(self.open(key) is not None for key in keys)

    def feature_store(self, classifier: LazyClassifier) -> ArrayStore:
        return self._cache.arrays("features", classifier.fingerprint)

    def _embedding_store(self, encoder: LazyEncoder) -> ArrayStore:
        return self._cache.arrays("embeddings", encoder.fingerprint)

    def _feature_pass(self, classifier: LazyClassifier) -> _Pass:
        model, store = classifier.loaded, self.feature_store(classifier)
        return _Pass(store, model.preprocessing, model.features, self.batch_size(model))

    def _embedding_pass(self, encoder: LazyEncoder) -> _Pass:
        model, store = encoder.loaded, self._embedding_store(encoder)
        return _Pass(store, model.inputs, model.embed_images, self.batch_size(model))

    def features(self, classifier: LazyClassifier, keys: Sequence[str]) -> ArrayStore:
        """Caches the readable photos' features, and returns the store that has them as `rows`.

        The features are the inputs of the head.
        """
        store = self.feature_store(classifier)
        if self.any_readable(todo := store.missing(keys)):
            self._fill("Features", todo, [self._feature_pass(classifier)])
        return store

    def embeddings(self, encoder: LazyEncoder, keys: Sequence[str]) -> ArrayStore:
        """Caches the readable photos' embeddings, and returns the store that has them as `rows`."""
        store = self._embedding_store(encoder)
        if self.any_readable(todo := store.missing(keys)):
            self._fill("Embeddings", todo, [self._embedding_pass(encoder)])
        return store

    def features_and_embeddings(
        self, classifier: LazyClassifier, encoder: LazyEncoder, keys: Sequence[str]
    ) -> tuple[ArrayStore, ArrayStore]:
        """Does what `features` and `embeddings` do, and decodes a photo once for both."""
        lack_both = self._embedding_store(encoder).missing(
            self.feature_store(classifier).missing(keys)
        )
        if self.any_readable(lack_both):
            passes = self._feature_pass(classifier), self._embedding_pass(encoder)
            self._fill("Features and embeddings", lack_both, passes)
        return self.features(classifier, keys), self.embeddings(encoder, keys)

    def _fill(self, stage: str, keys: list[str], passes: Sequence[_Pass]) -> None:
        """Runs each pass over the photos, batch by batch, and stores the results."""
        preprocessings = [each.preprocess for each in passes]
        size = min(each.batch_size for each in passes)
        with contextlib.ExitStack() as stack:
            writers = [stack.enter_context(each.store.writer()) for each in passes]
            for index, done, batch in load_for_models(stage, keys, self.open, preprocessings, size):
                writers[index](done, {"rows": passes[index].step(batch)})

    def texts(self, encoder: LazyEncoder, texts: Sequence[str]) -> np.ndarray:
        """Returns the embeddings of texts as (texts, width), computing those not yet cached."""
        store = self._cache.arrays("texts", encoder.fingerprint)
        keys = [digest(text) for text in texts]
        todo = store.missing(keys)
        if todo:
            by_key, model = dict(zip(keys, texts, strict=True)), encoder.loaded
            with store.writer() as add, progress("Texts", len(todo)) as bar:
                for batch in batched(todo, _TEXTS_PER_IMAGE * self.batch_size(model)):
                    add(batch, {"rows": model.embed_texts([by_key[key] for key in batch])})
                    bar.update(len(batch))
        return store.read(keys, "rows")
