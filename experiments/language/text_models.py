"""Runs the small pretrained models behind entailment and sentence similarity."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bridge.errors import require_bridge
from bridge.progress import batched, logger, progress

from ..workdir.cache import Cache
from ..workdir.files import path_key
from ..workdir.hashing import digest

_BATCH = 16  # DeBERTa takes some 5 MB for each pair, however short


class Pretrained:
    """A transformers model by name or folder. It loads only for what the cache lacks."""

    _classes: tuple[str, str]
    _reducible = False  # whether it may run in bfloat16

    def __init__(self, cache: Cache, name: str):
        self.name, self._cache = name, cache

    @functools.cached_property
    def key(self) -> str:
        """Returns the model's cache key, from its name and, if it is a path, its files."""
        return digest(self.name, path_key(self._cache, self.name))

    @functools.cached_property
    def _loaded(self) -> tuple[Any, Any]:
        """Loads the model onto the device, and returns it with its tokenizer or processor."""
        require_bridge()
        import transformers

        from bridge.models.hardware import device, reduces_precision
        from bridge.models.hub import from_hub

        logger.info("Loading %s", self.name)
        model_class, reader_class = (getattr(transformers, kind) for kind in self._classes)
        reduced = self._reducible and reduces_precision(weights=math.inf)
        model = from_hub(model_class, self.name, dtype="bfloat16" if reduced else "float32")
        reader = from_hub(reader_class, self.name)
        return model.eval().requires_grad_(False).to(device()), reader

    def _run(self, *texts: Sequence[str]) -> tuple[Any, Any]:
        """Runs the model on texts or pairs of texts, and returns its output and attention mask."""
        model, tokenizer = self._loaded
        tokens = tokenizer(*map(list, texts), padding=True, truncation=True, return_tensors="pt")
        return model(**tokens.to(model.device)), tokens["attention_mask"]

    def _rows(self, kind: str, items: Sequence[Any], compute: Any) -> np.ndarray:
        """Returns a cached row for each item, and calls `compute` on batches of new ones."""
        store = self._cache.arrays(kind, self.key)
        keys = [digest(item) for item in items]
        by_key = dict(zip(keys, items, strict=True))
        todo = store.missing(keys)
        with store.writer() as add, progress(kind.capitalize(), len(todo)) as bar:
            for batch in batched(todo, _BATCH):
                add(batch, {"rows": compute([by_key[key] for key in batch]).cpu().numpy()})
                bar.update(len(batch))
        return store.read(keys, "rows")


class SentenceEncoder(Pretrained):
    """A sentence-transformers model with mean pooling."""

    _classes = "AutoModel", "AutoTokenizer"

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Returns the texts' embeddings, as (texts, width), each of unit length."""

        def embed(batch: Sequence[str]) -> Any:
            output, mask = self._run(batch)
            sums = (output.last_hidden_state * mask[..., None]).sum(dim=1)
            return sums / sums.norm(dim=1, keepdim=True)

        return self._rows("sentences", texts, embed)


class EntailmentModel(Pretrained):
    """A natural-language-inference model with an "entailment" label."""

    _classes = "AutoModelForSequenceClassification", "AutoTokenizer"

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        """Says for each pair whether seeing its first atom means seeing its second."""

        def decide(batch: Sequence[tuple[str, str]]) -> Any:
            labels = {v.lower(): k for k, v in self._loaded[0].config.id2label.items()}
            if "entailment" not in labels:
                raise ValueError(f"{self.name} has no 'entailment' label, only {list(labels)}.")
            sides = (
                [f"The picture shows {atom}." for atom in side] for side in zip(*batch, strict=True)
            )
            return self._run(*sides)[0].logits.argmax(dim=1) == labels["entailment"]

        return self._rows("entailment", pairs, decide)
